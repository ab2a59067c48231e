"""A job's Python environments: a shared one to build in, and a clean one for each smoke test."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from apex_wheels.plan.job import Job
from apex_wheels.plan.torch_sources import Contents
from apex_wheels.plan.torch_sources.installing import pins_for
from apex_wheels.system.environments import put_behind, shared_environment
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import Interpreter, describe
from apex_wheels.system.versions import parse_version
from apex_wheels.system.workspace import fingerprint

logger = logging.getLogger(__name__)


def build_environment(job: Job, base: Interpreter, log: Path | None = None) -> Interpreter:
    """The build tools, and the job's torch unless that is what it builds.

    torch lies in an environment of its own behind them, so that projects with different tools share one copy.
    """
    torch, cache = job.torch, job.workspace.cache
    contents = torch.environment_key(base, job.tools)
    if contents is None:
        return _with_locked_torch(job, base)
    pins = pins_for(job.packages, base.minor)

    def shared(key: object, fill: Callable[[Path], Path]) -> Path:
        return shared_environment(cache / "envs" / fingerprint(base.executable.resolve(), base.version, key), fill)

    def install_torch(folder: Path) -> Path:
        logger.info("%s: installing torch %s", job.title, torch.version)
        return torch.install(job.config, cache, base, folder, Contents(), log)

    def install_tools(folder: Path) -> Path:
        logger.info("%s: installing build tools", job.title)
        behind = describe(with_torch) if with_torch else None
        wanted = list(job.tools)
        # Another lock may have brought torch's own requirements, in other versions than this one pins.
        for name, (pin, _) in pins.items():
            present = behind.installed(name) if behind else None
            if present and not pin.specifier.contains(present, prereleases=True):
                wanted.append(name)
        python = torch.install(job.config, cache, base, folder, Contents(wanted, with_torch=False), log)
        if behind:
            put_behind(folder, base.minor, "_torch", behind.site_packages[:1])
        return python

    torch_pins = {name: pin for name, pin in pins.items() if re.fullmatch("torch|rocm(-sdk-(?!device).*)?", name)}
    with_torch = shared((torch.identity, torch.location, torch_pins), install_torch) if torch.version else None
    with_tools = shared((contents, with_torch), install_tools)
    return _with_locked_torch(job, describe(with_tools))


def smoke_environment(
    job: Job, wheel: Path, folder: Path, log: Path | None = None, siblings: Sequence[Path] = ()
) -> Path:
    """Returns the Python of a new environment with the job's torch, the wheel, and our wheels that it needs."""
    contents = Contents(job.recipe.smoke.requirements, [wheel, *siblings], job.family.chips)
    base = job.torch.find_python(job.cell.python)
    python = job.torch.install(job.config, job.workspace.cache, base, folder, contents, log)
    _with_locked_torch(job, describe(python))
    return python


def _with_locked_torch(job: Job, python: Interpreter) -> Interpreter:
    wanted, torch, toolchain = job.torch.version, python.torch, job.toolchain
    if wanted is None:
        return python.changed(torch=None)  # one that happens to be installed plays no part in building torch
    if torch is None or parse_version(torch.version, "torch's version") != parse_version(wanted, "The locked torch"):
        found = f"torch {torch.version}" if torch else "no torch"
        raise StageFailed(f"{python.executable} has {found}, but the lock says {wanted}.", "Install that version.")
    if not toolchain.version_in(torch):
        raise StageFailed(
            f"torch {torch.version} in {torch.folder} is not a {toolchain.title} build: "
            f"torch.version.{toolchain.torch_attribute} is None.",
            f"{job.cell.gfx} needs a {toolchain.title} torch. Check the index, or the installed torch and --gfx.",
        )
    return python
