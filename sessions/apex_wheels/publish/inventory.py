"""Compares an index's catalog with the files and pages that are really there. Nothing here writes.

They differ when others put files in the same index or remove them, when a publisher was killed, and when a catalog
was lost. Every command takes an inventory before it writes, so that our pages lose nothing that others published.
"""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from apex_wheels.publish import first_format, pages
from apex_wheels.publish.catalog import Catalog, Entry, record_path, requires_python
from apex_wheels.publish.file_names import identify, is_project, project_of
from apex_wheels.publish.index import FamilyIndex
from apex_wheels.publish.pages import Link
from apex_wheels.publish.recovery import recover
from apex_wheels.publish.resolvers import as_shown, is_own_mark
from apex_wheels.publish.store import FolderListing, ListedFile, digest_of, parallel
from apex_wheels.publish.torch_files import TorchFiles
from apex_wheels.records.facts import Fact, is_withheld


@dataclass
class Inventory:
    index: FamilyIndex
    catalog: Catalog  # read before the listing, so whatever it names and the listing lacks is really gone
    files: dict[str, ListedFile]  # by path in the index
    torch_files: TorchFiles

    # Corrections to the catalog, by file name:
    found: dict[str, Entry] = field(default_factory=dict)  # new or changed
    gone: set[str] = field(default_factory=set)  # removed by someone, or on a page that others keep
    kept_out: set[str] = field(default_factory=set)  # failed or yanked before any page linked them
    facts: list[Fact] = field(default_factory=list)  # of the found wheels that an earlier release published

    unfinished: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each wheel of ours that nobody listed
    existing_pages: set[str] = field(default_factory=set)  # projects that have a page of ours
    their_pages: set[str] = field(default_factory=set)  # projects whose pages others keep

    def corrected_catalog(self) -> Catalog:
        return self.applied_to(self.catalog)

    def applied_to(self, catalog: Catalog) -> Catalog:
        """Corrects a catalog that may be newer than the inventory. An entry that has changed since is left alone."""
        before, files = self.catalog.by_name(), catalog.by_name()
        for name in self.gone | self.kept_out | set(self.found):
            if files.get(name) != before.get(name) or name in catalog.withdrawn:
                continue
            if name in self.found:
                files[name] = self.found[name]
            else:
                files.pop(name, None)
        return catalog.with_files(files).with_facts(self.index.staging, self.facts)

    def our_pages(self, catalog: Catalog) -> set[str]:
        """The projects whose pages we write."""
        return ({entry.project for entry in catalog.files} | self.existing_pages) - self.their_pages


@dataclass(frozen=True)
class _ProjectFolder:
    project: str
    page: bytes  # empty if it has none
    files: dict[str, ListedFile]

    @property
    def page_is_theirs(self) -> bool:
        return bool(self.page) and not pages.is_ours(self.page)


def take_inventory(
    index: FamilyIndex, publishing: Iterable[str] = (), torch_files: TorchFiles | None = None
) -> Inventory:
    """`publishing` names projects whose pages become ours. A known file costs no request."""
    catalog = index.known_catalog()
    listing = index.store.listing(index.folder)
    stored = index.catalog()
    inventory = Inventory(index, catalog, dict(listing.files), torch_files or TorchFiles(index.store))
    # The log outlives an index's folder, and must not bring back links to wheels that went with it.
    only_in_log = catalog.by_name().keys() - stored.by_name().keys()
    inventory.gone = only_in_log - listing.files.keys()

    our_projects = {*publishing, *(entry.project for entry in catalog.ours())}
    stored_projects = {entry.project for entry in stored.files}
    projects = sorted(our_projects | _projects_to_read(catalog, listing))
    for folder in parallel(lambda project: _read_folder(index, project), projects):
        if folder.page_is_theirs and folder.project not in our_projects:
            inventory.their_pages.add(folder.project)
            inventory.gone |= {entry.name for entry in catalog.files if entry.project == folder.project}
        else:
            _add_folder(inventory, folder, has_stored_entries=folder.project in stored_projects)
    return inventory


