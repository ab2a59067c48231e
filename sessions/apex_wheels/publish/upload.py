"""Publishing: a plan that only reads, then torch's copies, the files, the log, the catalog and the pages."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from apex_wheels.plan.config import Config
from apex_wheels.publish import writing
from apex_wheels.publish.admission import Admission
from apex_wheels.publish.catalog import CATALOG_NAME, Catalog, Entry
from apex_wheels.publish.copy_claims import CLAIMS, claimed
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.front_page import write_front_page
from apex_wheels.publish.gate import Candidate, Judged, Refusal, held_back, taken
from apex_wheels.publish.index import Index
from apex_wheels.publish.inventory import Inventory, take_inventory
from apex_wheels.publish.lines import shared_names
from apex_wheels.publish.readback import read_back
from apex_wheels.publish.required_torch import RequiredTorch
from apex_wheels.publish.resolvers import as_shown
from apex_wheels.publish.store import Content, Store, parallel
from apex_wheels.publish.torch_files import TorchFiles, keys_to_copy
from apex_wheels.records.public import public_manifest, public_smoke
from apex_wheels.records.receipt import note_publication
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.system.errors import UpstreamError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    config: Config | None = None
    staging: bool = False
    copy_torch: bool = False
    replay: bool = False  # the command was given a lock


@dataclass(frozen=True)
class Step:
    candidate: Candidate
    copies: tuple[str, ...] = ()  # the keys that torch's files are to be copied to
    files: dict[str, Content] = field(default_factory=dict)  # what is not there yet, by key, in the order of upload
    action: Literal["add", "update", "keep"] = "add"  # update: the wheel is listed, and something about it is new

    @property
    def name(self) -> str:
        return self.candidate.entry.name

    @property
    def copies_needed(self) -> set[str]:
        return {*self.copies, *(file.copy_key for file in self.candidate.entry.copies if file.copy_key)}


@dataclass
class IndexPlan:
    admission: Admission
    steps: list[Step]
    refusals: list[Refusal] = field(default_factory=list)
    change: Change = field(default_factory=Change)
    outcome: Catalog = field(default_factory=Catalog)  # the catalog as it will be

    @property
    def seen(self) -> Inventory:
        return self.admission.seen

    @property
    def index(self) -> Index:
        return self.seen.index

    def decide(self, known: Catalog, number: int) -> Change:
        candidates = [step.candidate for step in self.steps]
        self.change, objections = self.admission.decide(known, number, candidates)
        self.outcome = self.admission.outcome(known, self.change)
        self.refuse(objections)
        if len(self.steps) < len(candidates) - len(objections):  # others depended on those
            return self.decide(known, number)
        return self.change

    def refuse(self, objections: Mapping[str, str]) -> None:
        """These wheels by name, and those that need them."""
        self.refusals += [
            step.candidate.refused(objections[step.name]) for step in self.steps if step.name in objections
        ]
        left = [step for step in self.steps if step.name not in objections]
        waiting = held_back([step.candidate for step in left], self.refusals)
        self.refusals += waiting.values()
        self.steps = [step for step in left if step.name not in waiting]

    def failed_in(self, catalog: Catalog) -> list[Entry]:
        """Its wheels against which the publisher knows of a failure."""
        failed = {(fact.wheel, fact.sha256) for fact in self.admission.failures}
        return [entry for entry in catalog.files if entry.origin and (entry.name, entry.sha256) in failed]

    @property
    def newly_failed(self) -> list[str]:
        """The keys of the wheels that are offered now, and no longer will be."""
        keys = []
        for index, catalog in ((self.index, self.seen.catalog), (self.index.twin, self.admission.twin)):
            after = catalog.knowing(index.staging, self.change.facts).by_name()
            failed = [
                entry for entry in self.failed_in(catalog) if entry.is_offered and not after[entry.name].is_offered
            ]
            keys += [index.folder + entry.name for entry in failed]
        return keys

    @property
    def changes_own_index(self) -> bool:
        return bool(self.steps or self.failed_in(self.outcome))

    @property
    def changes_twin(self) -> bool:
        """A failure, and the pass that lifts it, hold for both indexes."""
        twin = self.admission.twin
        listed = {entry.name: entry for entry in twin.files if entry.origin}
        facts = [*self.change.facts, *(fact for step in self.steps for fact in step.candidate.passes)]
        after = twin.knowing(not self.index.staging, facts).by_name()
        return bool(self.failed_in(twin)) or any(after.get(name) != entry for name, entry in listed.items())

    @property
    def page_keys(self) -> list[str]:
        """All that is brought up to date, apart from the steps' own files and the front page."""
        keys = [] if self.change.is_empty else [self.index.log.key((self.seen.catalog.logged or 0) + 1)]
        keys += [CLAIMS] if any(step.action != "keep" and step.copies_needed for step in self.steps) else []
        if self.changes_own_index:
            copied = {file.project for step in self.steps for file in step.candidate.torch.all_files if step.copies}
            projects = self.seen.our_pages(self.outcome.with_copies_listed()) | (copied - self.seen.their_pages)
            keys += _keys_of(self.index, projects, self.outcome)
        if self.changes_twin:
            twin = self.admission.twin
            keys += _keys_of(self.index.twin, {entry.project for entry in twin.files if entry.origin}, twin)
        return keys


