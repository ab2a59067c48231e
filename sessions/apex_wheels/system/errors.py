"""Expected failures and their exit codes."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from apex_wheels.system.redaction import redact

DISK_HINT = "Free some space, as `invoke clean --caches` does, or move APEX_WHEELS_CACHE or APEX_WHEELS_WORKDIR."


class ApexWheelsError(Exception):
    """A failure that the user can act on: its cause, and the next step."""

    exit_code = 1

    def __init__(self, cause: str, hint: str = "") -> None:
        self.cause = redact(cause)
        self.hint = redact(hint)
        super().__init__(self.cause, self.hint)

    def __str__(self) -> str:
        return f"{self.cause}\n{self.hint}" if self.hint else self.cause


class StageFailed(ApexWheelsError):
    """A stage ran and did not produce what was declared."""


class UsageError(ApexWheelsError):
    """Wrong usage or configuration."""

    exit_code = 2


class NewerFormat(ApexWheelsError):
    """A later release wrote a stored file. This is no `UsageError`, so nothing takes the file for damaged."""

    exit_code = 2


class Refused(ApexWheelsError):
    """A gate said no: untested, untrusted, or the name is taken."""

    exit_code = 3


class UpstreamError(ApexWheelsError):
    """An upstream is unreachable or not ready."""

    exit_code = 4


class NotReady(UpstreamError):
    """An upstream answers but is half published, so waiting may help."""


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to an OSError. A write that finds the disk full does not say which file it was for."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def explained(error: OSError, *places: Path) -> StageFailed:
    """`places` are where the work was being done, for an error that names no file."""
    where = "" if error.filename or not places else f", under {' or '.join(map(str, places))}"
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return StageFailed(f"{error}{where}", DISK_HINT if full else "Check that path and its permissions.")


def error_for(exit_code: int, cause: str, hint: str = "") -> ApexWheelsError:
    """Rebuild an error from the exit code that a record stored."""
    kinds = {kind.exit_code: kind for kind in (UsageError, Refused, UpstreamError)}
    return kinds.get(exit_code, StageFailed)(cause, hint)
