"""Removes our old wheels: from the catalog and the pages first, from the store last. Their facts stay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from apex_wheels.publish.catalog import ATTESTATION, RECORD_KINDS, Catalog, Entry, record_path
from apex_wheels.publish.copy_claims import PUBLISHING_TAKES, claimed
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.index import Index, indexes_in
from apex_wheels.publish.inventory import take_inventory
from apex_wheels.publish.required_torch import COPIES
from apex_wheels.publish.sets import Stock, in_use
from apex_wheels.publish.store import Store, parallel
from apex_wheels.publish.writing import bring_up_to_date
from apex_wheels.records.facts import Fact


@dataclass(frozen=True)
class PrunePlan:
    index: Index
    cutoff: datetime
    projects: Collection[str]  # empty: all
    doomed: list[Entry]
    spared: dict[str, str]  # old enough to go, and why it stays
    leftovers: list[str]  # of a prune that was interrupted

    def unlist(self) -> dict[str, str]:
        """Take the wheels off the pages. Give the names and digests that no page links any more."""
        shown = {entry.name for entry in self.doomed}

        def decide(catalog: Catalog, number: int) -> Change:
            # A yank or a publish since the plan may have made one of these the wheel that users get.
            doomed = [entry for entry in _judge(catalog, self.cutoff, self.projects)[0] if entry.name in shown]
            facts = [
                Fact.of_index("pruned", each.name, each.sha256 or "", self.index.staging, number) for each in doomed
            ]
            return Change(facts=tuple(facts))

        self.index.record(decide)
        withdrawn = bring_up_to_date(take_inventory(self.index)).withdrawn
        return {name: withdrawn[name].sha256 for name in (*shown, *self.leftovers) if name in withdrawn}

    def delete(self, gone: dict[str, str]) -> None:
        def remove(name: str) -> None:
            # The wheel goes last: while it is there, the next prune knows that work is left.
            records = [record_path(name, gone[name], kind) for kind in (*RECORD_KINDS, ATTESTATION)]
            for path in (*records, f"{name}.metadata", name):
                self.index.store.delete(self.index.folder + path)

        parallel(remove, gone)


def plan_prune(indexes: Sequence[Index], cutoff: datetime, projects: Collection[str]) -> list[PrunePlan]:
    def in_index(index: Index) -> PrunePlan:
        catalog, present = index.known(), index.store.listing(index.folder).files
        leftovers = [name for name, each in catalog.withdrawn.items() if each.why == "pruned" and name in present]
        return PrunePlan(index, cutoff, projects, *_judge(catalog, cutoff, projects), leftovers)

    return parallel(in_index, indexes)


def unneeded_copies(store: Store, plans: Sequence[PrunePlan], unlisted: bool) -> dict[str, int]:
    """The keys and sizes of the copies of torch's files that no wheel under the root needs, once the plans are done."""
    folders = [f"{COPIES}{name}/" for name in store.listing(COPIES).folders]
    present = {folder + name: file for folder in folders for name, file in store.listing(folder).files.items()}
    if not present:
        return {}
    doomed = {(plan.index.folder, entry.name): entry for plan in plans for entry in plan.doomed}
    freed = {file.copy_key for entry in doomed.values() for file in entry.copies}
    indexes, needed = indexes_in(store), set()
    for index, seen in zip(indexes, parallel(take_inventory, indexes), strict=True):
        for entry in seen.applied_to(seen.catalog).files:
            if unlisted or (index.folder, entry.name) not in doomed:
                needed |= {file.copy_key for file in entry.copies}
    abandoned = datetime.now(UTC) - PUBLISHING_TAKES
    return {
        key: file.size
        for key, file in sorted(present.items())
        if key not in needed and (key in freed or file.modified < abandoned)
    }


def delete_copies(store: Store, plans: Sequence[PrunePlan], keys: Collection[str]) -> None:
    with claimed(store, keys, deleting=True) as unclaimed:
        # Asked again, since a wheel may have been published meanwhile.
        for key in unclaimed & unneeded_copies(store, plans, unlisted=True).keys():
            store.delete(key)


def _judge(catalog: Catalog, cutoff: datetime, projects: Collection[str]) -> tuple[list[Entry], dict[str, str]]:
    ours = [entry for entry in catalog.files if entry.origin]
    chosen = [entry for entry in ours if not projects or entry.project in projects]
    old = {entry.name: entry for entry in chosen if (entry.uploaded or cutoff) < cutoff}
    offered = list(reversed(catalog.offered()))
    tested = {entry.cell: entry for entry in offered if entry.origin and entry.origin.tested_on}
    spared = dict.fromkeys(in_use(ours), "a requirements file leads to it")
    spared |= {
        entry.name: "the last good wheel of its cell" for entry in (*catalog.current().values(), *tested.values())
    }
    stock = Stock.of("", "", ours)
    kept = [entry for entry in ours if entry.name in spared or entry.name not in old]
    torches = {(entry.cell[2], entry.origin.torch.version) for entry in kept if entry.origin}
    for entry in old.values():
        if entry.project == "torch" and (entry.cell[2], entry.version) in torches:
            spared.setdefault(entry.name, "a wheel that stays needs this torch")
    for sibling in (sibling for entry in kept for sibling in stock.siblings_of(entry)):
        spared.setdefault(sibling.name, "a wheel that stays needs it")
    doomed = [entry for name, entry in old.items() if name not in spared]
    return doomed, {name: why for name, why in spared.items() if name in old}
