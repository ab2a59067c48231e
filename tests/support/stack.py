"""A tiny PyTorch and a tiny torchvision for the `world`: real repositories, submodules, CMake and wheels."""

import json

from tests.support.world import CELL, commit, git, write_files
from tests.support.world_index import FILES, ROCM_SDK, torch_files

STACK_FILES = FILES.with_name("stack_files")
TRITON_COMMIT = "abcdef12" * 5
CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.21)
project(torch CXX)
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ENV{ROCM_PATH}/lib")
include_directories(third_party/fmt third_party/fmt/deps/inner)
add_library(c10 SHARED c10.cpp)
add_executable(torch_shm_manager manager.cpp)
# device
install(TARGETS c10 torch_hip torch_shm_manager)
"""
# As ROCm's FindHIP does it: hipcc is a cached path, and runs in a command of its own.
DEVICE_BY_HAND = """\
find_program(HIP_HIPCC_EXECUTABLE hipcc)
list(TRANSFORM TARGETS PREPEND --offload-arch=)
add_custom_command(OUTPUT kernel.o COMMAND
  ${HIP_HIPCC_EXECUTABLE} ${TARGETS} -fPIC -c ${CMAKE_SOURCE_DIR}/aten/kernel.hip -o kernel.o)
add_library(torch_hip SHARED kernel.o)
set_target_properties(torch_hip PROPERTIES LINKER_LANGUAGE CXX)
"""
C10 = '// CUDA\n#include "number.h"\n#include "inner.h"\nextern "C" int c10_answer() { return FMT + INNER; }\n'
BUILD_AMD = """\
from pathlib import Path
for path in Path().glob("aten/*.cu"):
    path.with_suffix(".hip").write_text(path.read_text().replace("CUDA", "HIP"))
for path in (Path("c10.cpp"), Path("third_party/fmt/fmt.h")):
    path.write_text(path.read_text().replace("CUDA", "HIP"))
"""
VISION_SETUP = """\
import os
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

on_gpu = os.environ.get("FORCE_CUDA") == "1"
ops = CUDAExtension("torchvision._C", ["nms.cu"]) if on_gpu else CppExtension("torchvision._C", ["nms.cpp"])
setup(name="torchvision", version=os.environ["BUILD_VERSION"], packages=["torchvision"], install_requires=["torch"],
      ext_modules=[ops], cmdclass={"build_ext": BuildExtension})
"""
SDK_LIBRARY = """\
from pathlib import Path
def find_libraries(name):
    if name != "amdhip64":
        raise ModuleNotFoundError(name)
    return [Path(__file__).with_name("libamdhip64.so.7")]
def initialize_process(preload_shortnames):
    global preloaded
    preloaded = preload_shortnames
"""
FAKE_GPU = """\
import pathlib
try:
    from rocm_bootstrap import _platform
    _platform.KFD_TOPOLOGY = pathlib.Path(__file__).with_name("nodes")
except ImportError:
    pass
