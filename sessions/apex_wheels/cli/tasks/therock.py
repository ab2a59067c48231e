"""`invoke export-therock`."""

import os
import re
from collections.abc import Sequence

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.plan.setup import Setup
from apex_wheels.records.channels import OPEN_CHANNEL
from apex_wheels.system.errors import Refused, UsageError


@command(
    project="Export only this project's wheel. Default: all that the cell has",
    run_id="The first part of each file's key. Default: the id of the GitHub or Azure run",
    to="A folder or s3://bucket/prefix. Default: therock/ in the work folder",
    per_python="Name a file for its Python, as in py3.12; with --no-per-python, for its platform",
)
def export_therock(
    python: Sequence[str] = (),
    torch: Sequence[str] = (),
    gfx: Sequence[str] = (),
    project: str = "",
    run_id: str = "",
    to: str = "",
    per_python: bool = True,
    dry: bool = False,
    json: bool = False,
) -> None:
    """Write the built cells' manifests with the keys, names and places that ROCm/TheRock uses."""
    from apex_wheels.nightly.therock import export
    from apex_wheels.publish.destination import Destination
    from apex_wheels.records.result import read_results

    setup = Setup.load()
    config, workspace, lock = setup.config, setup.workspace, setup.replayed_lock()
    run = (run_id or os.environ.get("GITHUB_RUN_ID") or os.environ.get("BUILD_BUILDID") or "").strip()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", run):
        cause = f"{run!r} is not a run's id." if run else "Outside GitHub and Azure, a run has no id."
        raise UsageError(cause, "Give --run-id: letters, digits, dots, dashes and underscores.")
    results = read_results(workspace, lock, setup.select(python, torch, gfx, project).includes)
    manifests = [result.manifest for result in results if result.manifest and result.wheel]
    if not (files := export(manifests, run, per_python=per_python)):
        raise Refused(f"{workspace.dist} holds no audited wheel of the selected cells.", "Run `invoke build` first.")
    # As the open channel, so that nothing is written into the root of a protected one.
    destination = Destination.choose(config, workspace, OPEN_CHANNEL, to or str(workspace.root / "therock"))
    if not dry:
        with destination.open() as store:
            for key, content in files.items():
                store.replace(key, content)
    places = [f"{destination.root}/{key}" for key in files]
    if json:
        print_json({"dry": dry, "files": places})
    else:
        say("\n".join(f"{'Would write' if dry else 'Wrote'} {place}" for place in places))
