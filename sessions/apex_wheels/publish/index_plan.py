"""What a publish will change in one family's indexes. Making the plan only reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from apex_wheels.publish.admission import Admission
from apex_wheels.publish.catalog import CATALOG_NAME, Catalog, Entry
from apex_wheels.publish.copy_claims import CLAIMS
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.gate import Candidate, Refusal, held_back
from apex_wheels.publish.index import FamilyIndex
from apex_wheels.publish.inventory import Inventory
from apex_wheels.publish.requirements import shared_names
from apex_wheels.publish.store import Content
from apex_wheels.publish.torch_files import TorchFiles, keys_to_copy
from apex_wheels.records.public import public_manifest, public_smoke
from apex_wheels.system.errors import UpstreamError

# "update" means that the wheel is listed already, and something about it is new.
Action = Literal["add", "update", "keep"]


@dataclass(frozen=True)
class WheelPlan:
    candidate: Candidate
    copies: tuple[str, ...] = ()  # the keys that torch's files are to be copied to
    files: dict[str, Content] = field(default_factory=dict)  # what is not there yet, by key, in the order of upload
    action: Action = "add"

    @property
    def entry(self) -> Entry:
        return self.candidate.entry

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def copies_to_claim(self) -> set[str]:
        """The copies of torch, new or not, that no prune may delete before the wheel is listed."""
        if self.action == "keep":
            return set()
        return {*self.copies, *(file.copy_key for file in self.entry.copies if file.copy_key)}


@dataclass
class IndexPlan:
    """A wheel that is refused, while planning or while uploading, moves from `wheels` to `refusals`."""

    admission: Admission
    wheels: list[WheelPlan]
    refusals: list[Refusal] = field(default_factory=list)
    change: Change = field(default_factory=Change)  # what the log gains
    outcome: Catalog = field(default_factory=Catalog)  # the catalog as it will be

    @property
    def inventory(self) -> Inventory:
        return self.admission.inventory

    @property
    def index(self) -> FamilyIndex:
        return self.inventory.index

    def decide(self, known: Catalog, number: int) -> Change:
        """Sets `change` and `outcome` for this state of the index, and refuses the wheels that it does not accept."""
        while True:
            candidates = [wheel.candidate for wheel in self.wheels]
            self.change, objections = self.admission.decide(known, number, candidates)
            self.refuse(objections)
            # The change must be made again if it lists a wheel that has now been refused for needing another.
            if len(self.wheels) >= len(candidates) - len(objections):
                self.outcome = self.admission.outcome(known, self.change)
                return self.change

    def refuse(self, objections: Mapping[str, str]) -> None:
        """Refuses the wheels with these names, and those that need them."""
        remaining = []
        for wheel in self.wheels:
            if wheel.name in objections:
                self.refusals.append(wheel.candidate.refused(objections[wheel.name]))
            else:
                remaining.append(wheel)
        dependents = held_back([wheel.candidate for wheel in remaining], self.refusals)
        self.refusals += dependents.values()
        self.wheels = [wheel for wheel in remaining if wheel.name not in dependents]

    def failed_in(self, catalog: Catalog) -> list[Entry]:
        """The catalog's wheels against which the publisher knows of a failure."""
        failed = {(fact.wheel, fact.sha256) for fact in self.admission.failures}
        return [entry for entry in catalog.ours() if (entry.name, entry.sha256) in failed]

    @property
    def newly_failed(self) -> list[str]:
        """The keys of the wheels that are offered now, and no longer will be."""
        both = (self.index, self.inventory.catalog), (self.index.counterpart, self.admission.other_catalog)
        keys = []
        for index, catalog in both:
            after = catalog.with_facts(index.staging, self.change.facts).by_name()
            for entry in self.failed_in(catalog):
                if entry.is_offered and not after[entry.name].is_offered:
                    keys.append(index.folder + entry.name)
        return keys

    @property
    def changes_own_index(self) -> bool:
        return bool(self.wheels or self.failed_in(self.outcome))

    @property
    def changes_other_index(self) -> bool:
        """A failure, and the pass that lifts it, hold for both of a family's indexes."""
        other = self.admission.other_catalog
        if self.failed_in(other):
            return True
        passes = [fact for wheel in self.wheels for fact in wheel.candidate.passes]
        after = other.with_facts(not self.index.staging, [*self.change.facts, *passes]).by_name()
        return any(after.get(entry.name) != entry for entry in other.ours())

    @property
    def page_keys(self) -> list[str]:
        """All that is brought up to date, apart from the wheels' own files and the front page."""
        keys = []
        if not self.change.is_empty:
            keys.append(self.index.log.key(_next_number(self.inventory.catalog)))
        if any(wheel.copies_to_claim for wheel in self.wheels):
            keys.append(CLAIMS)
        if self.changes_own_index:
            copying = [wheel for wheel in self.wheels if wheel.copies]
            copied_projects = {file.project for wheel in copying for file in wheel.entry.torch.all_files}
            projects = self.inventory.our_pages(self.outcome.with_copies_listed())
            projects |= copied_projects - self.inventory.their_pages
            keys += _derived_keys(self.index, projects, self.outcome)
        if self.changes_other_index:
            other = self.admission.other_catalog
            keys += _derived_keys(self.index.counterpart, {entry.project for entry in other.ours()}, other)
        return keys


