"""`verify-index --repair`: mends what an inspection has found."""

from apex_wheels.publish import leaks, writing
from apex_wheels.publish.catalog import RECORDS, Catalog, Entry
from apex_wheels.publish.copy_claims import claimed
from apex_wheels.publish.download import NotServed
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.inspection import IndexInspection
from apex_wheels.publish.required_torch import RequiredTorch
from apex_wheels.publish.store import parallel
from apex_wheels.publish.torch_files import TorchFiles, keys_to_copy
from apex_wheels.records.facts import Fact, is_withheld


def repair_index(inspection: IndexInspection) -> None:
    """Never deletes a file or a fact, and never lists bytes of ours other than those that were published."""
    index, torch_files = inspection.index, inspection.inventory.torch_files
    before = inspection.inventory.corrected_catalog().by_name()
    _rewrite(inspection, [key for key in inspection.contents if RECORDS not in key])
    ours = [inspection.entries.get(name, entry) for name, entry in before.items() if entry.origin]
    ours = [entry for entry in ours if entry.name not in inspection.withdrawn]
    with claimed(index.store, _copies_to_make(ours, torch_files), deleting=False):
        vetted = [_vetted(entry, torch_files) for entry in ours]
        index.record(lambda known, number: _change(inspection, known, number, before, vetted))

    def edit(catalog: Catalog) -> Catalog:
        files = catalog.by_name()
        for name, entry in inspection.entries.items():
            if not entry.origin and files.get(name) == before.get(name):
                files[name] = entry
        projects = tuple(name for name in catalog.projects if name not in inspection.pageless)
        return leaks.without_logins(catalog.with_files(files).changed(projects=projects))

    writing.bring_up_to_date(inspection.inventory, edit)
    writing.log_what_is_missing(index)
    # These come last: until a wheel's entry is in the log, only its manifest tells where its torch is.
    _rewrite(inspection, [key for key in inspection.contents if RECORDS in key])


def _rewrite(inspection: IndexInspection, keys: list[str]) -> None:
    parallel(lambda key: inspection.index.store.replace(key, inspection.contents[key]), keys)


def _change(
    inspection: IndexInspection, known: Catalog, number: int, before: dict[str, Entry], ours: list[Entry]
) -> Change:
    """Leaves alone each wheel that another command has dealt with since it was looked at."""
    catalog, staging = inspection.inventory.applied_to(known), inspection.index.staging
    now = catalog.by_name()
    listed = known.by_name() | now
    entries = []
    for entry in ours:
        present = now.get(entry.name)
        if not present or not present.origin:
            continue
        inspected_torch = before[entry.name].torch
        if present.torch == inspected_torch and entry.torch != inspected_torch:
            entries.append(present.changed(origin=entry.origin))
    facts = [
        Fact.of_index(why, name, listed[name].sha256 or "", staging, number)
        for name, why in inspection.withdrawn.items()
        if name in listed
    ]
    for name, wheel in inspection.unfinished.items():
        entry, passes = wheel.entry, wheel.passes
        withheld = is_withheld([*catalog.facts_of(name, entry.sha256), *passes])
        if name not in now and name not in catalog.withdrawn and not withheld:
            published = entry.fact("published", staging, number)
            facts += [*passes, published.changed(stays_behind=True)]  # another publish may have come since
            entries.append(entry)
    return Change(staging=staging, facts=tuple(facts), entries=tuple(entries))


def _copies_to_make(entries: list[Entry], torch_files: TorchFiles) -> set[str]:
    torches = {entry.torch for entry in entries if not entry.torch.vetted}
    return {key for torch in torches if not torch_files.may_name(torch) for key in keys_to_copy(torch).values()}


def _vetted(entry: Entry, torch_files: TorchFiles) -> Entry:
    """An earlier release's entry, without any address that is not known to be safe."""
    torch = entry.torch
    if torch.vetted:
        return entry
    if torch_files.may_name(torch):
        return entry.with_torch(torch_files.vetted(torch))
    only_if_installed = RequiredTorch(version=torch.version, preinstalled=True, vetted=True)
    if torch.unlocated:
        return entry.with_torch(only_if_installed)
    try:
        return entry.with_torch(torch_files.vetted(torch_files.copy(torch)))
    except NotServed as error:
        if not error.absent:
            raise
        return entry.with_torch(only_if_installed)
