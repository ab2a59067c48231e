"""`publish`, from the result folders to the report of what it did."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apex_wheels.plan.matrix import Selection
from apex_wheels.plan.setup import Setup
from apex_wheels.publish import gate, upload
from apex_wheels.publish.attestation import Attestation
from apex_wheels.publish.destination import MARKER, Destination
from apex_wheels.publish.front_page import front_keys
from apex_wheels.publish.index_plan import Action, IndexPlan
from apex_wheels.publish.lines import PIP, UV
from apex_wheels.publish.requirements import shared_command, shared_name
from apex_wheels.publish.rivals import Rivals
from apex_wheels.publish.store import Store
from apex_wheels.publish.trust import require_trusted
from apex_wheels.system.errors import Refused

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SharedCommands:
    """They install from a requirements file, and so follow each new wheel."""

    pip: str
    uv: str


@dataclass(frozen=True)
class PublishedWheel:
    cell: str
    project: str
    wheel: str
    sha256: str
    action: Action
    verdict: str
    uploads: list[str]
    notes: list[str]
    warnings: list[str]
    index_url: str
    pip: str
    uv: str
    shared: SharedCommands | None  # None if no requirements file leads to this wheel


@dataclass
class Publication:
    """What `publish` did, or would do in a dry run. Its fields are the keys of `--json`."""

    channel: str
    root: str
    staging: bool
    dry: bool
    published: list[PublishedWheel] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # the keys of the wheels that are no longer offered
    pages: list[str] = field(default_factory=list)  # the keys of all else that is brought up to date
    front_page: str | None = None
    refused: list[gate.Refusal] = field(default_factory=list)

    def require_published(self, dist: Path, *, is_narrowed: bool) -> None:
        """Call it after showing the report, since other cells may have been published beside a refused one."""
        if self.refused:
            raise Refused("Nothing was published for these cells:" + "".join(f"\n  {each}" for each in self.refused))
        if not self.published:
            matching = " that matches the flags" if is_narrowed else ""
            raise Refused(f"Nothing to publish: {dist} has no result{matching}.", "Run `invoke build` first.")


def publish_results(
    setup: Setup,
    destination: Destination,
    selection: Selection,
    *,
    staging: bool,
    allow_untested: bool,
    with_torch: bool,
    attestation: Path | None,
    dry: bool,
) -> Publication:
    require_trusted(destination, os.environ)
    provenance = Attestation.read(attestation) if attestation else None
    lock = setup.replayed_lock()
    policy = gate.Policy(
        setup.config,
        staging=staging,
        allow_untested=allow_untested,
        pinned_only=destination.protected,
        copy_torch=with_torch or destination.keeps_torch,
        replay=lock is not None,
    )
    judged = gate.judge(setup.workspace, selection, policy, lock)
    report = Publication(destination.channel, destination.root, staging, dry, refused=list(judged.refusals))
    if not judged.candidates and not judged.failures:
        return report

    with destination.open() as store:
        plans = upload.plan(store, judged, policy)
        base_url = destination.base_url(store)
        if provenance:
            provenance.attach(plans)
        _note_planned_changes(report, store, plans, base_url)
        if not dry:
            upload.carry_out(destination, store, plans, policy)
            upload.pass_on_failures(judged, plans)
    for plan in plans:
        report.published += _describe_wheels(plan, base_url)
        report.refused += plan.refusals
    return report


def _note_planned_changes(report: Publication, store: Store, plans: Sequence[IndexPlan], base_url: str) -> None:
    report.failed = [key for plan in plans for key in plan.newly_failed]
    report.pages = list(dict.fromkeys(key for plan in plans for key in plan.page_keys))
    if report.pages and not store.stat(MARKER):
        report.pages.append(MARKER)
    if any(plan.changes_own_index or plan.changes_other_index for plan in plans):
        front = front_keys(store)
        report.pages += front
        report.front_page = base_url + front[0]


def _describe_wheels(plan: IndexPlan, base_url: str) -> Iterator[PublishedWheel]:
    index_url = plan.index.url(base_url)
    entries = plan.outcome.by_name()
    stock = plan.admission.stock(plan.outcome, base_url)
    rivals = Rivals(plan.outcome, plan.admission.other_catalog if plan.index.staging else None)
    for wheel in plan.wheels:
        entry = entries[wheel.name]
        origin = entry.our_origin
        lines = stock.lines(entry)

        notes = list(lines.notes)
        if origin.mends:
            notes.append(f"Mends known faults of its source: {', '.join(origin.mends)}")
        notes += filter(None, [rivals.for_plain_pip(entry), rivals.for_install(entry)])

        shared = None
        why_behind = rivals.why_behind(entry)
        if why_behind:
            logger.warning("%s", why_behind)
        elif name := shared_name(entry):
            shared = SharedCommands(shared_command(PIP, index_url, name), shared_command(UV, index_url, name))

        yield PublishedWheel(
            cell=wheel.candidate.manifest.cell,
            project=wheel.candidate.manifest.project,
            wheel=entry.name,
            sha256=entry.our_sha256,
            action=wheel.action,
            verdict=origin.verdict.label,
            uploads=[*wheel.copies, *wheel.files],
            notes=notes,
            warnings=[why_behind] if why_behind else [],
            index_url=index_url,
            pip=lines.command(PIP),
            uv=lines.command(UV),
            shared=shared,
        )
