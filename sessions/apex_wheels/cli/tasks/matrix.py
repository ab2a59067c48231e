"""`invoke matrix`."""

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.pipeline.flags import CellFlags
from apex_wheels.plan.config import known
from apex_wheels.plan.setup import Setup
from apex_wheels.records.cell import Cell
from apex_wheels.system.errors import UsageError


@command(
    project="The projects whose cells to list, with commas. Default: matrix.projects",
    excluded="List the excluded cells instead, with the reason for each",
    ci="Group the cells into build and smoke jobs, and hand those to this service: github or azure",
    channel="With --ci, first make sure that this run will be allowed to publish to that channel",
)
def matrix(
    cell_flags: CellFlags,
    project: str = "",
    excluded: bool = False,
    ci: str = "",
    channel: str = "",
    json: bool = False,
) -> None:
    """List cells, and why any is excluded."""
    from apex_wheels.cli.ci import hand_over
    from apex_wheels.nightly.listing import jobs_for_ci, list_cells, no_cell_for_ci

    setup = Setup.load()
    selection = cell_flags.parse(setup.config)
    if channel and not ci:
        raise UsageError("--channel needs --ci.")
    listed = list_cells(setup, selection, project)
    if ci:
        if excluded:
            raise no_cell_for_ci()
        service = known(ci, ("github", "azure"), "CI service")
        jobs = jobs_for_ci(setup, listed, service, channel)
        hand_over(service, jobs, quiet=json)
        if json:
            print_json(jobs)
    elif json:
        print_json([_as_json(cell, reason) for cell, reason in listed.exclusions.items() if bool(reason) == excluded])
    else:
        for cell, reason in listed.exclusions.items():
            if reason:
                say(f"{cell.name}  excluded: {reason}")
            elif not excluded:
                say(cell.name)


def _as_json(cell: Cell, reason: str | None) -> dict[str, str]:
    document = {"cell": cell.name, "python": cell.python, "torch": cell.torch, "gfx": cell.gfx}
    return document | {"reason": reason} if reason else document
