"""Choosing the host compiler: the one that the lock pins, or this machine's own."""

import logging
import os
import platform
import shutil
from pathlib import Path

from apex_wheels.plan.job import Job
from apex_wheels.system import conda, process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.workspace import fingerprint, sha256_of
from apex_wheels.toolchains import pinned
from apex_wheels.toolchains.host import HostCompiler

logger = logging.getLogger(__name__)


def host_compiler(folder: Path | None, log: Path | None) -> HostCompiler:
    """The pinned compiler in `folder`, or without one the machine's own."""
    program = pinned.program(folder, "g++") if folder else find_host_compiler()
    description = process.run([program, "--version"], log=log).stdout.partition("\n")[0]
    identity = folder.name if folder else fingerprint(description, sha256_of(program))
    return HostCompiler(program, description, identity, folder)


def find_host_compiler() -> Path:
    """This machine's own. CXX may be `ccache g++`, or a ccache link may lead PATH; caching is our own business."""
    name = (os.environ.get("CXX", "").split() or ["g++"])[-1]
    for folder in os.get_exec_path():
        found = shutil.which(name, path=folder)
        if found and not Path(found).resolve().name.endswith("ccache"):
            return Path(found).absolute()
    raise StageFailed(f"The C++ compiler {name} was not found.", "Install g++, or set CXX to one program.")


def pinned_folder(job: Job, sdk_home: Path) -> Path | None:
    """None where the machine's compiler is wanted, or is the only one that can work."""
    packages = job.lock.host_compiler
    if not packages or job.recipe.host_libraries:  # the pinned compiler sees none of this machine's libraries
        return None
    if os.environ.get("CXX", "").strip():
        reason = "CXX is set"
    elif platform.machine() != conda.MACHINE:
        reason = f"the pinned one is for {conda.MACHINE}, and this machine is {platform.machine()}"
    elif (sdk_home / "include" / "stdio.h").exists():
        reason = f"the headers of {job.toolchain.title} lie among the system's, in {sdk_home / 'include'}"
    else:
        return pinned.provide(packages, job.config.compiler.conda_channel, job.workspace.cache)
    logger.info("%s: using this machine's host compiler, because %s", job.title, reason)
    return None
