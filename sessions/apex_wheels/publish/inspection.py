"""`verify-index`: compares pages, catalog and the bytes that are really stored. It only reads."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from apex_wheels.plan.config import Config
from apex_wheels.publish import leaks, pages, writing
from apex_wheels.publish.catalog import CATALOG_NAME, RECORDS, Entry, read_metadata
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.front_page import front_keys, render_front_page, render_requirements
from apex_wheels.publish.index import DamagedCatalog, Index
from apex_wheels.publish.installable import InstallCheck
from apex_wheels.publish.inventory import Inventory, restore, take_inventory
from apex_wheels.publish.sets import Stock
from apex_wheels.publish.store import Store, parallel
from apex_wheels.publish.torch_files import TorchFiles, keys_to_copy
from apex_wheels.records.facts import Fact, Removal, is_withheld
from apex_wheels.system.errors import ApexWheelsError, NewerFormat

Kind = Literal[
    "dangling link",
    "wrong hash",
    "unlisted wheel",
    "stale page",
    "missing record",
    "damaged catalog",
    "cannot be installed",
    "credential",
]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    key: str
    remedy: str
    repairable: bool = True


@dataclass
class Inspection:
    """What is wrong in one index. Looking writes nothing."""

    seen: Inventory
    found: dict[tuple[Kind, str], Finding] = field(default_factory=dict)
    checked: int = 0  # files whose bytes were hashed
    entries: dict[str, Entry] = field(default_factory=dict)  # to correct
    unfinished: dict[str, tuple[Entry, list[Fact]]] = field(default_factory=dict)  # to list
    withdrawn: dict[str, Removal] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)  # files to write again, by key
    pageless: set[str] = field(default_factory=set)  # others' projects that are gone
    suspects: set[str] = field(default_factory=set)  # texts that no page should hold

    @property
    def index(self) -> Index:
        return self.seen.index

    @property
    def findings(self) -> list[Finding]:
        return list(self.found.values())

    @property
    def has_work(self) -> bool:
        return bool(self.entries) or any(finding.repairable for finding in self.findings)

    def note(self, kind: Kind, path: str, remedy: str, repairable: bool = True) -> None:
        self.found.setdefault((kind, path), Finding(kind, self.index.folder + path, remedy, repairable))


def inspect(destination: Destination, index: Index, config: Config | None = None) -> Inspection:
    index = replace(index, forgiving=True)
    result = Inspection(take_inventory(index, torch_files=TorchFiles(index.store, config)))
    _check_catalog_and_log(result)
    seen = result.seen
    known = seen.catalog.by_name()
    for name in sorted(seen.gone - set(seen.found)):
        if known[name].origin:
            result.withdrawn[name] = "lost"
        if known[name].project not in seen.their_pages:
            result.note("dangling link", known[name].path, "unlist it")
    for name, entry in seen.found.items():
        if name not in known:
            result.note("unlisted wheel", entry.path, "list it")
        elif entry.sha256 != known[name].sha256:
            result.note("wrong hash", entry.path, "list the file that its owner put there")
    _check_files(result)
    _check_unfinished(destination, result)
    _check_pages(result)
    _check_installable(destination, result)
    result.suspects = leaks.suspects(seen)
    for leak in leaks.find(seen):
        result.note("credential", leak.path, leak.remedy, leak.repairable)
        if leak.public_form:
            result.contents[index.folder + leak.path] = leak.public_form
    return result


def inspect_front_page(destination: Destination, store: Store, suspects: Collection[str]) -> list[Finding]:
    front = dict.fromkeys(front_keys(store), render_front_page(destination, store))
    findings = []
    for key, wanted in (front | render_requirements(destination, store)).items():
        found, _ = store.read(key) or (b"", "")
        # Another release lays the front page out in another way, so only its revision counts.
        current = pages.revision_of(found) == pages.revision_of(wanted) if key in front else found == wanted
        if leaks.holds_one(found, suspects):
            findings.append(Finding("credential", key, leaks.REMOVE))
        elif not current:
            findings.append(Finding("stale page", key, "write it again"))
    return findings


def _check_catalog_and_log(result: Inspection) -> None:
    index = result.index
    try:
        replace(index, forgiving=False).catalog()
    except DamagedCatalog:
        result.note("damaged catalog", CATALOG_NAME, "rebuild it from the log of facts")
    for number, change in index.log.read().items():
        if change is None:
            key = index.log.key(number)
            result.found["damaged catalog", key] = Finding("damaged catalog", key, "record the catalog's facts again")
            result.contents[key] = Change().to_bytes()
    stored = index.catalog()
    if stored.logged is not None and writing.missing_from_log(index, stored).facts:
        folder = index.log.folder
        result.found["missing record", folder] = Finding("missing record", folder, "record the catalog's facts again")


def _check_installable(destination: Destination, result: Inspection) -> None:
    """Wheels whose own files are wrong have their finding already."""
    faulty = {*result.withdrawn, *(key.rpartition("/")[2].removesuffix(".metadata") for key in result.contents)}
    sound = {entry.name: entry for entry in result.seen.catalog.files if entry.name not in faulty}
    check = InstallCheck(destination, result.index, result.seen.torch_files)
    for entry, error in check.problems(list(sound.values())):
        remedy = f"{error.cause.rstrip('.')}; {error.hint}" if error.hint else error.cause
        result.note("cannot be installed", entry.name, remedy, repairable=False)
    stock = Stock.of("", result.index.family, list(sound.values()))
    for entry in () if result.index.staging else result.seen.catalog.current().values():
        if entry.name in sound and (lacking := stock.lacking(entry)):
            remedy = f"it needs {', '.join(lacking)}; publish that, or yank the wheel"
            result.note("cannot be installed", entry.name, remedy, repairable=False)
    result.entries |= {name: sound[name].with_torch(torch) for name, torch in check.located.items() if torch.files}


def _check_files(result: Inspection) -> None:
    index, store = result.index, result.index.store
    entries = [entry for entry in result.seen.applied_to(result.seen.catalog).files if not entry.link]
    records = store.listing(index.folder + RECORDS).files

    def measure(entry: Entry) -> tuple[str | None, str | None]:
        key = index.folder + entry.path
        return store.measure(key), store.measure(f"{key}.metadata") if entry.metadata_sha256 else None

    result.checked = len(entries)
    for entry, (sha256, metadata) in zip(entries, parallel(measure, entries), strict=True):
        if sha256 != entry.sha256:
            _wrong_file(result, entry, sha256)
            continue
        if metadata != entry.metadata_sha256:
            _wrong_metadata(result, entry, "wrong hash" if metadata else "dangling link")
        for kind in filter(None, ("manifest", entry.origin.smoke)) if entry.origin else ():
            if entry.record(kind).removeprefix(RECORDS) not in records:
                result.note("missing record", entry.record(kind), "publish its result folder again", repairable=False)


def _wrong_file(result: Inspection, entry: Entry, sha256: str | None) -> None:
    if entry.origin and entry.sha256:
        result.withdrawn[entry.name] = "damaged" if sha256 else "lost"
        result.note("wrong hash" if sha256 else "dangling link", entry.path, "unlist it")
    elif sha256:
        result.entries[entry.name] = entry.changed(sha256=sha256)
        result.note("wrong hash", entry.path, "list the file that its owner put there")


def _wrong_metadata(result: Inspection, entry: Entry, kind: Kind) -> None:
    path = f"{entry.path}.metadata"
    if not entry.origin:
        result.entries[entry.name] = entry.changed(metadata_sha256=None)
        result.note(kind, path, "stop linking it")
        return
    with result.index.store.fetch(result.index.folder + entry.path) as wheel:
        if wheel:
            result.contents[result.index.folder + path] = read_metadata(wheel, entry.name)
            result.note(kind, path, "write it again from the wheel")


def _check_unfinished(destination: Destination, result: Inspection) -> None:
    """Wheels that passed the gate, and whose publisher died before listing them."""
    index, seen = result.index, result.seen
    catalog = seen.applied_to(seen.catalog)
    twin = index.twin.catalog()
    for name, sha256 in sorted(seen.unfinished.items()):
        try:
            intact = name in seen.files and index.store.measure(index.folder + name) == sha256
            restored = restore(seen, name, sha256) if intact else None
        except NewerFormat:
            raise
        except ApexWheelsError:
            restored = None
        if not restored:
            result.note("unlisted wheel", name, "it or its records are damaged; delete it", repairable=False)
            continue
        entry, passes, metadata = restored
        assert entry.origin
        torch = entry.origin.torch
        if is_withheld([*catalog.facts_of(name, sha256), *twin.facts_of(name, sha256), *passes]):
            continue  # it has failed or been yanked since, so it rightly stays out
        if torch.unlocated or not seen.torch_files.may_name(torch) or (destination.keeps_torch and keys_to_copy(torch)):
            result.note("unlisted wheel", name, "its torch is not there; publish it again", repairable=False)
            continue
        result.unfinished[name] = entry.with_torch(seen.torch_files.vetted(torch)), passes
        result.contents[f"{index.folder}{name}.metadata"] = metadata
    entries = [entry for entry, _ in result.unfinished.values()]
    stock = Stock.of("", index.family, [*catalog.files, *entries])
    for entry in entries:
        if stock.lacking(entry):
            del result.unfinished[entry.name]
            result.note(
                "unlisted wheel", entry.name, "a wheel that it needs is missing; publish it again", repairable=False
            )
        else:
            result.note("unlisted wheel", entry.name, "list it")


def _check_pages(result: Inspection) -> None:
    index, catalog = result.index, result.seen.catalog
    if not catalog.revision and not catalog.files:
        return
    if catalog.files != index.catalog().files and not index.catalog().revision:
        result.note("damaged catalog", CATALOG_NAME, "rebuild it from the log of facts")
    ours = result.seen.our_pages(catalog)
    for project in (*sorted(ours), None):
        for key, wanted in index.render(catalog, project).items():
            page, _ = index.store.read(key) or (b"", "")
            if pages.without_revision(page) == pages.without_revision(wanted):
                continue
            result.note("stale page", key.removeprefix(index.folder), "write it again")
            if project and page and not key.endswith(".json"):
                for kind, name in _differences(page, wanted, result.seen):
                    result.note(kind, name, "write its page again")
    for project in sorted(set(catalog.projects) - ours):
        if not any(map(index.store.stat, index.store.page_keys(f"{index.folder}{project}/"))):
            result.pageless.add(project)
            result.note("dangling link", f"{project}/", "unlist it")


def _differences(page: bytes, wanted: bytes, seen: Inventory) -> Iterator[tuple[Kind, str]]:
    shown, due = ({link.name: link.sha256 for link in pages.parse_links(each)} for each in (page, wanted))
    for name in sorted({*shown, *due}):
        if name not in shown:
            yield "unlisted wheel", name
        elif name not in due and name not in seen.files and name not in seen.found:
            yield "dangling link", name
        elif name in due and shown[name] != due[name]:
            yield "wrong hash", name
