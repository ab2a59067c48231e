"""The results of the checks that `doctor` and `install` make."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from apex_wheels.system.errors import ApexWheelsError, StageFailed


@dataclass(frozen=True)
class Diagnosis:
    area: str
    subject: str
    ok: bool
    detail: str
    fix: str = ""

    @property
    def mark(self) -> str:
        return "ok   " if self.ok else "LACKS"


@dataclass(frozen=True)
class Advice:
    command: str
    uv: str | None = None
    note: str = ""


@dataclass(frozen=True)
class Checkup:
    checks: Sequence[Diagnosis]
    required_areas: Collection[str]  # A failure in another area is only shown.
    advice: Advice | None = None

    @property
    def failed(self) -> list[str]:
        subjects = (check.subject for check in self.checks if not check.ok and check.area in self.required_areas)
        return list(dict.fromkeys(subjects))

    def require_ok(self) -> None:
        if self.failed:
            raise StageFailed(f"These checks failed: {', '.join(self.failed)}.")


def examine(area: str, subject: str, check: Callable[[], object]) -> Diagnosis:
    """A check returns what it found, or raises what is lacking."""
    try:
        return Diagnosis(area, subject, True, str(check()))
    except ApexWheelsError as error:
        return Diagnosis(area, subject, False, error.cause, error.hint)
    except OSError as error:
        return Diagnosis(area, subject, False, str(error), "Check that path and its permissions.")
