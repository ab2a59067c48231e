"""The hunks of a patch, and the places in a file that each could be meant for."""

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

Lines = Sequence[bytes]  # without their ends, which an editor may have changed
_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@ ?(.*)")
_CHANGED_LINE = re.compile(rb"\+|-(?!-|$)")  # but not a mail's signature, a boundary, or the next file's name


@dataclass(frozen=True)
class Hunk:
    old_path: str | None  # None: the file is added
    new_path: str | None  # None: it is deleted
    number: int  # within its file
    old_start: int  # counted from 0
    new_start: int
    before: tuple[bytes, ...]
    after: tuple[bytes, ...]
    old_blob: str | None  # the start of git's id for the whole file that the patch was written for
    new_blob: str | None  # and for the patched one
    heading: bytes  # the start of the line that opens its function or class, if the patch says
    has_more_lines: bool

    @property
    def title(self) -> str:
        return f"{self.new_path or self.old_path}, hunk {self.number}"


def lines_of(content: bytes) -> list[bytes]:
    return [line.removesuffix(b"\r") for line in content.split(b"\n")]


def read_hunks(patch: bytes) -> list[Hunk]:
    """What is malformed is left for git to refuse."""
    lines = lines_of(patch)
    hunks = []
    old_path = new_path = old_blob = new_blob = None
    at = number = 0
    while at < len(lines):
        line = lines[at]
        at += 1
        header = _HEADER.match(line)
        if line.startswith(b"diff "):
            old_blob = new_blob = None
        elif ids := re.match(rb"index (\w+)\.\.(\w+)", line):
            old_blob, new_blob = ids[1].decode(), ids[2].decode()
        elif line.startswith(b"+++ ") and lines[at - 2].startswith(b"--- "):
            old_path, new_path = _path_in(lines[at - 2]), _path_in(line)
            number = 0
        elif header and (old_path or new_path):
            old_start, old_count, new_start, new_count = (int(text or 1) for text in header.groups()[:4])
            before, after, at = _read_body(lines, at, old_count, new_count)
            number += 1
            hunk = Hunk(
                old_path=old_path,
                new_path=new_path,
                number=number,
                old_start=max(old_start - 1, 0),
                new_start=max(new_start - 1, 0),
                before=tuple(before),
                after=tuple(after),
                old_blob=old_blob,
                new_blob=new_blob,
                heading=header[5].strip(),
                has_more_lines=_goes_on(lines, at),
            )
            hunks.append(hunk)
    return hunks


def _read_body(lines: Lines, at: int, old_count: int, new_count: int) -> tuple[Lines, Lines, int]:
    """A hunk's lines before and after the change, and the place where it ends."""
    before: list[bytes] = []
    after: list[bytes] = []
    while at < len(lines) and (len(before) < old_count or len(after) < new_count):
        mark, text = lines[at][:1], lines[at][1:]
        if mark in (b"-", b" ", b""):
            before.append(text)
        if mark in (b"+", b" ", b""):
            after.append(text)
        at += 1
    return before, after, at


def _goes_on(lines: Lines, at: int) -> bool:
    """Whether a changed line follows, perhaps after lines of context."""
    while at < len(lines) and lines[at].startswith((b" ", b"\\")):
        at += 1
    return at < len(lines) and bool(_CHANGED_LINE.match(lines[at]))


def _path_in(line: bytes) -> str | None:
    name = line[4:].partition(b"\t")[0]
    if name.startswith(b'"'):
        name = codecs.escape_decode(name.strip(b'"'))[0]
    return None if name == b"/dev/null" else os.fsdecode(name.partition(b"/")[2] or name)


def places_of(wanted: Lines, lines: Lines) -> list[int]:
    """Where exactly these lines stand."""
    starts = (at for at, line in enumerate(lines) if wanted and line == wanted[0])
    return [at for at in starts if tuple(lines[at : at + len(wanted)]) == tuple(wanted)]


def patched(content: bytes | None, path: str, hunks: Sequence[Hunk]) -> bytes | None:
    """A file as its hunks will leave it, with no tree to apply them in. One that does not fit is left for git."""
    for hunk in (hunk for hunk in hunks if path in (hunk.old_path, hunk.new_path)):
        lines = lines_of(content or b"")
        places = places_of(hunk.before, lines) if hunk.before else [0]
        if hunk.new_path != path:
            content = None
        elif places:
            at = min(places, key=lambda place: abs(place - hunk.new_start))
            content = b"\n".join([*lines[:at], *hunk.after, *lines[at + len(hunk.before) :]])
    return content


def places_like(wanted: Lines, lines: Lines, apart_from: Sequence[range]) -> list[int]:
    """Where at least half of these lines stand close together. Blank lines and brackets tell nothing."""
    telling = {line.strip(): offset for offset, line in enumerate(wanted) if re.search(rb"\w", line)}
    hits = [
        (at, line.strip())
        for at, line in enumerate(lines)
        if line.strip() in telling and not any(at in span for span in apart_from)
    ]
    found = []
    for index, (first, text) in enumerate(hits):
        near = {other for at, other in hits[index : index + 2 * len(wanted)] if at < first + 2 * len(wanted)}
        if 2 * len(near) >= len(telling):
            found.append(first - telling[text])
    return found
