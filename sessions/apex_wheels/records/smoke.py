"""`smoke.json`: what one wheel did on one GPU."""

from collections.abc import Mapping
from typing import Literal

from pydantic import AwareDatetime, Field

from apex_wheels.system.model import Model, Stored
from apex_wheels.system.workspace import fingerprint

SMOKE_NAME = "smoke.json"

SETUP = "setup"  # the group of checks that can fail a wheel, but alone cannot pass it
RECIPE = "recipe"  # the group of a recipe's own `checks`

# refused: the op raised an error on an unusual input, and the GPU is still usable.
# known fault: the check failed, and the user's `limits` accept that.
CheckOutcome = Literal["passed", "failed", "skipped", "refused", "known fault"]
Level = Literal["usual", "deep"]
Failure = Literal["check failed", "crashed", "timed out", "no checks", "wheel changed", "launcher failed"]


def check_digest(title: str) -> str:
    return fingerprint(title)[:8]


class Gpu(Model):
    name: str
    arch: str  # gfx942, sm_90
    driver: str


class Check(Model):
    group: str  # setup, recipe, kernels, an op such as adam, or a file of the source's own tests
    name: str
    outcome: CheckOutcome
    detail: str = ""
    seconds: float = 0
    blocking: bool = True  # False: its failure is on record, and the wheel may still pass
    unpassed: tuple[str, ...] = ()  # of a test file: a digest of each test that failed, or that its pass skipped

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}"


class Timing(Model):
    """The GPU's time for one call, as a check of speed measured it."""

    name: str
    fused_ms: float
    torch_ms: float


class SmokeRecord(Stored):
    outcome: Literal["passed", "failed", "not tested"]
    failure: Failure | None = None
    reason: str = ""  # why it did not pass
    cell: str
    wheel: str
    wheel_sha256: str
    torch: str | None = None
    gpu: Gpu | None = None
    mode: Literal["prebuilt", "jit"] = "prebuilt"
    level: Level = "usual"
    finished: AwareDatetime
    seconds: float = 0
    timings: tuple[Timing, ...] = ()
    checks: tuple[Check, ...] = ()
    under: str | None = None  # the launcher that started the test
    ops: dict[str, Literal["checked", "only loaded"]] = Field(default_factory=dict)
    # The recipe's limits that excused a known fault. In the first format: those that kept a check from running.
    limits: dict[str, str] = Field(default_factory=dict)
    too_large: int = 0  # how many checks were skipped for lack of GPU memory
    beside: tuple[str, ...] = ()  # the siblings' wheels that were installed with it
    asked: dict[str, str] | None = None  # `SmokeSpec.asked()` of the recipe that was tested; None in the first format

    @property
    def known_faults(self) -> tuple[str, ...]:
        """A sentence for each fault that the wheel passed with. Such a wheel is never plainly "tested"."""
        excused = [check.group for check in self.checks if check.outcome == "failed" and not check.blocking]
        sentences = [*self.limits.values(), *(f"The tests of {file} fail." for file in excused)]
        return tuple(dict.fromkeys(sentences))

    @property
    def only_loaded(self) -> tuple[str, ...]:
        """The ops whose results nothing checked."""
        return tuple(sorted(op for op, state in self.ops.items() if state == "only loaded"))

    @property
    def refused(self) -> tuple[str, ...]:
        return tuple(check.title for check in self.checks if check.outcome == "refused")

    @property
    def failed_checks(self) -> tuple[str, ...]:
        return tuple(check.title for check in self.checks if check.outcome == "failed" and check.blocking)

    def unanswered(self, asked: Mapping[str, str]) -> tuple[str, ...]:
        """What a recipe asks today, and this test did not ask in the same form. A pass counts only if there is none."""
        if self.asked is None:  # the first format kept only the titles, and its built-in checks missed known faults
            titles = {check.title for check in self.checks}
            return tuple(title for title in asked if title not in titles)
        return tuple(title for title, digest in asked.items() if self.asked.get(title) != digest)

    @property
    def is_verdict(self) -> bool:
        """Whether it says something of the wheel, and not of the machine or of a damaged copy."""
        return self.outcome != "not tested" and self.failure != "wheel changed"

    @property
    def failed_deep(self) -> bool:
        """Whether it failed at the deep level, so that a pass at the usual level says nothing about what failed."""
        return self.level == "deep" and self.failure not in (None, "no checks")
