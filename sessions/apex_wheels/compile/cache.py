"""The compiler cache: a pinned ccache, unless the settings ask for another. No wheel's bytes depend on it."""

import contextlib
import itertools
import logging
import os
import platform
import shutil
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from apex_wheels.records.settings import Compiler
from apex_wheels.system import conda, process
from apex_wheels.system.errors import StageFailed, UpstreamError, UsageError
from apex_wheels.system.model import read_toml

logger = logging.getLogger(__name__)
PINS = Path(__file__).with_name("ccache.toml")
_SERVER_START_SECONDS = 30


@dataclass(frozen=True)
class CompilerCache:
    name: str | None = None
    program: str | None = None
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def command(self) -> list[str]:
        """The words that go ahead of a compiler's command."""
        return [self.program] if self.program else []

    @property
    def takes_header_lists(self) -> bool:
        """Whether it takes the compiler's list of headers, and so need not preprocess a file before compiling it."""
        return self.name == "ccache" and "CCACHE_DISABLE" not in self.variables


def choose_cache(settings: Compiler, folder: Path) -> CompilerCache:
    """`folder` is this tool's cache, into which the pinned ccache is downloaded."""
    if settings.cache == "none":
        return CompilerCache()
    if settings.cache == "sccache":
        name, program = "sccache", _installed("sccache")
    elif settings.cache == "ccache":
        name, program = "ccache", _installed("ccache") or _pinned_ccache(settings, folder)
    else:
        name, program = "ccache", _pinned_ccache(settings, folder) or _installed("ccache")
    if settings.remote_cache and not (name == "ccache" and program):
        raise UsageError("compiler.remote_cache needs ccache.", "Install it, or use sccache's own SCCACHE_* variables.")
    if program is None and settings.cache != "auto":
        raise UsageError(f"compiler.cache is {settings.cache}, which is not on PATH.", "Install it.")
    return CompilerCache(name, program) if program else CompilerCache()


def _installed(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]))


def _pinned_ccache(settings: Compiler, folder: Path) -> str | None:
    """None where it cannot be had, which costs only time. A download with other bytes is an error."""
    if platform.machine() != conda.MACHINE:
        return None
    try:
        return str(conda.provide("ccache", read_toml(PINS), settings.conda_channel, folder) / "bin" / "ccache")
    except UpstreamError as error:
        logger.info("The pinned ccache is out of reach. %s %s", error.cause, error.hint)
        return None


@contextlib.contextmanager
def open_cache(settings: Compiler, folder: Path) -> Iterator[CompilerCache]:
    chosen = choose_cache(settings, folder)
    if chosen.program is None:
        yield chosen
    elif chosen.name == "ccache":
        # Paths below the base folder are made relative, so the SDK's headers match between machines.
        variables = {"CCACHE_DIR": str(folder / "ccache"), **_inherited("CCACHE_"), "CCACHE_BASEDIR": str(folder)}
        sloppiness = "include_file_ctime,include_file_mtime,time_macros"  # every build has the same date and time
        variables |= {"CCACHE_NOHASHDIR": "1", "CCACHE_SLOPPINESS": sloppiness}
        if settings.remote_cache:
            variables["CCACHE_REMOTE_STORAGE"] = settings.remote_cache
        yield CompilerCache(chosen.name, chosen.program, variables)
    else:
        with _server.in_use(chosen.program, folder) as variables:
            yield CompilerCache(chosen.name, chosen.program, variables)


def _inherited(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(prefix)}


class _SccacheServer:
    """sccache compiles in a server. This run has its own, as a child, so that Ctrl-C ends its compilers too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._running = contextlib.ExitStack()
        self._variables: dict[str, str] = {}

    @contextlib.contextmanager
    def in_use(self, program: str, cache: Path) -> Iterator[dict[str, str]]:
        with self._lock:
            if not self._users:
                self._variables = self._running.enter_context(_serve(program, cache))
            self._users += 1
        try:
            yield self._variables
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._running.close()


@contextlib.contextmanager
def _serve(program: str, cache: Path) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(prefix="sccache-") as name, _free_store(cache / "sccache") as store:
        socket = Path(name, "socket")
        variables = {"SCCACHE_DIR": str(store), "SCCACHE_BASEDIRS": str(cache), "SCCACHE_SERVER_UDS": str(socket)}
        variables |= {"SCCACHE_IDLE_TIMEOUT": "0", "SCCACHE_DIRECT": "false"}
        env = {**os.environ, **variables}
        ended: list[process.Finished] = []

        def serve() -> None:
            with contextlib.suppress(process.Interrupted):
                foreground = {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1"}
                ended.append(process.run([program], env=env | foreground, check=False))

        server = threading.Thread(target=serve, daemon=True)
        server.start()
        deadline = time.monotonic() + _SERVER_START_SECONDS
        while not socket.exists():
            if not server.is_alive() or time.monotonic() > deadline:
                why = ended[0].tail() if ended else "no answer"
                raise StageFailed(f"sccache did not start: {why}", 'Check SCCACHE_*, or set compiler.cache = "none".')
            time.sleep(0.01)
        try:
            yield variables
        finally:
            process.run([program, "--stop-server"], env=env, check=False)
            server.join()


@contextlib.contextmanager
def _free_store(folder: Path) -> Iterator[Path]:
    """Two sccache servers must not share a store, so a second run at the same time gets the next one."""
    for number in itertools.count():
        lock = filelock.FileLock(folder / f"{number}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            continue
        try:
            yield folder / str(number)
        finally:
            lock.release()
        return


_server = _SccacheServer()
