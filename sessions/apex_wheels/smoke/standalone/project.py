"""What a project's own checks are given. They import nothing of the probe."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import SkipTest

from . import kernels
from .installed import Installed
from .kernels import Work
from .report import Refused, Report, Wrong


class Session:
    Refused = Refused

    def __init__(self, request: dict[str, Any], installed: Installed, report: Report) -> None:
        self.spec: dict[str, Any] = request["spec"]
        self.prebuilt: list[str] = request["prebuilt"]
        self.under_launcher: bool = request["under_launcher"]
        self.seed: str = request["seed"]  # one wheel always meets the same random sizes, and each wheel other ones
        self.device = report.device
        self._installed = installed
        self._report = report

    def check(self, group: str, name: str, test: Callable[[], str], op: str = "", gibibytes: float = 0) -> bool:
        """`test` returns what it saw, or raises AssertionError, SkipTest or `Refused`. See `Report.check`."""

        def attempt() -> str:
            try:
                return test()
            except AssertionError as finding:
                raise Wrong(str(finding) or "an assertion failed") from None

        return self._report.check(group, name, attempt, op, gibibytes)

    def launches(self, name: str, prepare: Callable[[], Work], op: str, wanted: Sequence[str]) -> None:
        """Check that the work runs kernels whose names match these regular expressions, out of the wheel's library."""

        def test() -> str:
            if not self.spec["trace_kernels"]:
                raise SkipTest("trace_kernels is off in the recipe")
            if self.under_launcher:
                raise SkipTest("torch's profiler cannot share the GPU with a launcher")
            return kernels.check_launched(prepare(), op, wanted, self._installed)

        self.check("kernels", name, test)

    def keeps_pace(self, name: str, fused: Callable[[], Work], plain: Callable[[], Work]) -> None:
        """Check that the fused work keeps no memory, and is not several times slower than torch's own."""

        def test() -> str:
            if self.under_launcher:
                raise SkipTest("a launcher slows every kernel down")
            work = fused()
            kernels.check_no_leak(work)
            ours, torchs = kernels.race(work, plain())
            self._report.say("timing", name=name, fused_ms=round(ours.on_gpu, 4), torch_ms=round(torchs.on_gpu, 4))
            if complaint := ours.complaint(torchs):
                raise Wrong(complaint)
            return "{:.3g} ms on the GPU and {:.3g} ms on the host; torch takes {:.3g} and {:.3g}".format(
                *ours, *torchs
            )

        self.check("speed", name, test)
