"""What every build shares of the launcher: its plan, its scripts, and the environment that leads to it."""

import json
import os
import platform
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.compile.cache import CompilerCache
from apex_wheels.compile.outside import installed_folders
from apex_wheels.compile.standalone import files, traces
from apex_wheels.compile.standalone.formats import CompilerPlan, LauncherPlan
from apex_wheels.plan.inputs import EPOCH
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.system import process
from apex_wheels.system.environments import shared_environment
from apex_wheels.system.scripts import write_script
from apex_wheels.system.workspace import fingerprint, sha256_of
from apex_wheels.toolchains.host import HostCompiler

STANDALONE = Path(__file__).with_name("standalone")
START = STANDALONE / "start.py"
PYTHON_CONFIG = "python-config"
# These decide what a cached object holds, or when it serves, in ways that its command line does not show.
_UNSEEN_BY_CACHE = ("cached.py", "miss.py", "passes.py", "precompile.py", "search_path.py", "tracer.c", "traces.py")
_PRELOADED = {traces.LIBRARY: STANDALONE / "tracer.c", "children.so": Path(__file__).with_name("children.c")}
_KEPT_VARIABLES = ("HOME", "USER", "LD_LIBRARY_PATH")
# The cache takes this for the compiler. sccache hashes it, so it holds no path. It hashes the preprocessed text too,
# where `__FILE__` in a header of the SDK would name this build's folder if the prefix maps were left out.
_STAND_IN = f"""\
#!/bin/sh
set -f
export SOURCE_DATE_EPOCH={EPOCH}  # sccache drops it
case " $* " in
  *" -E "*) echo preprocessed >> "$APEX_WHEELS_EVENTS"; set -- "$@" $APEX_WHEELS_PREPROCESSING ;;
  *" -c "*) echo compiled >> "$APEX_WHEELS_EVENTS"; exec "$APEX_WHEELS_MISS" "$@" ;;
esac
exec "$APEX_WHEELS_COMPILER" "$@"
"""


@dataclass(frozen=True)
class Launcher:
    job: Job
    tools: Tools
    scratch: Path  # holds the tree
    cache: CompilerCache
    jobs: int
    identities: Mapping[str, str]  # of the "host" and the "device" compiler

    @property
    def device_program(self) -> Path:
        return self.scratch / "sdk" / "bin" / self.job.toolchain.compiler_name

    def plan(self, host: CompilerPlan, device: CompilerPlan) -> LauncherPlan:
        cache = self.job.workspace.cache
        # The builds that share these cores queue for them here.
        queues = cache / "jobs" / fingerprint(socket.gethostname(), sorted(os.sched_getaffinity(0)))
        return {
            "compilers": {"host": host, "device": device},
            "scratch": str(self.scratch),
            "installed": installed_folders(cache),
            "own_code": fingerprint([sha256_of(STANDALONE / name) for name in _UNSEEN_BY_CACHE]),
            "objcopy": self.tools.host.objcopy,
            "cpu_flags": list(self.job.cpu_flags),
            "jobs": self.jobs,
            "slots": str(queues / "slots"),
            "turns": str(queues / "turns"),
        }

    def install(self, plan: LauncherPlan) -> dict[str, str]:
        """Lay the launcher out beside the tree. Returns what every build gets in place of the user's variables."""
        host, scratch = self.tools.host, self.scratch
        self.job.toolchain.link_sdk(self.tools.sdk.home, scratch / "sdk")
        if host.pinned_folder:
            (scratch / "host").symlink_to(host.pinned_folder)
            _link_python_config(self.tools.python.include, scratch / PYTHON_CONFIG)
        for name in ("tmp", files.RUNNING):
            (scratch / name).mkdir()
        for name, source in _PRELOADED.items():
            library = _compiled_library(source, name, host, self.job.workspace.cache)
            shutil.copyfile(library, scratch / name)  # LD_PRELOAD cannot hold a path with a space
        (scratch / traces.BUILD_TRACE).touch()
        (scratch / files.LAUNCHER_PLAN).write_text(json.dumps(plan), encoding="utf-8")
        return self._variables()

    def _variables(self) -> dict[str, str]:
        job, scratch = self.job, self.scratch
        return {
            **{name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ},
            **self.tools.variables(scratch / "sdk"),
            **self.cache.variables,
            **job.toolchain.target_variables(job.family.targets),
            **traces.environment(str(scratch)),
            "LD_PRELOAD": ":".join(str(scratch / name) for name in _PRELOADED),
            "APEX_WHEELS_MISS": str(self.entry("miss", "miss")),
            "MAX_JOBS": str(self.jobs),
            "TMPDIR": str(scratch / "tmp"),
            "LC_ALL": "C.UTF-8",
            "SOURCE_DATE_EPOCH": EPOCH,
            "GIT_CONFIG_GLOBAL": os.devnull,
            "PYTHONUTF8": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "TORCH_NO_COMPILER_WRAPPER": "1",
            "TORCH_EXTENSIONS_DIR": str(scratch / "tmp"),  # a setup.py may compile and load a probe
        }

    def configured_flags(self, role: str) -> list[str]:
        """The flags that the recipe and the settings add to each file of this role."""
        recipe, build = self.job.recipe, self.job.lock.build
        if role == "device":
            return [*recipe.device_flags, *build.device_flags]
        debug = ["-g"] if build.debug_info else []
        return [*debug, *recipe.host_flags, *build.host_flags]

    def python_config_flags(self, scratch: str) -> list[str]:
        return [f"-I{scratch}/{PYTHON_CONFIG}"] if self.tools.host.pinned_folder else []

    def entry(self, name: str, module: str, *arguments: str | Path) -> Path:
        """Write a program that runs a module of standalone/ with the plan, these arguments and its own."""
        words = [sys.executable, "-S", "-E", START, module, self.scratch / files.LAUNCHER_PLAN, *arguments]
        command = shlex.join(map(str, words))
        return write_script(self.scratch / "bin" / name, f'#!/bin/sh\nunset {traces.VARIABLE}\nexec {command} "$@"\n')

    def stand_in(self, name: str) -> str:
        """Write the program that the cache takes for the compiler."""
        return str(write_script(self.scratch / "step" / name, _STAND_IN))


def _link_python_config(include: Path, folder: Path) -> None:
    """Debian keeps part of Python's headers among the system's, where the pinned compiler does not look."""
    for header in include.parent.glob(f"*-linux-*/{include.name}/pyconfig.h"):
        link = folder / header.parent.relative_to(include.parent)
        link.parent.mkdir(parents=True)
        link.symlink_to(header.parent)


def _compiled_library(source: Path, name: str, host: HostCompiler, cache: Path) -> Path:
    def compile_into(folder: Path) -> Path:
        folder.mkdir()
        flags = ["-shared", "-fPIC", "-O1", "-w", "-Wl,--as-needed", *host.link_flags(str(host.pinned_folder))]
        process.run([host.program, *flags, "-xc", source, "-o", folder / name, "-ldl"])
        return folder / name

    # A cache may be shared by machines with different glibcs.
    key = fingerprint(host.identity, sha256_of(source), platform.libc_ver())
    return shared_environment(cache / "compilers" / key, compile_into)
