"""The list of files that a compiler read, in make's format. With it, ccache need not preprocess a file."""

import re
from collections.abc import Iterable
from pathlib import Path

_TARGET = "object"  # the real name differs between Pythons


def for_cache(path: str) -> list[str]:
    return ["-MD", "-MT", _TARGET, "-MF", path]


def take_from(arguments: list[str]) -> tuple[list[str], str]:
    """The command without what `for_cache` added, and the list's path."""
    at = arguments.index("-MD")
    return arguments[:at] + arguments[at + 5 :], arguments[at + 4]


def write(path: Path, names: Iterable[str]) -> None:
    words = (re.sub(r"(?=[ #])", r"\\", name).replace("$", "$$") for name in names)
    path.write_text(f"{_TARGET}: {' '.join(words)}\n", errors="surrogateescape")
