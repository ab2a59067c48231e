"""What the checks of a wheel have to say."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


def listing(names: Iterable[str], most: int = 8) -> str:
    """Names for a message, which stays short however many there are."""
    return first_of(sorted(set(names)), most) or "none"


def first_of(names: Sequence[str], most: int) -> str:
    """Like `listing`, where their order matters."""
    shown = ", ".join(name if len(name) <= 300 else f"{name[:300]}..." for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
