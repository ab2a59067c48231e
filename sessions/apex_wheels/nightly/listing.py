"""The cells that `invoke matrix` lists, and those that it hands to a CI service."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from apex_wheels.nightly.groups import MAX_JOBS, ci_matrices, group_cells
from apex_wheels.plan.config import Config
from apex_wheels.plan.matrix import Selection, exclusion, split_commas
from apex_wheels.plan.setup import Setup
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock
from apex_wheels.system.errors import Refused, UsageError


@dataclass(frozen=True)
class ListedCells:
    exclusions: Mapping[Cell, str | None]  # for each cell, why it is excluded, if it is
    projects: Sequence[str]
    lock: Lock | None


def list_cells(setup: Setup, selection: Selection, project: str) -> ListedCells:
    if lock := setup.replayed_lock():
        cells = [entry.cell for entry in lock.cells.values() if selection.matches(entry.cell)]
        return ListedCells(dict.fromkeys(cells), lock.projects, lock)
    config = setup.config
    projects = _project_names(config, project)
    exclusions = {cell: _why_nothing_is_built(config, cell, projects) for cell in selection.cells(config)}
    return ListedCells(exclusions, projects, None)


def jobs_for_ci(setup: Setup, listed: ListedCells, service: str, channel: str) -> dict[str, object]:
    """Return the build and the smoke matrix. With a channel, first check that the run may publish there."""
    cells = [cell for cell, reason in listed.exclusions.items() if not reason]
    if listed.lock:  # A cell whose upstream is broken takes no machine. `status` reports it from the lock.
        cells = [cell for cell in cells if _has_work(listed.lock, cell)]
    if not cells:
        raise no_cell_for_ci()
    if channel:
        _require_publishable(setup, channel)
    return ci_matrices(group_cells(cells, MAX_JOBS), setup.config, service, listed.lock, listed.projects)


def no_cell_for_ci() -> UsageError:
    return UsageError("There is no cell to hand to a CI service.", "Check the selection and the lock.")


def _has_work(lock: Lock, cell: Cell) -> bool:
    return any(not lock.problem_of(cell, project) for project in lock.projects_of(cell))


def _project_names(config: Config, text: str) -> list[str]:
    """An entry of matrix.projects that has no recipe stays as it is written, so that nothing is fetched."""
    if text.strip().lower() not in ("", "all"):
        return [config.project_name(word) for word in split_commas([text])]
    names = (entry.partition("==")[0].strip() for entry in config.matrix.projects)
    return [config.project_name(name) if name.lower() in ("torch", *config.projects) else name for name in names]


def _why_nothing_is_built(config: Config, cell: Cell, projects: Sequence[str]) -> str | None:
    reasons = [exclusion(config, cell, name) for name in projects]
    return reasons[0] if reasons and all(reasons) else None


def _require_publishable(setup: Setup, channel: str) -> None:
    """Otherwise a night would build for hours, and only then be refused."""
    from apex_wheels.publish.destination import Destination
    from apex_wheels.publish.trust import require_trusted

    destination = Destination.choose(setup.config, setup.workspace, channel)
    require_trusted(destination, os.environ)
    if destination.in_checkout:
        raise Refused(
            f"{destination.root} lies in this job's own folder, which is gone after the job.",
            f"Set channels.{destination.channel}.root to a bucket, or to a folder that outlives the run.",
        )
