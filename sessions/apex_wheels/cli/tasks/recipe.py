"""`invoke recipe`."""

import re
from collections.abc import Iterator
from json import dumps
from typing import Any

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.pipeline.flags import Flags

_HOW_TO_ADD_CHECKS = """\
# Without a check of its results, the wheel can be staged but never released. Add its own tests, or some Python:
# tests = ["tests"]
# smoke.test_files."tests/test_ops.py" = {}
# smoke.checks."what is checked" = "import ext; assert ext.op(torch.ones(2, device=device)).sum() == 2\""""


@command(path="A folder, an sdist or a git URL; or the name of a recipe")
def recipe(path: str, repo_hashtag: str = "", json: bool = False) -> None:
    """Print the recipe that `build --project PATH` works out, as TOML for apex-wheels.toml."""
    from apex_wheels.pipeline.planner import Planner

    planner = Planner(Flags(project=path, repo_hashtag=repo_hashtag))
    recipes = {name: planner.setup.config.projects[name] for name in planner.projects}
    tables = {name: each.model_dump(mode="json", exclude_defaults=True) for name, each in recipes.items()}
    if json:
        print_json({"projects": tables})
        return
    for name, table in tables.items():
        say("\n".join([f"[projects.{_key(name)}]", *_assignments(table)]))
        if not recipes[name].has_checks:
            say(_HOW_TO_ADD_CHECKS)


def _assignments(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The keys are dotted, so that any line can be added at the end. JSON's values are valid TOML."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _assignments(value, f"{prefix}{_key(key)}.")
        elif value is not None:
            yield f"{prefix}{_key(key)} = {dumps(value, ensure_ascii=False)}"


def _key(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else dumps(text, ensure_ascii=False)
