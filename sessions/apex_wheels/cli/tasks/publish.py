"""`invoke publish`."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.plan.config import known
from apex_wheels.plan.setup import Setup
from apex_wheels.system.errors import Refused, UsageError
from apex_wheels.system.workspace import typed_path

if TYPE_CHECKING:
    from apex_wheels.publish.attestation import Attestation
    from apex_wheels.publish.destination import Destination
    from apex_wheels.publish.gate import Judged
    from apex_wheels.publish.upload import IndexPlan, Request

logger = logging.getLogger(__name__)

CHANNEL_HELP: dict[str, Any] = {
    "dev": "The channel for experiments",
    "nightly": "The nightly channel",
    "release": "The release channel",
    "channel": "A channel by its name, such as one that your settings add",
    "to": "The channel's root, a folder or s3://bucket/prefix, instead of the configured one",
}


def chosen_destination(
    setup: Setup, dev: bool, nightly: bool, release: bool, channel: str, to: str | None
) -> "Destination":
    from apex_wheels.publish.destination import Destination

    flags = {"dev": dev, "nightly": nightly, "release": release}
    named = [name for name, given in flags.items() if given]
    named += [known(channel, setup.config.channels, "channel")] if channel else []
    if len(named) != 1:
        raise UsageError("Name one channel: --dev, --nightly, --release or --channel NAME.", "Experiments go to --dev.")
    return Destination.choose(setup.config, setup.workspace, named[0], to)


@command(
    **CHANNEL_HELP,
    staging="Publish to the staging indexes, which take audited wheels that are not yet tested",
    project="Publish only these projects, with commas between them",
    with_torch="Copy the torch and ROCm files that the wheels run with. Every channel but dev does so by default",
    allow_untested="Also publish families that have no GPU runner, marked as untested",
    attestation="A Sigstore bundle of build provenance, to publish beside each wheel that it names",
)
def publish(
    dev: bool = False,
    nightly: bool = False,
    release: bool = False,
    channel: str = "",
    to: str | None = None,
    staging: bool = False,
    allow_untested: bool = False,
    with_torch: bool = False,
    python: Sequence[str] = (),
    torch: Sequence[str] = (),
    gfx: Sequence[str] = (),
    project: str = "",
    attestation: str = "",
    dry: bool = False,
    json: bool = False,
) -> None:
    """Put the wheels that passed into a channel's pip indexes."""
    from apex_wheels.publish import gate
    from apex_wheels.publish.attestation import Attestation
    from apex_wheels.publish.trust import require_trusted
    from apex_wheels.publish.upload import Request

    setup = Setup.load()
    destination = chosen_destination(setup, dev, nightly, release, channel, to)
    selection = setup.select(python, torch, gfx, project)
    require_trusted(destination, os.environ)
    provenance = Attestation.read(typed_path(attestation)) if attestation else None
    policy = gate.Policy(setup.config, staging, allow_untested, pinned_only=destination.protected)
    lock = setup.replayed_lock()
    judged = gate.judge(setup.workspace, selection, policy, lock)
    request = Request(setup.config, staging, copy_torch=with_torch or destination.keeps_torch, replay=lock is not None)

    report: dict[str, Any] = {"channel": destination.channel, "root": destination.root, "staging": staging, "dry": dry}
    report |= {"published": [], "failed": [], "pages": [], "front_page": None}
    refusals = judged.refusals
    if judged.candidates or judged.failures:
        plans, written = _publish(destination, judged, request, provenance, dry)
        refusals = [*refusals, *(refusal for each in plans for refusal in each.refusals)]
        report |= written
    report["refused"] = [{"cell": each.cell, "project": each.project, "reason": each.reason} for each in refusals]
    if json:
        print_json(report)
    else:
        _show(report)
    if refusals:
        raise Refused("Nothing was published for these cells:" + "".join(f"\n  {refusal}" for refusal in refusals))
    if not judged.candidates:
        matching = " that matches the flags" if python or torch or gfx or project else ""
        raise Refused(
            f"Nothing to publish: {setup.workspace.dist} has no result{matching}.", "Run `invoke build` first."
        )


