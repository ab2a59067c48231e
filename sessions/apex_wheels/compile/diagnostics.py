"""The first error of clang, gcc or nvcc, told in the project's own files and lines."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from apex_wheels.compile.originals import Originals, Place

_PLACE = r"(?P<file>\S.*?)(?::(?P<line>\d+)(?::(?P<column>\d+))?|\((?P<nvcc_line>\d+)\))"
ERROR = re.compile(rf"(?!In file included){_PLACE}: (?P<text>(fatal |catastrophic )?error\b.*)")
_NEXT_MESSAGE = re.compile(rf"{_PLACE}: (fatal |catastrophic )?(error|warning|remark)\b|\S.*: In |FAILED: ")
_NOTE = re.compile(rf"{_PLACE}: note\b[^:]*: (?P<text>.*)")
_REQUIRED_FROM = re.compile(rf"{_PLACE}:   (?P<text>.*)")  # gcc's, before the error
_INSTANTIATION = re.compile(r" .*?(?P<text>instantiation of .*) at line (?P<line>\d+) of (?P<file>.*\S)")  # nvcc's
_INCLUDED = re.compile(rf"(In file included| +) from {_PLACE}[:,]$")
_NOTES_SHOWN = 3
_WIDTH = 300

Remark = tuple[Place, str]


def first_error(lines: list[str], folder: Path, originals: Originals, source: Path | None) -> str | None:
    """`folder` is where the compiler ran, and `source` the file that it was given."""
    for at, line in enumerate(lines):
        if error := ERROR.match(line):
            return _describe(error, lines, at, folder, originals, source)
    return None


def _describe(
    error: re.Match[str], lines: list[str], at: int, folder: Path, originals: Originals, source: Path | None
) -> str:
    def own(matches: Iterator[re.Match[str]]) -> Iterator[Remark]:
        for match in matches:
            if place := originals.place_of(_place(match, folder)):
                yield place, match.groupdict().get("text", "")

    reported = _place(error, folder)
    notes = list(itertools.islice(own(_notes(lines, at)), _NOTES_SHOWN))
    place = originals.place_of(reported)
    if place is None:  # the error lies in another's header, so the nearest place in the project stands for it
        includers = _includers([] if error["nvcc_line"] else lines[:at])  # nvcc names none for its own errors
        nearest = notes.pop(0) if notes else next(own(includers), None)
        name = originals.name_of(source) if source else None
        if nearest:
            place, _ = nearest
        elif name:
            place = Place((originals.folder or Path()) / name, 0)
        else:
            place = reported
        notes.insert(0, (reported, "the compiler found the error in this header"))
    shown = [f"{place}: {error['text'][:_WIDTH]}", *_excerpt(place)]
    return "\n".join(shown + [f"{where}: note: {text[:_WIDTH]}" for where, text in notes if where != place])


def _place(match: re.Match[str], folder: Path) -> Place:
    parts = match.groupdict()
    file = folder / parts["file"]
    line, column = int(parts["line"] or parts["nvcc_line"]), int(parts.get("column") or 0)
    return Place(file.resolve() if file.is_file() else Path(parts["file"]), line, column)


def _notes(lines: list[str], at: int) -> Iterator[re.Match[str]]:
    """The places that led to the error in line `at`, the nearest first."""
    after = itertools.takewhile(lambda line: not _NEXT_MESSAGE.match(line), lines[at + 1 :])
    notes = list(filter(None, (_NOTE.match(line) or _INSTANTIATION.match(line) for line in after)))
    before = itertools.takewhile(lambda line: not (_NEXT_MESSAGE.match(line) or _NOTE.match(line)), lines[:at][::-1])
    yield from (note for note in notes if "in expansion of" in note["text"])
    yield from filter(None, map(_REQUIRED_FROM.match, reversed(list(before))))
    yield from (note for note in notes if "in expansion of" not in note["text"])


def _includers(lines: list[str]) -> Iterator[re.Match[str]]:
    """The nearest first. A compiler does not repeat what it has shown for a warning, so earlier stacks count too."""
    stacks: list[list[re.Match[str]]] = [[]]
    for found in filter(None, map(_INCLUDED.match, lines)):
        if found[0].startswith("In"):  # clang starts each line so, from the outside in; gcc goes from the inside out
            stacks.append([])
        stacks[-1].append(found)
    return itertools.chain.from_iterable(reversed(stacks))


def _excerpt(place: Place) -> list[str]:
    if not place.text.strip():
        return []
    lines = [f"{'patch' if place.patched else place.line:>5} | {place.text[:_WIDTH]}"]
    if 0 < place.column <= _WIDTH:
        lines.append("      | " + re.sub(r"[^\t]", " ", place.text[: place.column - 1]) + "^")
    return [*lines, "A patch changes your file here, and the error is in its line."] if place.patched else lines
