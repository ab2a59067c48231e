"""Making an unpacked wheel's libraries load on a user's machine, as they did in the project's own folder."""

import ast
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from apex_wheels.binary.elf import Elf
from apex_wheels.binary.libraries import patchelf_program
from apex_wheels.binary.window import Malformed, Window
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed

T = TypeVar("T")
_IMPORTS_TORCH = re.compile(rb"^(import|from) torch\b", re.MULTILINE)
# Python prefers a package to a module of the same name.
_TORCH_FIRST = """\
# torch loads the libraries that this module needs.
import importlib.util
import os
import sys

import torch

spec = importlib.util.spec_from_file_location(__name__, os.path.join(os.path.dirname(__path__[0]), {file!r}))
module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
"""


def mend_search_paths(libraries: Sequence[Path], log: Path) -> None:
    """Each library loses its search paths into this machine, and gets one to each sibling that it needs."""
    linkages = {library: _read(library, Elf.linkage) for library in libraries}
    by_name = {linkage.soname: library for library, linkage in linkages.items() if linkage.soname}
    by_name |= {library.name: library for library in libraries}
    for library, linkage in linkages.items():
        paths = [path for path in linkage.search_paths if path.startswith(("$ORIGIN", "${ORIGIN}"))]
        for needed in linkage.needed:
            sibling = by_name.get(Path(needed).name)
            if sibling is None:
                continue
            if needed != sibling.name:  # it was linked by its path, or by a symbolic link, which a wheel cannot hold
                process.run([patchelf_program(), "--replace-needed", needed, sibling.name, library], log=log)
            folders = [library.parent / re.sub(r"^\$\{?ORIGIN\}?", ".", path) for path in paths]
            if not any((folder / sibling.name).is_file() for folder in folders):
                paths.append(str(Path("$ORIGIN", os.path.relpath(sibling.parent, library.parent))))
        if tuple(paths) != linkage.search_paths:
            change = ["--set-rpath", ":".join(paths)] if paths else ["--remove-rpath"]
            process.run([patchelf_program(), *change, library], log=log)


def import_torch_first(folder: Path, libraries: Sequence[Path]) -> None:
    """Only torch knows where its libraries and the GPU runtime lie, and many projects leave it to their users."""
    modules = {library.name.partition(".")[0]: library for library in libraries if _is_module(library)}
    scripts = sorted(folder.rglob("*.py"))
    for script in scripts:
        _import_torch_before(script, set(modules))
    for name, library in modules.items():
        if library.parent == folder and not scripts:
            (folder / name).mkdir()
            (folder / name / "__init__.py").write_text(_TORCH_FIRST.format(file=library.name), encoding="utf-8")


def _import_torch_before(script: Path, modules: set[str]) -> None:
    """Import torch on the very line that imports one of the modules, so that no line's number changes."""
    text = script.read_bytes()
    if not any(name.encode() in text for name in modules):
        return
    try:
        statements = [node for node in ast.walk(ast.parse(text)) if _imported_names(node) & modules]
    except (SyntaxError, ValueError):  # for a later Python than this one
        return
    lines = text.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
    places = sorted((node.lineno - 1, node.col_offset) for node in statements if isinstance(node, ast.stmt))
    if places and not _IMPORTS_TORCH.search(b"".join(lines[: places[0][0] + 1])):
        for row, column in reversed(places):
            lines[row] = lines[row][:column] + b'__import__("torch"); ' + lines[row][column:]
        script.write_bytes(b"".join(lines))


def _imported_names(node: ast.AST) -> set[str]:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return set()
    dotted = [alias.name for alias in node.names] + [getattr(node, "module", None) or ""]
    return {name.rpartition(".")[2] for name in dotted}


def _is_module(library: Path) -> bool:
    return f"PyInit_{library.name.partition('.')[0]}" in _read(library, Elf.exports)


def _read(library: Path, part: Callable[[Elf], T]) -> T:
    with library.open("rb") as file:
        try:
            return part(Elf(Window.whole(file)))
        except Malformed as error:
            raise StageFailed(f"Cannot read {library.name}: {error}.", "Build it again.") from None
