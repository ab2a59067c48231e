"""Making the lock of a whole run, and saying what could not be locked."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.pipeline.planner import Planner
from apex_wheels.plan.torch_sources import configured_source
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock, Problem
from apex_wheels.system.errors import UsageError, error_for
from apex_wheels.system.workspace import typed_path

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class WrittenLock:
    lock: Lock
    cells: Sequence[Cell]
    path: Path
    problems: Mapping[str, Problem]  # by cell, or by "PROJECT CELL" if only one project is broken
    left_out: Mapping[str, str]  # the reasons, by "PROJECT CELL"

    def require_usable(self) -> None:
        broken = [self.problems[cell.name] for cell in self.cells if cell.name in self.problems]
        if len(broken) == len(self.cells):
            raise error_for(min(problem.exit_code for problem in broken), "No cell could be locked.")
        if not any(map(self.lock.projects_of, self.cells)):
            raise UsageError("Every project is left out of every cell.", "Choose other cells, as with --torch.")


def write_lock(cell_flags: CellFlags, flags: Flags, out: str) -> WrittenLock:
    planner = Planner(flags)
    workspace = planner.setup.workspace
    covers_matrix = configured_source(planner.setup.config).covers_matrix
    cells = planner.whole_matrix(cell_flags) if covers_matrix else planner.cells(cell_flags)
    lock = planner.lock(cells)
    path = typed_path(out, workspace.home) if out else workspace.last_lock
    lock.replace_file(path)
    if path == workspace.last_lock:
        workspace.unbuilt_mark.touch()

    problems = {}
    for cell in cells:
        if problem := lock.problem_of(cell):
            problems[cell.name] = problem
    left_out: dict[str, str] = {}
    for cell in cells:
        entry, of_whole_cell = lock.entry(cell), problems.get(cell.name)
        problems |= {f"{name} {cell.name}": own for name, own in entry.problems.items() if own != of_whole_cell}
        left_out |= {f"{name} {cell.name}": reason for name, reason in entry.left_out.items()}
    for title, problem in _each_value_once(problems):
        logger.warning("%s:\n%s", title, problem.error())
    for title, reason in _each_value_once(left_out):
        logger.info("Left out: %s: %s.", title, reason)
    return WrittenLock(lock, cells, path, problems, left_out)


def _each_value_once(found: Mapping[str, T]) -> Iterator[tuple[str, T]]:
    """Yield each value with a title, which names the first key that has it and counts the others."""
    for value in dict.fromkeys(found.values()):
        first, *others = (name for name, each in found.items() if each == value)
        yield (f"{first} and {len(others)} more" if others else first), value
