"""The one place that starts programs: argument lists, streamed logs, and nothing left running."""

import atexit
import contextlib
import functools
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from apex_wheels.system.errors import DISK_HINT, StageFailed, naming
from apex_wheels.system.redaction import redact

Command = Sequence[str | Path]

_GRACE_SECONDS = 3.0
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded|Out of diskspace")
_sessions: set[int] = set()
_sessions_lock = threading.RLock()
_stopping = threading.Event()


@dataclass(frozen=True)
class Finished:
    returncode: int
    stdout: str
    stderr: str
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.returncode == 0 and not self.timed_out

    def tail(self, lines: int = 15) -> str:
        """The end of what the program said, for an error message."""
        said = (self.stderr.strip() or self.stdout.strip()).splitlines()[-lines:]
        return redact("\n".join(said)).encode(errors="replace").decode()


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP."""

    def __init__(self, signal_number: int = signal.SIGINT) -> None:
        self.exit_code = 128 + signal_number


def run(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    log: Path | None = None,
    timeout: float | None = None,
    idle_timeout: float | None = None,
    on_line: Callable[[str], None] | None = None,
    until: Callable[[], bool] = bool,
    terminal: bool = False,
    check: bool = True,
) -> Finished:
    """Run a program to its end. `env` replaces the environment; `idle_timeout` limits silence.

    It is ended early once `until` says so. With `terminal`, the program may ask the user questions.
    """
    arguments = [str(part) for part in command]
    check_interrupted()
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(contextlib.closing(_Output(log, on_line)))
        output.record(f"$ {shlex.join(arguments)}\n")
        child = stack.enter_context(_started(arguments, cwd, env, terminal))
        readers = [output.follow(child.stdout, output.stdout), output.follow(child.stderr, output.stderr)]
        try:
            timed_out = _wait(child, output, timeout, idle_timeout, until)
        finally:
            _end_sessions({child.pid})
            child.terminate()  # one that has the terminal is in our own session
            child.wait()
            for reader in readers:
                reader.join(_GRACE_SECONDS)
    check_interrupted()
    result = Finished(child.returncode, "".join(output.stdout), "".join(output.stderr), timed_out)
    if not result.ok:
        _raise_if_disk_is_full(result, [cwd, log, *(part for part in command[1:] if isinstance(part, Path))])
    if check and not result.ok:
        ending = "timed out" if timed_out else f"exited with {result.returncode}"
        raise StageFailed(f"`{shlex.join(arguments)[:300]}` {ending}:\n{result.tail()}", f"Log: {log}" if log else "")
    return result


def hand_over(command: Sequence[str], env: Mapping[str, str]) -> tuple[int, int]:
    """Run a person's own program on our standard streams, and let it decide what a signal means.

    Returns its exit code as a shell gives it, and the last signal that we were sent meanwhile, or 0.
    """
    check_interrupted()
    heard = [0]

    def pass_on(signal_number: int, _frame: object) -> None:
        heard.append(signal_number)
        came_from_keyboard = signal_number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()
        if not came_from_keyboard:  # the terminal has sent that to the child too
            child.send_signal(signal_number)

    with subprocess.Popen(command, env=env) as child:
        wanted = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
        previous = {each: signal.signal(each, pass_on) for each in wanted if signal.getsignal(each) != signal.SIG_IGN}
        try:
            code = child.wait()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
    return (128 - code if code < 0 else code), heard[-1]


def _is_in_foreground() -> bool:
    """Whether Ctrl-C reaches our whole process group, wherever standard input comes from."""
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def clean_up(command: Sequence[str], env: Mapping[str, str]) -> None:
    """Run a short program even after Ctrl-C, when `run` starts nothing."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, timeout=60, check=False)


def end_work_in(folder: Path) -> None:
    """End what our programs have started there. A compiler cache's server goes on compiling for a client that died."""
    with _sessions_lock:
        members = _processes_in(_sessions)
    for pid in members:
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cwd").readlink().is_relative_to(folder.resolve()):
                os.kill(pid, signal.SIGTERM)


