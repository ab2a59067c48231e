"""The packages that one project needs to be built, run and tested, and the torch and Triton that it accepts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from apex_wheels.plan.metadata import ProjectFiles
from apex_wheels.plan.packages import PINNED_BY_TORCH, applying
from apex_wheels.plan.runtime_requirements import RuntimeRequirements, runtime_requirements, valid_requirements
from apex_wheels.projects import project_named
from apex_wheels.records.lock import Patch
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.errors import UsageError
from apex_wheels.system.versions import parse_requirement, requirement_name

_OF_THE_CELL = ("torch", *PINNED_BY_TORCH)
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
    bounds: tuple[Requirement, ...]  # on the packages that the cell decides

    def objection_to(self, versions: Mapping[str, str], python: str) -> str | None:
        """`versions` are the cell's, by package."""
        versions = {**versions, "python": python}
        for bound in map(parse_requirement, applying(self.bounds, python)):
            name = canonicalize_name(bound.name)
            if name not in versions:
                continue
            releases = [f"{python}.0", f"{python}.99"] if name == "python" else [versions[name]]
            if not any(bound.specifier.contains(release, prereleases=True) for release in releases):
                return f"it requires {bound}, and the cell has {name} {versions[name]}"
        return None


def needs_of(
    project: str,
    recipe: Recipe,
    files: ProjectFiles,
    patches: Sequence[Patch],
    answer: BackendAnswer,
    siblings: Iterable[Recipe],
) -> ProjectNeeds:
    stated = runtime_requirements(files, recipe.distribution, project_named(project).requirements_file)
    if answer.to_run:
        stated = RuntimeRequirements(tuple(map(parse_requirement, answer.to_run)), certain=False)
    ours = [canonicalize_name(each.distribution) for each in siblings]
    to_build = {requirement_name(line) for line in (*recipe.requires, *answer.to_build)}
    if of_the_run := sorted(to_build.intersection(ours) - {"torch"}):
        raise UsageError(
            f"{project} asks for {', '.join(of_the_run)} while it is built, but a build cannot use our wheels.",
            f"If it builds without, take that out of `requires` under [projects.{project}].",
        )
    kept = [each for each in stated.lines if not recipe.drops(each.name)]
    to_run = _without(map(str, kept), ours)
    of_the_recipe = (*recipe.smoke.requirements, *recipe.add_requirements)
    to_build_and_test = (*recipe.requires, *answer.to_build, *_without(of_the_recipe, ours))
    bounds = tuple(each for each in kept if canonicalize_name(each.name) in _OF_THE_CELL)
    declared = _declared_bounds(files)
    if stated.certain:
        return ProjectNeeds((*to_build_and_test, *to_run), (), bounds + declared)
    if _change_metadata(patches):  # an sdist's record is older than they are
        return ProjectNeeds(to_build_and_test, to_run, declared)
    # Many a setup.py requires exactly the torch that it runs with, and an sdist records its maker's.
    return ProjectNeeds(to_build_and_test, to_run, tuple(each for each in bounds if not _pins_torch(each)) + declared)


def _declared_bounds(files: ProjectFiles) -> tuple[Requirement, ...]:
    """On Python, and on the torch that the project is built with."""
    to_build = valid_requirements(map(str, files.build_requirements))
    on_torch = (each for each in to_build if canonicalize_name(each.name) == "torch")
    return (*on_torch, *valid_requirements([f"python{files.requires_python}"]))


def must_be_asked(project: str, recipe: Recipe, files: ProjectFiles, patches: Sequence[Patch]) -> bool:
    """Whether only running the project tells what it needs. That takes its torch, so it is avoided if possible."""
    if files.backend_must_be_asked:
        return True
    is_listed = recipe.pin == "related-commits" or files.read("PKG-INFO")  # by the recipe, or by the sdist
    if is_listed and not _change_metadata(patches):
        return False
    return not runtime_requirements(files, recipe.distribution, project_named(project).requirements_file).certain


def _pins_torch(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name) == "torch" and "==" in str(requirement.specifier)


def _change_metadata(patches: Sequence[Patch]) -> bool:
    return any(_CHANGES_METADATA.search(patch.data) for patch in patches)


def _without(lines: Iterable[str], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(line for line in lines if requirement_name(line) not in names)
