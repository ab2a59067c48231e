"""What a tree's wheel will require, as far as can be told without running its setup.py."""

import contextlib
import email
import re
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement

from apex_wheels.plan.metadata import ProjectFiles, project_name_of

_REQUIREMENTS_FILE = re.compile(r"(\w[\w-]*/)*(requirements|runtime|install)\.txt")


@dataclass(frozen=True)
class RuntimeRequirements:
    lines: tuple[Requirement, ...] = ()
    certain: bool = True  # False: setup.py works them out, and these are what it is likely to say


def runtime_requirements(files: ProjectFiles, distribution: str, requirements_file: str | None) -> RuntimeRequirements:
    """What cannot be understood is left for the build to complain of."""
    in_cfg = files.setup_cfg.get("options", "install_requires", fallback="").strip()
    stated = [
        *_lines_in(files.lookup("project", "dependencies")),
        *_lines_in(files.script.argument("install_requires")),
        *_lines_in(in_cfg),
    ]
    file_names = [requirements_file, *_lines_in(files.lookup("tool", "setuptools", "dynamic", "dependencies", "file"))]
    if in_cfg.startswith("file:"):
        file_names += in_cfg.removeprefix("file:").split(",")
    for name in filter(None, file_names):
        stated += _lines_in(files.text(name.strip()))
    if stated or not files.script.computes("install_requires"):
        return RuntimeRequirements(valid_requirements(stated))
    return RuntimeRequirements(valid_requirements(_likely_lines(files, distribution)), certain=False)


def _likely_lines(files: ProjectFiles, distribution: str) -> list[str]:
    """What setup.py said when the sdist was made, or else the files that it seems to read."""
    if in_metadata := email.message_from_string(files.text("PKG-INFO")).get_all("Requires-Dist"):
        return in_metadata
    in_egg = files.text(f"{project_name_of(distribution)}.egg-info/requires.txt").partition("\n[")[0]
    mentioned = sorted(filter(_REQUIREMENTS_FILE.fullmatch, files.script.strings))
    return _lines_in(in_egg) or [line for name in mentioned for line in _lines_in(files.text(name))]


def _lines_in(value: object) -> list[str]:
    if isinstance(value, str):
        return re.sub(r"(?m)(^|\s)#.*", "", value).splitlines()
    return [str(line) for line in value] if isinstance(value, list | tuple) else []


def valid_requirements(lines: Iterable[str]) -> tuple[Requirement, ...]:
    found = []
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            found.append(Requirement(line.strip()))
    return tuple(found)
