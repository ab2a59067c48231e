"""Compares pages, catalog and the bytes that are really stored. It only reads."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from apex_wheels.plan.config import Config
from apex_wheels.publish import leaks, pages, writing
from apex_wheels.publish.catalog import CATALOG_NAME, RECORDS, Entry, read_metadata
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.fact_log import Change, DamagedCatalog
from apex_wheels.publish.front_page import front_keys, render_front_page, render_requirements
from apex_wheels.publish.index import FamilyIndex
from apex_wheels.publish.installable import InstallCheck
from apex_wheels.publish.inventory import Inventory, take_inventory
from apex_wheels.publish.recovery import RecoveredWheel, recover
from apex_wheels.publish.sets import Stock
from apex_wheels.publish.store import Store, parallel
from apex_wheels.publish.torch_files import TorchFiles, keys_to_copy
from apex_wheels.records.facts import Removal, is_withheld
from apex_wheels.system.errors import ApexWheelsError, NewerFormat

_LOST = ".lost"  # the ending of a damaged file of the log, which a repair has set aside
_FACTS_ARE_LOST = "its facts are lost, and may have been a yank or a failure. Do that again, and delete this file"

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
class IndexProblem:
    kind: Kind
    key: str
    remedy: str
    repairable: bool = True


@dataclass
class IndexInspection:
    """What is wrong in one index. Looking writes nothing."""

    inventory: Inventory
    problems: dict[tuple[Kind, str], IndexProblem] = field(default_factory=dict)
    checked: int = 0  # files whose bytes were hashed
    suspects: set[str] = field(default_factory=set)  # texts that no page should hold

    # The work for a repair:
    entries: dict[str, Entry] = field(default_factory=dict)  # to correct
    unfinished: dict[str, RecoveredWheel] = field(default_factory=dict)  # to list
    withdrawn: dict[str, Removal] = field(default_factory=dict)  # to unlist
    contents: dict[str, bytes] = field(default_factory=dict)  # files to write again, by key
    pageless: set[str] = field(default_factory=set)  # others' projects that are gone

    @property
    def index(self) -> FamilyIndex:
        return self.inventory.index

    @property
    def has_work(self) -> bool:
        return bool(self.entries) or any(problem.repairable for problem in self.problems.values())

    def note(self, kind: Kind, path: str, remedy: str, repairable: bool = True) -> None:
        self.note_key(kind, self.index.folder + path, remedy, repairable)

    def note_key(self, kind: Kind, key: str, remedy: str, repairable: bool = True) -> None:
        self.problems.setdefault((kind, key), IndexProblem(kind, key, remedy, repairable))


def inspect(destination: Destination, index: FamilyIndex, config: Config | None = None) -> IndexInspection:
    index = replace(index, forgiving=True)
    result = IndexInspection(take_inventory(index, torch_files=TorchFiles(index.store, config)))
    _check_catalog_and_log(result)
    _check_inventory(result)
    _check_files(result)
    _check_unfinished(destination, result)
    _check_pages(result)
    _check_installable(destination, result)
    _check_leaks(result)
    return result


def inspect_front_page(destination: Destination, store: Store, suspects: Collection[str]) -> list[IndexProblem]:
    front = dict.fromkeys(front_keys(store), render_front_page(destination, store))
    problems = []
    for key, wanted in (front | render_requirements(destination, store)).items():
        found = store.content(key)
        # Another release lays the front page out in another way, so only its revision counts.
        current = pages.revision_of(found) == pages.revision_of(wanted) if key in front else found == wanted
        if leaks.holds_one(found, suspects):
            problems.append(IndexProblem("credential", key, leaks.REMOVE))
        elif not current:
            problems.append(IndexProblem("stale page", key, "write it again"))
    return problems


def _check_inventory(result: IndexInspection) -> None:
    inventory = result.inventory
    known = inventory.catalog.by_name()
    for name in sorted(inventory.gone - set(inventory.found)):
        if known[name].origin:
            result.withdrawn[name] = "lost"
        if known[name].project not in inventory.their_pages:
            result.note("dangling link", known[name].path, "unlist it")
    for name, entry in inventory.found.items():
        if name not in known:
            result.note("unlisted wheel", entry.path, "list it")
        elif entry.sha256 != known[name].sha256:
            result.note("wrong hash", entry.path, "list the file that its owner put there")


def _check_leaks(result: IndexInspection) -> None:
    result.suspects = leaks.suspects(result.inventory)
    for leak in leaks.find(result.inventory):
        result.note("credential", leak.path, leak.remedy, leak.repairable)
        if leak.public_form:
            result.contents[result.index.folder + leak.path] = leak.public_form


def _check_catalog_and_log(result: IndexInspection) -> None:
    index = result.index
    if _is_damaged(index):
        result.note("damaged catalog", CATALOG_NAME, "rebuild it from the log of facts")
    for number, change in index.log.read().items():
        if change is None:
            key = index.log.key(number)
            result.note_key("damaged catalog", key, "record the catalog's facts again")
            result.contents[key] = Change().to_bytes()
            if not _catalogs_hold(index, number):
                result.contents[key + _LOST] = index.store.content(key)
                result.note_key("missing record", key + _LOST, _FACTS_ARE_LOST, repairable=False)
    for name in index.store.listing(index.log.folder).files:
        if name.endswith(_LOST):
            result.note_key("missing record", index.log.folder + name, _FACTS_ARE_LOST, repairable=False)
    stored = index.catalog()
    if stored.logged is not None and writing.missing_from_log(index, stored).facts:
        result.note_key("missing record", index.log.folder, "record the catalog's facts again")


def _is_damaged(index: FamilyIndex) -> bool:
    try:
        replace(index, forgiving=False).catalog()
    except DamagedCatalog:
        return True
    return False


def _catalogs_hold(index: FamilyIndex, number: int) -> bool:
    """Whether the facts of that file of the log can still be had from the family's catalogs."""
    both = (index, index.counterpart)
    return not any(map(_is_damaged, both)) and any((each.catalog().logged or 0) >= number for each in both)


