"""A recipe for any extension, worked out from the project's own files. None of them is run."""

import configparser
import contextlib
import email
import posixpath
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from apex_wheels.plan.setup_script import SetupScript
from apex_wheels.system.errors import UsageError

ReadFile = Callable[[str], bytes | None]  # by its path in the tree; None if there is no such file
SCM_VARIABLE = "SETUPTOOLS_SCM_PRETEND_VERSION"
_FROM_THE_CELL = ("torch", "setuptools", "wheel", "ninja")
# What a setup.py imports without declaring it. A package's name is never guessed: it might be a stranger's.
_PACKAGE_OF_MODULE = {
    **{name: name for name in ("Cython", "jinja2", "numpy", "packaging", "psutil", "pybind11", "requests", "tomli")},
    "cpuinfo": "py-cpuinfo",
    "yaml": "PyYAML",
}


def project_name_of(distribution: str) -> str:
    """As in a wheel's file name."""
    return canonicalize_name(distribution).replace("-", "_")


@dataclass(frozen=True)
class ProjectFiles:
    """The files in which a project describes itself."""

    read: ReadFile
    address: str  # for messages

    def below(self, subdirectory: str | None) -> "ProjectFiles":
        return ProjectFiles(lambda name: self.read(posixpath.join(subdirectory or "", name)), self.address)

    def text(self, name: str) -> str:
        return (self.read(name) or b"").decode("utf-8-sig", errors="replace")

    @cached_property
    def script(self) -> SetupScript:
        return SetupScript(self.read("setup.py") or b"")

    @cached_property
    def setup_cfg(self) -> configparser.ConfigParser:
        parser = configparser.ConfigParser(interpolation=None)
        with contextlib.suppress(configparser.Error):  # setuptools will say what is wrong with it
            parser.read_string(self.text("setup.cfg"))
        return parser

    def lookup(self, *keys: str) -> Any:
        """A value of pyproject.toml, or None."""
        try:
            value: Any = tomllib.loads(self.text("pyproject.toml"))
        except ValueError as error:
            raise UsageError(f"The pyproject.toml of {self.address} is not valid TOML: {error}.") from None
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @property
    def build_requirements(self) -> list[object]:
        declared = (
            self.lookup("build-system", "requires"),
            self.script.argument("setup_requires"),
            self.setup_cfg.get("options", "setup_requires", fallback="").splitlines(),
        )
        return [line for lines in declared if isinstance(lines, list | tuple) for line in lines]

    @property
    def requires_python(self) -> str:
        stated = (
            self.lookup("project", "requires-python"),
            self.script.argument("python_requires"),
            self.setup_cfg.get("options", "python_requires", fallback=None),
        )
        return next((str(each) for each in stated if each), "")

    @property
    def backend_must_be_asked(self) -> bool:
        """Whether only running it tells what else it needs. setuptools asks for what `setup_requires` says."""
        backend = str(self.lookup("build-system", "build-backend") or "setuptools.build_meta")
        return not backend.startswith("setuptools.build_meta") or self.script.computes("setup_requires")


def work_out_recipe(read: ReadFile, address: str, subdirectory: str | None = None) -> dict[str, Any]:
    """All of a recipe but its source."""
    files = ProjectFiles(read, address).below(subdirectory)
    read, script, setup_cfg = files.read, files.script, files.setup_cfg
    if read("setup.py") is None and read("pyproject.toml") is None:
        raise UsageError(
            f"{address} holds no setup.py or pyproject.toml {f'in {subdirectory}' if subdirectory else 'at its root'}.",
            "If the project lies in a folder of it, add #subdirectory=FOLDER.",
        )
    last_part = re.split(r"[/:]", (subdirectory or address).rstrip("/"))[-1]
    names = (
        files.lookup("project", "name"),
        email.message_from_string(files.text("PKG-INFO"))["Name"],
        script.argument("name", may_guess=True),
        setup_cfg.get("metadata", "name", fallback=None),
        last_part.removesuffix(".git"),  # the build finds out if this is wrong
    )
    distribution = next(name for name in names if name and isinstance(name, str))
    imported = [_PACKAGE_OF_MODULE[module] for module in sorted(script.imports & _PACKAGE_OF_MODULE.keys())]
    requires = _requirements([*files.build_requirements, *imported], address)
    package = project_name_of(distribution)
    has_package = any(read(f"{folder}{package}/__init__.py") is not None for folder in ("", "src/"))
    recipe = {
        "distribution": distribution,
        # torch converts the sources when setup.py runs. Files converted beforehand would get into its globs.
        "hipify": "none",
        "requires": list(requires.values()),
        "env": script.switches,
        "smoke": {"imports": [package] if has_package else []},
    }
    if requires.keys() & {"setuptools-scm", "hatch-vcs"}:  # which would take our patches for a later version
        recipe["version_variables"] = [SCM_VARIABLE]
    return recipe


def _requirements(lines: list[object], address: str) -> dict[str, str]:
    """By name. The cell brings torch and the build tools. `ProjectNeeds` holds it to what the project says of torch."""
    found: dict[str, str] = {}
    for line in filter(None, (str(line).partition(" #")[0].strip() for line in lines)):
        try:
            name = canonicalize_name(Requirement(line).name)
        except InvalidRequirement:
            raise UsageError(f"{address} names the build requirement {line!r}, which is not valid.") from None
        if name not in _FROM_THE_CELL and (name not in found or ";" in line):
            found[line if name in found else name] = line  # one for each Python, perhaps
    return found
