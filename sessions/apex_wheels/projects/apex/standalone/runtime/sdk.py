"""Finding the ROCm SDK that can compile an op for this torch. `doctor` asks the same questions."""

import contextlib
import fcntl
import importlib.util
import io
import os
import re
import runpy
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

# torch's own headers include hipBLAS's, which pip's `_rocm_sdk_core` lacks though it has hipcc.
_NEEDED = ("bin/hipcc", "include/hip/hip_runtime.h", "include/hipblas/hipblas.h")


def suits(home: Path, hip_version: str) -> bool:
    """Whether this folder is a whole SDK, of the release of HIP that torch has."""
    header = home / "include" / "hip" / "hip_version.h"
    text = header.read_text(encoding="utf-8", errors="replace") if header.is_file() else ""
    release = re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) +(\d+)", text)
    return all((home / name).is_file() for name in _NEEDED) and release in ([], hip_version.split(".")[:2])


def find(hip_version: str) -> Path | None:
    """torch's own search accepts any folder, and does not know where pip puts the SDK's headers."""

    def candidates() -> Iterator[str | Path | None]:
        yield from (os.environ.get("ROCM_HOME"), os.environ.get("ROCM_PATH"))
        yield _from_pip()
        hipcc = shutil.which("hipcc")
        yield hipcc and Path(hipcc).resolve().parents[1]
        yield "/opt/rocm"

    return next((Path(home) for home in candidates() if home and suits(Path(home), hip_version)), None)


def is_at_hand(hip_version: str) -> bool:
    """Without unpacking pip's SDK, which takes minutes."""
    packed = importlib.util.find_spec("rocm_sdk_devel")
    can_unpack = packed and packed.origin and os.access(Path(packed.origin).parents[1], os.W_OK)
    return bool(can_unpack or find(hip_version))


def _from_pip() -> str | None:
    """What `python -m rocm_sdk path --root` prints. It unpacks the SDK the first time, and fails if it cannot."""
    if not importlib.util.find_spec("rocm_sdk"):
        return None
    printed = io.StringIO()
    with (
        _one_process_at_a_time(),
        mock.patch.object(sys, "argv", ["rocm-sdk", "path", "--root"]),
        contextlib.redirect_stdout(printed),
        contextlib.suppress(ImportError, OSError, SystemExit),
    ):
        runpy.run_module("rocm_sdk", run_name="__main__")
    return printed.getvalue().strip().rpartition("\n")[2]


@contextlib.contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """The ranks of a job start together, and the SDK unpacks itself without a lock.

    The lock is on a file of the SDK, which all ranks share on any machine. NFS locks only a file that is open for
    writing; whoever cannot open it so cannot unpack either.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            spec = importlib.util.find_spec("rocm_sdk.__main__")
            if spec and spec.origin:
                fcntl.flock(stack.enter_context(Path(spec.origin).open("r+b")), fcntl.LOCK_EX)
        yield
