"""What a compiler read, and what it looked for and did not find, from the records of tracer.c."""

# A compiler touches thousands of paths, for which pathlib is too slow.
# ruff: noqa: PTH100, PTH110, PTH112, PTH113, PTH116, PTH118, PTH119, PTH120, PTH123

import functools
import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from .files import REPLICAS

VARIABLE = "APEX_WHEELS_READS"
LIBRARY = "tracer.so"  # in the scratch folder
BUILD_TRACE = "trace"  # in the scratch folder: the records of the whole build
READ, WRITTEN, EXAMINED, LISTED, RUN, MISSED = "r", "w", "s", "l", "x", "-"  # a record's first letter
UNTRACED = "?"  # the letter of a record which says that some reads are not known

# The state of each path, by its name from the scratch folder, or by its absolute one if it lies elsewhere.
# A state is one of the words below, or else the digest of a file that was read.
Seen = dict[str, str]
ABSENT, FILE, FOLDER = "absent", "file", "folder"
INSTALLED = "installed"  # a header of torch, Python or the SDK, which the compiler cache itself compares
PROGRAM = "program of size "  # one that ran, such as the assembler. Its digest would cost more than a hit
UNKNOWN = "unknown"  # it changed while the compiler ran, or the compiler could not be traced
_NOT_FILES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")


def environment(scratch: str, trace: Path | None = None) -> dict[str, str]:
    return {"LD_PRELOAD": f"{scratch}/{LIBRARY}", VARIABLE: str(trace or Path(scratch, BUILD_TRACE))}


def read(trace: Path) -> set[tuple[str, str]]:
    """Each letter with its path."""
    records = set(os.fsdecode(trace.read_bytes()).split("\0"))
    return {(record[0], record[1:]) for record in records if record and not record.startswith(_NOT_FILES, 1)}


def tell_build(scratch: str, records: Iterable[tuple[str, str]]) -> None:
    """Add to the build's trace what the tracer did not see, such as the headers of an object from the cache."""
    with Path(scratch, BUILD_TRACE).open("ab", buffering=0) as trace:
        trace.write(os.fsencode("".join(f"{letter}{path}\0" for letter, path in records)))


def as_records(scratch: str, seen: Seen) -> Iterable[tuple[str, str]]:
    """Records for the build's trace, without the headers of which a wheel's inputs hold a digest."""
    for name, state in seen.items():
        if state == UNKNOWN:
            yield UNTRACED, "/"
        elif not name.startswith(("torch/", "python/", "host/", "../")):
            yield MISSED if state == ABSENT else EXAMINED, os.path.join(scratch, name)


class Trace:
    """One run of a compiler below `root`, which is the scratch folder or a replica of it.

    `installed` are the folders that hold what this tool installed, and `path` is the file for the records.
    """

    def __init__(self, scratch: str, installed: list[str], root: str, path: Path) -> None:
        self._scratch = scratch
        self._installed = tuple(installed)
        self._root = root
        self.path = path
        self._started = time.time_ns()
        self._sdk = os.path.realpath(f"{root}/sdk")
        path.write_bytes(b"")

    @property
    def environment(self) -> dict[str, str]:
        return environment(self._scratch, self.path)

    def seen(self, source: str, output: str) -> Seen:
        records = read(self.path)
        output = os.path.abspath(output)
        its_own = {output, *map(str, Path(output).parents), *(path for letter, path in records if letter == WRITTEN)}
        seen: Seen = {}
        for letter, path in sorted(records, key=lambda record: (record[0] == READ, record[0] == RUN)):  # last wins
            name = "" if path in its_own else self._name_of(path)
            if name:
                seen.update(self._state_of(letter, name))
        names_read = {os.path.basename(path) for letter, path in records if letter == READ}
        if os.path.basename(source) not in names_read:  # a static program ignores the tracer
            seen["tree"] = UNKNOWN
        return seen

    def _name_of(self, path: str) -> str:
        """Empty for the build's temporary files, and for a precompiled header, which gives its own account."""
        if path.startswith(f"{self._root}/"):
            name = path[len(self._root) + 1 :].lstrip("/")
            return "" if name.startswith(("tmp/", "tree/../tmp/", f"{REPLICAS}/")) else name
        if path.startswith(f"{self._sdk}/"):
            return f"sdk{path[len(self._sdk) :]}"
        if path.startswith(self._installed):
            return "" if f"/{REPLICAS}/" in path else os.path.relpath(path, self._scratch)
        return path

    def _state_of(self, letter: str, name: str) -> Seen:
        if name.startswith(("../", "host/")):  # what this tool installed under a digest of its inputs
            is_header = letter == READ and os.path.isfile(os.path.join(self._scratch, name))
            return {name: INSTALLED} if is_header else {}
        path = os.path.join(self._root, name)
        if letter == MISSED:
            made_since = not name.startswith("/") and os.path.exists(path)
            return {} if made_since else {first_absent(self._root, name): ABSENT}
        if not os.path.isfile(path):
            return {name: FOLDER} if name.startswith("tree/") and os.path.isdir(path) else {}
        if letter != READ:
            return {name: _state_now(path, PROGRAM) if letter == RUN else FILE}
        if name.startswith("python/") or (name.startswith(("torch/", "sdk/", "nvidia/")) and "/include/" in name):
            return {name: INSTALLED}
        return {name: UNKNOWN if changed_since(path, self._started) else _digest_of(path)}


def first_absent(root: str, name: str) -> str:
    """The outermost folder of an absent path that is absent too. Thousands of failed searches share a few of them."""
    parent = os.path.dirname(name)
    while parent and not _exists(os.path.join(root, parent)):
        name, parent = parent, os.path.dirname(parent)
    return name


_exists = functools.cache(os.path.exists)


def changed_since(path: str, nanoseconds: int) -> bool:
    return nanoseconds < os.stat(path).st_mtime_ns <= time.time_ns()


def signature(status: os.stat_result) -> list[int]:
    """Changes with a file's contents. uv adds hard links to the files that it installed, which moves their ctime."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns if status.st_nlink == 1 else 0]


def union(accounts: Iterable[Seen]) -> Seen:
    """Merge the accounts of one file's passes, or of a file and its precompiled header."""
    merged: Seen = {}
    for account in accounts:
        for name, state in account.items():
            earlier = merged.get(name, FILE)
            if earlier in (FILE, state):
                merged[name] = state
            elif state != FILE:  # FILE only says that it exists, which contradicts no digest
                merged[name] = UNKNOWN
    return merged


def differences(root: str, seen: Seen) -> Seen:
    """The present state of each path that is no longer as it was seen."""
    now = {name: _state_now(os.path.join(root, name), state) for name, state in seen.items() if state != INSTALLED}
    return {name: state for name, state in now.items() if state != seen[name]}


def files_read(seen: Seen) -> list[str]:
    unread = (ABSENT, FILE, FOLDER, PROGRAM)
    return [name for name, state in seen.items() if not state.startswith(unread) and name != "tree"]


def _state_now(path: str, before: str) -> str:
    if not os.path.exists(path):
        return ABSENT
    if not os.path.isfile(path):
        return FOLDER
    if before.startswith(PROGRAM):
        return f"{PROGRAM}{os.stat(path).st_size}"
    return FILE if before in (ABSENT, FILE, FOLDER) else _digest_of(path)


def _digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while part := stream.read(2**20):
            digest.update(part)
    return digest.hexdigest()[:32]
