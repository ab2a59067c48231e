"""The packages that one project needs to be built, run and tested, and the torch that it accepts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from apex_wheels.plan.metadata import ProjectFiles
from apex_wheels.plan.packages import applying, parse_requirement
from apex_wheels.plan.runtime_requirements import RuntimeRequirements, runtime_requirements
from apex_wheels.projects import project_named
from apex_wheels.records.lock import Patch
from apex_wheels.records.recipe import Recipe

_CHANGES_METADATA = re.compile(rb"(?m)^\+\+\+ .*/(setup\.py|setup\.cfg|pyproject\.toml|[^/\n]*\.txt)\s")


@dataclass(frozen=True)
class BackendAnswer:
    to_build: Sequence[str] = ()
    to_run: Sequence[str] = ()


@dataclass(frozen=True)
class ProjectNeeds:
    """All projects' needs are locked together, though each is installed only for its own build or test."""

    certain: tuple[str, ...]
    likely: tuple[str, ...]  # a lock does without these if it must
    torch: tuple[Requirement, ...]

    def objection_to(self, torch: str, python: str) -> str | None:
        for line in applying(self.torch, python):
            if not parse_requirement(line).specifier.contains(torch, prereleases=True):
                return f"it requires {line}, and the cell has torch {torch}"
        return None


def needs_of(
    project: str,
    recipe: Recipe,
    files: ProjectFiles,
    patches: Sequence[Patch],
    answer: BackendAnswer,
    siblings: Iterable[Recipe],
) -> ProjectNeeds:
    """`files` are not patched."""
    stated = runtime_requirements(files, recipe.distribution, project_named(project).requirements_file)
    if answer.to_run:
        stated = RuntimeRequirements(tuple(map(parse_requirement, answer.to_run)), certain=False)
    ours = [canonicalize_name(each.distribution) for each in siblings]
    dropped = [re.sub(r"[-_.]+", "-", pattern).lower() for pattern in recipe.drop_requirements]
    to_run = _without(map(str, stated.lines), [*ours, *dropped])
    to_build_and_test = (*recipe.requires, *answer.to_build, *_without(recipe.smoke.requirements, ours))
    torch = [each for each in stated.lines if canonicalize_name(each.name) == "torch"]
    if any(_CHANGES_METADATA.search(patch.data) for patch in patches):
        return ProjectNeeds(to_build_and_test, to_run, ())
    if stated.certain:
        return ProjectNeeds((*to_build_and_test, *to_run), (), tuple(torch))
    # Many a setup.py requires exactly the torch that it runs with, and an sdist records its maker's.
    return ProjectNeeds(to_build_and_test, to_run, tuple(each for each in torch if "==" not in str(each.specifier)))


def must_be_asked(project: str, recipe: Recipe, files: ProjectFiles) -> bool:
    """Whether only running the project tells what it needs. That takes its torch, so it is avoided if possible."""
    if files.backend_must_be_asked:
        return True
    if recipe.pin == "related-commits" or files.read("PKG-INFO"):  # the recipe lists it, or the sdist does
        return False
    return not runtime_requirements(files, recipe.distribution, project_named(project).requirements_file).certain


def _without(lines: Iterable[str], patterns: Sequence[str]) -> tuple[str, ...]:
    names = {line: canonicalize_name(parse_requirement(line).name) for line in lines}
    return tuple(line for line, name in names.items() if not any(fnmatchcase(name, each) for each in patterns))