def plan(store: Store, judged: Judged, request: Request) -> list[IndexPlan]:
    """Only reads."""
    torch_files = TorchFiles(store, request.config)
    families = {*(candidate.manifest.gfx for candidate in judged.candidates), *judged.failures}
    indexes = [Index(store, family, request.staging) for family in sorted(families)]
    return parallel(lambda index: _plan_index(index, judged, request, torch_files), indexes)


def carry_out(destination: Destination, store: Store, plans: Sequence[IndexPlan], request: Request) -> None:
    """A wheel that is refused on the way moves from its plan's `steps` to its `refusals`."""
    active = [each for each in plans if each.steps or each.admission.failures]
    if not active:
        return
    writing.claim(destination, store)
    if any(parallel(_report_failures, active)):  # first, since a copy of torch may take an hour or fail
        write_front_page(destination, store)
    changing = [step for each in active for step in each.steps if step.action != "keep"]
    with claimed(store, {key for step in changing for key in step.copies_needed}, deleting=False):
        torch_files = TorchFiles(store, request.config)  # a prune may have run between the plan and the claim
        for each in active:  # in turn, since families share files
            _copy_torch(each, torch_files)
        parallel(_upload, active)
        parallel(lambda each: each.index.record(each.decide), active)
    if any(parallel(_show, active)):
        write_front_page(destination, store)
    parallel(lambda each: _read_back(destination, each), active)
    for each in active:
        url = each.index.url(destination.base_url(store))
        for candidate in (step.candidate for step in each.steps):
            note_publication(candidate.folder, candidate.manifest, destination.channel, each.index.staging, url)


def pass_on_failures(judged: Judged, plans: Sequence[IndexPlan]) -> None:
    """A result folder learns of the failures that kept its wheel out, so that its next pass can lift them."""
    by_family = {each.index.family: each for each in plans}
    for candidate in judged.candidates:
        each = by_family[candidate.manifest.gfx]
        with contextlib.suppress(OSError):  # the folder may be read-only
            failures = each.admission.failures_of(candidate, each.outcome)
            Verdicts(candidate.folder).learn(failures, candidate.manifest.cell)


def _plan_index(index: Index, judged: Judged, request: Request, torch_files: TorchFiles) -> IndexPlan:
    candidates = [candidate for candidate in judged.candidates if candidate.manifest.gfx == index.family]
    seen = take_inventory(index, {candidate.entry.project for candidate in candidates}, torch_files)
    admission = Admission(seen, index.twin.catalog(), judged.failures.get(index.family, ()), request.replay)
    listed = seen.applied_to(seen.catalog).by_name()
    result, objections = IndexPlan(admission, []), {}
    for candidate in candidates:
        try:
            result.steps.append(_located(candidate, listed.get(candidate.entry.name), torch_files, request.copy_torch))
        except UpstreamError as error:
            result.steps.append(Step(candidate))
            objections[candidate.entry.name] = f"nobody could install it without its torch: {error.cause}"
    result.refuse(objections)
    change = result.decide(seen.catalog, (seen.catalog.logged or 0) + 1)
    changed = {*(entry.name for entry in change.entries), *(fact.wheel for fact in change.facts)}
    result.steps = [_with_files(step, seen, step.name in listed, step.name in changed) for step in result.steps]
    return result


