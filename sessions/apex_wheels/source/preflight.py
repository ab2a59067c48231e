"""Conflict markers, Python syntax errors and Git LFS pointers in what a wheel ships, which no compiler would see."""

import json
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from apex_wheels.plan.metadata import project_name_of
from apex_wheels.plan.project_source import ProjectSource
from apex_wheels.source.checkout import UPSTREAM
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import git, try_git
from apex_wheels.system.interpreters import Interpreter
from apex_wheels.system.versions import major_minor

_SCRIPT = Path(__file__).with_name("standalone") / "check_syntax.py"
# Git labels both ends of a conflict. A row of these signs, or of `=`, may underline a title.
_MARKER = re.compile(rb"^(?:<{7}|>{7}) +\S", re.MULTILINE)
_NAMED_PYTHON = re.compile(r"(?<![a-z])py(3)(\d\d)(?!\d)")
_POINTER, _LONGEST_POINTER = b"version https://git-lfs.github.com/spec/", 1024
# A pointer among these matters only if it turns up in the wheel. Any other may be read by the build.
_NOT_BUILT = re.compile(r"(^|/)(docs?|examples?|benchmarks?|notebooks?|tests?)/|\.(png|jpe?g|gif|svg|mp4|pdf|ipynb)$")
_SNIFFED_BYTES = 8000  # as git tells a binary file
_FAULTS_SHOWN = 10


def check_tree(locked: ProjectSource, tree: Path, python: Interpreter | None) -> None:
    """Check the files that the wheel is sure to ship, before anything is installed or compiled."""
    listed = try_git(tree, "grep", "-z", "--files-with-matches", "-F", _POINTER.decode()).stdout.split("\0")[:-1]
    _refuse_pointers(locked, tree, [name for name in listed if not _NOT_BUILT.search(name) or _is_a_test(locked, name)])
    if python:
        _check(locked, tree, tree, _sure_to_ship(locked, tree), python)


def check_unpacked(locked: ProjectSource, tree: Path, unpacked: Path, python: Interpreter) -> None:
    """Check the other files, since only the build can tell what else its setup.py ships."""
    names = (path.relative_to(unpacked) for path in unpacked.rglob("*") if path.is_file())
    shipped = {name.as_posix() for name in names if not name.parts[0].endswith(".dist-info")}
    _refuse_pointers(locked, unpacked, shipped)
    _check(locked, tree, unpacked, shipped - _sure_to_ship(locked, tree), python)


def _is_a_test(locked: ProjectSource, name: str) -> bool:
    """Whether the file is among the tests that travel with the wheel and gate it."""
    return bool(locked.recipe.smoke.active_files) and any(map(Path(name).is_relative_to, locked.recipe.tests))


def _refuse_pointers(locked: ProjectSource, root: Path, names: Collection[str]) -> None:
    small = (name for name in sorted(names) if (root / name).stat().st_size < _LONGEST_POINTER)
    if pointers := [name for name in small if (root / name).read_bytes().startswith(_POINTER)]:
        raise StageFailed(
            f"These files of {locked.project} hold a Git LFS pointer in place of their data: "
            + ", ".join(pointers[:_FAULTS_SHOWN]),
            "Run `git lfs pull` in a clone and build that folder, or build an sdist. "
            "If the wheel does not need such a file, delete it with a patch.",
        )


def _sure_to_ship(locked: ProjectSource, tree: Path) -> set[str]:
    """The modules of the project's own package, setup.py, and what the project says that it ships besides."""
    package = project_name_of(locked.recipe.distribution)
    root = locked.recipe.folder_in(tree)
    paths = [*_modules(root / package), *_modules(root / "src" / package), root / "setup.py"]
    paths += [path for pattern in locked.project.shipped_sources(root) for path in root.glob(pattern)]
    return {path.relative_to(tree).as_posix() for path in paths if path.is_file()}


def _modules(package: Path) -> Iterator[Path]:
    if (package / "__init__.py").is_file():
        for path in package.iterdir():
            if path.suffix == ".py":
                yield path
            elif path.is_dir() and not package.resolve().is_relative_to(path.resolve()):  # a link may lead back up
                yield from _modules(path)


def _check(locked: ProjectSource, tree: Path, root: Path, names: Collection[str], python: Interpreter) -> None:
    faults = {}
    for name in names:
        if line := _marker_line(root / name):
            faults[name] = (line, "a merge-conflict marker")
    modules = [name for name in names if name.endswith(".py") and not _is_for_later_python(name, python)]
    for name, (line, message) in _syntax_errors(root, modules, python).items():
        faults.setdefault(name, (line, f"Python {python.minor} cannot read this: {message}"))
    if not faults:
        return
    shown = sorted(faults.items())[:_FAULTS_SHOWN]
    lines = [_place(locked, tree, name, line, what) for name, (line, what) in shown]
    more = [f"and {len(faults) - len(shown)} more"] if len(faults) > len(shown) else []
    raise StageFailed(
        "\n  ".join([f"The {locked.project} wheel would ship broken files:", *lines, *more]),
        "Fix them with a patch, or choose another commit with --repo-hashtag.",
    )


def _marker_line(path: Path) -> int | None:
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
        if b"\0" in start:
            return None
        text = (start + file.read()).removeprefix(b"\xef\xbb\xbf")
    marker = _MARKER.search(text)
    return text.count(b"\n", 0, marker.start()) + 1 if marker else None


def _is_for_later_python(name: str, python: Interpreter) -> bool:
    """Older Pythons never import a module such as torch's py312_intrinsics.py."""
    return any(tuple(map(int, version)) > major_minor(python.minor) for version in _NAMED_PYTHON.findall(name))


def _syntax_errors(root: Path, names: list[str], python: Interpreter) -> dict[str, tuple[int, str]]:
    if not names:
        return {}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as listed:
        json.dump(names, listed)
        listed.flush()
        result = process.run([python.executable, "-I", "-S", "-Xutf8", "-Wignore", _SCRIPT, listed.name], cwd=root)
    return dict(json.loads(result.stdout))


def _place(locked: ProjectSource, tree: Path, name: str, line: int, what: str) -> str:
    """The file to mend, which may lie behind a link, and the commit that last changed the line."""
    real = (tree / name).resolve()
    if real.is_relative_to(tree.resolve()):
        name = real.relative_to(tree.resolve()).as_posix()
    blamed = _blame(tree, "HEAD", name, line)
    if blamed and blamed.commit != git(tree, "rev-parse", UPSTREAM):
        origin = f"from the patch or submodule commit {blamed.subject!r}"
    elif locked.source.dirty:
        origin = f"in {locked.source.repo}"
    elif blamed:  # the tree has no history, but the cache has
        blamed = _blame(locked.repository.path, blamed.commit, name, blamed.line) or blamed
        origin = f"commit {blamed.commit[:12]}, {blamed.subject!r}"
    else:
        origin = f"commit {str(locked.source.commit)[:12]}"
    return f"{name}:{line}: {what} ({origin})"


class _Blame(NamedTuple):
    commit: str
    line: int  # in that commit
    subject: str


def _blame(repository: Path, commit: str, name: str, line: int) -> _Blame | None:
    said = try_git(repository, "blame", "--porcelain", f"-L{line},{line}", commit, "--", name).stdout
    found = re.match(r"(\w+) (\d+) .*?^summary ([^\n]*)", said, re.DOTALL | re.MULTILINE)
    return _Blame(found[1], int(found[2]), found[3]) if found else None