def plan_index(admission: Admission, candidates: Sequence[Candidate], copy_torch: bool) -> IndexPlan:
    inventory = admission.inventory
    listed = inventory.corrected_catalog().by_name()
    wheels, objections = [], {}
    for candidate in candidates:
        name = candidate.entry.name
        try:
            wheels.append(_plan_torch(candidate, listed.get(name), inventory.torch_files, copy_torch))
        except UpstreamError as error:
            wheels.append(WheelPlan(candidate))
            objections[name] = f"nobody could install it without its torch: {error.cause}"
    plan = IndexPlan(admission, wheels)
    plan.refuse(objections)

    change = plan.decide(inventory.catalog, _next_number(inventory.catalog))
    changed = {entry.name for entry in change.entries} | {fact.wheel for fact in change.facts}
    plan.wheels = [_plan_files(wheel, inventory, wheel.name in listed, wheel.name in changed) for wheel in plan.wheels]
    return plan


def _next_number(catalog: Catalog) -> int:
    return (catalog.logged or 0) + 1


def _plan_torch(candidate: Candidate, present: Entry | None, torch_files: TorchFiles, copy: bool) -> WheelPlan:
    """Finds the addresses of the wheel's torch, or else the copies that must be made of it."""
    if present and present.origin and not copy:
        lies_upstream = any(file.is_upstream for file in present.torch.all_files)
        if present.torch.vetted and not lies_upstream:
            return WheelPlan(candidate.with_torch(present.torch))
    torch = torch_files.locate(candidate.manifest)
    if torch.unlocated:
        raise UpstreamError("its lock names no file of torch. Build it again.")
    must_copy = copy or not torch_files.may_name(torch)
    copies = tuple(keys_to_copy(torch).values()) if must_copy else ()
    if copies:
        return WheelPlan(candidate.with_torch(torch), copies)
    torch_files.confirm(torch)
    return WheelPlan(candidate.with_torch(torch_files.vetted(torch)))


def _plan_files(wheel: WheelPlan, inventory: Inventory, is_listed: bool, has_changed: bool) -> WheelPlan:
    """Adds the files that the index lacks, and the action that follows."""
    candidate, entry, index = wheel.candidate, wheel.entry, inventory.index
    is_uploaded = entry.name in inventory.files
    # The manifest goes first: by it, other publishers know that the wheel is not theirs to list.
    missing: dict[str, Content] = {entry.record("manifest"): public_manifest(candidate.manifest).to_bytes()}
    if candidate.smoke and entry.our_origin.smoke:
        missing[entry.record(entry.our_origin.smoke)] = public_smoke(candidate.smoke).to_bytes()
    if is_listed or is_uploaded:
        missing = {path: content for path, content in missing.items() if not index.store.stat(index.folder + path)}
    if not is_uploaded:
        missing[entry.name] = candidate.wheel
    if not is_listed or f"{entry.name}.metadata" not in inventory.files:
        missing[f"{entry.name}.metadata"] = candidate.metadata
    files = {index.folder + path: content for path, content in missing.items()}
    if not is_listed:
        return replace(wheel, files=files, action="add")
    return replace(wheel, files=files, action="update" if files or wheel.copies or has_changed else "keep")


def _derived_keys(index: FamilyIndex, projects: set[str], catalog: Catalog) -> list[str]:
    """The keys of an index's catalog, pages and requirements files."""
    pages = [key for project in (*sorted(projects), None) for key in index.keys_of(project)]
    requirements = [index.folder + name for name in sorted(shared_names(catalog.files))]
    return [index.folder + CATALOG_NAME, *pages, *requirements]
