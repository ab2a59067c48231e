"""What our wheel requires: all that the project says, and the very torch that it was built with."""

from collections.abc import Collection, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from apex_wheels.plan.torch_sources import TorchSource
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.versions import applies_to


def wheel_requirements(
    manifest: Manifest, torch: TorchSource, declared: Sequence[str], *, is_pure: bool, uses_setuptools: bool
) -> list[str]:
    """The lines of Requires-Dist. A pure-Python wheel is not bound to a build of torch."""
    requirements = {line: _parse(line) for line in declared}
    assert manifest.versions
    python = manifest.versions.python  # the whole version, since a marker may ask for its last number
    for requirement in requirements.values():
        if torch.version and _name(requirement) == "torch" and applies_to(requirement, python):
            _check_torch(manifest.project, torch.version, requirement)
    ours = [] if is_pure else torch.wheel_requirements(manifest.family.chips)
    pinned = {_name(Requirement(line)) for line in ours}

    def is_kept(requirement: Requirement) -> bool:
        name = _name(requirement)
        if name == "torch":  # only the bare name says nothing that our pin does not
            return name not in pinned or str(requirement).lower() != name
        replaced = name in pinned and applies_to(requirement, python)
        return not (replaced or manifest.recipe.drops(name))

    siblings = {canonicalize_name(recipe.distribution) for recipe in manifest.lock.recipes.values()}
    lines = [_by_name_if_ours(line, siblings) for line, requirement in requirements.items() if is_kept(requirement)]
    lines += [*manifest.recipe.add_requirements, *ours]
    names = {_name(requirement) for requirement in map(Requirement, lines) if applies_to(requirement, python)}
    if uses_setuptools and not is_pure and "setuptools" not in names:  # few environments have it unasked
        lines.append("setuptools")
    return list(dict.fromkeys(lines))


def _by_name_if_ours(line: str, siblings: Collection[str]) -> str:
    """Our install lines give a sibling's address, and an installer refuses a second one."""
    requirement = Requirement(line)
    if not (requirement.url and _name(requirement) in siblings):
        return line
    requirement.url = None
    return str(requirement)


def _check_torch(project: str, version: str, requirement: Requirement) -> None:
    if requirement.url or not requirement.specifier.contains(version, prereleases=True):
        raise StageFailed(
            f"{project} requires {requirement}, and this cell has torch {version}.",
            "Choose a torch that it supports with --torch, or another version of the project.",
        )


def _parse(line: str) -> Requirement:
    try:
        return Requirement(line)
    except InvalidRequirement:
        raise StageFailed(f"The project has a requirement that pip cannot read: {line}", "Patch it.") from None


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)
