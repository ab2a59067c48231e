"""Which files of a tree its ops compile, as far as its build scripts tell without being run."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from apex_wheels.plan.setup_script import SetupScript
from apex_wheels.records.recipe import Recipe

_INCLUDE = re.compile(r'#\s*include\s*[<"]([^>"\n]+)')


def files_in_use(recipe: Recipe, ops: Sequence[str], tree: Path, sources: Mapping[str, str]) -> set[str]:
    """Those of `sources`, a map from path to text, that an op names or includes. In doubt, all of them."""

    def matching(name: str) -> list[str]:
        ending = "/" + posixpath.normpath(name).replace("../", "")
        return [path for path in sources if f"/{path}".endswith(ending)]

    pending: list[str] = []
    for names in _named_by_ops(recipe, ops, tree):
        of_this_op = [path for name in names for path in matching(name)]
        if not of_this_op:
            return set(sources)
        pending += of_this_op
    if not pending:
        return set(sources)
    found: set[str] = set()
    followed: set[str] = set()
    while pending:
        path = pending.pop()
        found.add(path)
        for header in set(_INCLUDE.findall(sources[path])) - followed:
            followed.add(header)
            pending += matching(header)
    return found


def _named_by_ops(recipe: Recipe, ops: Sequence[str], tree: Path) -> list[list[str]]:
    """The strings in the definition of each op."""
    builders = list(tree.glob("op_builder/*.py"))
    if recipe.jit_loader and builders:
        # Every op is compiled: now, or on first use.
        return [[text for path in builders for text in SetupScript(path.read_bytes()).strings]]
    if not (tree / "setup.py").is_file():
        return []
    script = SetupScript((tree / "setup.py").read_bytes())
    names: list[str] = []
    for word in ops:
        names += recipe.ops if word.lower() == "default" else [word]
    return [script.strings_beside(name) for name in names]
