"""The compiler for code that runs on the CPU: the one that the lock pins, or this machine's own."""

import logging
import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.compile import conda, pinned
from apex_wheels.plan.job import Job
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.workspace import fingerprint, sha256_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HostCompiler:
    program: Path
    description: str
    identity: str  # changes whenever its output may
    pinned_folder: Path | None = None

    @property
    def is_gcc(self) -> bool:
        return "clang" not in self.description

    @property
    def c_compiler(self) -> Path | None:
        """The one that belongs to it: gcc-13 for g++-13."""
        name = self.program.name.replace("clang++", "clang").replace("g++", "gcc").replace("c++", "cc")
        sibling = self.program.with_name(name)
        return sibling if sibling != self.program and sibling.is_file() else None

    @property
    def objcopy(self) -> str:
        return str(pinned.program(self.pinned_folder, "objcopy")) if self.pinned_folder else "objcopy"

    def platform_tag(self, earned: str) -> str:
        """Pinned, every wheel gets the same tag, even one that happens to need only older functions."""
        glibc = re.fullmatch(r"manylinux_2_(\d+)_(\w+)", earned)
        if not (self.pinned_folder and glibc):
            return earned
        return f"manylinux_2_{max(int(glibc[1]), pinned.GLIBC_MINOR)}_{glibc[2]}"

    def flags_for_clang(self, link: str) -> list[str]:
        """What makes a GPU compiler read the pinned headers and not this machine's. `link` leads to their folder."""
        if not (folder := self.pinned_folder):
            return []
        places = {"--sysroot": pinned.sysroot(folder), "--gcc-install-dir": pinned.gcc_folder(folder)}
        return [f"{flag}={link}/{path.relative_to(folder)}" for flag, path in places.items()]

    def link_flags(self, link: str) -> list[str]:
        """These go first, since setuptools adds Python's own folder, which may hold this machine's libc."""
        if not (folder := self.pinned_folder):
            return []
        places = (pinned.gcc_folder(folder), pinned.sysroot(folder) / "usr" / "lib64")
        return [f"-L{link}/{path.relative_to(folder)}" for path in places]


def host_compiler(job: Job, sdk_home: Path, log: Path | None) -> HostCompiler:
    folder = _pinned_folder(job, sdk_home)
    program = pinned.program(folder, "g++") if folder else find_host_compiler()
    description = process.run([program, "--version"], log=log).stdout.partition("\n")[0]
    identity = folder.name if folder else fingerprint(description, sha256_of(program))
    return HostCompiler(program, description, identity, folder)


def find_host_compiler() -> Path:
    """This machine's own. CXX may be `ccache g++`, or a ccache link may lead PATH; caching is our own business."""
    name = (os.environ.get("CXX", "").split() or ["g++"])[-1]
    for folder in os.get_exec_path():
        if (found := shutil.which(name, path=folder)) and not Path(found).resolve().name.endswith("ccache"):
            return Path(found).absolute()
    raise StageFailed(f"The C++ compiler {name} was not found.", "Install g++, or set CXX to one program.")


def _pinned_folder(job: Job, sdk_home: Path) -> Path | None:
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
