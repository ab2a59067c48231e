"""`invoke export-therock`."""

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.pipeline.flags import CellFlags
from apex_wheels.plan.setup import Setup


@command(
    project="Export only this project's wheel. Default: all that the cell has",
    run_id="The first part of each file's key. Default: the id of the GitHub or Azure run",
    to="A folder or s3://bucket/prefix. Default: therock/ in the work folder",
    per_python="Name a file for its Python, as in py3.12; with --no-per-python, for its platform",
)
def export_therock(
    cell_flags: CellFlags,
    project: str = "",
    run_id: str = "",
    to: str = "",
    per_python: bool = True,
    dry: bool = False,
    json: bool = False,
) -> None:
    """Write the built cells' manifests with the keys, names and places that ROCm/TheRock uses."""
    from apex_wheels.nightly.therock import export

    setup = Setup.load()
    selection = cell_flags.parse_for_results(setup, project)
    places = export(setup, selection, run_id, to, per_python=per_python, dry=dry)
    if json:
        print_json({"dry": dry, "files": places})
    else:
        say("\n".join(f"{'Would write' if dry else 'Wrote'} {place}" for place in places))
