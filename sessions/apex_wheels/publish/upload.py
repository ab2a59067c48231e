"""Plans a publish and carries it out. Files go first and pages last, so no link ever leads to a missing file."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from apex_wheels.publish import writing
from apex_wheels.publish.admission import Admission
from apex_wheels.publish.copy_claims import claimed
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.front_page import write_front_page
from apex_wheels.publish.gate import Judged, Policy, name_is_taken
from apex_wheels.publish.index import FamilyIndex
from apex_wheels.publish.index_plan import IndexPlan, WheelPlan, plan_index
from apex_wheels.publish.inventory import take_inventory
from apex_wheels.publish.readback import read_back
from apex_wheels.publish.resolvers import as_shown
from apex_wheels.publish.store import Store, parallel
from apex_wheels.publish.torch_files import TorchFiles
from apex_wheels.records.receipt import note_publication
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.system.errors import UpstreamError

logger = logging.getLogger(__name__)


def plan(store: Store, judged: Judged, policy: Policy) -> list[IndexPlan]:
    """One plan for each family that has a wheel or a failure to publish. This only reads."""
    torch_files = TorchFiles(store, policy.config)

    def plan_family(family: str) -> IndexPlan:
        index = FamilyIndex(store, family, policy.staging)
        candidates = [candidate for candidate in judged.candidates if candidate.manifest.gfx == family]
        inventory = take_inventory(index, {candidate.entry.project for candidate in candidates}, torch_files)
        admission = Admission(inventory, index.counterpart.catalog(), judged.failures.get(family, ()), policy.replay)
        return plan_index(admission, candidates, policy.copy_torch)

    families = {candidate.manifest.gfx for candidate in judged.candidates} | set(judged.failures)
    return parallel(plan_family, sorted(families))


def carry_out(destination: Destination, store: Store, plans: Sequence[IndexPlan], policy: Policy) -> None:
    """Updates the plans with what really happened, since another publisher may get in the way."""
    plans = [plan for plan in plans if plan.wheels or plan.admission.failures]
    if not plans:
        return
    writing.prepare_root(destination, store)

    # Failures go first, since a copy of torch may take an hour or fail.
    pages_changed = parallel(_publish_failures, plans)
    if any(pages_changed):
        write_front_page(destination, store)

    wheels = [wheel for plan in plans for wheel in plan.wheels]
    copies = {key for wheel in wheels for key in wheel.copies_to_claim}
    with claimed(store, copies, deleting=False):
        torch_files = TorchFiles(store, policy.config)  # a prune may have run between the plan and the claim
        for plan in plans:  # in turn, since families share files
            _copy_torch(plan, torch_files)
        parallel(_upload_files, plans)
        parallel(lambda plan: plan.index.record(plan.decide), plans)

    pages_changed = parallel(_write_pages, plans)
    if any(pages_changed):
        write_front_page(destination, store)
    parallel(lambda plan: _read_back(destination, plan), plans)
    for plan in plans:
        _write_receipts(destination, plan)


def pass_on_failures(judged: Judged, plans: Sequence[IndexPlan]) -> None:
    """A result folder learns of the failures that kept its wheel out, so that its next pass can lift them."""
    by_family = {plan.index.family: plan for plan in plans}
    for candidate in judged.candidates:
        plan = by_family[candidate.manifest.gfx]
        failures = plan.admission.failures_of(candidate, plan.outcome)
        with contextlib.suppress(OSError):  # the folder may be read-only
            Verdicts(candidate.folder).learn(failures, candidate.manifest.cell)


def _publish_failures(plan: IndexPlan) -> bool:
    """Says whether either index lists one of the wheels that failed."""
    if not plan.admission.failures:
        return False
    plan.index.record(lambda catalog, _: Change(facts=plan.admission.new_failures(catalog)))
    affected = [index for index in (plan.index, plan.index.counterpart) if plan.failed_in(index.catalog())]
    for index in affected:
        writing.bring_up_to_date(take_inventory(index))
    return bool(affected)


def _copy_torch(plan: IndexPlan, torch_files: TorchFiles) -> None:
    objections = {}
    for position, wheel in enumerate(plan.wheels):
        if not wheel.copies_to_claim:
            continue
        try:
            copied = torch_files.copy(torch_files.locate(wheel.candidate.manifest))
        except UpstreamError as error:
            objections[wheel.name] = f"its torch cannot be copied: {error.cause}"
        else:
            candidate = wheel.candidate.with_torch(torch_files.vetted(copied))
            plan.wheels[position] = replace(wheel, candidate=candidate)
    plan.refuse(objections)


def _upload_files(plan: IndexPlan) -> None:
    results = parallel(lambda wheel: _upload_wheel(plan.index.store, wheel), plan.wheels)
    lost = [wheel.name for wheel, uploaded in zip(plan.wheels, results, strict=True) if not uploaded]
    plan.refuse({name: name_is_taken(name) for name in lost})


def _upload_wheel(store: Store, wheel: WheelPlan) -> bool:
    """False if another publisher has taken the name with other bytes."""
    entry = wheel.entry
    for key, content in wheel.files.items():
        is_wheel = content == wheel.candidate.wheel
        if is_wheel:
            logger.info("Uploading %s (%.1f MB)", key, (entry.size or 0) / 1e6)
        sha256_there = store.add(key, content)
        if is_wheel and sha256_there != entry.sha256:
            return False
        if key.endswith(".metadata") and sha256_there != entry.metadata_sha256:  # left by a wheel that is gone
            store.replace(key, wheel.candidate.metadata)
    return True


def _write_pages(plan: IndexPlan) -> bool:
    """Says whether there were any to write."""
    own, other = plan.changes_own_index, plan.changes_other_index
    if own:
        writing.bring_up_to_date(plan.inventory)
    if other:
        writing.bring_up_to_date(take_inventory(plan.index.counterpart))
    return own or other


def _read_back(destination: Destination, plan: IndexPlan) -> None:
    on_pages = {entry.name for entry, _ in as_shown(plan.outcome.files)}
    entries = [wheel.entry for wheel in plan.wheels if wheel.name in on_pages]
    if entries:
        read_back(destination, plan.index, entries)


def _write_receipts(destination: Destination, plan: IndexPlan) -> None:
    url = plan.index.url(destination.base_url(plan.index.store))
    for wheel in plan.wheels:
        candidate = wheel.candidate
        note_publication(candidate.folder, candidate.manifest, destination.channel, plan.index.staging, url)
