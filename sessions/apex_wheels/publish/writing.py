"""How every command that changes a root begins and ends."""

import logging
from collections.abc import Callable
from dataclasses import replace

from apex_wheels.publish import leaks
from apex_wheels.publish.catalog import CATALOG_NAME, Catalog
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.front_page import write_front_page
from apex_wheels.publish.index import FamilyIndex, indexes_in
from apex_wheels.publish.inventory import Inventory, take_inventory
from apex_wheels.publish.store import Store, parallel
from apex_wheels.records.facts import Fact

logger = logging.getLogger(__name__)


def prepare_root(destination: Destination, store: Store) -> None:
    """Before the first write: stop at a newer format anywhere in the root, and move an older one's facts to the log."""
    indexes = [replace(index, forgiving=True) for index in indexes_in(store)]
    older = [index for index, is_older in zip(indexes, parallel(_has_no_log, indexes), strict=True) if is_older]
    destination.mark(store)
    for index in older:
        if leaks.free_texts(index):
            logger.warning("%s quoted a test's command or output. %s.", index.folder + CATALOG_NAME, leaks.WAS_PUBLIC)
        log_what_is_missing(index)
    for index in older:  # only now, since a failure in staging is news to the released index
        bring_up_to_date(take_inventory(index))
    if older:
        write_front_page(destination, store)


def bring_up_to_date(inventory: Inventory, edit: Callable[[Catalog], Catalog] = lambda catalog: catalog) -> Catalog:
    """Make an index's catalog and pages say what its log does."""
    index = inventory.index
    catalog = index.change(lambda known: edit(inventory.applied_to(known)).with_copies_listed(inventory.their_pages))
    index.write_pages(inventory.our_pages(catalog), inventory.their_pages)
    return catalog


def missing_from_log(index: FamilyIndex, catalog: Catalog) -> Change:
    """What the catalog alone knows: an earlier release wrote it, or a file of the log is lost."""
    changes = index.log.since(0).values()
    logged = [fact for change in changes for fact in change.facts]
    ids = {fact.id for fact in logged}
    events = {(fact.kind, fact.wheel, fact.staging) for fact in logged}
    facts = [fact for about in catalog.facts.values() for fact in about if fact.id not in ids]
    for name, gone in catalog.withdrawn.items():
        if (gone.why, name, index.staging) not in events:
            facts.append(Fact.of_index(gone.why, name, gone.sha256, index.staging, catalog.logged or 0))
    names = {entry.name for change in changes if change.staging == index.staging for entry in change.entries}
    # The log never changes, so it must not get an address that may have to be taken back.
    entries = [entry for entry in catalog.ours() if entry.torch.vetted and entry.name not in names]
    return Change(staging=index.staging, facts=tuple(facts), entries=tuple(entries))


def log_what_is_missing(index: FamilyIndex) -> None:
    index.record(lambda catalog, _: missing_from_log(index, catalog))


def _has_no_log(index: FamilyIndex) -> bool:
    catalog = index.catalog()
    return catalog.logged is None and catalog.revision > 0
