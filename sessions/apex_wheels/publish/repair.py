"""`verify-index --repair`: mends what an inspection has found."""

from apex_wheels.publish import leaks, writing
from apex_wheels.publish.catalog import RECORDS, Catalog, Entry
from apex_wheels.publish.copy_claims import claimed
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.download import NotServed
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.front_page import write_front_page
from apex_wheels.publish.inspection import Inspection
from apex_wheels.publish.required_torch import RequiredTorch
from apex_wheels.publish.store import Store, parallel
from apex_wheels.publish.torch_files import TorchFiles, keys_to_copy
from apex_wheels.records.facts import Fact, is_withheld


def repair_root(destination: Destination, store: Store, inspections: list[Inspection]) -> None:
    writing.claim(destination, store)
    for each in inspections:
        if each.has_work:
            _repair_index(each)
    write_front_page(destination, store)


def _repair_index(found: Inspection) -> None:
    """Never deletes a file or a fact, and never lists bytes of ours other than those that were published."""
    index, before = found.index, found.seen.applied_to(found.seen.catalog).by_name()
    _rewrite(found, [key for key in found.contents if RECORDS not in key])
    ours = [found.entries.get(name, entry) for name, entry in before.items() if entry.origin]
    ours = [entry for entry in ours if entry.name not in found.withdrawn]
    with claimed(index.store, _copies_to_make(ours, found.seen.torch_files), deleting=False):
        vetted = [_vetted(entry, found.seen.torch_files) for entry in ours]
        index.record(lambda known, number: _change(found, known, number, before, vetted))

    def edit(catalog: Catalog) -> Catalog:
        files = catalog.by_name()
        for name, entry in found.entries.items():
            if not entry.origin and files.get(name) == before.get(name):
                files[name] = entry
        projects = tuple(name for name in catalog.projects if name not in found.pageless)
        return leaks.without_logins(catalog.with_files(files).changed(projects=projects))

    writing.bring_up_to_date(found.seen, edit)
    writing.log_what_is_missing(index)
    # These come last: until a wheel's entry is in the log, only its manifest tells where its torch is.
    _rewrite(found, [key for key in found.contents if RECORDS in key])


def _rewrite(found: Inspection, keys: list[str]) -> None:
    parallel(lambda key: found.index.store.replace(key, found.contents[key]), keys)


def _change(found: Inspection, known: Catalog, number: int, before: dict[str, Entry], ours: list[Entry]) -> Change:
    """Leaves alone each wheel that another command has dealt with since it was looked at."""
    catalog, staging = found.seen.applied_to(known), found.index.staging
    now = catalog.by_name()
    listed = known.by_name() | now
    entries = []
    for entry in ours:
        present = now.get(entry.name)
        if present and _torch_of(present) == _torch_of(before[entry.name]) != _torch_of(entry):
            entries.append(present.changed(origin=entry.origin))
    facts = [
        Fact.of_index(why, name, listed[name].sha256 or "", staging, number)
        for name, why in found.withdrawn.items()
        if name in listed
    ]
    for name, (entry, passes) in found.unfinished.items():
        withheld = is_withheld([*catalog.facts_of(name, entry.sha256), *passes])
        if name not in now and name not in catalog.withdrawn and not withheld:
            published = Fact.of_index("published", name, entry.sha256 or "", staging, number)
            facts += [*passes, published.changed(stays_behind=True)]  # another publish may have come since
            entries.append(entry)
    return Change(staging=staging, facts=tuple(facts), entries=tuple(entries))


def _torch_of(entry: Entry) -> RequiredTorch | None:
    return entry.origin.torch if entry.origin else None


def _copies_to_make(entries: list[Entry], torch_files: TorchFiles) -> set[str]:
    torches = {entry.origin.torch for entry in entries if entry.origin and not entry.origin.torch.vetted}
    return {key for torch in torches if not torch_files.may_name(torch) for key in keys_to_copy(torch).values()}


def _vetted(entry: Entry, torch_files: TorchFiles) -> Entry:
    """An earlier release's entry, without any address that is not known to be safe."""
    assert entry.origin
    torch = entry.origin.torch
    if torch.vetted:
        return entry
    if torch_files.may_name(torch):
        return entry.with_torch(torch_files.vetted(torch))
    only_if_installed = RequiredTorch(version=torch.version, preinstalled=True, vetted=True)
    try:
        return entry.with_torch(only_if_installed if torch.unlocated else torch_files.vetted(torch_files.copy(torch)))
    except NotServed as error:
        if not error.absent:
            raise
        return entry.with_torch(only_if_installed)
