"""What would fail at import, or on another machine; and a wheel shaped as ROCm's PyTorch, which must pass."""

import struct

import pytest

from apex_wheels.audit import Expectation, audit_wheel
from apex_wheels.plan.config import load_config
from apex_wheels.records.manifest import Ops
from apex_wheels.toolchains import toolchain_named
from tests.support.binaries import MACHINE, calling, defining, library, plain_bundle, write_wheel
from tests.support.world import write_files

HIP = [plain_bundle(["gfx942"])]
DECLARED = Expectation(targets=("gfx942",), toolchain="rocm", ops=Ops(style="classic", prebuilt=("amp_C",)))
TORCH_LIBRARY = "_ZN5torch7LibraryC1ENS0_4KindESsSt8optionalIN3c1011DispatchKeyEEPKcj"
on_x86 = pytest.mark.skipif(MACHINE != "x86_64", reason="only x86-64 has these")


def audited(folder, content, expectation=DECLARED):
    return audit_wheel(write_wheel(folder, {"amp_C.so": content}), expectation)


@pytest.mark.parametrize("expectation", [DECLARED, None])
def test_an_executable_stack_is_refused_by_name(tmp_path, expectation):
    (problem,) = audited(tmp_path, library(hip=HIP, flags=["-Wl,-z,execstack"]), expectation).problems
    assert problem.startswith("amp_C.so asks for an executable stack")


@on_x86
def test_a_library_that_says_nothing_of_its_stack_gets_an_executable_one(tmp_path):
    silent = library(hip=HIP).replace(struct.pack("<I", 0x6474E551), bytes(4), 1)
    assert "executable stack" in audited(tmp_path, silent).problems[0]


@pytest.mark.parametrize("expectation", [DECLARED, None])
@pytest.mark.parametrize(
    ("source", "module", "ok"),
    [
        ("", "amp_C", True),
        ("", "other", False),
        ("", None, False),
        (calling("PyInit_amp_C"), None, False),
        ('__attribute__((visibility("hidden"))) void PyInit_amp_C(void) {}', None, False),
        (defining("PyModExport_amp_C"), None, True),
        (calling(TORCH_LIBRARY), None, True),
        (calling("aoti_torch_library_init_def"), None, True),
        (calling(TORCH_LIBRARY), "other", False),
    ],
)
def test_an_op_needs_its_init_function_unless_it_only_registers_ops(tmp_path, source, module, ok, expectation):
    problems = audited(tmp_path, library(source, hip=HIP, module=module), expectation).problems
    assert ["cannot be imported: it has no function PyInit_amp_C" in text for text in problems] == [True] * (not ok)


@on_x86
@pytest.mark.parametrize(
    ("flags", "level"),
    [
        (["-mneeded"], None),
        (["-mneeded", "-fcf-protection", "-Wl,-z,ibt", "-mavx512f"], "x86-64-v4"),
        (["-mneeded", "-march=haswell"], "x86-64-v3"),
        (["-Wl,-z,x86-64-v2"], "x86-64-v2"),
    ],
)
def test_host_code_for_a_newer_cpu_is_refused_unless_the_recipe_allows_it(tmp_path, flags, level):
    content = library(hip=HIP, flags=flags)
    problems = audited(tmp_path, content).problems
    assert [f"amp_C.so is built for {level}" in problem for problem in problems] == [True] * bool(level)
    allowed = audited(tmp_path, content, DECLARED.changed(cpu_flags=("-mavx2",)))
    assert allowed.ok and any(str(level) in line for line in allowed.not_checked) == bool(level)


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    """The folders and libraries of TheRock's SDK that torch uses, each with one function."""
    symbols = {
        "lib/libamdhip64.so.7": "hipMalloc",
        "lib/libhipfile.so.0": "hipFileRead",
        "lib/librocm_smi64.so.1": "rsmi_init",
        "lib/host-math/lib/librocm-openblas.so.0": "dgemm_",
        "lib/rocm_sysdeps/lib/librocm_sysdeps_liblzma.so.5": "lzma_code",
        "lib/rocm_sysdeps/lib/librocm_sysdeps_numa.so.1": "numa_available",
        "lib/llvm/lib/libomp.so": "kmp_set_blocktime",
    }
    home = tmp_path_factory.mktemp("sdk")
    write_files(home, {path: library(defining(symbol), module=None) for path, symbol in symbols.items()})
    return home


def torch_wheel(folder, covered=("gfx90a", "gfx942", "gfx1201"), loader=True):
    shmem_needs = ["librocm_sysdeps_numa.so.1", "libamdhip64.so.7"]
    libraries = {
        "libtorch_cpu.so": library(
            calling("dgemm_", "kmp_set_blocktime") + defining("cpu_function"),
            needs=["librocm-openblas.so.0", "libomp.so"],
        ),
        # It calls ROCm SMI without linking it, and has some kernels for a fixed list of targets.
        "libtorch_hip.so": library(
            calling("hipMalloc", "rsmi_init"),
            needs=["libamdhip64.so.7", "libtorch_rocshmem.so", "libtorch_cpu.so"],
            hip=[plain_bundle(covered), plain_bundle(["gfx942", "gfx950"])],
        ),
        # It calls libtorch_cpu.so without linking it.
        "libtorch_rocshmem.so": library(
            calling("numa_available", "cpu_function"),
            needs=shmem_needs,
            hip=[plain_bundle(["gfx90a:xnack+", "gfx90a:xnack-", "gfx942"])],
        ),
        "libtorch_python.so": library(calling("hipFileRead"), needs=["libhipfile.so.0"]),
        "libaotriton_v2.so.0.13.0": library(calling("lzma_code"), needs=["librocm_sysdeps_liblzma.so.5"]),
    }
    files = {f"torch/lib/{name}": content for name, content in libraries.items()}
    return write_wheel(folder, files | ({"torch/_rocm_init.py": ""} if loader else {}), name="torch")


@pytest.mark.slow
def test_a_wheel_shaped_as_rocms_pytorch_passes(tmp_path, sdk):
    recipe = load_config(tmp_path).projects["pytorch"]
    expectation = Expectation(
        targets=("gfx90a", "gfx942", "gfx1201"),
        toolchain="rocm",
        ops=Ops(style="classic", prebuilt=()),
        library_dirs=tuple(sdk / folder for folder in toolchain_named("rocm").code.library_folders),
        gpu_libraries=recipe.required_gpu_code,
        host_libraries=recipe.host_libraries,
        partial_targets=recipe.partial_targets,
    )
    wheel = torch_wheel(tmp_path)
    report = audit_wheel(wheel, expectation)
    assert report.problems == audit_wheel(wheel).problems == ()
    assert {library.symbols for library in report.libraries} == {"resolved"}
    assert report.earned_platform_tag.startswith("manylinux")
    assert any("libtorch_rocshmem.so has no code for gfx1201, gfx90a" in line for line in report.not_checked)

    hollow, unlinked = audit_wheel(torch_wheel(tmp_path, ("gfx90a", "gfx942"), loader=False), expectation).problems
    assert "libtorch_hip.so has no code for gfx1201" in hollow and "rsmi_init" in unlinked
