"""Projects with the habits of real ones, built with the real hipcc. Habits that should build share one project."""

import pytest

from tests.support.small_extension import BINDING, audit, build, extension, kernel, read, result
from tests.support.world import commit, write_files

WRITTEN_FOR_CUDA = """
# It finds its kernels only where it finds nvcc and a GPU. Nobody has tried ROCm.
asked = ["nvidia-smi", "--query-gpu=compute_cap,name", "--format=csv,noheader"]
assert subprocess.check_output(asked, text=True) == "9.4, AMD gfx942\\n"
sources = ["src/binding.cpp"]
if shutil.which("nvcc") and CUDA_HOME and torch.cuda.is_available():
    sources += ["src/scale.cu", "src/factor.cu"]
assert f"release {torch.version.cuda}," in subprocess.check_output([CUDA_HOME + "/bin/nvcc", "-V"], text=True)
assert not shutil.which("only-on-this-builder")
major, minor = torch.cuda.get_device_capability()
options["include_dirs"] = [os.path.abspath("src")]
options["extra_link_args"] = ["-ffast-math"]
options["dlink"] = True
options["libraries"] = ["cuda"]
options["extra_compile_args"] = {"cxx": [], "nvcc": [
    f"-DCAPABILITY={major}{minor}", "-gencode", f"arch=compute_{major}{minor},code=sm_{major}{minor}", "-rdc=true",
    "--use_fast_math", "--expt-extended-lambda", "--ptxas-options=-v", "-Xcudafe", "--diag_suppress=20012", "-t", "2",
    "-Xcompiler", "-fopenmp,-DFROM_XCOMPILER,-fno-strict-aliasing", "--maxrregcount=64", "--fmad=false", "-G",
]}
"""
CHECKED_KERNEL = kernel(
    "x[threadIdx.x] *= factor() * offset();",
    """#include "cuda/numbers.h"
extern __device__ float factor();
static_assert(CAPABILITY == 94 && FROM_XCOMPILER && FROM_THE_RECIPE == 2);
// The same template, compiled by g++ in binding.cpp.
#include "shared.h"
int use() { return named<float>(); }""",
)
SHARED = "#include <type_traits>\ntemplate <class T, std::enable_if_t<!std::is_const_v<T>, int> = 0> int named();\n"
DEFINED_BY_GCC = """#include "shared.h"
static_assert(FROM_THE_RECIPE == 1);
template <> int named<float, 0>() { return 1; }
"""
CMAKE = """\
cmake_minimum_required(VERSION 3.21)
project(sample LANGUAGES CXX HIP)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Torch REQUIRED)
if(NOT FROM_THE_RECIPE)
  message(FATAL_ERROR "no config settings")
endif()
set_source_files_properties(src/scale.cu PROPERTIES LANGUAGE HIP)
Python_add_library(_native MODULE WITH_SOABI src/binding.cpp src/scale.cu)
target_link_libraries(_native PRIVATE torch)
target_link_options(_native PRIVATE -ffast-math)
install(TARGETS _native DESTINATION sample)
"""


def kernels(world):
    return {(each["name"], each["target"]) for library in audit(world)["libraries"] for each in library["kernels"]}


def test_a_project_that_knows_only_cuda_builds_unchanged(mirror):
    files = {
        "src/scale.cu": CHECKED_KERNEL,
        "src/factor.cu": "#include <cuda_runtime.h>\n__device__ float factor() { return 3; }\n",
        "src/shared.h": SHARED,
        "src/binding.cpp": BINDING + DEFINED_BY_GCC,
        "src/cuda/numbers.h": '#pragma once\n#include "queue.h"\n#  include "numbers.inl"\n',
        "src/cuda/queue.h": "#pragma once\n#include <cuda_runtime.h>\nstruct Queue { cudaStream_t stream; };\n",
        "src/cuda/numbers.inl": b'// caf\xe9\n#include "queue.h"\n__device__ inline float offset() { return 2; }\n',
    }
    write_files(mirror.root / "bin", {"only-on-this-builder": "#!/bin/sh\n"})
    said = build(
        mirror,
        extension(WRITTEN_FOR_CUDA, files),
        env={"PATH": f"{mirror.root / 'bin'}:{mirror.env['PATH']}"},
        host_flags=["-DFROM_THE_RECIPE=1"],
        device_flags=["-DFROM_THE_RECIPE=2"],
    )
    assert kernels(mirror) == {("_Z12scale_kernelPf", "gfx942")}
    assert audit(mirror)["imported"] == ["sample", "sample._native"]
    assert "--expt-extended-lambda was dropped" in said and "--fmad=false became -ffp-contract=off" in said
    assert "-ffast-math was dropped when linking" in said


