"""What is built. A project is its recipe, `<name>.toml`, and a subclass of `Project` where data is not enough."""

from collections.abc import Iterable
from pathlib import Path

from apex_wheels.projects.apex import Apex
from apex_wheels.projects.base import Project
from apex_wheels.projects.pytorch import PyTorch

__all__ = ["DEFAULT_PROJECT", "PROJECTS", "TORCH_PROJECT", "Project", "project_named", "torch_builder"]

DEFAULT_PROJECT = Apex("apex")
TORCH_PROJECT = PyTorch("pytorch")
_FIRST = (DEFAULT_PROJECT, TORCH_PROJECT, Project("torchvision"), Project("torchaudio"))  # stored locks have this order
_OTHER_RECIPES = set(Path(__file__).parent.glob("*.toml")) - {project.recipe_file for project in _FIRST}
PROJECTS = (*_FIRST, *(Project(path.stem) for path in sorted(_OTHER_RECIPES)))


def project_named(name: str) -> Project:
    """A project from the user's own settings has nothing but its recipe."""
    return next((project for project in PROJECTS if project.name == name), Project(name))


def torch_builder(names: Iterable[str]) -> Project | None:
    """The one of a run's projects that the others are built against. None if the run takes a ready-made torch."""
    return next((project for project in map(project_named, names) if project.provides_torch), None)
