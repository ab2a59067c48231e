"""Which of a run's other projects, its siblings, a wheel needs. Only those can hold it back."""

import re
from collections.abc import Collection, Iterable

from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from apex_wheels.projects import torch_builder
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.versions import applies_to

_EXTRA = re.compile(r"""extra\s*==\s*["']([^"']+)""")


def requirements_of(manifest: Manifest, metadata: bytes, extras: Collection[str] = ()) -> tuple[str, ...]:
    """All that must be installed beside the wheel but torch, each with its extras and the versions that will do."""
    recipes = manifest.lock.recipes
    undeclared = [recipes[name].distribution if name in recipes else name for name in manifest.recipe.needs]
    declared = parse_email(metadata)[0].get("requires_dist", [])
    wanted = _applying([*declared, *undeclared], manifest, extras)
    return tuple(dict.fromkeys(_plain(each) for each in wanted if each.name != "torch"))


def requirements_by_extra(manifest: Manifest, metadata: bytes) -> dict[str, tuple[str, ...]]:
    """What each of the wheel's extras adds."""
    always = requirements_of(manifest, metadata)
    added = {}
    markers = " ".join(parse_email(metadata)[0].get("requires_dist", []))
    for extra in dict.fromkeys(map(canonicalize_name, _EXTRA.findall(markers))):
        added[str(extra)] = tuple(line for line in requirements_of(manifest, metadata, [extra]) if line not in always)
    return added


def _plain(requirement: Requirement) -> str:
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


def projects_needed(
    manifest: Manifest, metadata: bytes, extras: Collection[str] = (), *, to_test: bool = False
) -> dict[str, frozenset[str]]:
    """The siblings that it needs directly, each with the extras that it asks for. A torch of the run is one."""
    lock = manifest.lock
    lines = [*requirements_of(manifest, metadata, extras), *(manifest.recipe.smoke.requirements if to_test else ())]
    wanted: dict[str, frozenset[str]] = {"torch": frozenset()} if torch_builder(lock.projects) else {}
    for requirement in _applying(lines, manifest):
        wanted[requirement.name] = wanted.get(requirement.name, frozenset()) | requirement.extras
    siblings = {name: canonicalize_name(lock.recipes[name].distribution) for name in lock.projects}
    return {name: wanted[each] for name, each in siblings.items() if each in wanted and name != manifest.project}


def sibling_distributions(manifest: Manifest, metadata: bytes) -> tuple[str, ...]:
    """The names in `requirements_of` that only a wheel of ours may satisfy."""
    recipes = manifest.lock.recipes
    projects = [*projects_needed(manifest, metadata), *manifest.recipe.needs]
    names = {canonicalize_name(recipes[name].distribution if name in recipes else name) for name in projects}
    return tuple(sorted(name for name in names if name != "torch"))


def _applying(lines: Iterable[str], manifest: Manifest, extras: Collection[str] = ()) -> list[Requirement]:
    """The requirements that hold in the wheel's Python with these extras, with canonical names."""
    full_version = manifest.versions.python if manifest.versions else manifest.python
    try:
        requirements = [Requirement(line) for line in lines]
    except InvalidRequirement as error:
        raise StageFailed(f"{manifest.project} has a requirement that pip cannot read:\n{error}") from None
    for requirement in requirements:
        requirement.name = canonicalize_name(requirement.name)
    return [each for each in requirements if any(applies_to(each, full_version, extra) for extra in ("", *extras))]