def test_a_project_that_knows_rocm_hears_of_the_cells_gpu_and_finds_no_nvcc(mirror):
    lines = """
assert not shutil.which("nvcc") and CUDA_HOME is None and torch.version.cuda is None and torch.version.hip
assert "gfx942" in subprocess.check_output("/opt/rocm/bin/rocminfo | grep Name", shell=True, text=True)
assert subprocess.check_output(["rocm_agent_enumerator"], text=True).split() == ["gfx942"]
target = torch.cuda.get_device_properties(0).gcnArchName
options["extra_compile_args"] = {"nvcc": ["--offload-arch=gfx90a", f"--offload-arch={target}", "-fgpu-rdc"]}
options["include_dirs"] = ["../../include"]
sources.append("../../common/factor.cu")
"""
    files = extension(lines, {"src/scale.cu": kernel("x[0] *= factor();", "#include <factor.h>")})
    files = {f"bindings/torch/{name}": text for name, text in files.items()} | {
        "include/factor.h": "#include <cuda_runtime.h>\nusing Stream = cudaStream_t;\n__device__ float factor();\n",
        "common/factor.cu": "#include <factor.h>\n__device__ float factor() { return 3; }\n",
    }
    commit(mirror.home / "sample", files)
    build(mirror, {}, folder="bindings/torch")
    assert kernels(mirror) == {("_Z12scale_kernelPf", "gfx942")}


@pytest.mark.parametrize("flags", [["--offload-arch=gfx950", "-DLARGEST_FP8=448"], ["-DTUNED_FOR_GFX950=1"]])
def test_a_guessed_target_stops_the_build(mirror, flags):
    lines = f'options["extra_compile_args"] = {{"nvcc": {flags}}}'
    said = build(mirror, extension(lines), code=1)
    assert "compiles for gfx950, but this cell is for gfx942" in said


def test_a_computation_that_only_nvidias_gpus_get_is_refused(mirror):
    helper = "/* two\nlines */ __device__ float f(float x) {\n#if __CUDA_ARCH__ >= 800\nx *= 2;\n#endif\nreturn x; }"
    files = extension(files={"src/scale.cu": kernel("x[0] = f(x[1]);", '#include "f.cuh"'), "src/f.cuh": helper})
    assert "is left out: f at src/f.cuh:3." in build(mirror, files, code=1)
    build(mirror, files, empty_kernels=["f"])


def test_cmake_finds_rocm_and_torch(mirror):
    files = extension(files={"CMakeLists.txt": CMAKE, "src/scale.cu": kernel().replace("cuda_", "hip/hip_")})
    del files["setup.py"]
    files["pyproject.toml"] = (
        '[build-system]\nrequires = ["scikit-build-core", "torch"]\n'
        'build-backend = "scikit_build_core.build"\n[project]\nname = "sample"\nversion = "0.3"\n'
    )
    build(mirror, files, config_settings={"cmake.define.FROM_THE_RECIPE": "ON"})
    assert kernels(mirror) == {("_Z12scale_kernelPf", "gfx942")}
    assert audit(mirror)["imported"] == ["sample", "sample._native"]
    assert "cmake==" in (result(mirror) / "manifest.json").read_text()  # which only its backend asked for
    assert b"Requires-Dist: torch==2.9.1+rocm" in read(mirror, "METADATA")
