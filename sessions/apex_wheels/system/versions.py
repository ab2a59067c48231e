"""Reading versions and requirements, and the ROCm that a torch's version names."""

import functools
import re
import sys

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from apex_wheels.system.errors import StageFailed

RUNNING_PYTHON = "{}.{}".format(*sys.version_info)
# Spelled so that their alphabetical order, which PEP 440 uses in a local version, is their order of maturity.
MATURITY = {"a": "nightly", "b": "pre", "rc": "rc"}
_ROCM_SUFFIX = re.compile(r"(?:^|\.)(?:dev)?rocm(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?(?:\.(?:dev|post)\d+)?)")
_OWN_SUFFIX = re.compile(r"rocm\.(\d+\.\d+\.\d+)\.(stable|nightly|pre|rc|dev)(?:\.(\d+))?")


def parse_version(text: str, what: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise StageFailed(f"{what} is {text[:60]!r}, which is not a version.") from None


def major_minor(text: str) -> tuple[int, ...]:
    """As numbers: 7.12 is not 7.1."""
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])


def rocm_of(torch: Version) -> Version | None:
    """The ROCm that a torch wheel's version names, be it AMD's wheel or ours."""
    if own := _OWN_SUFFIX.match(torch.local or ""):
        marks = {word: mark for mark, word in MATURITY.items()} | {"dev": ".dev", "stable": ".post"}
        release, maturity, number = own.groups()
        return Version(release + marks[maturity] + number if number else release)
    match = _ROCM_SUFFIX.search(torch.local or "")
    return Version(match[1]) if match else None


@functools.cache
def torch_age(torch: Version) -> tuple[Version, Version, Version]:
    """A sort key. PEP 440 alone would put `+rocm7.15` above `+rocm10.1`."""
    return Version(torch.public), rocm_of(torch) or Version("0"), torch


@functools.cache
def parse_requirement(line: str) -> Requirement:
    return Requirement(line)


def requirement_name(line: str) -> str:
    return canonicalize_name(parse_requirement(line).name)


def applies_to(requirement: Requirement, python: str, extra: str = "") -> bool:
    """Whether its marker holds in a Python such as 3.12 or 3.12.4."""
    facts = {"python_version": ".".join(python.split(".")[:2]), "python_full_version": python, "extra": extra}
    return requirement.marker is None or requirement.marker.evaluate(facts)


def without_marker(requirement: Requirement) -> str:
    return str(requirement).removesuffix(f"; {requirement.marker}").strip()
