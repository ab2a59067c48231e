"""How the probe runs a check and reports it: one JSON line per event, so that a crash loses nothing said before it."""

import contextlib
import faulthandler
import json
import os
import sys
import time
import traceback
import unittest
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from . import gpu

SETUP = "setup"
_DETAIL_CHARACTERS = 2000
_MEMORY_PATIENCE_SECONDS = 60  # for all checks together


class Wrong(Exception):
    """A check's own finding, which needs no traceback."""


class Refused(Exception):
    """An op raised an error on an unusual input."""


class Untestable(Exception):
    """This machine cannot tell whether the wheel is right."""


class Report:
    def __init__(self, request: dict[str, Any]) -> None:
        self.device = ""  # set once it is known to compute
        self._request = request
        self._done = set(request["done"])  # by an earlier process of the same test
        self._patience = _MEMORY_PATIENCE_SECONDS

    def say(self, event: str, **fields: Any) -> None:
        with Path(self._request["events"]).open("a") as stream:
            stream.write(json.dumps({"event": event, **fields}) + "\n")

    def result(self, group: str, name: str, outcome: str, detail: str = "", seconds: float = 0) -> None:
        print(f"{outcome:7} {group}: {name}: {detail}".removesuffix(": "))
        detail = detail[:_DETAIL_CHARACTERS].encode(errors="replace").decode()
        self.say("check", group=group, name=name, outcome=outcome, detail=detail, seconds=round(seconds, 3))

    def check(self, group: str, name: str, test: Callable[[], str], op: str = "", gibibytes: float = 0) -> bool:
        """Run `test`, which returns what it saw or raises. Say whether it passed.

        `op` is the library that it runs, and `gibibytes` the GPU memory that it needs, if that is much.
        """
        if group != SETUP and not self._is_due(f"{group}: {name}"):
            return False
        self.say("started", group=group, name=name)
        started = time.monotonic()
        with self._watchdog():
            outcome, detail = self._attempt(test, gibibytes)
            trouble = gpu.trouble(self.device, outcome != "passed" or gibibytes > 0) if self.device else ""
        if trouble and outcome != "failed":
            outcome, detail = "failed", f"it left the GPU with an error: {trouble}"
        self.result(group, name, outcome, detail, time.monotonic() - started)
        if op and outcome == "passed":
            self.say("op", name=op, state="checked")
        if trouble and gpu.trouble(self.device, thorough=True):
            os._exit(1)  # only a new process gets a working GPU again
        return outcome == "passed"

    def _is_due(self, title: str) -> bool:
        """Checks that are expected to fail wait for a process of their own, where they cannot harm the others."""
        if title in self._done or not _is_selected(title, self._request["spec"]["only"]):
            return False
        is_limited = any(fnmatchcase(title, pattern) for pattern in self._request["limits"])
        if is_limited and not self._request["limited_turn"]:
            self.say("put off")
        return bool(is_limited == self._request["limited_turn"])

    @contextlib.contextmanager
    def _watchdog(self) -> Iterator[None]:
        """A known fault may be a hang, which must not use up the time of the whole test."""
        if self._request["limited_turn"]:
            faulthandler.dump_traceback_later(self._request["limited_seconds"], exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()

    def _attempt(self, test: Callable[[], str], gibibytes: float) -> tuple[str, str]:
        """Memory that another program has taken says nothing about the wheel, so the test waits for it."""
        if gibibytes and not gpu.can_hold(gibibytes):
            self.say("too large")
            return "skipped", f"needs {gibibytes:.0f} GiB of GPU memory, which this GPU does not have"
        while True:
            with contextlib.suppress(MemoryError):
                return self._outcome_of(test, gibibytes)
            if self._patience <= 0:
                break
            self._patience -= 1
            gpu.trouble(self.device, thorough=True)  # gives back what the attempt held
            time.sleep(1)
        if gibibytes:
            self.say("too large")
        else:
            self.say("not tested", reason="The GPU has too little free memory. Test again when it is less busy.")
        return "skipped", "other programs hold the GPU memory that it needs"

    def _outcome_of(self, test: Callable[[], str], gibibytes: float) -> tuple[str, str]:
        shortages = self._shortages()
        try:
            if gibibytes:
                gpu.claim(gibibytes, self.device)
            return "passed", test()
        except Wrong as finding:
            return "failed", str(finding)
        except unittest.SkipTest as reason:
            return "skipped", str(reason)
        except Untestable as reason:
            self.say("not tested", reason=str(reason))
            return "skipped", str(reason)
        except Exception as error:
            if self._shortages() > shortages or (gibibytes and isinstance(error, MemoryError)):
                raise MemoryError from None
            if isinstance(error, Refused):
                return "refused", str(error)
            traceback.print_exc()
            return "failed", f"{type(error).__name__}: {error}"

    def _shortages(self) -> int:
        return gpu.times_out_of_memory() if self.device else 0


def _is_selected(title: str, only: list[str]) -> bool:
    wanted = [pattern for pattern in only if not pattern.startswith("!")] or ["*"]
    unwanted = [pattern[1:] for pattern in only if pattern.startswith("!")]
    return any(fnmatchcase(title, each) for each in wanted) and not any(fnmatchcase(title, each) for each in unwanted)


@contextlib.contextmanager
def session() -> Iterator[tuple[dict[str, Any], Report]]:
    """The request that the command line names. A run that does not leave this block normally has crashed."""
    request = json.loads(Path(sys.argv[1]).read_text())
    report = Report(request)
    yield request, report
    report.say("finished")
