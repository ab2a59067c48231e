"""The part of the cache that holds torch's headers, and what was precompiled from them."""

import contextlib
import shutil
import time
from pathlib import Path

from apex_wheels.compile.standalone.precompile import LAST_USED
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.system.environments import shared_environment


def link_torch(job: Job, tools: Tools, scratch: Path) -> Path:
    """Make torch appear in the scratch folder. Returns the folder for precompiled headers.

    Each Python has its own copy of the same headers, but a precompiled header fits only the very files that it was
    made from. So all read one copy.
    """

    def copy(folder: Path) -> Path:
        return Path(shutil.copytree(tools.torch.folder / "include", folder / "include", copy_function=shutil.copyfile))

    include = shared_environment(job.workspace.cache / "precompiled" / tools.torch_headers, copy)
    (scratch / "torch").mkdir()
    for entry in tools.torch.folder.iterdir():
        (scratch / "torch" / entry.name).symlink_to(include if entry.name == include.name else entry)
    if not scratch.is_relative_to(job.workspace.cache):  # compilers cannot work under the cache's path
        return scratch / "twins"
    twins = include.with_name("twins")
    for mark in twins.glob(f"*/{LAST_USED}"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - mark.stat().st_mtime > job.config.cache.keep_days * 86400:
                shutil.rmtree(mark.parent)
    return twins
