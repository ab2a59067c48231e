"""A person's own environment for a built cell: its torch, its compilers and its wheels."""

import contextlib
import logging
import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from apex_wheels.environment.tools import set_up
from apex_wheels.pipeline.stack import as_it_was_built
from apex_wheels.plan.config import Config
from apex_wheels.plan.job import Job
from apex_wheels.plan.packages import requirements_in
from apex_wheels.plan.tools import Tools
from apex_wheels.plan.torch_sources import Contents
from apex_wheels.records.result import ResultFolder
from apex_wheels.system.archives import metadata_of_wheel
from apex_wheels.system.environments import shared_environment
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import Interpreter, describe
from apex_wheels.system.scripts import write_alias
from apex_wheels.system.uv import UvPip, install_wheels, uv_program
from apex_wheels.system.workspace import exclusive, fingerprint

logger = logging.getLogger(__name__)
_EXTRA_PACKAGES = ("pip", "pytest")
_VITAL = r"pyvenv\.cfg|.*/site-packages/torch(/version\.py|-[^/]*/RECORD)"  # all else is the person's to change


@dataclass(frozen=True)
class Shell:
    folder: Path
    variables: dict[str, str]  # to be laid over the person's own
    packages: frozenset[str]  # that the wheels hold


@dataclass(frozen=True)
class _Wheel:
    job: Job
    path: Path
    version: str
    sha256: str


def prepare_shell(results: Sequence[ResultFolder], config: Config) -> Shell:
    """Install the wheels of one cell. No build or test uses this environment, so the user may change it."""
    with contextlib.ExitStack() as held:
        for result in sorted(results, key=lambda each: each.project.name):  # in the order in which a build takes them
            held.enter_context(result.workspace.cell_lock(result.project.qualify(result.cell.name)))
        wheels = [_wheel_in(result, config) for result in results]
        on_a_torch = [wheel.job for wheel in wheels if wheel.job.torch.version]
        job = on_a_torch[0] if on_a_torch else wheels[0].job
        if any(other.torch.identity != job.torch.identity for other in on_a_torch):
            raise StageFailed("These wheels were built with different versions of torch.", "Choose with --project.")
        wheels = [wheel for wheel in wheels if not (job.built_torch and wheel.job.project.provides_torch)]
        tools = set_up(job)
        folder = _environment(job, wheels, tools.sdk.home)
        with exclusive(folder):
            python = describe(folder / "bin" / "python")
            _refresh(python, wheels, folder / "wheels")
        members = [name for wheel in wheels for name in _members(wheel.path)]
    packages = {name.partition("/")[0] for name in members if re.fullmatch(r"\w+/__init__\.py", name)}
    return Shell(folder, _variables(job, replace(tools, python=python), folder), frozenset(packages))


def _variables(job: Job, tools: Tools, folder: Path) -> dict[str, str]:
    variables = tools.variables(folder / "sdk")
    if tools.host.pinned_folder:  # A pinned compiler sees none of this machine's libraries, so it comes last.
        variables["PATH"] += f"{os.pathsep}{tools.host.program.parent}"
    targets = job.toolchain.target_variables(job.family.targets)
    variables |= {name: value for name, value in targets.items() if not name.endswith("_VISIBLE_DEVICES")}
    return variables | {
        "APEX_WHEELS_CELL": job.cell.name,
        "VIRTUAL_ENV": str(folder),
        "TORCH_EXTENSIONS_DIR": str(folder / "extensions"),  # torch's default is the same for all its versions
    }


def _wheel_in(folder: ResultFolder, config: Config) -> _Wheel:
    result = folder.read()
    if not (result.wheel and result.manifest and result.manifest.wheel):
        raise StageFailed(f"{folder.path} holds no audited wheel.", "Leave out --no-build, or copy the folder here.")
    job = Job(result.manifest.lock, folder.cell, folder.project, folder.workspace, config)
    return _Wheel(as_it_was_built(job, result.manifest), result.wheel, result.manifest.wheel.version, result.sha256)


def _members(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        return archive.namelist()


def _environment(job: Job, wheels: Sequence[_Wheel], sdk: Path) -> Path:
    """The environment outlasts a rebuild, unless the wheels' requirements change."""
    torch, cache = job.torch, job.workspace.cache
    base = torch.find_python(job.cell.python)
    requirements = [*job.tools, *(line for wheel in wheels for line in wheel.job.recipe.smoke.requirements)]

    def fill(folder: Path) -> Path:
        logger.info("%s: making the shell's environment", job.cell.name)
        contents = Contents(requirements, [wheel.path for wheel in wheels], job.family.chips)
        python = torch.install(job.config, cache, base, folder, contents, None)
        job.toolchain.link_sdk(sdk, folder / "sdk")
        (folder / "wheels").mkdir()
        for wheel in wheels:
            (folder / "wheels" / wheel.job.project.name).write_text(wheel.sha256, encoding="utf-8")
        _add_programs(describe(python), base if torch.preinstalled else None, job.config)
        return folder

    key = fingerprint(
        (job.workspace.root, job.cell.name, base.executable.resolve(), base.version, sdk, job.family.chips),
        (torch.identity, torch.location, torch.environment_key(base, requirements) or base.site_packages),
        {wheel.job.project.name: requirements_in(metadata_of_wheel(wheel.path), str(wheel.path)) for wheel in wheels},
        [wheel.sha256 for wheel in wheels if wheel.job.project.provides_torch],
    )
    return shared_environment(cache / "shells" / key, fill, vital=_VITAL)


def _add_programs(python: Interpreter, behind: Interpreter | None, config: Config) -> None:
    """A `pytest` from further along PATH would not see the wheel, and a `pip` would change another environment."""
    for name in _EXTRA_PACKAGES:
        uv = UvPip({}, config.environment.patience_seconds)
        if not python.installed(name) and not uv.run("install", "--python", python.executable, name).ok:
            logger.warning("The default index did not supply %s. In the shell, `uv pip install` can add it.", name)
    run = str(python.executable)
    programs = {name: [run, "-m", name] for name in _EXTRA_PACKAGES}
    programs |= dict.fromkeys(("pip3", f"pip{python.minor}"), programs["pip"])
    programs |= {"py.test": programs["pytest"], "uv": [uv_program()]}
    inherited_scripts = behind.scripts.glob("*") if behind else ()
    for script in inherited_scripts:  # such as torchrun
        with contextlib.suppress(OSError), script.open("rb") as stream:
            if re.match(rb"#!\S*/python[\d.]*\n", stream.readline(500)):
                programs.setdefault(script.name, [run, str(script)])
    for name, words in programs.items():
        if not (python.scripts / name).exists():
            write_alias(python.scripts / name, words)


def _refresh(python: Interpreter, wheels: Sequence[_Wheel], marks: Path) -> None:
    """Install each wheel that was rebuilt, or that the person has removed or replaced."""
    for wheel in wheels:
        mark = marks / wheel.job.project.name
        is_current = mark.is_file() and mark.read_text(encoding="utf-8") == wheel.sha256
        if not (is_current and python.installed(wheel.job.recipe.distribution) == wheel.version):
            mark.unlink(missing_ok=True)
            install_wheels(python.executable, [wheel.path], "--reinstall")
            mark.write_text(wheel.sha256, encoding="utf-8")
