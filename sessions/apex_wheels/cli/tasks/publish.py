"""`invoke publish`."""

import dataclasses
from typing import TYPE_CHECKING

from apex_wheels.cli.channel_flags import CHANNEL_HELP, ChannelFlags
from apex_wheels.cli.common import command, print_json, say
from apex_wheels.pipeline.flags import CellFlags
from apex_wheels.plan.setup import Setup
from apex_wheels.system.workspace import typed_path

if TYPE_CHECKING:
    from apex_wheels.publish.publication import Publication

_DONE = {"add": "Published", "update": "Updated", "keep": "Already published"}
_PLANNED = {"add": "Would publish", "update": "Would update", "keep": "Already published"}


@command(
    **CHANNEL_HELP,
    staging="Publish to the staging indexes, which take audited wheels that are not yet tested",
    project="Publish only these projects, with commas between them",
    with_torch="Copy the torch and ROCm files that the wheels run with. Every channel but dev does so by default",
    allow_untested="Also publish families that have no GPU runner, marked as untested",
    attestation="A Sigstore bundle of build provenance, to publish beside each wheel that it names",
)
def publish(
    channel_flags: ChannelFlags,
    cell_flags: CellFlags,
    staging: bool = False,
    allow_untested: bool = False,
    with_torch: bool = False,
    project: str = "",
    attestation: str = "",
    dry: bool = False,
    json: bool = False,
) -> None:
    """Put the wheels that passed into a channel's pip indexes."""
    from apex_wheels.publish.publication import publish_results

    setup = Setup.load()
    report = publish_results(
        setup,
        channel_flags.destination(setup),
        cell_flags.parse_for_results(setup, project),
        staging=staging,
        allow_untested=allow_untested,
        with_torch=with_torch,
        attestation=typed_path(attestation) if attestation else None,
        dry=dry,
    )
    if json:
        print_json(dataclasses.asdict(report))
    else:
        _show(report)
    report.require_published(setup.workspace.dist, is_narrowed=bool(project) or cell_flags != CellFlags())


def _show(report: "Publication") -> None:
    verbs = _PLANNED if report.dry else _DONE
    for wheel in report.published:
        say(f"{verbs[wheel.action]} {wheel.cell}: {wheel.wheel}")
        say(f"  index: {wheel.index_url}")
        for note in dict.fromkeys([wheel.verdict, *wheel.notes]):
            say(f"  {note}")
        if report.dry:
            for key in wheel.uploads:
                say(f"  upload {report.root}/{key}")
        commands = wheel.shared or wheel
        say(f"  {commands.pip}\n  {commands.uv}")
    for key in report.failed:
        say(f"{'Would withdraw' if report.dry else 'Withdrew'} {key}, which has failed its test")
    if report.dry:
        for key in report.pages:
            say(f"Would bring up to date {report.root}/{key}")
        say("Dry run: nothing was written.")
    elif report.front_page:
        say(f"Front page: {report.front_page}")