def _located(candidate: Candidate, present: Entry | None, torch_files: TorchFiles, copy: bool) -> Step:
    """With the addresses of its torch, or else with the copies that must be made of it."""
    before = present.origin.torch if present and present.origin else None
    if before and before.vetted and not copy and not any(file.is_upstream for file in before.all_files):
        return Step(candidate.with_torch(before))
    torch = torch_files.locate(candidate.manifest)
    if torch.unlocated:
        raise UpstreamError("its lock names no file of torch. Build it again.")
    keys = keys_to_copy(torch) if copy or not torch_files.may_name(torch) else {}
    if keys:
        return Step(candidate.with_torch(torch), tuple(keys.values()))
    torch_files.confirm(torch)
    return Step(candidate.with_torch(torch_files.vetted(torch)))


def _with_files(step: Step, seen: Inventory, listed: bool, changed: bool) -> Step:
    candidate, entry, index = step.candidate, step.candidate.entry, seen.index
    assert entry.origin
    # The manifest goes first: by it, other publishers know that the wheel is not theirs to list.
    missing: dict[str, Content] = {entry.record("manifest"): public_manifest(candidate.manifest).to_bytes()}
    if candidate.smoke and entry.origin.smoke:
        missing[entry.record(entry.origin.smoke)] = public_smoke(candidate.smoke).to_bytes()
    if listed or entry.name in seen.files:
        missing = {path: content for path, content in missing.items() if not index.store.stat(index.folder + path)}
    if entry.name not in seen.files:
        missing[entry.name] = candidate.wheel
    if not listed or f"{entry.name}.metadata" not in seen.files:
        missing[f"{entry.name}.metadata"] = candidate.metadata
    files = {index.folder + path: content for path, content in missing.items()}
    if not listed:
        return replace(step, files=files)
    return replace(step, files=files, action="update" if files or step.copies or changed else "keep")


def _keys_of(index: Index, projects: set[str], catalog: Catalog) -> list[str]:
    pages = [key for project in (*sorted(projects), None) for key in index.keys_of(project)]
    return [index.folder + CATALOG_NAME, *pages, *(index.folder + name for name in sorted(shared_names(catalog.files)))]


def _report_failures(each: IndexPlan) -> bool:
    """Says whether an index lists any of those wheels."""
    if not each.admission.failures:
        return False
    each.index.record(lambda catalog, _: Change(facts=each.admission.new_failures(catalog)))
    affected = [index for index in (each.index, each.index.twin) if each.failed_in(index.catalog())]
    for index in affected:
        writing.bring_up_to_date(take_inventory(index))
    return bool(affected)


def _copy_torch(each: IndexPlan, torch_files: TorchFiles) -> None:
    def copied(step: Step) -> RequiredTorch:
        return torch_files.vetted(torch_files.copy(torch_files.locate(step.candidate.manifest)))

    objections = {}
    for number, step in enumerate(each.steps):
        if step.action != "keep" and step.copies_needed:
            try:
                each.steps[number] = replace(step, candidate=step.candidate.with_torch(copied(step)))
            except UpstreamError as error:
                objections[step.name] = f"its torch cannot be copied: {error.cause}"
    each.refuse(objections)


def _upload(each: IndexPlan) -> None:
    store = each.index.store

    def upload(step: Step) -> bool:
        """False if another publisher has taken the name with other bytes."""
        wheel, entry = step.candidate.wheel, step.candidate.entry
        for key, content in step.files.items():
            if content == wheel:
                logger.info("Uploading %s (%.1f MB)", key, (entry.size or 0) / 1e6)
            held = store.add(key, content)
            if content == wheel and held != wheel.sha256:
                return False
            if key.endswith(".metadata") and held != entry.metadata_sha256:  # left by a wheel that is gone
                store.replace(key, step.candidate.metadata)
        return True

    uploaded = zip(each.steps, parallel(upload, each.steps), strict=True)
    each.refuse({step.name: taken(step.name) for step, done in uploaded if not done})


def _show(each: IndexPlan) -> bool:
    """Says whether there was anything to show."""
    own, twin = each.changes_own_index, each.changes_twin
    if own:
        writing.bring_up_to_date(each.seen)
    if twin:
        writing.bring_up_to_date(take_inventory(each.index.twin))
    return own or twin


def _read_back(destination: Destination, each: IndexPlan) -> None:
    on_pages = {entry.name for entry, _ in as_shown(each.outcome.files)}
    if entries := [step.candidate.entry for step in each.steps if step.name in on_pages]:
        read_back(destination, each.index, entries)
