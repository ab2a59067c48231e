"""Which of the team's projects a source asks for, as far as that is known before a wheel exists."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

from packaging.utils import canonicalize_name

from apex_wheels.plan.config import Config
from apex_wheels.plan.metadata import ProjectFiles
from apex_wheels.plan.packages import parse_requirement
from apex_wheels.plan.runtime_requirements import runtime_requirements
from apex_wheels.plan.torch_sources import configured_source
from apex_wheels.projects import PROJECTS, project_named
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.errors import ApexWheelsError


def names_asked_for(project: str, recipe: Recipe, files: ProjectFiles) -> set[str]:
    """All that it needs to be built, run and tested, but torch."""
    lines = [*recipe.requires, *recipe.smoke.requirements, *recipe.add_requirements]
    names = [*recipe.needs, *(parse_requirement(line).name for line in lines)]
    with contextlib.suppress(ApexWheelsError):  # locking its packages meets that again, and records it
        stated = runtime_requirements(files, recipe.distribution, project_named(project).requirements_file)
        names += [each.name for each in stated.lines if not ("extra" in str(each.marker) or recipe.drops(each.name))]
    return {str(canonicalize_name(name)) for name in names} - {"torch"}


def answering_to(names: Collection[str], projects: Sequence[str], recipes: Mapping[str, Recipe]) -> tuple[str, ...]:
    return tuple(project for project in projects if not _spellings(project, recipes).isdisjoint(names))


def missing_from(
    run: Sequence[str], asked_for: Collection[str], config: Config, name_at: Callable[[str], str] = str
) -> list[str]:
    """The siblings that a run lacks, as words for --project. Otherwise the default index would supply a namesake."""
    present = {spelling for project in run for spelling in _spellings(project, config.projects)}
    wanted = set(asked_for) - present
    if not wanted:
        return []
    named = [*_recipes_to_build(config), *(name for project in run for name in config.projects[project].needs)]
    listed = {name_at(word.strip()).partition("==")[0].strip(): word for word in (*named, *config.matrix.projects)}
    words = {canonicalize_name(name): word for name, word in listed.items()}
    return [word for name, word in words.items() if not _spellings(name, config.projects).isdisjoint(wanted)]


def _recipes_to_build(config: Config) -> list[str]:
    """The default index's torchvision, say, is for another torch. One that is installed beside the torch is not."""
    packaged = {project.name for project in PROJECTS}
    installs = configured_source(config).installs_pins
    return [name for name in config.projects if installs or name not in packaged]


def _spellings(project: str, recipes: Mapping[str, Recipe]) -> set[str]:
    name = canonicalize_name(project)
    own = [recipe.distribution for key, recipe in recipes.items() if canonicalize_name(key) == name]
    return {name, *map(canonicalize_name, own)}
