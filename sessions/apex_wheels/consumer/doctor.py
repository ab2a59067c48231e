"""What this machine lacks to build, test or publish."""

import os
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from apex_wheels.compile.cache import choose_cache
from apex_wheels.consumer.diagnosis import Checkup, Diagnosis, examine
from apex_wheels.environment.host import find_host_compiler
from apex_wheels.environment.tools import set_up
from apex_wheels.nightly.slurm import why_no_slurm
from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.pipeline.planner import Planner
from apex_wheels.pipeline.smoke import why_untestable
from apex_wheels.plan.config import Config, known
from apex_wheels.plan.job import Job
from apex_wheels.plan.matrix import split_commas
from apex_wheels.plan.torch_sources import configured_source
from apex_wheels.projects import project_named
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.readiness import lacks
from apex_wheels.records.cell import Cell
from apex_wheels.records.settings import Slurm
from apex_wheels.system import process
from apex_wheels.system.cores import MEMORY_PER_JOB, job_budget
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.uv import uv_program
from apex_wheels.system.workspace import Workspace

_AREAS = ("build", "test", "publish")
_LEAST_FREE_BYTES = 5 * 2**30


def examine_machine(cell_flags: CellFlags, flags: Flags, need: Sequence[str], channel: str, to: str | None) -> Checkup:
    """Examine the areas that `need` names. Without any, examine all, and require only that builds work."""
    needed = [known(word, _AREAS, "value of --need") for word in split_commas(need)]
    areas = needed or _AREAS
    planner = Planner(flags, wait=False)
    config, workspace = planner.setup.config, planner.setup.workspace
    cell_flags.parse(config)  # A mistyped flag is an error even where no area needs the cells.
    cells = planner.cells(cell_flags) if "build" in areas or "test" in areas else []
    checks: list[Diagnosis] = []
    if "build" in areas:
        checks += _to_build(planner, cells)
    if "test" in areas:
        checks += _to_test(config, cells)
    if "publish" in areas:
        checks += _to_publish(Destination.choose(config, workspace, channel or "dev", to))
    return Checkup(checks, required_areas=needed or ["build"])


def _to_build(planner: Planner, cells: Sequence[Cell]) -> Iterator[Diagnosis]:
    config, workspace = planner.setup.config, planner.setup.workspace
    check = partial(examine, "build")
    git, uv = check("git", _git), check("uv", uv_program)
    yield from (git, uv)
    yield check("C++ compiler", find_host_compiler)
    for python in dict.fromkeys(cell.python for cell in cells):
        yield check(f"Python {python}", partial(_python, python, config))
    yield check("compiler cache", partial(_compiler_cache, config, workspace))
    yield check("compile jobs", lambda: config.compiler.jobs or f"{job_budget()}, at {MEMORY_PER_JOB / 2**30} GiB each")
    work = check("work folder", partial(_room, workspace.root, "APEX_WHEELS_WORKDIR"))
    cache = check("cache folder", partial(_room, workspace.cache, "APEX_WHEELS_CACHE"))
    yield from (work, cache)
    if config.slurm != Slurm():
        yield check("Slurm", _slurm)
    if git.ok and uv.ok and work.ok and cache.ok:
        lock = planner.lock(cells)
        one_for_each_torch = {(cell.torch, cell.gfx): cell for cell in cells}
        for cell in one_for_each_torch.values():
            for name in lock.projects_of(cell):
                whose = f"{name}, " if len(lock.projects) > 1 else ""
                job = Job(lock, cell, project_named(name), workspace, config)
                yield check(f"{whose}{cell.torch} for {cell.gfx}", partial(_upstream, job))


def _to_test(config: Config, cells: Sequence[Cell]) -> Iterator[Diagnosis]:
    for name in dict.fromkeys(cell.gfx for cell in cells):
        yield examine("test", f"GPU of {name}", partial(_gpu, config, name))


def _to_publish(destination: Destination) -> Iterator[Diagnosis]:
    subject = f"channel {destination.channel}"
    obstacles = lacks(destination)
    yield from (Diagnosis("publish", subject, False, error.cause, error.hint) for error in obstacles)
    if not obstacles:
        untried = "; writing was not tried" if destination.on_s3 else ""
        yield Diagnosis("publish", subject, True, f"{destination.root}{untried}")


def _git() -> str:
    if not shutil.which("git"):
        raise StageFailed("git is not on PATH.", "Install git.")
    return process.run(["git", "--version"]).stdout.strip()


def _python(version: str, config: Config) -> Path:
    python = configured_source(config).find_python(version)
    if not python.has_headers:
        raise StageFailed(
            f"{python.executable} has no headers in {python.include}.",
            f"Install python{version}-dev, or use `uv python install {version}`.",
        )
    return python.executable


def _compiler_cache(config: Config, workspace: Workspace) -> object:
    return choose_cache(config.compiler, workspace.cache).program or "none, so every build starts cold"


def _room(folder: Path, variable: str) -> str:
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise StageFailed(f"Cannot write into {nearest}.", f"Change its permissions, or set {variable}.")
    free = shutil.disk_usage(nearest).free
    found = f"{folder} has {free / 2**30:.1f} GiB free"
    if free < _LEAST_FREE_BYTES:
        raise StageFailed(f"{found}, less than one torch takes.", f"Run `invoke clean --caches`, or set {variable}.")
    return found


def _slurm() -> str:
    if obstacle := why_no_slurm():
        raise obstacle
    return "Slurm's commands are here"


def _upstream(job: Job) -> str:
    if problem := job.problem:
        raise problem.error()
    # An installed toolchain can be checked as it is; a locked one would have to be downloaded first.
    compiler = f", {set_up(job).versions.compiler}" if job.torch.preinstalled else ""
    return f"{job.project} {(job.source.commit or '')[:12]}, torch {job.packages.torch}{compiler}"


def _gpu(config: Config, name: str) -> str:
    family = config.families[name]
    if overrides := family.toolchain.overrides():
        raise StageFailed(f"{', '.join(overrides)} makes this GPU report itself as another chip.", "Unset it.")
    if reason := why_untestable(name, family):
        raise StageFailed(f"{reason}.", "Copy the cell's result folder to a machine with that GPU, and test it there.")
    family.toolchain.check_access()
    return "present"
