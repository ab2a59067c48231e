"""What the checks of a wheel have to say."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


def listing(names: Iterable[str], most: int = 8) -> str:
    """Names for a message, which stays short however many there are."""
    ordered = sorted(set(names))
    shown = ", ".join(name if len(name) <= 300 else f"{name[:300]}..." for name in ordered[:most])
    if len(ordered) > most:
        return f"{shown} and {len(ordered) - most:,} more"
    return shown or "none"
