"""`invoke matrix`."""

import os
from collections.abc import Sequence

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.plan.config import Config, known
from apex_wheels.plan.matrix import Selection, exclusion, split_commas
from apex_wheels.plan.setup import Setup
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock
from apex_wheels.system.errors import Refused, UsageError


@command(
    project="The projects whose cells to list, with commas. Default: matrix.projects",
    excluded="List the excluded cells instead, with the reason for each",
    ci="Group the cells into build and smoke jobs, and hand those to this service: github or azure",
    channel="With --ci, first make sure that this run will be allowed to publish to that channel",
)
def matrix(
    python: Sequence[str] = (),
    torch: Sequence[str] = (),
    gfx: Sequence[str] = (),
    project: str = "",
    excluded: bool = False,
    ci: str = "",
    channel: str = "",
    json: bool = False,
) -> None:
    """List cells, and why any is excluded."""
    setup = Setup.load()
    config = setup.config
    selection = Selection.parse(config, python, torch, gfx)
    if channel and not ci:
        raise UsageError("--channel needs --ci.")
    reasons: dict[Cell, str | None]
    if lock := setup.replayed_lock():
        projects = list(lock.projects)
        reasons = {entry.cell: None for entry in lock.cells.values() if selection.matches(entry.cell)}
    else:
        projects = _project_names(config, project)
        reasons = {cell: _why_nothing_is_built(config, cell, projects) for cell in selection.cells(config)}
    if ci:
        # A cell whose upstream is broken takes no machine; `status` reports it from the lock.
        wanted = [cell for cell, reason in reasons.items() if not reason and (not lock or _has_work(lock, cell))]
        if excluded or not wanted:
            raise UsageError("There is no cell to hand to a CI service.", "Check the selection and the lock.")
        if channel:
            _require_publishable(setup, channel)
        _hand_to(known(ci, ("github", "azure"), "CI service"), wanted, projects, setup, json)
        return
    if json:
        print_json(
            [
                {"cell": cell.name, "python": cell.python, "torch": cell.torch, "gfx": cell.gfx}
                | ({"reason": reason} if reason else {})
                for cell, reason in reasons.items()
                if bool(reason) == excluded
            ]
        )
        return
    for cell, reason in reasons.items():
        if reason:
            say(f"{cell.name}  excluded: {reason}")
        elif not excluded:
            say(cell.name)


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

    name = known(channel, setup.config.channels, "channel")
    destination = Destination.choose(setup.config, setup.workspace, name)
    require_trusted(destination, os.environ)
    if destination.in_checkout:
        raise Refused(
            f"{destination.root} lies in this job's own folder, which is gone after the job.",
            f"Set channels.{name}.root to a bucket, or to a folder that outlives the run.",
        )


def _hand_to(service: str, cells: Sequence[Cell], projects: Sequence[str], setup: Setup, json: bool) -> None:
    from apex_wheels.cli.ci import hand_over
    from apex_wheels.nightly.groups import MAX_JOBS, ci_matrices, group_cells

    matrices = ci_matrices(group_cells(cells, MAX_JOBS), setup.config, service, setup.replayed_lock(), projects)
    hand_over(service, matrices, quiet=json)
    if json:
        print_json(matrices)
