"""The one composer of wheel versions."""

import re
import string
from dataclasses import dataclass
from datetime import UTC, datetime

from packaging.version import Version

from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.system.versions import MATURITY
from apex_wheels.toolchains import toolchain_named

# An encrypted home folder allows 143 bytes, and pip keeps a copy under the name plus `.metadata`.
LONGEST_FILE_NAME = 134
UNSTATED = Version("0")  # the version of a tree that tells it only when it is built
_USUAL_ENDING = "-cp312-cp312-manylinux_2_28_x86_64.whl"
_CLOCK_START = datetime(2000, 1, 1, tzinfo=UTC)  # six digits in base 36 count the seconds until 2068


@dataclass(frozen=True)
class History:
    """Where a commit stands. Its depth grows along a branch even when clocks do not."""

    commit: str | None
    depth: int
    committed: datetime


@dataclass(frozen=True)
class Identity:
    """All that a wheel's version says."""

    base: Version
    platform: str  # rocm or cuda
    platform_version: Version
    torch: Version | None  # None for torch itself
    history: History
    family: str
    digest: str  # of every input
    revision: int = 0
    labels: tuple[str, ...] = ()  # such as dirty and jit
    distribution: str = DEFAULT_PROJECT.name

    def full(self) -> Version:
        """What orders wheels comes first. What only describes them is left out where the file name has no room."""
        history = self.history
        time = "t" + _base36(max(int((history.committed - _CLOCK_START).total_seconds()), 0), 6)
        commit = f"g{history.commit[:8]}" if history.commit else ""
        family, _, variant = re.sub(r"[^a-z0-9]+", ".", self.family.lower()).strip(".").partition(".")
        torch = ["torch", *_ordered(self.torch)] if self.torch else []
        # Names of the first release have the depth itself here, and then a number, which beats any word. Adding one
        # puts this wheel above those of its own commit, and below those of the next.
        head = [self.platform, *_ordered(self.platform_version), *torch, "src", str(history.depth + 1)]
        digest = "h" + _base36(int(self.digest, 16), 7)
        tail = [time, str(self.revision or ""), commit, family, variant, *self.labels, digest]
        room = LONGEST_FILE_NAME - len(f"{self.distribution}-{self.base.public}+{_USUAL_ENDING}")
        # Without a depth, as in a shallow clone, only the time orders commits.
        for spare in (variant, commit, family, "local", time if history.depth else ""):
            if len(".".join(filter(None, head + tail))) > room and spare in tail:
                tail.remove(spare)
        return Version(f"{self.base.public}+{'.'.join(filter(None, head + tail))}")

    def in_style(self, style: str) -> Version:
        return self.therock() if style == "therock" else self.full()

    def therock(self) -> Version:
        suffix = toolchain_named(self.platform).short_version(self.platform_version)
        return Version(f"{self.base.public}+{'.'.join([suffix, *self.labels])}")


def _ordered(version: Version) -> list[str]:
    """Each number in a segment of its own, so that it compares as a number."""
    numbers = [str(number) for number in (version.major, version.minor, version.micro)]
    if version.pre:
        return [*numbers, MATURITY[version.pre[0]], str(version.pre[1])]
    if version.dev is not None:
        return [*numbers, "dev", str(version.dev)]
    return [*numbers, "stable", *([] if version.post is None else [str(version.post)])]


def _base36(number: int, width: int) -> str:
    """The last `width` digits. At a fixed width, their alphabetical order is that of the numbers."""
    digits = string.digits + string.ascii_lowercase
    return "".join(digits[number // 36**place % 36] for place in reversed(range(width)))
