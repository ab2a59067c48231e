"""Running a person's command in built cells, and how that ends."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from apex_wheels.nightly.clean import trim_cache
from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.pipeline.planner import LastBuild, Planner
from apex_wheels.pipeline.run import build_cells
from apex_wheels.plan.setup import Setup
from apex_wheels.projects import Project, project_named
from apex_wheels.records.cell import Cell
from apex_wheels.records.result import ResultFolder
from apex_wheels.system import process
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.workbench.interactive import own_shell
from apex_wheels.workbench.shell import Shell, prepare_shell

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CommandOutcome:
    cell: Cell
    summary: str
    exit_code: int
    seconds: float | None = None  # None if the command was not started


def run_in_cells(cell_flags: CellFlags, flags: Flags, words: Sequence[str], *, build: bool) -> list[CommandOutcome]:
    """Run the command in each selected cell. Without a command, open a shell in the one cell."""
    if not build and flags.chooses_source:
        raise UsageError("--no-build takes the wheels as they are.", "Leave out the flags that choose a source or ops.")
    planner, names = _plan(flags, build=build)
    setup, cells = planner.setup, planner.cells(cell_flags)
    several = len(cells) > 1
    if several and not words:
        raise UsageError(
            f"A shell opens in one cell, and {len(cells)} are selected.",
            "Select one, or give a command for all of them after `--`.",
        )
    projects = [project_named(name) for name in names]
    first_errors: dict[Cell, ApexWheelsError] = {}
    if build:
        built = build_cells(planner.start(planner.lock(cells), cells), smoke=False)
        for outcome in built:
            if outcome.error:
                first_errors.setdefault(outcome.job.cell, outcome.error)
        projects = list(dict.fromkeys(outcome.job.project for outcome in built))
    outcomes = []
    for cell in cells:
        if several:
            logger.info("\n== %s", cell.name)
        if cell in first_errors:
            outcomes.append(_not_started(cell, "build failed", first_errors[cell]))
        else:
            outcomes.append(_run_in_cell(setup, cell, projects, words, stop_on_signal=several))
    trim_cache(setup.workspace, setup.config.cache)
    return outcomes


def _plan(flags: Flags, *, build: bool) -> tuple[Planner, Sequence[str]]:
    """Return the planner, and the projects to install."""
    setup = Setup.load()
    last = _last_build_to_follow(flags, setup)
    installed = flags.installed or bool(last and last.flags.installed)
    if not build:  # A copied result needs no recipe.
        planner = Planner(Flags(installed=installed))
        if last:
            return planner, last.projects
        return planner, CellFlags().parse_for_results(setup, flags.project).projects or planner.projects
    if last:
        inherited = replace(last.flags, project="") if flags.project else last.flags
        if inherited != Flags():
            logger.info("As in the last build: %s", inherited)
        planner = Planner(replace(last.flags, jobs=flags.jobs, installed=installed), last.home)
    else:
        planner = Planner(flags)
    return planner, planner.projects


def _last_build_to_follow(flags: Flags, setup: Setup) -> LastBuild | None:
    """The last build's flags apply unless a lock, a source or another project is chosen."""
    if flags.chooses_source or setup.replayed_lock():
        return None
    try:
        last = LastBuild.read(setup.workspace.last_build)
    except UsageError:
        return None
    return last if flags.project in ("", last.flags.project, ",".join(last.projects)) else None


def _run_in_cell(
    setup: Setup, cell: Cell, projects: Sequence[Project], words: Sequence[str], *, stop_on_signal: bool
) -> CommandOutcome:
    results = [ResultFolder.of(setup.workspace, cell, project) for project in projects]
    try:
        shell = prepare_shell(results, setup.config)
    except ApexWheelsError as error:
        return _not_started(cell, "not run", error)
    started = time.monotonic()
    code = _run(shell, words, stop_on_signal=stop_on_signal)
    return CommandOutcome(cell, f"exit code {code}" if code else "passed", code, time.monotonic() - started)


def _not_started(cell: Cell, summary: str, error: ApexWheelsError) -> CommandOutcome:
    logger.error("%s:\n%s", cell.name, error)
    return CommandOutcome(cell, summary, error.exit_code)


def _run(shell: Shell, words: Sequence[str], *, stop_on_signal: bool) -> int:
    for name in sorted(shell.packages):
        if Path(name, "__init__.py").is_file():
            logger.warning("Python may import ./%s in place of the wheel's. Run from another folder.", name)
    if not words:
        logger.info("This is a shell in %s. Leave it with `exit`.", shell.variables["APEX_WHEELS_CELL"])
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"} | shell.variables
    try:
        code, signal_number = process.hand_over(words or own_shell(shell), env)
    except OSError as error:  # A shell gives the same exit codes.
        logger.error("cannot run %r: %s.", error.filename, error.strerror)
        return 127 if isinstance(error, FileNotFoundError) else 126
    if stop_on_signal and signal_number and code:
        raise process.Interrupted(signal_number)
    return code
