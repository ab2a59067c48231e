"""How a function's parameters become a task's flags.

A parameter whose type is a dataclass stands for a group of flags, with one flag for each field. A flag whose default is
`()` may be repeated. Keyword-only parameters are not flags: they are for a Nox session, which calls the same function.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

SHARED_HELP = {
    "python": "Python versions, such as 3.12. Give several with commas, or say 'all'",
    "torch": "torch branches, such as 2.9 or nightly. Give several with commas, or say 'all'",
    "gfx": "GPU families, such as gfx94X-dcgpu. Give several with commas, or say 'all'",
    "json": "Print one JSON document, and nothing else, on standard output",
    "project": "NAME, NAME==VERSION, a folder, sdist or git URL. With several, the source flags apply to the first",
    "repo_hashtag": "A commit, tag or branch of the project, in place of the pinned one",
    "gitrepo_origin": "Fetch the project from this repository",
    "torch_dir": "Read related_commits from this PyTorch checkout",
    "require_related_commit": "Fail unless the commit is the one in related_commits, on nightly too",
    "source_dir": "Take this folder or sdist as the project's source, uncommitted edits included",
    "installed": "Use the torch and ROCm that are already installed",
    "slurm": "Run the cells as Slurm jobs, and wait for them",
    "dry": "Print the plan and change nothing",
    "ops": "Ops to prebuild: default, all, jit (none), or names with commas",
    "skip_ops": "Ops to leave out of those",
    "jobs": "Compilers to run at once, over all cells",
}


def flags_of(function: Callable[..., None]) -> dict[str, inspect.Parameter]:
    flags: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if _is_group(parameter):
            flags |= inspect.signature(parameter.annotation).parameters
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            flags[name] = parameter
    return flags


def call_with_flags(function: Callable[..., None], values: Mapping[str, Any]) -> None:
    """Gather the values into the function's groups, and call it."""
    arguments = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    for name, parameter in inspect.signature(function).parameters.items():
        if _is_group(parameter):
            given = [field.name for field in dataclasses.fields(parameter.annotation) if field.name in arguments]
            arguments[name] = parameter.annotation(**{flag: arguments.pop(flag) for flag in given})
    function(**arguments)


def _is_group(parameter: inspect.Parameter) -> bool:
    return dataclasses.is_dataclass(parameter.annotation)