def _check_installable(destination: Destination, result: IndexInspection) -> None:
    """Wheels whose own files are wrong have their problem noted already."""
    rewritten = {key.rpartition("/")[2].removesuffix(".metadata") for key in result.contents}
    faulty = rewritten | set(result.withdrawn)
    sound = {entry.name: entry for entry in result.inventory.catalog.files if entry.name not in faulty}
    check = InstallCheck(destination, result.index, result.inventory.torch_files)
    for entry, error in check.problems(list(sound.values())):
        remedy = f"{error.cause.rstrip('.')}; {error.hint}" if error.hint else error.cause
        result.note("cannot be installed", entry.name, remedy, repairable=False)
    result.entries |= {name: sound[name].with_torch(torch) for name, torch in check.located.items() if torch.files}
    index, own = result.index, list(sound.values())
    # A staged wheel may take its siblings from the released index.
    released, staged = (index.counterpart.catalog().ours(), own) if index.staging else (own, [])
    stock = Stock.of("", index.family, released, staged)
    for entry in result.inventory.catalog.current().values():
        if entry.name not in sound:
            continue
        if lacking := stock.lacking(entry):
            remedy = f"it needs {', '.join(lacking)}; publish that, or yank the wheel"
            result.note("cannot be installed", entry.name, remedy, repairable=False)


def _check_files(result: IndexInspection) -> None:
    index, store = result.index, result.index.store
    entries = [entry for entry in result.inventory.corrected_catalog().files if not entry.link]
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
        if not entry.origin:
            continue
        for kind in filter(None, ("manifest", entry.origin.smoke)):
            if entry.record(kind).removeprefix(RECORDS) not in records:
                result.note("missing record", entry.record(kind), "publish its result folder again", repairable=False)


def _wrong_file(result: IndexInspection, entry: Entry, sha256: str | None) -> None:
    if entry.origin and entry.sha256:
        result.withdrawn[entry.name] = "damaged" if sha256 else "lost"
        result.note("wrong hash" if sha256 else "dangling link", entry.path, "unlist it")
    elif sha256:
        result.entries[entry.name] = entry.changed(sha256=sha256)
        result.note("wrong hash", entry.path, "list the file that its owner put there")


