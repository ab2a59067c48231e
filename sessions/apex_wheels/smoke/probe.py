"""Starts the standalone probe in a cell's Python, and collects what it reports."""

import json
import shutil
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from apex_wheels.records.smoke import SETUP, Check, Failure, Gpu, Timing
from apex_wheels.smoke.launcher import ProbeLauncher
from apex_wheels.system import process
from apex_wheels.system.redaction import redact
from apex_wheels.toolchains import toolchain_of

_PACKAGE = "smoke_probe"
_RESTARTS = 5  # after crashes that no limit excuses; the wheel has failed by then
_LIMITED_SHARE = 0.15  # of the whole test's time, for one check that a limit covers


@dataclass
class SmokeFindings:
    checks: list[Check] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    ops: dict[str, Literal["checked", "only loaded"]] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)
    too_large: int = 0
    torch: str | None = None
    gpu: Gpu | None = None
    device: int = 0
    not_tested: str = ""  # why this machine cannot judge the wheel
    failure: Failure | None = None  # of the run as a whole
    reason: str = ""

    def fail(self, failure: Failure, reason: str) -> None:
        """The first failure is the one to report, unless a launcher explains it."""
        if self.failure is None or failure == "launcher failed":
            self.failure, self.reason = failure, reason.strip()


@dataclass
class _Progress:
    """How far one process of the probe came."""

    latest: Check | None = None  # the check that it began last
    in_check: bool = False
    postponed: bool = False  # it left the checks that a limit covers for a later process
    finished: bool = False

    @property
    def place(self) -> str:
        if self.finished:
            return "while it shut down"
        if self.latest is None:
            return "before its first check"
        return f"{'in' if self.in_check else 'after'} {self.latest.title}"


