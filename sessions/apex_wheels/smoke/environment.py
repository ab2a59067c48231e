"""The environment that a wheel is tested in: the GPU, and little else of this machine."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from apex_wheels.records.manifest import Manifest

# What selects a GPU or finds its driver. Credentials and PYTHONPATH stay behind.
_KEPT = ("LD_LIBRARY_PATH", "LANG", "LC_ALL", "USER", "LOGNAME", "CUDA_DEVICE_ORDER", "GPU_DEVICE_ORDINAL")
_KEPT_PREFIXES = ("HSA_", "ROCR_", "AMD_LOG_", "NVIDIA_", "NCCL_", "RCCL_")
_KEPT_SUFFIX = "_VISIBLE_DEVICES"
# torch and the op builders call these while they are imported.
_UTILITIES = ("sh", "bash", "cat", "env", "grep", "lscpu", "uname", "which")


def jit_cache(scratch: Path) -> Path:
    return scratch / "jit-cache"


def probe_environment(
    manifest: Manifest, python: Path, scratch: Path, toolchain_env: Mapping[str, str]
) -> dict[str, str]:
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or name.startswith(_KEPT_PREFIXES) or name.endswith(_KEPT_SUFFIX)
    }
    if manifest.jit_only:
        env |= {name: value for name, value in toolchain_env.items() if not name.startswith("PYTHON")}
        env["PATH"] = os.pathsep.join([str(python.parent), env.get("PATH") or os.environ.get("PATH", os.defpath)])
    else:
        env |= _without_compilers(scratch)
    folders = {
        "HOME": scratch / "home",
        "TMPDIR": scratch / "tmp",
        "TORCH_EXTENSIONS_DIR": jit_cache(scratch),
        "TORCHINDUCTOR_CACHE_DIR": scratch / "inductor",
    }
    for name, folder in folders.items():
        folder.mkdir()
        env[name] = str(folder)
    # The references are small. A thread per core would only spin, on a busy machine or under a container's CPU quota.
    env["OMP_NUM_THREADS"] = "2"
    return env | {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONUTF8": "1"}


def with_compilers(env: Mapping[str, str], python: Path) -> dict[str, str]:
    """Listed test files may compile, as PyTorch's do. The checks of a prebuilt wheel must not."""
    kept = {name: value for name, value in env.items() if name not in ("CC", "CXX")}
    return kept | {"PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()])}


def only_gpu(env: Mapping[str, str], index: int) -> dict[str, str]:
    """Test files take the first GPU, so let that be the one of the cell's family."""
    if not index:
        return {}
    visible = env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES")
    chosen = visible.split(",")[index] if visible else str(index)
    return {"HIP_VISIBLE_DEVICES": chosen, "CUDA_VISIBLE_DEVICES": chosen}


def _without_compilers(scratch: Path) -> dict[str, str]:
    programs = scratch / "bin"
    programs.mkdir()
    for name in _UTILITIES:
        if found := shutil.which(name, path=os.defpath):
            (programs / name).symlink_to(found)
    absent = str(programs / "no-compiler-in-the-smoke-test")
    return {"PATH": str(programs), "CC": absent, "CXX": absent}