def has_terminal() -> bool:
    """Whether a person is there to answer: this process is in the foreground of a terminal."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _raise_if_disk_is_full(result: Finished, places: Sequence[Path | None]) -> None:
    """Whoever ran the program would blame its failure on something else, such as the network."""

    def free_bytes(place: Path) -> float:
        nearest = next(filter(os.path.exists, (place, *place.absolute().parents)))
        return shutil.disk_usage(nearest).free if os.access(nearest, os.W_OK) else math.inf

    fullest = min(filter(None, [*places, Path(tempfile.gettempdir())]), key=free_bytes)
    if _DISK_FULL.search(result.stderr + result.stdout) or (result.stderr and free_bytes(fullest) == 0):
        raise StageFailed(f"The disk that holds {fullest} is full:\n{result.tail(3)}", DISK_HINT)


def check_interrupted() -> None:
    """Let a worker thread learn that the run was told to stop."""
    if _stopping.is_set():
        raise Interrupted


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """Turn Ctrl-C, SIGTERM and SIGHUP into `Interrupted`, in the main thread and in every running `run`."""

    def stop(signal_number: int, _frame: object) -> None:
        if not _stopping.is_set():
            _stopping.set()
            raise Interrupted(signal_number)

    wanted = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup stays nohup
        wanted.append(signal.SIGHUP)
    previous = {number: signal.signal(number, stop) for number in wanted}
    try:
        yield
    finally:
        with _sessions_lock:
            _end_sessions(set(_sessions))
        _stopping.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Output:
    """Collects what a program prints, and copies it to the log."""

    def __init__(self, log: Path | None, on_line: Callable[[str], None] | None) -> None:
        self.stdout: list[str] = []
        self.stderr: list[str] = []
        self.last_heard = time.monotonic()
        self._log = log
        self._failure: OSError | None = None
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        self._sink = log.open("ab", buffering=0) if log else None
        self._on_line = on_line
        self._lock = threading.Lock()

    def record(self, line: str) -> None:
        """A log that cannot be written must not stop a reader, or the program would wait for it for ever."""
        with self._lock:
            try:
                if self._sink and not self._sink.closed:
                    self._sink.write(redact(line).encode(errors="replace"))
            except OSError as error:
                self._failure = error

    def close(self) -> None:
        if self._log and self._sink:
            with self._lock, naming(self._log):
                self._sink.close()
                if self._failure:
                    raise self._failure

    def follow(self, stream: IO[str] | None, lines: list[str]) -> threading.Thread:
        def read() -> None:
            assert stream is not None
            with stream:
                for line in stream:
                    self.last_heard = time.monotonic()
                    lines.append(line)
                    self.record(line)
                    if self._on_line:
                        self._on_line(line)

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        return reader


@contextlib.contextmanager
def _started(
    arguments: list[str], cwd: Path | None, env: Mapping[str, str] | None, terminal: bool
) -> Iterator[subprocess.Popen[str]]:
    with _sessions_lock:
        janitor = _janitor()
        try:
            child = subprocess.Popen(
                arguments,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="surrogateescape",
                start_new_session=not terminal,
            )
        except ValueError as error:  # a NUL, or a letter that the locale lacks
            raise StageFailed(f"Cannot give {arguments[0]} its arguments: {error}.") from error
        except OSError as error:
            raise StageFailed(f"Cannot start {arguments[0]}: {error}", "Install it, or put it on PATH.") from error
        _sessions.add(child.pid)
        _tell(janitor, child.pid)
    try:
        yield child
    finally:
        with _sessions_lock:
            _sessions.discard(child.pid)
            _tell(janitor, -child.pid)


def _wait(
    child: subprocess.Popen[str],
    output: _Output,
    timeout: float | None,
    idle_timeout: float | None,
    until: Callable[[], bool],
) -> bool:
    """Wait for the child; say whether a time limit ended the wait."""
    started = time.monotonic()
    waiter = threading.Thread(target=child.wait, daemon=True)  # Popen.wait(timeout) polls, which slows short commands
    waiter.start()
    while waiter.is_alive() and not until():
        waiter.join(0.1)
        check_interrupted()
        now = time.monotonic()
        if (timeout and now - started > timeout) or (idle_timeout and now - output.last_heard > idle_timeout):
            return child.returncode is None
    return False


def _processes_in(sessions: set[int]) -> list[int]:
    found = []
    for entry in os.scandir("/proc"):
        with contextlib.suppress(OSError, ValueError):
            if os.getsid(int(entry.name)) in sessions and b") Z " not in Path(entry.path, "stat").read_bytes():
                found.append(int(entry.name))
    return found


def _end_sessions(sessions: set[int]) -> None:
    """End whole sessions, not process groups: ninja gives each compiler a group of its own."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + _GRACE_SECONDS
        signalled: set[int] = set()
        while (members := _processes_in(sessions)) and time.monotonic() < deadline:
            # The leaders come first, or one that waits for a child would go on when that ends.
            for pid in sorted(set(members) - signalled, key=lambda pid: pid not in sessions):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal_number)
            signalled.update(members)
            time.sleep(0.02)
        if not members:
            return


@functools.cache
def _janitor() -> subprocess.Popen[bytes]:
    """A process that outlives `kill -9` of this one, and then ends the programs left behind."""
    janitor = subprocess.Popen(
        [sys.executable, "-S", "-m", __name__],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(_dismiss, janitor)
    return janitor


def _dismiss(janitor: subprocess.Popen[bytes]) -> None:
    assert janitor.stdin is not None
    with _sessions_lock:
        janitor.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a forked child may still hold the pipe
        janitor.wait(_GRACE_SECONDS)


def _tell(janitor: subprocess.Popen[bytes], session: int) -> None:
    """A positive number is a session that has started, and a negative one a session that has ended."""
    assert janitor.stdin is not None
    with contextlib.suppress(BrokenPipeError, ValueError):  # the latter: a daemon thread, after `_dismiss`
        os.write(janitor.stdin.fileno(), b"%d\n" % session)


def _sweep_after_parent() -> None:
    running: set[int] = set()
    for session in map(int, sys.stdin):
        if session > 0:
            running.add(session)
        else:
            running.discard(-session)
    _end_sessions(running)


if __name__ == "__main__":
    _sweep_after_parent()