class Probe:
    """`facts` are what every process is told. All processes add to `findings`, and the checks share one time limit."""

    def __init__(
        self,
        python: Path,
        scratch: Path,
        env: Mapping[str, str],
        log: Path,
        timeout: float,
        launcher: ProbeLauncher | None,
    ) -> None:
        self.findings = SmokeFindings()
        self.facts: dict[str, Any] = {}
        self.scratch = scratch
        self.python = python
        self.env = {**env, **launcher.variables(env["PATH"])} if launcher else env
        self.launcher = launcher
        self._log = log
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._events = scratch / "events.jsonl"
        self.copy_package(Path(__file__).with_name("standalone"), _PACKAGE)

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)

    def copy_package(self, package: Path, name: str) -> None:
        """The probe imports a copy, so that none of this tool's own environment lies on its import path."""
        shutil.copytree(package, self.scratch / name, ignore=shutil.ignore_patterns("__pycache__"))

    def start(
        self, module: str, request: Mapping[str, Any], env: Mapping[str, str], log: Path, timeout: float
    ) -> process.Finished:
        request_file = self.scratch / "request.json"
        request_file.write_text(json.dumps({**self.facts, **request}))
        launcher = self.launcher.command if self.launcher else ()
        command: process.Command = [*launcher, self.python, "-m", f"{_PACKAGE}.{module}", request_file]
        return process.run(command, cwd=self.scratch, env=env, log=log, timeout=timeout, check=False)

    def launcher_complaint(self, result: process.Finished, finished: bool) -> str | None:
        return self.launcher.complaint(result, finished) if self.launcher else None

    def run_checks(self, limits: Mapping[str, str]) -> None:
        """Each check runs once. A new process goes on where one has crashed, so that one test shows every failure."""
        postponed = False
        for _ in range(1 + _RESTARTS):
            progress, result = self._run_quick(limits, limited_turn=False)
            postponed |= progress.postponed
            self._note_ending(progress, result)
            if self.launcher or not _can_go_on(progress, result):
                break
        # What a launcher finds cannot be told apart by check, so it does not get those that are known to be faulty.
        if postponed and not self.launcher and not self.findings.failure:
            self._run_limited_checks(limits)
        self._mark_known_faults(limits)

    def _run_limited_checks(self, limits: Mapping[str, str]) -> None:
        """The checks that a limit covers come last, since they may crash or break the GPU."""
        progress, result = self._run_quick(limits, limited_turn=True)
        while _can_go_on(progress, result):
            progress, result = self._run_quick(limits, limited_turn=True)
        if not progress.finished:
            self._note_ending(progress, result)

    def _run_quick(self, limits: Mapping[str, str], limited_turn: bool) -> tuple[_Progress, process.Finished]:
        self._events.write_bytes(b"")
        request = {
            "events": str(self._events),
            "done": [check.title for check in self.findings.checks],
            "limits": list(limits),
            "limited_turn": limited_turn,
            "limited_seconds": _LIMITED_SHARE * self._timeout,
        }
        result = self.start("quick", request, self.env, self._log, self.seconds_left)
        progress = self._collect()
        if progress.latest and progress.in_check and _can_go_on(progress, result):
            self.findings.checks.append(progress.latest.changed(detail=f"it crashed or hung ({_ending(result)})"))
        return progress, result

    def _note_ending(self, progress: _Progress, result: process.Finished) -> None:
        found, place = self.findings, progress.place
        # The process stops itself when a check has broken the GPU. That check's failure says why.
        stopped_itself = not progress.in_check and _can_go_on(progress, result)
        complaint = self.launcher_complaint(result, progress.finished)
        if result.timed_out:
            found.fail("timed out", f"The test timed out after {self._timeout:g} s, {place}.")
        elif complaint:
            if not progress.finished:
                complaint += f", and the test crashed {place}"
            # Without a GPU it has seen no kernel, so what it says is no finding about them.
            found.fail("launcher failed" if found.gpu else "crashed", f"{complaint}.\n{result.tail(8)}")
        elif self.launcher and result.ok and not self._events.read_bytes():
            found.not_tested = f"`{self.launcher.text}` ended without starting the test."
        elif (result.returncode or not progress.finished) and not stopped_itself:
            found.fail("crashed", f"The test crashed ({_ending(result)}) {place}.\n{result.tail(8)}")

    def _mark_known_faults(self, limits: Mapping[str, str]) -> None:
        """A fault that the user has declared stands until its check passes, and so also where that was skipped."""
        found = self.findings
        for index, check in enumerate(found.checks):
            excuses = {pattern: sentence for pattern, sentence in limits.items() if fnmatchcase(check.title, pattern)}
            if excuses and check.outcome in ("failed", "skipped") and check.group != SETUP:
                found.limits |= excuses
                if check.outcome == "failed":
                    found.checks[index] = check.changed(outcome="known fault")

    def _collect(self) -> _Progress:
        found, progress = self.findings, _Progress()
        earlier = {check.title for check in found.checks}
        # What follows the last newline is empty, or was cut short by a crash.
        for line in self._events.read_text().split("\n")[:-1]:
            event = json.loads(line)
            match event.pop("event"):
                case "started":
                    progress.latest, progress.in_check = Check(**event, outcome="failed"), True
                case "check":
                    event["detail"] = redact(event["detail"])
                    check = Check(**event)
                    progress.latest, progress.in_check = check, False
                    if check.title not in earlier or check.outcome == "failed":  # each process repeats the setup
                        found.checks.append(check)
                case "too large":
                    found.too_large += 1
                case "put off":
                    progress.postponed = True
                case "timing":
                    found.timings.append(Timing(**event))
                case "op" if found.ops.get(event["name"]) != "checked":
                    found.ops[event["name"]] = event["state"]
                case "torch":
                    found.torch = event["version"]
                case "gpu":
                    found.device = event["index"]
                    driver = toolchain_of(event["arch"]).driver_version()
                    found.gpu = Gpu(name=event["name"], arch=event["arch"], driver=driver)
                case "not tested":
                    found.not_tested = event["reason"]
                case "finished":
                    progress.finished = True
        return progress


def _can_go_on(progress: _Progress, result: process.Finished) -> bool:
    """Whether one check ended the process, and another process would get further."""
    check = progress.latest
    if progress.finished or result.timed_out or check is None:
        return False
    return check.outcome == "failed" and check.group != SETUP


def _ending(result: process.Finished) -> str:
    if result.returncode < 0:
        return signal.strsignal(-result.returncode) or f"signal {-result.returncode}"
    return f"exit code {result.returncode}"