def _wrong_metadata(result: IndexInspection, entry: Entry, kind: Kind) -> None:
    path = f"{entry.path}.metadata"
    if not entry.origin:
        result.entries[entry.name] = entry.changed(metadata_sha256=None)
        result.note(kind, path, "stop linking it")
        return
    with result.index.store.fetch(result.index.folder + entry.path) as wheel:
        if wheel:
            result.contents[result.index.folder + path] = read_metadata(wheel, entry.name)
            result.note(kind, path, "write it again from the wheel")


def _check_unfinished(destination: Destination, result: IndexInspection) -> None:
    """Wheels that passed the gate, and whose publisher died before listing them."""
    index, inventory = result.index, result.inventory
    catalog = inventory.corrected_catalog()
    other_catalog = index.counterpart.catalog()
    for name, sha256 in sorted(inventory.unfinished.items()):
        wheel = _recover_if_intact(inventory, name, sha256)
        if not wheel:
            result.note("unlisted wheel", name, "it or its records are damaged; delete it", repairable=False)
            continue
        if is_withheld([*catalog.facts_of(name, sha256), *other_catalog.facts_of(name, sha256), *wheel.passes]):
            continue  # it has failed or been yanked since, so it rightly stays out
        torch = wheel.entry.torch
        lacks_copies = destination.keeps_torch and keys_to_copy(torch)
        if torch.unlocated or lacks_copies or not inventory.torch_files.may_name(torch):
            result.note("unlisted wheel", name, "its torch is not there; publish it again", repairable=False)
            continue
        vetted = wheel.entry.with_torch(inventory.torch_files.vetted(torch))
        result.unfinished[name] = replace(wheel, entry=vetted)
        result.contents[f"{index.folder}{name}.metadata"] = wheel.metadata
    entries = [wheel.entry for wheel in result.unfinished.values()]
    stock = Stock.of("", index.family, [*catalog.files, *entries])
    for entry in entries:
        if stock.lacking(entry):
            del result.unfinished[entry.name]
            result.note(
                "unlisted wheel", entry.name, "a wheel that it needs is missing; publish it again", repairable=False
            )
        else:
            result.note("unlisted wheel", entry.name, "list it")


def _recover_if_intact(inventory: Inventory, name: str, sha256: str) -> RecoveredWheel | None:
    index = inventory.index
    try:
        if name not in inventory.files or index.store.measure(index.folder + name) != sha256:
            return None
        return recover(index, name, sha256, inventory.files[name].modified, inventory.torch_files)
    except NewerFormat:
        raise
    except ApexWheelsError:
        return None


def _check_pages(result: IndexInspection) -> None:
    index, catalog = result.index, result.inventory.catalog
    if not catalog.revision and not catalog.files:
        return
    if catalog.files != index.catalog().files and not index.catalog().revision:
        result.note("damaged catalog", CATALOG_NAME, "rebuild it from the log of facts")
    ours = result.inventory.our_pages(catalog)
    for project in (*sorted(ours), None):
        for key, wanted in index.render(catalog, project).items():
            page = index.store.content(key)
            if pages.without_revision(page) == pages.without_revision(wanted):
                continue
            result.note("stale page", key.removeprefix(index.folder), "write it again")
            if project and page and not key.endswith(".json"):
                for kind, name in _differences(page, wanted, result.inventory):
                    result.note(kind, name, "write its page again")
    for project in sorted(set(catalog.projects) - ours):
        if not any(map(index.store.stat, index.store.page_keys(f"{index.folder}{project}/"))):
            result.pageless.add(project)
            result.note("dangling link", f"{project}/", "unlist it")


def _differences(page: bytes, wanted: bytes, inventory: Inventory) -> Iterator[tuple[Kind, str]]:
    shown = {link.name: link.sha256 for link in pages.parse_links(page)}
    due = {link.name: link.sha256 for link in pages.parse_links(wanted)}
    for name in sorted({*shown, *due}):
        if name not in shown:
            yield "unlisted wheel", name
        elif name not in due and name not in inventory.files and name not in inventory.found:
            yield "dangling link", name
        elif name in due and shown[name] != due[name]:
            yield "wrong hash", name
