"""Which sources get a precompiled header: those of which enough have the same flags and begin with the same headers."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

EXTENSION_NAME = "-DTORCH_EXTENSION_NAME="
_FILES_THAT_PAY = 3
_ROLES = {".cpp": "host", ".cc": "host", ".cxx": "host", ".hip": "device"}
_ONE_INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([\w/.+-]+)[>"]')
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(\w*)")
_RUNTIME = "hip/hip_runtime.h"
_ALL_OF_TORCH = ("torch/extension.h", "torch/torch.h", "torch/all.h")
_LARGE = (*_ALL_OF_TORCH, "torch/script.h", "torch/python.h", "ATen/ATen.h")
_CODE = ""  # stands among the names of headers for the first line that is no directive


def choose_sources(extensions: Iterable[Any], roles: list[str]) -> dict[str, str]:
    """The text of each such source's header."""
    groups: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
    for extension in extensions:
        for source in map(Path, extension.sources):
            role = _ROLES.get(source.suffix, "")
            if role not in roles or not source.is_file():
                continue
            beginning = _of_host_file(source, extension) if role == "host" else _of_device_file(source)
            # HIP files that begin alike share what they have in common, since each header is made for every pass.
            kind = beginning if role == "host" else []
            if beginning:
                groups[(role, _flags_of(extension, role), *kind)][source.as_posix()] = beginning
    chosen: dict[str, str] = {}
    for beginnings in groups.values():
        if len(beginnings) >= _FILES_THAT_PAY:
            shared = os.path.commonprefix(list(beginnings.values()))  # noqa: RUF071 - of lists
            chosen |= dict.fromkeys(beginnings, "".join(f"#include <{name}>\n" for name in shared))
    return chosen


def is_certain(source: Path, header: str) -> bool:
    """Whether the file's own first lines are the header's, so that reading the header first can change nothing."""
    names = _ONE_INCLUDE.findall(header)
    return _leading_includes(source)[: len(names)] == names and set(names) <= set(_LARGE)


def _flags_of(extension: Any, role: str) -> str:
    given = extension.extra_compile_args
    own = given.get("cxx" if role == "host" else "nvcc", []) if isinstance(given, dict) else given
    return repr((sorted({flag for flag in own if not flag.startswith(EXTENSION_NAME)}), extension.define_macros))


def _of_device_file(source: Path) -> list[str]:
    names = list(itertools.dropwhile(lambda name: name == _RUNTIME, _leading_includes(source)))
    if names[:1] != ["ATen/ATen.h"]:
        return []
    return [_RUNTIME, names[0], *itertools.takewhile(_is_read_once, names[1:])]


def _is_read_once(name: str) -> bool:
    """The rest of torch may include Python.h, and a HIP file's precompiled header serves every Python."""
    header = Path("../torch/include", name)
    return name.startswith(("ATen/", "c10/")) and header.is_file() and b"#pragma once" in header.read_bytes()


def _of_host_file(source: Path, extension: Any) -> list[str]:
    """A guess, which the preprocessor must confirm. It ends with the last large header ahead of the file's own code."""
    folders = [Path(folder) for folder in getattr(extension, "include_dirs", ())]
    own_folders = [folder for folder in folders if folder.resolve().is_relative_to(Path.cwd())]
    names: list[str] = []
    for name in _outside_includes(source, own_folders, {name for name, _ in extension.define_macros}, set()):
        if name != _CODE and name not in names:
            names.append(name)
        if name == _CODE or name in _ALL_OF_TORCH:
            break
    while names and names[-1] not in _LARGE:
        names.pop()
    return names


def _outside_includes(file: Path, folders: list[Path], macros: set[str], visited: set[Path]) -> Iterator[str]:
    """Follows the project's own headers. Of the conditions it knows only `#ifdef`, and takes the others for true."""
    if file.resolve() in visited:
        return
    visited.add(file.resolve())
    conditions: list[bool] = []
    for line in filter(str.strip, _code_of(file).splitlines()):
        directive, included = _DIRECTIVE.match(line), _ONE_INCLUDE.match(line)
        word = directive[1] if directive else ""
        if directive and word.startswith("if"):
            conditions.append(word != "ifdef" or directive[2] in macros)
        elif word == "else" and conditions:
            conditions[-1] = not conditions[-1]
        elif word == "endif" and conditions:
            conditions.pop()
        elif all(conditions) and included:
            candidates = (folder / included[1] for folder in (file.parent, *folders))
            own = next(filter(Path.is_file, candidates), None)
            yield from _outside_includes(own, folders, macros, visited) if own else [included[1]]
        elif all(conditions) and not directive:
            yield _CODE


def _leading_includes(source: Path) -> list[str]:
    names = []
    for line in filter(str.strip, _code_of(source).splitlines()):
        included = _ONE_INCLUDE.match(line)
        if not included:
            break
        names.append(included[1])
    return names


def _code_of(file: Path) -> str:
    text = file.read_text(encoding="utf-8-sig", errors="replace").replace("\\\n", "")
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
