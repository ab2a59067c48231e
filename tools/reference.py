"""`python -m tools.reference`: write the parts of docs/reference/ that come from the code."""

import collections
import functools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import invoke

from apex_wheels.cli.program import namespace
from apex_wheels.cli.tasks.recipes import HEADERS, row_of
from apex_wheels.plan.config import Config, load_config
from apex_wheels.projects.catalogue import catalogue

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
_TASKS_INTRODUCTION = """\
# Tasks and flags

<!-- Generated. Change the help texts in the code, then run `./dev python -m tools.reference`. -->

In a checkout, run a task as `invoke TASK`. If you installed the tool, run it as `apex-wheels TASK` in any folder.
`invoke --help TASK` prints the same help. For exit codes and JSON, see [the interface](interface.md).
"""
_GROUPS = {
    "the cell flags": ("--python VALUE", "--torch VALUE", "--gfx VALUE"),
    "the source flags": (
        *("--project VALUE", "--repo-hashtag VALUE", "--gitrepo-origin VALUE", "--torch-dir VALUE"),
        *("--require-related-commit", "--installed"),
    ),
    "the channel flags": ("--dev", "--nightly", "--release", "--channel VALUE", "--to VALUE"),
}
_TABLE_HEADING = re.compile(r"#+ `\[(.+)\]`")
_ROW = re.compile(r"\| `(\w+)` \|[^|]*\|(.*)")


def tasks_page() -> str:
    contexts = sorted(namespace.to_contexts(), key=lambda task: task.name)
    tasks = {task.name: {_as_typed(name, flag): flag.help for name, flag in task.flags.items()} for task in contexts}
    shared = _shared_flags(tasks.values())
    sections = [_TASKS_INTRODUCTION, "## Shared flags\n"]
    for group, names in _GROUPS.items():
        sections.append(f"These are {group}:\n\n" + _flag_list({flag: shared[flag] for flag in names}))
    grouped = {flag for names in _GROUPS.values() for flag in names}
    sections.append(
        "Several tasks also take these:\n\n" + _flag_list({f: shared[f] for f in shared if f not in grouped})
    )
    for name, flags in tasks.items():
        own = {flag: meaning for flag, meaning in flags.items() if shared.get(flag) != meaning}
        taken = _in_groups([flag for flag in flags if flag not in own])
        sections.append(f"## {name}\n\n{namespace[name].__doc__} It takes {', '.join(taken)}.\n")
        if own:
            sections.append(_flag_list(own))
    return "\n".join(sections)


def _in_groups(flags: list[str]) -> list[str]:
    """The flags, with a group's name in place of all that it holds."""
    whole = [group for group, names in _GROUPS.items() if set(names) <= set(flags)]
    others = (flag for flag in flags if not any(flag in _GROUPS[group] for group in whole))
    return [*whole, *(f"`{flag.removesuffix(' VALUE')}`" for flag in others)]


def _shared_flags(tasks: Iterable[dict[str, str]]) -> dict[str, str]:
    """The most common meaning of each flag, if two or more tasks give it that meaning."""
    uses = collections.Counter(row for flags in tasks for row in flags.items())
    shared: dict[str, str] = {}
    for (flag, meaning), count in uses.most_common():
        if count >= 2:
            shared.setdefault(flag, meaning)
    return dict(sorted(shared.items()))


def _flag_list(flags: dict[str, str]) -> str:
    return "".join(f"- `{flag}`: {meaning}.\n" for flag, meaning in flags.items())


def _as_typed(name: str, flag: invoke.Argument) -> str:
    if flag.positional:
        return flag.name.upper()
    if flag.kind is bool:
        return name.replace("--", "--[no-]") if flag.default else name
    return f"{name} VALUE"


def settings() -> dict[str, str]:
    """Each key's default, as the reference shows it. In a key, `*` stands for a name that the user chooses."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, clear=True):
        packaged = load_config(Path(empty)).model_dump(mode="json")
    schema = Config.model_json_schema()

    def walk(node: dict[str, Any], path: tuple[str, ...], required: bool) -> Iterator[tuple[str, str]]:
        named = [node.get("additionalProperties"), *node.get("patternProperties", {}).values()]
        if "$ref" in node:
            table = schema["$defs"][node["$ref"].rpartition("/")[2]]
            for key, child in table["properties"].items():
                yield from walk(child, (*path, key), key in table.get("required", ()))
        elif tables := [each for each in named if isinstance(each, dict) and "$ref" in each]:
            yield from walk(tables[0], (*path, "*"), False)
        elif "*" not in path:
            yield ".".join(path), _shown(functools.reduce(dict.get, path, packaged))
        else:
            yield ".".join(path), "required" if required else _shown(node.get("default"))

    rows = (row for key, node in schema["properties"].items() for row in walk(node, (key,), False))
    return {key: default for key, default in rows if not key.startswith("slurm.smoke.")}  # the keys of slurm.build


def _shown(value: object) -> str:
    return "" if value in (None, [], {}) else f"`{json.dumps(value)}`"


def rows_of(page: str) -> Iterator[tuple[str, str | None]]:
    """Each line of the settings page, with the full key if the line is a row that describes one."""
    table = None
    for line in page.splitlines():
        if line.startswith("#"):
            heading = _TABLE_HEADING.fullmatch(line)
            table = heading and re.sub(r'"?<\w+>"?', "*", heading[1])
        row = _ROW.fullmatch(line)
        yield line, f"{table}.{row[1]}" if table and row else None


def settings_page() -> str:
    """The meanings are written by hand, and the defaults are filled in."""
    defaults, lines = settings(), []
    for line, key in rows_of((REFERENCE / "settings.md").read_text()):
        row = _ROW.fullmatch(line)
        lines.append(f"| `{row[1]}` | {defaults[key]} |{row[2]}" if row and key in defaults else line)
    return "\n".join([*lines, ""])


def recipes_page() -> str:
    rows = [HEADERS, ["---"] * len(HEADERS), *map(row_of, catalogue())]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: table, (REFERENCE / "recipes.md").read_text())


if __name__ == "__main__":
    (REFERENCE / "recipes.md").write_text(recipes_page())
    (REFERENCE / "tasks.md").write_text(tasks_page())
    (REFERENCE / "settings.md").write_text(settings_page())
