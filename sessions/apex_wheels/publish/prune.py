"""Removes our old wheels: from the catalog and the pages first, from the store last. Their facts stay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from packaging.utils import canonicalize_name

from apex_wheels.plan.config import Config, known
from apex_wheels.publish.catalog import ATTESTATION, RECORD_KINDS, Catalog, Entry, record_path
from apex_wheels.publish.copy_claims import PUBLISHING_TAKES, claimed
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.front_page import write_front_page
from apex_wheels.publish.index import FamilyIndex, indexes_in, select_indexes
from apex_wheels.publish.inventory import take_inventory
from apex_wheels.publish.required_torch import COPIES
from apex_wheels.publish.sets import Stock
from apex_wheels.publish.store import Store, parallel
from apex_wheels.publish.writing import bring_up_to_date, prepare_root

_MAX_DAYS = 36500  # far more would overflow a date


@dataclass(frozen=True)
class IndexPrune:
    """What a prune takes from one index."""

    index: FamilyIndex
    cutoff: datetime
    projects: Collection[str]  # empty: all
    expired: list[Entry]
    spared: dict[str, str]  # old enough to go, and why it stays
    leftovers: list[str]  # of a prune that was interrupted

    def unlist(self) -> dict[str, str]:
        """Take the wheels off the pages. Give the names and digests that no page links any more."""
        planned = {entry.name for entry in self.expired}

        def decide(catalog: Catalog, number: int) -> Change:
            # A yank or a publish since the plan may have made one of these the wheel that users get.
            expired, _ = _decide(self.index, catalog, self.cutoff, self.projects)
            facts = [entry.fact("pruned", self.index.staging, number) for entry in expired if entry.name in planned]
            return Change(facts=tuple(facts))

        self.index.record(decide)
        withdrawn = bring_up_to_date(take_inventory(self.index)).withdrawn
        return {name: withdrawn[name].sha256 for name in (*planned, *self.leftovers) if name in withdrawn}

    def delete(self, unlisted: dict[str, str]) -> None:
        def remove(name: str) -> None:
            # The wheel goes last: while it is there, the next prune knows that work is left.
            records = [record_path(name, unlisted[name], kind) for kind in (*RECORD_KINDS, ATTESTATION)]
            for path in (*records, f"{name}.metadata", name):
                self.index.store.delete(self.index.folder + path)

        parallel(remove, unlisted)


@dataclass(frozen=True)
class PrunePlan:
    store: Store
    parts: list[IndexPrune]
    copies: dict[str, int]  # the size of each copy of torch that goes, by its key

    @property
    def is_empty(self) -> bool:
        return not self.copies and not self._parts_with_work

    @property
    def size(self) -> int:
        wheels = sum(entry.size or 0 for part in self.parts for entry in part.expired)
        return wheels + sum(self.copies.values())

    def carry_out(self, destination: Destination) -> int:
        """Returns the number of wheels deleted."""
        prepare_root(destination, self.store)
        parts = self._parts_with_work
        unlisted = [part.unlist() for part in parts]
        write_front_page(destination, self.store)
        with claimed(self.store, self.copies, deleting=True) as unclaimed:
            # Asked again, since a wheel may have been published meanwhile.
            still_unneeded = _unneeded_copies(self.store, self.parts, after_unlisting=True)
            for key in unclaimed & still_unneeded.keys():
                self.store.delete(key)
        for part, wheels in zip(parts, unlisted, strict=True):
            part.delete(wheels)
        return sum(map(len, unlisted))

    @property
    def _parts_with_work(self) -> list[IndexPrune]:
        return [part for part in self.parts if part.expired or part.leftovers]


def plan_prune(
    store: Store, config: Config, days: int, *, staging_only: bool, gfx: Sequence[str], project: str
) -> PrunePlan:
    """Finds what is older than `days` and not needed. This only reads."""
    indexes = select_indexes(store, staging_only, gfx)
    projects = _distributions(config, indexes, project) if project else ()
    cutoff = datetime.now(UTC) - timedelta(days=min(days, _MAX_DAYS))

    def plan_index(index: FamilyIndex) -> IndexPrune:
        catalog = index.known_catalog()
        present = index.store.listing(index.folder).files
        leftovers = [name for name, gone in catalog.withdrawn.items() if gone.why == "pruned" and name in present]
        expired, spared = _decide(index, catalog, cutoff, projects)
        return IndexPrune(index, cutoff, projects, expired, spared, leftovers)

    parts = parallel(plan_index, indexes)
    return PrunePlan(store, parts, _unneeded_copies(store, parts, after_unlisting=False))


def _distributions(config: Config, indexes: Sequence[FamilyIndex], text: str) -> set[str]:
    """The projects that `--project` names, each by its name in the index or by that of its recipe."""
    names = {name: name for index in indexes for name in index.catalog().projects}
    for name, recipe in config.projects.items():
        distribution = canonicalize_name(recipe.distribution)
        names[canonicalize_name(name)] = distribution
        names[distribution] = distribution
    words = [canonicalize_name(word.strip()) for word in text.split(",")]
    return {names[known(word, names, "project")] for word in words}


def _unneeded_copies(store: Store, parts: Sequence[IndexPrune], after_unlisting: bool) -> dict[str, int]:
    """The keys and sizes of the copies of torch's files that no wheel under the root needs after the prune."""
    folders = [f"{COPIES}{name}/" for name in store.listing(COPIES).folders]
    present = {folder + name: file for folder in folders for name, file in store.listing(folder).files.items()}
    if not present:
        return {}
    expired = {(part.index.folder, entry.name): entry for part in parts for entry in part.expired}
    freed = {file.copy_key for entry in expired.values() for file in entry.copies}
    needed = set()
    for inventory in parallel(take_inventory, indexes_in(store)):
        for entry in inventory.corrected_catalog().files:
            stays = after_unlisting or (inventory.index.folder, entry.name) not in expired
            if stays:
                needed |= {file.copy_key for file in entry.copies}
    abandoned = datetime.now(UTC) - PUBLISHING_TAKES  # a younger copy may be that of a publish still under way
    return {
        key: file.size
        for key, file in sorted(present.items())
        if key not in needed and (key in freed or file.modified < abandoned)
    }


