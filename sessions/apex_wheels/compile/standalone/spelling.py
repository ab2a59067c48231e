"""A compiler flag can be given directly, in a file, or inside a flag that forwards it. This finds it in each place."""

import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

_FORWARDS_A_LIST = ("-Xcompiler", "--compiler-options")  # nvcc's, to the host compiler
_FORWARDS_ONE = re.compile(r"-X\w+|-mllvm")
_NAMES_FILES = ("--options-file", "-optf")
# The next word belongs to these flags. They are judged as `flag=value`.
_TAKES_A_VALUE = (
    *("-MF", "--dependency-output", "-ccbin", "--compiler-bindir", "-gencode", "--generate-code", "-arch"),
    *("--threads", "--machine", "-target-cpu", "-target-feature"),
)


def without(arguments: list[str], unwanted: Callable[[str], bool]) -> list[str]:
    """The same command without the unwanted flags. Flags from files come back as ordinary ones."""
    kept: list[str] = []
    words = with_files_read(arguments)
    for word in words:
        name, joined, value = word.partition("=")
        if name in _FORWARDS_A_LIST:
            value = value if joined else next(words, "")
            given = re.findall(r"""(?:\\.|[^\s,'"])+""", value)
            left = without(given, unwanted)
            if left != given:
                value = ",".join(left)
            if left:
                kept += [f"{name}={value}"] if joined else [name, value]
        elif word.startswith(("-Wp,", "-Wa,")) and not word.startswith("-Wp,-M"):  # -Wp,-MD,FILE is one flag
            left = without(word.split(",")[1:], unwanted)
            kept += [word[:4] + ",".join(left)] if left else []
        elif word.startswith("-Xclang=") or _FORWARDS_ONE.fullmatch(word):
            forwarded = [value if joined else next(words, "")]
            if forwarded[0] in _TAKES_A_VALUE:  # -Xclang -target-cpu -Xclang skylake
                forwarded.append(next(words, "").partition("=")[2] or next(words, ""))
            kept += [part for flag in without(forwarded, unwanted) for part in (name, flag)]
        else:
            flag = [word, next(words, "")] if word in _TAKES_A_VALUE else [word]
            kept += [] if unwanted("=".join(flag)) else flag
    return kept


def with_files_read(arguments: list[str], opened: list[Path] | None = None) -> Iterator[str]:
    """The command with the flags of each file in place of its name. Each such file is added to `opened`."""
    opened = [] if opened is None else opened
    words = iter(arguments)
    for word in words:
        name, _, value = word.partition("=")
        if name in _NAMES_FILES:
            yield from with_files_read([f"@{path}" for path in (value or next(words, "")).split(",")], opened)
        elif word.startswith("@") and Path(word[1:]).is_file():
            opened.append(Path(word[1:]).absolute())
            yield from with_files_read(shlex.split(Path(word[1:]).read_text(encoding="utf-8-sig")), opened)
        else:
            yield word
