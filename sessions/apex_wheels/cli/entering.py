"""Running a person's command in built cells, and how that ends."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import invoke

from apex_wheels.cli.common import plain, print_table
from apex_wheels.nightly.clean import trim_cache
from apex_wheels.pipeline.planner import Flags, LastBuild, Planner
from apex_wheels.pipeline.run import build_cells
from apex_wheels.plan.setup import Setup
from apex_wheels.projects import project_named
from apex_wheels.records.cell import Cell
from apex_wheels.records.result import ResultFolder
from apex_wheels.system import process
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.workbench.interactive import own_shell
from apex_wheels.workbench.shell import Shell, prepare_shell

logger = logging.getLogger(__name__)


def plan(flags: Flags, *, build: bool) -> tuple[Planner, Sequence[str]]:
    """With the projects to install. Unless the flags choose a source or another project, the last build's apply."""
    setup, last = Setup.load(), None
    if not (flags.chooses_source or setup.replayed_lock()):
        with contextlib.suppress(UsageError):
            last = LastBuild.read(setup.workspace.last_build)
    if last and flags.project not in ("", last.flags.project, ",".join(last.projects)):
        last = None
    installed = flags.installed or bool(last and last.flags.installed)
    if not build:  # a copied result needs no recipe
        planner = Planner(Flags(installed=installed))
        return planner, last.projects if last else setup.select((), (), (), flags.project).projects or planner.projects
    if last and (inherited := replace(last.flags, project="") if flags.project else last.flags) != Flags():
        logger.info("As in the last build: %s", inherited)
    planner = Planner(replace(last.flags, jobs=flags.jobs, installed=installed), last.home) if last else Planner(flags)
    return planner, planner.projects


def enter(planner: Planner, names: Sequence[str], cells: Sequence[Cell], words: Sequence[str], *, build: bool) -> None:
    """Standard output is the command's alone, but for the table that ends several cells."""
    setup, projects = planner.setup, list(map(project_named, names))
    errors: dict[Cell, ApexWheelsError] = {}
    if build:
        outcomes = build_cells(planner.start(planner.lock(cells), cells), smoke=False)
        errors = {outcome.job.cell: outcome.error for outcome in reversed(outcomes) if outcome.error}
        projects = list(dict.fromkeys(outcome.job.project for outcome in outcomes))
    rows, codes = [], []
    for cell in cells:
        if cells[1:]:
            logger.info("\n== %s", cell.name)
        try:
            if cell in errors:
                raise errors[cell]
            shell = prepare_shell([ResultFolder.of(setup.workspace, cell, each) for each in projects], setup.config)
        except ApexWheelsError as error:
            print(plain(f"\nerror: {cell.name}:\n{error}"), file=sys.stderr)
            rows.append((cell.name, "build failed" if cell in errors else "not run", ""))
            codes.append(error.exit_code)
            continue
        started = time.monotonic()
        codes.append(code := _run(shell, words, stop_on_signal=len(cells) > 1))
        rows.append((cell.name, f"exit code {code}" if code else "passed", f"{time.monotonic() - started:.0f} s"))
    trim_cache(setup.workspace, setup.config.cache)
    if cells[1:]:
        print()
        print_table(("Cell", "Outcome", "Time"), rows)
    if any(codes):
        raise invoke.Exit(code=next(filter(None, codes)))


def _run(shell: Shell, words: Sequence[str], *, stop_on_signal: bool) -> int:
    for name in sorted(shell.packages):
        if Path(name, "__init__.py").is_file():
            logger.warning("Python may import ./%s in place of the wheel's. Run from another folder.", name)
    if not words:
        logger.info("This is a shell in %s. Leave it with `exit`.", shell.variables["APEX_WHEELS_CELL"])
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"} | shell.variables
    try:
        code, signal_number = process.hand_over(words or own_shell(shell), env)
    except OSError as error:  # with the exit codes that a shell gives
        print(plain(f"error: cannot run {error.filename!r}: {error.strerror}."), file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    if stop_on_signal and signal_number and code:
        raise process.Interrupted(signal_number)
    return code