def _decide(
    index: FamilyIndex, catalog: Catalog, cutoff: datetime, projects: Collection[str]
) -> tuple[list[Entry], dict[str, str]]:
    """The old wheels that may go, and the reason for each that stays. A staged wheel may need released ones."""
    other = index.counterpart.known_catalog()
    released, staged = (other, catalog) if index.staging else (catalog, other)
    both = Stock.of("", "", released.ours(), staged.ours())
    expired_in_staging, spared_in_staging = _expired_and_spared(staged, both, cutoff, projects)
    if index.staging:
        return expired_in_staging, spared_in_staging
    leaving = {entry.name for entry in expired_in_staging}
    staying = {entry.name: entry for entry in staged.ours() if entry.name not in leaving}
    needed = both.in_use() | {sibling.name for entry in staying.values() for sibling in both.siblings_of(entry)}
    alone = Stock.of("", "", released.ours())
    return _expired_and_spared(released, alone, cutoff, projects, needed - staying.keys())


def _expired_and_spared(
    catalog: Catalog, stock: Stock, cutoff: datetime, projects: Collection[str], for_staging: Collection[str] = ()
) -> tuple[list[Entry], dict[str, str]]:
    ours = catalog.ours()
    chosen = [entry for entry in ours if not projects or entry.project in projects]
    old = {entry.name: entry for entry in chosen if entry.uploaded and entry.uploaded < cutoff}

    spared = dict.fromkeys(for_staging, "users of staging need it")
    spared |= dict.fromkeys(stock.in_use(), "a requirements file leads to it")
    best_tested = {entry.cell: entry for entry in reversed(catalog.offered()) if entry.our_origin.tested_on}
    for entry in (*catalog.current().values(), *best_tested.values()):
        spared[entry.name] = "the last good wheel of its cell"

    kept = [entry for entry in ours if entry.name in spared or entry.name not in old]
    needed_torches = {(entry.cell.python, entry.torch.version) for entry in kept}
    for entry in old.values():
        if entry.project == "torch" and (entry.cell.python, entry.version) in needed_torches:
            spared.setdefault(entry.name, "a wheel that stays needs this torch")
    for entry in kept:
        for sibling in stock.siblings_of(entry):
            spared.setdefault(sibling.name, "a wheel that stays needs it")

    expired = [entry for name, entry in old.items() if name not in spared]
    return expired, {name: why for name, why in spared.items() if name in old}
