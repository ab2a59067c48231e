"""A precompiled header is made without the project's folders, where a file may hide one that it looked for."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from . import traces

VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")
_ADDS_A_FOLDER = re.compile(r"(?:-I|-isystem|-iquote|-idirafter)(.*)")
_LISTED_FOLDERS = re.compile(r"search starts here:\n(.*?)End of search list", re.DOTALL)


def folders_in_tree(arguments: Sequence[str], tree: str) -> list[str]:
    """The project's own folders that a command searches, by their names from the scratch folder."""
    named = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=True):
        if found := _ADDS_A_FOLDER.fullmatch(word):
            named.append(found[1] or following)
    named += [folder for name in VARIABLES for folder in os.environ.get(name, "").split(os.pathsep) if folder]
    paths = (Path(os.path.abspath(folder)) for folder in named)  # noqa: PTH100 - a link may lead out of the tree
    return list(dict.fromkeys(str(path.relative_to(Path(tree).parent)) for path in paths if path.is_relative_to(tree)))


def names_as_included(paths: Iterable[str], verbose_output: str, working_folder: Path) -> Iterator[str]:
    """Each name by which a search could have led to one of these files. The compiler lists its folders with -v."""
    real = functools.cache(lambda folder: f"{os.path.realpath(working_folder / folder)}/")
    roots = {real(line.strip()) for listed in _LISTED_FOLDERS.findall(verbose_output) for line in listed.splitlines()}
    for searched in paths:
        folder, _, name = searched.rpartition("/")
        path = real(folder) + name
        yield from (path.removeprefix(root) for root in roots if path.startswith(root))


def search(scratch: str, folder: str, names: Sequence[str]) -> traces.Seen | None:
    """What a compiler would see if it looked for these names in the folder; None if it would find one."""
    entries = {entry.name for entry in Path(scratch, folder).glob("*")}
    seen: traces.Seen = {}
    for name in names:
        top, path = name.partition("/")[0], f"{folder}/{name}".rstrip("/")
        if top not in entries:
            seen[f"{folder}/{top}"] = traces.ABSENT
        elif not Path(scratch, path).exists():
            seen[traces.first_absent(scratch, path)] = traces.ABSENT
        elif Path(scratch, path).is_dir() and not name.endswith("/"):
            seen[path] = traces.FOLDER
        else:
            return None
    return seen
