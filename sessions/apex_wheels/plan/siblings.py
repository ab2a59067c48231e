"""Which of the team's projects a source asks for, as far as that is known before a wheel exists."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

from packaging.utils import canonicalize_name

from apex_wheels.plan.config import Config
from apex_wheels.plan.metadata import ProjectFiles
from apex_wheels.plan.packages import applying
from apex_wheels.plan.runtime_requirements import runtime_requirements
from apex_wheels.projects import PROJECTS, project_named
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.errors import ApexWheelsError
from apex_wheels.system.versions import parse_requirement


def names_asked_for(project: str, config: Config, files: ProjectFiles, answered: Sequence[str]) -> set[str]:
    """All that it needs to be built, run and tested, but torch. `answered` is what its backend says that it needs."""
    recipe = config.projects[project]
    to_run = [parse_requirement(line) for line in answered]
    with contextlib.suppress(ApexWheelsError):  # locking its packages meets that again, and records it
        to_run += runtime_requirements(files, recipe.distribution, project_named(project).requirements_file).lines
    of_the_recipe = map(parse_requirement, (*recipe.requires, *recipe.smoke.requirements, *recipe.add_requirements))
    wanted = [*of_the_recipe, *(each for each in to_run if not recipe.drops(each.name))]
    lines = {line for python in config.matrix.pythons for line in applying(wanted, python)}
    names = [*recipe.needs, *(parse_requirement(line).name for line in lines)]
    return {str(canonicalize_name(name)) for name in names} - {"torch"}


def answering_to(names: Collection[str], projects: Sequence[str], recipes: Mapping[str, Recipe]) -> tuple[str, ...]:
    return tuple(project for project in projects if not _spellings(project, recipes).isdisjoint(names))


def missing_from(
    run: Sequence[str], asked_for: Collection[str], config: Config, name_at: Callable[[str], str], *, packaged: bool
) -> list[str]:
    """The siblings that a run lacks, as words for --project. Otherwise the default index would supply a namesake.

    With `packaged`, a packaged recipe counts too, although the settings do not list it.
    """
    present = {spelling for project in run for spelling in _spellings(project, config.projects)}
    wanted = set(asked_for) - present
    if not wanted:
        return []
    ours = {project.name for project in PROJECTS}
    recipes = [name for name in config.projects if packaged or name not in ours]
    named = [*recipes, *(name for project in run for name in config.projects[project].needs)]
    listed = {name_at(word.strip()).partition("==")[0].strip(): word for word in (*named, *config.matrix.projects)}
    words = {canonicalize_name(name): word for name, word in listed.items()}
    return [word for name, word in words.items() if not _spellings(name, config.projects).isdisjoint(wanted)]


def _spellings(project: str, recipes: Mapping[str, Recipe]) -> set[str]:
    name = canonicalize_name(project)
    own = [recipe.distribution for key, recipe in recipes.items() if canonicalize_name(key) == name]
    return {name, *map(canonicalize_name, own)}
