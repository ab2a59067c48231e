"""A HIP file's passes, run and cached apart, and the precompiled headers that are kept. With the real hipcc."""

import json
import zipfile
from pathlib import Path

import pytest

from tests.integration.conftest import REAL_CACHE
from tests.support.extension import FILES, with_setup
from tests.support.world import PYTHON, write_files
from tools.mirror.rehearse import targets_by_llvm

KERNEL = """\
#include <cuda_runtime.h>
#if defined(__HIP_DEVICE_COMPILE__) && !defined(__GFX9__)
#include "wave32.h"
#else
#define VALUE 0
#endif
__device__ float scale = 2;
__global__ void put(float* x) { *x = VALUE * scale; }
void launch(float* x) { put<<<1, 1>>>(x); }
"""
FOR_ONE_PASS = ["-Werror", "-mcumode", "-mtune=generic"]
# Changes no byte, but a file that has it is compiled as a whole.
UNSPLIT = '\n[build]\ndevice_flags = ["-ftime-trace-granularity=500", "-Qunused-arguments"]\n'


def with_sources(*more, **options):
    arguments = f'sources + {list(more)}, include_dirs=[os.path.abspath("include")], **{options}'
    return with_setup(f'extensions = [CUDAExtension("tiny_ext._C", {arguments})]')


class Project:
    def __init__(self, world, files):
        self.world, self.folder = world, world.home / "ext"
        self.settings = Path(world.env.pop("APEX_WHEELS_CONFIG")).read_text()
        self.settings += '\n[families.both]\ntargets = ["gfx1201", "gfx942"]\n'
        world.env["CCACHE_DIR"] = str(world.root / "ccache")
        write_files(self.folder, files)

    def build(self, family="gfx94X-dcgpu", settings="", code=0):
        """The passes that really ran, for each HIP file that had any."""
        (self.world.home / "apex-wheels.toml").write_text(self.settings + settings)
        flags = ("--project", self.folder, "--torch", "2.9", "--gfx", family)
        self.said = self.world.run("build", *flags, code=code).said
        (self.result,) = self.world.home.glob(f".work/dist/{PYTHON}-release2.9-{family}/*/logs")
        lines = (self.result / "compile.log").read_text().splitlines()
        files = [json.loads(line.removeprefix("compiled ")) for line in lines if line.startswith("compiled {")]
        return {Path(file["source"]).stem: file["passes"] for file in files if file["passes"]}

    @property
    def wheel(self):
        return next(self.result.parent.glob("*.whl"))

    @property
    def library(self):
        with zipfile.ZipFile(self.wheel) as wheel:
            return wheel.read(next(name for name in wheel.namelist() if name.endswith(".so")))


@pytest.mark.parametrize("driver", ["--no-offload-new-driver", "--offload-new-driver"])
def test_each_pass_runs_once_and_the_library_is_the_one_that_hipcc_alone_would_make(mirror, driver):
    files = with_sources("csrc/no_kernel.cu", extra_compile_args={"cxx": [], "nvcc": [*FOR_ONE_PASS, driver]})
    files |= {
        "csrc/kernel.cu": KERNEL,
        "csrc/wave32.h": "#define VALUE 1\n",
        "csrc/no_kernel.cu": FILES["csrc/kernel.cu"],
    }
    project = Project(mirror, files)
    assert project.build() == {"kernel": ["gfx942", "host"], "no_kernel": ["gfx942", "host"]}
    assert project.build("both") == {"kernel": ["gfx1201"], "no_kernel": ["gfx1201"]}
    assert list(targets_by_llvm(project.wheel).values()) == [{"gfx942", "gfx1201"}]
    first = project.library

    write_files(project.folder, {"csrc/wave32.h": "#define VALUE 3\n"})
    assert project.build("both") == {"kernel": ["gfx1201"]}
    assert project.library != first

    write_files(project.folder, files)
    assert project.build("both", UNSPLIT) == {}
    assert "2 HIP files share no pass with other GPU families, because of -ftime-trace-granularity" in project.said
    assert project.library == first
    assert project.build("both", '\n[compiler]\ncache = "none"\n')["kernel"] == ["gfx1201", "gfx942", "host"]
    assert project.library == first

    project.build(settings='\n[build]\ndevice_flags = ["--offload-arch=gfx90a"]\n', code=1)
    assert "gfx90a" in project.said.partition("failed its audit")[2]


def test_precompiled_headers_outlive_a_build_and_are_made_again_when_damaged(mirror):
    def kernel(name, value):
        code = f"__global__ void {name}(c10::Half* x) {{ *x = {value}; }}"
        code += f"\n#ifdef MARK\n__global__ void marked_{name}(int* x) {{ *x = 1; }}\n#endif"
        return {f"csrc/{name}.cu": f"#include <ATen/ATen.h>\n#include <c10/util/irange.h>\n{code}\n"}

    def kept():
        headers = (path for path in REAL_CACHE.glob("precompiled/*/twins/*/first.h") if "irange.h" in path.read_text())
        return {path.with_suffix(".h.pch"): path.with_suffix(".h.pch").stat().st_mtime_ns for path in headers}

    files = with_sources("csrc/two.cu", "csrc/three.cu")
    project = Project(mirror, files | kernel("kernel", 1) | kernel("two", 2) | kernel("three", 3))
    project.build()
    made, first = kept(), project.library
    assert len(made) >= 2

    write_files(project.folder, kernel("two", "unknown"))
    project.build(code=1)
    assert f"{project.folder}/csrc/two.cu:3:" in project.said and "twins" not in project.said
    write_files(project.folder, kernel("two", 4))
    assert project.build() == {"two": ["gfx942", "host"]}
    assert project.library != first and kept() == made
    assert "hits: device 2/3, host 1/1" in project.said

    for path in made:
        path.write_bytes(b"cut short")
    write_files(project.folder, kernel("two", 2))
    mirror.env["CCACHE_DIR"] = str(mirror.root / "empty")
    project.build()
    assert project.library == first
    assert sum(path.stat().st_size > 10**7 for path in made) == 2

    shim = "#define MARK\n#include_next <c10/macros/Macros.h>\n"
    write_files(project.folder, {"include/c10/macros/Macros.h": shim})
    project.build()
    assert b"marked_two" in project.library and b"marked_two" not in first