def _projects_to_read(catalog: Catalog, listing: FolderListing) -> set[str]:
    """Those that the catalog has or had files of, and those that it has never heard of."""
    catalogued = {entry.project for entry in catalog.files} | (catalog.page_revisions.keys() - {""})
    unknown_files = listing.files.keys() - catalog.by_name().keys()
    present = {*filter(None, map(project_of, unknown_files)), *filter(is_project, listing.folders)}
    return catalogued | (present - set(catalog.projects))


def _read_folder(index: FamilyIndex, project: str) -> _ProjectFolder:
    """A bucket holds a page under two keys. If either is others', that one counts."""
    folder = f"{index.folder}{project}/"
    copies = filter(None, map(index.store.content, index.store.page_keys(folder)))
    page = min(copies, key=pages.is_ours, default=b"")
    return _ProjectFolder(project, page, index.store.listing(folder).files)


def _add_folder(inventory: Inventory, folder: _ProjectFolder, has_stored_entries: bool) -> None:
    """Adds what the folder of a project tells, whose page we write."""
    project = folder.project
    inventory.files |= {f"{project}/{name}": listed for name, listed in folder.files.items()}
    if pages.is_ours(folder.page):
        inventory.existing_pages.add(project)

    # If the page was not made from the stored catalog, only it knows of its yanks and its links to elsewhere.
    made_from_catalog = has_stored_entries and not folder.page_is_theirs
    links = [] if made_from_catalog else pages.parse_links(folder.page)
    _compare(inventory, project, {link.name: link for link in links})

    page_is_lost = not folder.page and project in inventory.catalog.projects
    if not page_is_lost:
        inventory.kept_out |= _withheld_and_unlinked(inventory.catalog, folder) - inventory.gone


def _compare(inventory: Inventory, project: str, links: dict[str, Link]) -> None:
    """Notes how a project's files and links differ from its entries."""
    known = inventory.catalog.by_name()
    theirs = [entry for entry in known.values() if entry.project == project and not entry.origin]
    gone = {entry.name for entry in theirs if not entry.link and entry.path not in inventory.files}
    remaining = {name: entry for name, entry in known.items() if name not in gone}
    paths = _new_and_replaced_files(inventory, project, remaining)

    def examine(name: str) -> Entry | None:
        return _examine(inventory, paths[name], links.get(name), known.get(name))

    found = {entry.name: entry for entry in parallel(examine, paths) if entry}
    for name, link in links.items():
        entry = remaining.get(name)
        if name not in known and name not in paths:
            if elsewhere := _entry_for_link(project, link):
                found[name] = elsewhere
        elif entry and not entry.origin and name not in found:
            updated = _with_attributes_of(link, entry)
            if updated != entry:
                found[name] = updated
    inventory.found |= found
    inventory.gone |= gone


def _new_and_replaced_files(inventory: Inventory, project: str, entries: dict[str, Entry]) -> dict[str, str]:
    """The path of each by its name. One in the index's folder comes before a namesake in the project's."""
    paths: dict[str, str] = {}
    for path, listed in inventory.files.items():
        folder, _, name = path.rpartition("/")
        if entry := entries.get(name):
            was_replaced = not entry.origin and entry.path == path and entry.stamp != listed.stamp
            if not was_replaced:
                continue
        if name.endswith(".metadata") or name in inventory.catalog.withdrawn:
            continue
        if folder in ("", project) and project_of(name) == project:
            paths.setdefault(name, path)
    return paths