def _publish(
    destination: "Destination", judged: "Judged", request: "Request", provenance: "Attestation | None", dry: bool
) -> "tuple[list[IndexPlan], dict[str, Any]]":
    from apex_wheels.publish import upload
    from apex_wheels.publish.destination import MARKER
    from apex_wheels.publish.front_page import front_keys

    with destination.open() as store:
        plans, base = upload.plan(store, judged, request), destination.base_url(store)
        if provenance:
            provenance.attach(plans)
        pages = [key for each in plans for key in each.page_keys]
        front = front_keys(store) if any(each.changes_own_index or each.changes_twin for each in plans) else []
        pages += [MARKER] if pages and not store.stat(MARKER) else []
        failed = [key for each in plans for key in each.newly_failed]
        if not dry:
            upload.carry_out(destination, store, plans, request)
            upload.pass_on_failures(judged, plans)
    return plans, {
        "published": [wheel for each in plans for wheel in _described(each, base)],
        "failed": failed,
        "pages": [*dict.fromkeys(pages), *front],
        "front_page": base + front[0] if front else None,
    }


def _described(plan: "IndexPlan", base: str) -> Iterator[dict[str, Any]]:
    from apex_wheels.publish.admission import Prospects
    from apex_wheels.publish.lines import PIP, UV, shared_command, shared_name

    index_url, entries = plan.index.url(base), plan.outcome.by_name()
    stock = plan.admission.stock(plan.outcome, base)
    prospects = Prospects(plan.outcome, plan.admission.twin if plan.index.staging else None)
    for step in plan.steps:
        entry = entries[step.name]
        assert entry.origin
        lines, behind = stock.lines(entry), prospects.why_behind(entry)
        shared = None if behind else shared_name(entry)  # it would lead to another wheel
        mends = [f"Mends known faults of its source: {', '.join(entry.origin.mends)}"] if entry.origin.mends else []
        if behind:
            logger.warning("%s", behind)
        yield {
            "cell": step.candidate.manifest.cell,
            "project": step.candidate.manifest.project,
            "wheel": entry.name,
            "sha256": entry.sha256,
            "action": step.action,
            "verdict": entry.origin.verdict.label,
            "uploads": [*step.copies, *step.files],
            "notes": [
                *lines.notes,
                *mends,
                *filter(None, [prospects.for_plain_pip(entry), prospects.for_install(entry)]),
            ],
            "warnings": [behind] if behind else [],
            "index_url": index_url,
            "pip": lines.command(PIP),
            "uv": lines.command(UV),
            "shared": shared
            and {"pip": shared_command(PIP, index_url, shared), "uv": shared_command(UV, index_url, shared)},
        }


def _show(report: dict[str, Any]) -> None:
    dry = report["dry"]
    verbs = {"add": "Would publish", "update": "Would update"} if dry else {"add": "Published", "update": "Updated"}
    for wheel in report["published"]:
        say(f"{verbs.get(wheel['action'], 'Already published')} {wheel['cell']}: {wheel['wheel']}")
        say(f"  index: {wheel['index_url']}")
        for note in dict.fromkeys([wheel["verdict"], *wheel["notes"]]):
            say(f"  {note}")
        for key in wheel["uploads"] if dry else ():
            say(f"  upload {report['root']}/{key}")
        commands = wheel["shared"] or wheel
        say(f"  {commands['pip']}\n  {commands['uv']}")
    for key in report["failed"]:
        say(f"{'Would withdraw' if dry else 'Withdrew'} {key}, which has failed its test")
    if dry:
        for key in report["pages"]:
            say(f"Would bring up to date {report['root']}/{key}")
        say("Dry run: nothing was written.")
    elif report["front_page"]:
        say(f"Front page: {report['front_page']}")
