"""What the name of a wheel or an sdist says."""

import functools
import re

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from apex_wheels.system.versions import rocm_of

parse_version = functools.cache(Version)


@functools.cache
def platform_and_torch(version: str, torch: str) -> tuple[Version, Version]:
    """The ROCm and the release of torch, for a wheel of `version`. Another vendor's ROCm counts as 0."""
    rocm = rocm_of(parse_version(version)) or rocm_of(parse_version(torch)) or parse_version("0")
    return rocm, parse_version(parse_version(torch).public)


def identify(filename: str) -> tuple[str, str] | None:
    """The project and version of a wheel or an sdist. None for any other file."""
    parse = parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename
    try:
        project, version = parse(filename)[:2]
    except ValueError:
        return None
    return (project, str(version)) if is_project(project) and "/" not in filename else None


def project_of(filename: str) -> str | None:
    identity = identify(filename)
    return identity[0] if identity else None


def is_project(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,200}", name))
