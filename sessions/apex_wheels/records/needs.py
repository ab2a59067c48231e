"""Which of a run's other projects, its siblings, a wheel needs. Only those can hold it back."""

from collections.abc import Iterable

from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from apex_wheels.projects import torch_builder
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import StageFailed


def requirements_of(manifest: Manifest, metadata: bytes) -> tuple[str, ...]:
    """All that must be installed beside the wheel but torch, each with its extras and the versions that will do."""
    recipes = manifest.lock.recipes
    undeclared = [recipes[name].distribution if name in recipes else name for name in manifest.recipe.needs]
    declared = parse_email(metadata)[0].get("requires_dist", [])
    wanted = _applying([*declared, *undeclared], manifest)
    return tuple(dict.fromkeys(_plain(each) for each in wanted if each.name != "torch"))


def _plain(requirement: Requirement) -> str:
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


def projects_needed(manifest: Manifest, metadata: bytes, *, to_test: bool = False) -> tuple[str, ...]:
    """The siblings that it needs directly. If the run builds torch, that is one of them."""
    lock = manifest.lock
    lines = [*requirements_of(manifest, metadata), *(manifest.recipe.smoke.requirements if to_test else ())]
    distributions = {each.name for each in _applying(lines, manifest)}
    if torch_builder(lock.projects):
        distributions.add("torch")
    siblings = [name for name in lock.projects if name != manifest.project]
    return tuple(name for name in siblings if canonicalize_name(lock.recipes[name].distribution) in distributions)


def sibling_distributions(manifest: Manifest, metadata: bytes) -> tuple[str, ...]:
    """The names in `requirements_of` that only a wheel of ours may satisfy."""
    recipes = manifest.lock.recipes
    projects = [*projects_needed(manifest, metadata), *manifest.recipe.needs]
    names = {canonicalize_name(recipes[name].distribution if name in recipes else name) for name in projects}
    return tuple(sorted(name for name in names if name != "torch"))


def _applying(lines: Iterable[str], manifest: Manifest) -> list[Requirement]:
    """The requirements that hold in the wheel's Python when no extra is asked for, with canonical names."""
    full_version = manifest.versions.python if manifest.versions else manifest.python
    facts = {"python_version": manifest.python, "python_full_version": full_version, "extra": ""}
    try:
        requirements = [Requirement(line) for line in lines]
    except InvalidRequirement as error:
        raise StageFailed(f"{manifest.project} has a requirement that pip cannot read:\n{error}") from None
    for requirement in requirements:
        requirement.name = canonicalize_name(requirement.name)
    return [each for each in requirements if each.marker is None or each.marker.evaluate(facts)]
