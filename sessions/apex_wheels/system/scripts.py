"""Writing small shell scripts that stand in for programs."""

import shlex
from collections.abc import Sequence
from pathlib import Path


def write_script(path: Path, text: str) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)
    return path


def write_alias(path: Path, command: Sequence[str | Path], last: Sequence[str] = ()) -> Path:
    """A program that runs `command`, followed by its own arguments and by `last`."""
    words = [shlex.join(map(str, command)), '"$@"', *map(shlex.quote, last)]
    return write_script(path, f"#!/bin/sh\nexec {' '.join(words)}\n")
