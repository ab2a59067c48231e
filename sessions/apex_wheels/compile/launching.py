"""What every build shares of the launcher: its settings, its scripts, and the environment that leads to it."""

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
from apex_wheels.compile.standalone import traces
from apex_wheels.compile.standalone.launcher import RUNNING
from apex_wheels.plan.inputs import EPOCH
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.system import process
from apex_wheels.system.environments import shared_environment
from apex_wheels.system.scripts import write_script
from apex_wheels.system.workspace import fingerprint, sha256_of

STANDALONE = Path(__file__).with_name("standalone")
PYTHON_CONFIG = "python-config"
# These decide what a cached object holds, or when it serves, in ways that its command line does not show.
_UNSEEN_BY_CACHE = ("cached.py", "miss.py", "passes.py", "precompile.py", "search_path.py", "tracer.c", "traces.py")
_PRELOADED = {traces.LIBRARY: STANDALONE / "tracer.c", "children.so": Path(__file__).with_name("children.c")}
_KEPT_VARIABLES = ("HOME", "USER", "LD_LIBRARY_PATH")
# The cache takes this for the compiler. sccache hashes it, so it holds no path. It hashes the preprocessed text too,
# where `__FILE__` in a header of the SDK would name this build's folder if the prefix maps were left out.
_STEP = f"""\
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

    def install(self, **settings: object) -> dict[str, str]:
        """Lay the launcher out beside the tree. Returns what every build gets in place of the user's variables."""
        job, scratch = self.job, self.scratch
        job.toolchain.link_sdk(self.tools.sdk.home, scratch / "sdk")
        if self.tools.host.pinned_folder:
            (scratch / "host").symlink_to(self.tools.host.pinned_folder)
            # Debian keeps part of Python's headers among the system's, where the pinned compiler does not look.
            include = self.tools.python.include
            for header in include.parent.glob(f"*-linux-*/{include.name}/pyconfig.h"):
                link = scratch / PYTHON_CONFIG / header.parent.relative_to(include.parent)
                link.parent.mkdir(parents=True)
                link.symlink_to(header.parent)
        for name in ("tmp", RUNNING):
            (scratch / name).mkdir()
        for name, source in _PRELOADED.items():
            shutil.copyfile(self._compiled(source, name), scratch / name)  # LD_PRELOAD cannot hold a path with a space
        (scratch / traces.BUILD_TRACE).touch()
        # Where the builds on these cores queue for them.
        machine = job.workspace.cache / "jobs" / fingerprint(socket.gethostname(), sorted(os.sched_getaffinity(0)))
        settings |= {
            "scratch": str(scratch),
            "installed": installed_folders(job.workspace.cache),
            "own_code": fingerprint([sha256_of(STANDALONE / name) for name in _UNSEEN_BY_CACHE]),
            "objcopy": self.tools.host.objcopy,
            "cpu_flags": allowed_cpu_flags(job),
            "jobs": self.jobs,
            "slots": str(machine / "slots"),
            "turns": str(machine / "turns"),
        }
        (scratch / "launcher.json").write_text(json.dumps(settings), encoding="utf-8")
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

    def python_config_flags(self, scratch: str) -> list[str]:
        return [f"-I{scratch}/{PYTHON_CONFIG}"] if self.tools.host.pinned_folder else []

    def entry(self, name: str, *first: str | Path) -> Path:
        """A program that stands in for a compiler."""
        launcher = (sys.executable, "-S", "-E", STANDALONE / "launcher.py", self.scratch / "launcher.json")
        command = shlex.join(map(str, [*launcher, *first]))
        return write_script(self.scratch / "bin" / name, f'#!/bin/sh\nunset {traces.VARIABLE}\nexec {command} "$@"\n')

    def step(self, name: str) -> str:
        return str(write_script(self.scratch / "step" / name, _STEP))

    def _compiled(self, source: Path, name: str) -> Path:
        host = self.tools.host

        def compile_into(folder: Path) -> Path:
            folder.mkdir()
            flags = ["-shared", "-fPIC", "-O1", "-w", "-Wl,--as-needed", *host.link_flags(str(host.pinned_folder))]
            process.run([host.program, *flags, "-xc", source, "-o", folder / name, "-ldl"])
            return folder / name

        # A cache may be shared by machines with different glibcs.
        key = fingerprint(host.identity, sha256_of(source), platform.libc_ver())
        return shared_environment(self.job.workspace.cache / "compilers" / key, compile_into)


def allowed_cpu_flags(job: Job) -> tuple[str, ...]:
    return ("*",) if job.project.chooses_code_by_cpu else job.recipe.cpu_flags
