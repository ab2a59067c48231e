"""SDKs and projects that differ from the usual."""

from types import SimpleNamespace

import pytest

from apex_wheels.toolchains.cuda import Cuda
from apex_wheels.toolchains.rocm import Rocm
from tests.support.world import write_files
from tests.support.world_index import sdk_files

HIP_VERSION_H = "#define HIP_VERSION_MAJOR 7\n#define HIP_VERSION_MINOR 2\n#define HIP_VERSION_PATCH 53211\n"
# As ROCm/apex's setup.py does, whatever the SDK.
ASKS_HIPCC = """\
import os, subprocess
assert b"HIP version: 7.2.53211" in subprocess.check_output([os.environ["ROCM_HOME"] + "/bin/hipcc", "--version"])
"""


def sdk_without_hipcc(prefix):
    files = sdk_files(prefix=prefix)
    clang = files.pop(f"{prefix}bin/hipcc").replace("exec", '[ "$1" = --version ] && exec echo clang version 22\nexec')
    return files | {f"{prefix}bin/amdclang++": clang, f"{prefix}include/hip/hip_version.h": HIP_VERSION_H}


@pytest.mark.slow
def test_an_sdk_with_only_amdclang_builds(world):
    world.index.add("rocm-sdk-devel", "7.2.4", sdk_without_hipcc("_rocm_sdk_devel/"))
    world.push({"setup.py": ASKS_HIPCC + (world.apex / "setup.py").read_text()})
    world.run("build", env={"APEX_WHEELS_CACHE": world.root / "cache", "UV_CACHE_DIR": world.root / "uv"})
    assert world.manifest()["versions"]["compiler"] == "HIP 7.2.53211, clang version 22"


def test_such_an_sdk_is_found_through_path(tmp_path, monkeypatch):
    write_files(tmp_path, {"rocm/lib/llvm/bin/amdclang++": "#!/bin/sh\n", "rocm/include/hip/hip_runtime.h": ""})
    monkeypatch.setenv("PATH", str(tmp_path / "rocm/lib/llvm/bin"))
    monkeypatch.setattr(Rocm, "home_variables", ())
    assert Rocm().installed_home(SimpleNamespace(installed=lambda name: None)) == tmp_path / "rocm"


def test_a_setup_py_that_refuses_another_minor_version_of_nvcc_is_explained():
    output = "RuntimeError: Cuda extensions are being compiled with a version of Cuda that does not match the version"
    sdk, torch = SimpleNamespace(compiler="/cuda/bin/nvcc", version="12.4"), SimpleNamespace(cuda="12.8")
    error = Cuda().explain_failure(output, sdk, torch)
    assert "built with CUDA 12.8, and /cuda/bin/nvcc is of CUDA 12.4" in error.cause
    assert "CUDA_HOME to a CUDA 12.8 toolkit" in error.hint
    assert Cuda().explain_failure("a.cu(1): error: anything else", sdk, torch) is None