def _examine(inventory: Inventory, path: str, link: Link | None, earlier: Entry | None) -> Entry | None:
    """The entry for a new or replaced file. None if it is not to be listed."""
    index, name = inventory.index, path.rpartition("/")[2]
    sha256 = link.sha256 if link and not earlier else None  # a replaced file's link may still have the old hash
    sha256 = sha256 or index.store.digest(index.folder + path)
    if not sha256:
        return None
    has_our_manifest = index.store.stat(index.folder + record_path(name, sha256, "manifest"))
    if not has_our_manifest:
        entry = _their_entry(inventory, path, sha256).changed(yanked=earlier.yanked if earlier else None)
        return _with_attributes_of(link, entry) if link else entry

    # Only a wheel that is public already is taken back. Any other is for its publisher to list, with its set.
    listed = inventory.files[path]
    recovered = recover(index, name, sha256, listed.modified, inventory.torch_files) if link else None
    if not link or not recovered:
        inventory.unfinished[name] = sha256
        return None
    inventory.facts += [*recovered.passes, *_facts_on_page(index, link, sha256, listed)]
    return recovered.entry


def _their_entry(inventory: Inventory, path: str, sha256: str) -> Entry:
    index, listed = inventory.index, inventory.files[path]
    name = path.rpartition("/")[2]
    identity = identify(name)
    assert identity
    project, version = identity
    entry = Entry(name=name, project=project, version=version, sha256=sha256, size=listed.size, nested=path != name)
    entry = entry.changed(uploaded=listed.modified, stamp=listed.stamp)
    found = index.store.read(f"{index.folder}{path}.metadata") if f"{path}.metadata" in inventory.files else None
    if not found:
        return entry
    metadata, _ = found
    return entry.changed(metadata_sha256=digest_of(metadata), requires_python=requires_python(metadata))


def _entry_for_link(project: str, link: Link) -> Entry | None:
    """None unless the link leads to a wheel or an sdist that lies elsewhere."""
    identity = identify(link.name)
    if not identity or not _leads_elsewhere(link):
        return None
    _, version = identity
    entry = Entry(name=link.name, project=project, version=version, sha256=link.sha256, link=link.address)
    return _with_attributes_of(link, entry).changed(metadata_sha256=link.metadata_sha256)


def _leads_elsewhere(link: Link) -> bool:
    """Whether it leads out of the two folders that an inventory lists. A link to a script does not count."""
    parts = urlsplit(link.address)
    if parts.scheme:
        return parts.scheme in ("http", "https")
    folder = posixpath.dirname(posixpath.normpath(unquote(parts.path)))
    return folder not in ("", "..")


def _with_attributes_of(link: Link, entry: Entry) -> Entry:
    return entry.changed(
        requires_python=entry.requires_python or link.attributes.get("data-requires-python"),
        yanked=link.attributes.get("data-yanked") if entry.yanked is None else entry.yanked,
    )


def _facts_on_page(index: FamilyIndex, link: Link, sha256: str, listed: ListedFile) -> list[Fact]:
    """Where an earlier release's catalog is lost, only its page still tells of a yank or a failure."""
    facts = [Fact.of_index("published", link.name, sha256, index.staging, 0)]
    yanked = link.attributes.get("data-yanked")
    if yanked is not None and not is_own_mark(yanked):
        facts.append(Fact.of_index("yanked", link.name, sha256, index.staging, 0, yanked))
    if first_format.FAILED in link.remark:
        facts.append(first_format.failure(link.name, sha256, link.remark, listed.modified))
    return facts


def _withheld_and_unlinked(catalog: Catalog, folder: _ProjectFolder) -> set[str]:
    """The wheels that have failed or been yanked, and that the page lacks because their publisher was killed."""
    entries = [entry for entry in catalog.files if entry.project == folder.project]
    withheld = [entry.name for entry, _ in as_shown(entries) if entry.origin and _is_withheld(catalog, entry)]
    if not withheld:
        return set()
    linked = pages.link_texts(folder.page)
    return {name for name in withheld if name.encode() not in linked}


def _is_withheld(catalog: Catalog, entry: Entry) -> bool:
    facts = catalog.facts_of(entry.name, entry.sha256)
    if all(fact.kind in ("passed", "published") for fact in facts):  # most wheels, and far quicker than judging
        return False
    return is_withheld(facts)
