"""What a build read, or looked for, outside its own folder. A wheel is reused only while all of that is as it was.

The record names paths of this machine, so it stays in the result folder and is never published.
"""

import functools
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from apex_wheels.compile.standalone import traces
from apex_wheels.system.workspace import PACKAGE, fingerprint, write_atomic

RECORD = "outside.json"
# The parts of the cache that hold what this tool installed. A wheel's inputs name each of them.
_INSTALLED = ("envs", "sdks", "compilers", "precompiled", "git")
_LISTING = "folder of "
_STARTED, _NOT_STARTED, _CONNECTED = "e", "f", "n"  # the letters of children.c's records
# Python asks ldconfig, which is static, for the machine's libraries. The loader reports as the program that it starts.
_NEVER_HEARD_OF = re.compile(r"ldconfig|ld-linux.*\.so\.\d+")


def installed_folders(cache: Path) -> list[str]:
    return [f"{cache / name}/" for name in _INSTALLED]


def record(scratch: Path, cache: Path, started: int, results: Path, *, downloads_are_pinned: bool = False) -> None:
    """`started` is the time at which the build began, in nanoseconds."""
    ours = (f"{scratch}/", f"{cache}/scratch/", f"{PACKAGE}/", *installed_folders(cache))
    letters: dict[str, set[str]] = {}
    records = traces.read(scratch / traces.BUILD_TRACE)
    for letter, path in _leaving(records, scratch, ours):
        letters.setdefault(path, set()).add(letter)
    states = {path: _as_the_build_saw(path, letters[path], started) for path in sorted(letters)}
    states |= {f"perhaps what {name} read, which cannot be traced": traces.UNKNOWN for name in _untraced(records)}
    if not downloads_are_pinned and any(letter == _CONNECTED for letter, _ in records):
        states["perhaps what its build downloaded"] = traces.UNKNOWN
    write_atomic(results / RECORD, json.dumps(states, indent=0).encode())


def changes(results: Path) -> list[str]:
    """The recorded paths that are no longer as the build saw them."""
    try:
        before: dict[str, str] = dict(json.loads((results / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return [RECORD]
    return [path for path, state in before.items() if _state_of(path, state.startswith(_LISTING)) != state]


def _untraced(records: set[tuple[str, str]]) -> list[str]:
    """The programs that were started, and of which the tracer heard nothing."""

    def paths(wanted: str) -> set[str]:
        return {path for letter, path in records if letter == wanted}

    started = {Path(path).name for path in paths(_STARTED) - paths(_NOT_STARTED)}
    heard = {Path(path).name for path in paths(traces.RUN)}
    return sorted(name for name in started - heard if not _NEVER_HEARD_OF.fullmatch(name))


def _leaving(records: set[tuple[str, str]], scratch: Path, ours: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """The records of the paths that lead out of the folders in `ours`."""
    real_folder = functools.cache(os.path.realpath)
    for letter, path in records:
        if letter in (traces.WRITTEN, _STARTED, _NOT_STARTED, _CONNECTED):
            continue
        if "/__pycache__" in path:  # Python examines the source too
            continue
        in_scratch = path.startswith(f"{scratch}/")
        if not in_scratch and path.startswith(ours):
            continue
        folder, _, name = path.rpartition("/")
        real = os.path.realpath(path) if name == ".." or Path(path).is_symlink() else f"{real_folder(folder)}/{name}"
        if not f"{real}/".startswith(ours) and real not in ("/dev/null", "/dev/tty"):
            yield letter, _beyond_links(Path(path), scratch) if in_scratch else path


def _beyond_links(path: Path, scratch: Path) -> str:
    """Follow the links in the scratch folder, which will be gone, but no others, which may be turned elsewhere."""
    here, left = Path("/"), list(path.parts)
    while left and (here.is_relative_to(scratch) or scratch.is_relative_to(here)):
        part = left.pop(0)
        here = here.parent if part == ".." else here / part
        if here.is_relative_to(scratch) and here.is_symlink():
            here, left = here.parent, [*here.readlink().parts, *left]
    return str(here.joinpath(*left))


def _as_the_build_saw(path: str, letters: set[str], started: int) -> str:
    if letters == {traces.MISSED}:
        return traces.ABSENT
    if traces.UNTRACED in letters or (Path(path).is_file() and traces.changed_since(path, started)):
        return traces.UNKNOWN
    return _state_of(path, traces.LISTED in letters)


def _state_of(path: str, listed: bool) -> str:
    try:
        status = Path(path).stat()
        if listed and stat.S_ISDIR(status.st_mode):
            return _LISTING + fingerprint(sorted(set(os.listdir(path)) - {"__pycache__"}))  # noqa: PTH208
    except OSError:
        return traces.ABSENT
    return str(traces.signature(status)) if stat.S_ISREG(status.st_mode) else traces.FOLDER
