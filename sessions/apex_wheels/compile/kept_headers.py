"""The part of the cache that holds torch's headers, and what was precompiled from them."""

import contextlib
import shutil
import time
from pathlib import Path

from apex_wheels.compile.standalone.files import REPLICAS
from apex_wheels.compile.standalone.precompile import LAST_USED
from apex_wheels.plan.tools import Tools
from apex_wheels.system.environments import shared_environment


def link_torch(tools: Tools, scratch: Path, cache: Path, keep_days: float) -> Path:
    """Make torch appear in the scratch folder. Returns the folder for precompiled headers.

    Each Python has its own copy of the same headers, but a precompiled header fits only the very files that it was
    made from. So all read one copy.
    """

    def copy(folder: Path) -> Path:
        return Path(shutil.copytree(tools.torch.folder / "include", folder / "include", copy_function=shutil.copyfile))

    include = shared_environment(cache / "precompiled" / tools.torch_headers, copy)
    (scratch / "torch").mkdir()
    for entry in tools.torch.folder.iterdir():
        (scratch / "torch" / entry.name).symlink_to(include if entry.name == include.name else entry)
    if not scratch.is_relative_to(cache):  # compilers cannot work under the cache's path
        return scratch / REPLICAS
    replicas = include.with_name(REPLICAS)
    _remove_unused(replicas, keep_days)
    return replicas


def _remove_unused(replicas: Path, keep_days: float) -> None:
    for mark in replicas.glob(f"*/{LAST_USED}"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - mark.stat().st_mtime > keep_days * 86400:
                shutil.rmtree(mark.parent)
