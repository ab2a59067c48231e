"""Modules that a wheel's code imports and its source has, but that its setup.py did not ship.

Importing the package finds only those that are needed at once. The others would fail in the middle of a user's work.
"""

import ast
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from apex_wheels.system.errors import StageFailed

# Projects leave these out on purpose, or ship them by accident.
FOR_DEVELOPERS = frozenset({"test", "tests", "example", "examples", "benchmarks", "docs", "third_party"})
_SHOWN = 5


def refuse_left_out_modules(project: Path, unpacked: Path) -> None:
    found: dict[str, str] = {}
    for script in sorted(unpacked.rglob("*.py")):
        name = PurePosixPath(script.relative_to(unpacked))
        for line, module in _imports_of(script, name.parent):
            if _is_left_out(module, project, unpacked):
                found.setdefault(".".join(module.parts), f"{name}:{line}")
    if found:
        listed = "".join(f"\n  {module}, at {place}" for module, place in list(found.items())[:_SHOWN])
        raise StageFailed(
            f"The wheel imports modules that its source has, and that it does not ship:{listed}",
            "find_packages() leaves out a folder that has no __init__.py. Add one, or name the package, with a patch.",
        )


def _is_left_out(module: PurePosixPath, project: Path, unpacked: Path) -> bool:
    if not module.parts or not FOR_DEVELOPERS.isdisjoint(module.parts) or not (unpacked / module.parts[0]).is_dir():
        return False
    if (unpacked / module).is_dir() or any((unpacked / module.parent).glob(f"{module.name}.*")):
        return False
    in_source = [root / module for root in (project, project / "src", project / "python")]
    return any(path.with_suffix(".py").is_file() or any(path.rglob("*.py")) for path in in_source)


def _imports_of(script: Path, package: PurePosixPath) -> Iterator[tuple[int, PurePosixPath]]:
    """Each module with the line that imports it. A name after `from ... import` may be a module too."""
    if not FOR_DEVELOPERS.isdisjoint(package.parts) or script.stem.startswith("test_"):
        return
    try:
        tree = ast.parse(script.read_bytes())
    except (SyntaxError, ValueError):  # for a later Python than this one
        return
    for node in _unguarded(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, PurePosixPath(*alias.name.split("."))) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.parts):
            start = package.parts[: len(package.parts) - node.level + 1] if node.level else ()
            module = PurePosixPath(*start, *(node.module or "").split("."))
            yield node.lineno, module
            yield from ((node.lineno, module / alias.name) for alias in node.names if alias.name != "*")


def _unguarded(node: ast.AST) -> Iterator[ast.AST]:
    """The statements outside `try` and `if`, under which a project may well expect a module to be absent."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and not isinstance(child, ast.Try | ast.If):
            yield child
            yield from _unguarded(child)
        elif isinstance(child, ast.If) and ast.unparse(child.test) == "torch.cuda.is_available()":  # true for users
            yield from _unguarded(ast.Module(child.body, []))
