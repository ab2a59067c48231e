"""A wheel that passes the audit imports, and does something. With the real hipcc and the real HIP runtime."""

import subprocess

import pytest

from apex_wheels.toolchains.rocm_porting import porting_advice
from tests.support.small_extension import BINDING, audit, build, extension, kernel, read
from tools.mirror.build import DEFAULT_ROOT

ONLY_FOR_NVIDIA = kernel(
    before="""
namespace {
template <class T> __global__ void for_ampere(T *x) {
#if __CUDA_ARCH__ >= 800
  x[0] = 1;
#endif
}
}
void other(int *x) { for_ampere<<<1, 1>>>(x); }"""
)
REQUIRES = 'metadata["install_requires"] = ["torch>=2.4,<3", "nvidia-ml-py", "cupy-cuda12x; extra == \'cupy\'"]\n'
WITH_A_SECOND_LIBRARY = """
os.makedirs("sample/lib", exist_ok=True)
subprocess.run("c++ -shared -fPIC -ffast-math src/helper.cpp -o sample/lib/libhelper.so", shell=True, check=True)
options["extra_objects"] = ["sample/lib/libhelper.so"]
metadata["package_data"] = {"sample": ["lib/*.so"]}
"""


def test_a_wheel_is_mended_until_it_imports_with_no_torch_before_it(mirror):
    files = {
        "sample/__init__.py": '"""It leaves torch to its users."""\nfrom . import _native\n',
        "src/helper.cpp": "int help() { return 1; }\n",
        "src/binding.cpp": BINDING + "int help();\nint helped = help();\n",
        "src/scale.cu": ONLY_FOR_NVIDIA,
    }
    project = extension(REQUIRES + WITH_A_SECOND_LIBRARY, files)
    build(mirror, project, empty_kernels=["for_*"], drop_requirements=["nvidia_*"])
    report = audit(mirror)
    assert report["imported"] == ["sample", "sample._native"]
    assert [library["runpath"] for library in report["libraries"]] == [["$ORIGIN/lib"], []]
    required = [line[15:] for line in read(mirror, "METADATA").decode().splitlines() if line.startswith("Requires-D")]
    assert required == ["torch<3,>=2.4", 'cupy-cuda12x; extra == "cupy"', "torch==2.9.1+rocm7.2.4"]


def test_an_empty_kernel_and_a_package_of_nvidias_are_refused_by_name(mirror):
    assert "for_ampere at src/scale.cu:5" in build(mirror, extension(files={"src/scale.cu": ONLY_FOR_NVIDIA}), code=1)
    behind_a_macro = ONLY_FOR_NVIDIA.replace("__CUDA_ARCH__", "THEIR_OWN_ARCH")  # which only the machine code shows
    said = build(mirror, extension(REQUIRES, {"src/scale.cu": behind_a_macro}), code=1)
    assert "has kernels that do nothing on gfx942: for_ampere. " in said
    assert "requires NVIDIA's nvidia-ml-py. " in said


def test_a_wheel_that_lacks_a_part_of_its_package_is_refused(mirror):
    files = {"sample/__init__.py": "from . import _native\nfrom .parts import sizes\n", "sample/parts/sizes.py": ""}
    said = build(mirror, extension(files=files), code=1)
    assert "sample.parts, at sample/__init__.py:2" in said


def test_a_kernel_that_needs_porting_gets_advice_and_no_other_hint(mirror):
    body = "x[0] = __shfl_down_sync(0xffffffff, x[0], 1);"
    said = build(mirror, extension(files={"src/scale.cu": kernel(body)}), code=1)
    assert "src/scale.cu:4" in said and "__shfl_down(value, delta, 32)" in said and "pinned" not in said


@pytest.mark.parametrize(
    ("before", "body", "advice"),
    [
        ("", 'asm("ex2.approx.f32 %0, %1;" : "=f"(x[0]) : "f"(x[1]));', "inline PTX"),
        ("", 'asm volatile("bar.sync 0;");', "inline PTX"),
        ("#include <mma.h>", "", "rocWMMA"),
        ("", "__shared__ float row[warpSize]; x[0] = row[1];", "warpSize is no constant"),
        ("", "x[0] = __CUDA_ARCH__;", "__HIP_DEVICE_COMPILE__"),
        ("void go() { cudaLaunchAttribute wish; }", "", "no HIP name"),
        ("", "x[0] = mistyped;", None),
    ],
)
def test_the_advice_fits_what_hipcc_says(mirror_built, tmp_path, before, body, advice):
    (tmp_path / "sdk").symlink_to(DEFAULT_ROOT / "rocm")
    (tmp_path / "k.hip").write_text(kernel(body, before).replace("cuda_runtime", "hip/hip_runtime"))
    command = ["sdk/bin/hipcc", "--offload-arch=gfx942", "--cuda-device-only", "-c", "k.hip"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    error = "\n".join(said[said.index("error: ") :].splitlines()[:2])
    assert advice in porting_advice(error) if advice else not porting_advice(error), error