"""


def cmake_lists(device=DEVICE_BY_HAND):
    return CMAKE_LISTS.replace("# device\n", f"set(TARGETS $ENV{{PYTORCH_ROCM_ARCH}})\n{device}")


def add_submodule(parent, path, url, at):
    git(parent, "config", "--file", ".gitmodules", f"submodule.{path}.path", path)
    git(parent, "config", "--file", ".gitmodules", f"submodule.{path}.url", url)
    (parent / path).mkdir(parents=True, exist_ok=True)
    git(parent, "update-index", "--add", "--cacheinfo", f"160000,{at},{path}")
    return commit(parent, {}, f"Add {path}")


class Stack:
    """Turns the world's PyTorch origin into one that builds, and takes every torch off its index."""

    def __init__(self, world):
        self.world, root = world, world.root
        self.vision, self.fmt, self.inner = root / "vision", root / "fmt", root / "inner"
        inner = commit(self.inner, {"inner.h": "#define INNER 2\n"})
        commit(self.inner, {"inner.h": "#error the branch has moved on\n"})
        commit(self.fmt, {"fmt.h": "// for CUDA\n", "number.h": "#define FMT 40\n"})
        fmt = add_submodule(self.fmt, "deps/inner", "../inner", inner)
        shipped = {name: text for name, text in torch_files("0").items() if "/include/" in name or "/utils/" in name}
        files = {
            **shipped,
            "torch/__init__.py": (STACK_FILES / "torch_init.py").read_text(),
            "setup.py": (STACK_FILES / "torch_setup.py").read_text(),
            "version.txt": "2.9.1\n",
            ".gitignore": "*.hip\n",
            "CMakeLists.txt": cmake_lists(),
            "c10.cpp": C10,
            "manager.cpp": "int main() {}\n",
            "aten/kernel.cu": '// CUDA\nextern "C" int kernel() { return 7; }\n',
            "tools/amd_build/build_amd.py": BUILD_AMD,
            "pytest.ini": "",
            **{f"test/test_{name}.py": "" for name in ("torch", "unary_ufuncs", "binary_ufuncs", "autograd")},
            "test/test_nn.py": "import os, torch\ndef test_rocm(): assert os.environ['PYTORCH_TEST_WITH_ROCM']\n",
            ".ci/docker/ci_commit_pins/triton.txt": f"{TRITON_COMMIT}\n",
            ".ci/docker/triton_version.txt": "3.5.1\n",
        }
        commit(world.pytorch, files)
        add_submodule(world.pytorch, "third_party/fmt", self.fmt.as_uri(), fmt)
        nms = "#include <ATen/ATen.h>\nint nms() { return c10_answer(); }\n"
        self.push(
            "torchvision",
            self.vision,
            {
                "setup.py": VISION_SETUP,
                "pytest.ini": "",
                "test/test_transforms.py": "",
                "version.txt": "0.24.0",
                "torchvision/__init__.py": "",
                "nms.cu": nms,
                "nms.cpp": nms,
            },
        )

        for wheel in (world.index.folder / "torch").iterdir():
            wheel.unlink()
        requires = ["rocm-sdk-core==7.2.4", "rocm-sdk-devel==7.2.4; extra == 'devel'"]
        sdk = {"rocm_sdk/__main__.py": ROCM_SDK, "rocm_sdk/__init__.py": SDK_LIBRARY}
        world.index.add("rocm", "7.2.4", sdk, requires, ["libraries", "devel"])
        world.index.add("triton", "3.5.1+rocm7.2.4")
        world.index.add("pytest", "8.0", requires=["build-tools"])  # which leads to the test environment's own
        contents = ["torch/version.py", "torch/lib/libc10.so"]
        world.configure("projects.pytorch", requires=[], contents=contents)
        world.configure("projects.torchvision", requires=[], required_libraries=[], origin=self.vision.as_uri())
        for project in ("pytorch", "torchvision"):
            world.configure(f"projects.{project}.smoke", test_requires=[])

    def push(self, project, origin, files):
        """A new commit of a project, which PyTorch then pins."""
        pinned = commit(origin, files)
        rows = (self.world.pytorch / "related_commits").read_text().splitlines()
        rows = [row for row in rows if f"|{project}|" not in row]
        rows.append(f"ubuntu|pytorch|{project}|master|{pinned}|{origin.as_uri()}")
        commit(self.world.pytorch, {"related_commits": "\n".join(rows)}, f"Pin {project}")
        return pinned

    def plug_in_gpu(self):
        """From now on apex-wheels sees a gfx942 in the kernel's topology."""
        folder = self.world.root / "gpu"
        properties = "simd_count 1216\ngfx_target_version 90402\n"
        write_files(folder, {"sitecustomize.py": FAKE_GPU, "nodes/1/properties": properties})
        self.world.env["PYTHONPATH"] += f":{folder}"

    def result(self, project, work=".work"):
        return self.world.result(CELL, work) / ("" if project == "apex" else project)

    def manifest(self, project, work=".work"):
        return json.loads((self.result(project, work) / "manifest.json").read_text())

    def wheel(self, project):
        (wheel,) = self.result(project).glob("*.whl")
        return wheel

    @property
    def tree(self):
        return self.world.home / ".work" / "src" / "pytorch-release2.9"
