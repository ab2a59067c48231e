"""The version of a source tree: first as its files state it, and in the end as its own build does."""

import email
from pathlib import Path

from packaging.version import Version

from apex_wheels.plan.metadata import SCM_VARIABLE
from apex_wheels.plan.remote import version_in_tag
from apex_wheels.plan.setup_script import SetupScript
from apex_wheels.plan.version import UNSTATED
from apex_wheels.records.lock import Source
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.model import read_text, read_toml
from apex_wheels.system.versions import parse_version


def stated_version(project: str, recipe: Recipe, tree: Path, source: Source | None = None) -> tuple[Version, str]:
    """The version, and what states it. Files are read, never run: setup.py needs torch and a compiler."""
    name = recipe.version_file
    if (tree / name).is_file():
        return parse_version(read_text(tree / name, 4096).strip(), name), name
    cause = f"The {project} tree has no {name}"
    hint = f"Set `version_file` under [projects.{project}], or add the file with a patch."
    if _names_a_file(recipe):
        raise StageFailed(f"{cause}.", hint)
    for other, read in (("pyproject.toml", _in_pyproject), ("setup.py", _in_setup), ("PKG-INFO", _in_metadata)):
        text = read(tree / other) if (tree / other).is_file() else None
        if text:
            return parse_version(str(text), f"The version in {other}"), other
    if SCM_VARIABLE in recipe.version_variables and SCM_VARIABLE not in recipe.env:
        if source and source.tag and source.tag_commit != source.commit:
            return UNSTATED, "its build"  # which counts the commits since the tag, in the project's own scheme
        # A shallow source, or one that an earlier release locked, has only the name that it was asked by.
        version = version_in_tag(source.tag or source.branch or "") if source else None
        if version:
            return version, "its tag"
        raise StageFailed(
            f"{project} takes its version from git's tags, and no tag with a version leads to this source.",
            f"Fetch its tags or add one, or build an sdist. Or set env.{SCM_VARIABLE} in its recipe.",
        )
    if recipe.pairs_with_torch or any("{version}" in value for value in recipe.env.values()):
        raise StageFailed(f"{cause}, and neither pyproject.toml nor setup.py states its version as plain text.", hint)
    return UNSTATED, "its build"


def final_version(recipe: Recipe, planned: Version, unpacked_wheel: Path) -> Version:
    """The project's own metadata has the last word, unless the recipe relies on a file."""
    (metadata,) = unpacked_wheel.glob("*.dist-info/METADATA")
    built = Version(parse_version(str(_in_metadata(metadata)), "The version of the built wheel").public)
    if recipe.pairs_with_torch or _names_a_file(recipe) or built == UNSTATED:  # setuptools says 0.0.0 if none is given
        return planned
    return Version(f"{built}+{planned.local}")


def _names_a_file(recipe: Recipe) -> bool:
    return bool(recipe.version_file != Recipe.model_fields["version_file"].default)


def _in_pyproject(path: Path) -> object:
    project = read_toml(path).get("project")
    return project.get("version") if isinstance(project, dict) else None


def _in_setup(path: Path) -> object:
    return SetupScript(path.read_bytes()).argument("version", may_guess=True)


def _in_metadata(path: Path) -> object:
    return email.message_from_bytes(path.read_bytes())["Version"]
