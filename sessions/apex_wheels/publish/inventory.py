"""What lies in an index besides what its catalog says: others' files and pages, and wheels of an unfinished publish."""

import contextlib
import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from apex_wheels.publish import first_format, pages
from apex_wheels.publish.catalog import RECORD_KINDS, Catalog, Entry, read_metadata, record_path, requires_python
from apex_wheels.publish.file_names import identify, is_project
from apex_wheels.publish.index import Index
from apex_wheels.publish.pages import Link
from apex_wheels.publish.resolvers import as_shown, is_own_mark
from apex_wheels.publish.store import Listed, digest_of, parallel
from apex_wheels.publish.torch_files import TorchFiles
from apex_wheels.records.facts import Fact, is_withheld
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.system.errors import UpstreamError, UsageError


@dataclass
class Inventory:
    index: Index
    catalog: Catalog  # read before the listing, so whatever it names and the listing lacks is really gone
    files: dict[str, Listed]  # by path in the index
    torch_files: TorchFiles = field(default_factory=TorchFiles)
    found: dict[str, Entry] = field(default_factory=dict)  # to be added to the catalog
    facts: list[Fact] = field(default_factory=list)  # of those of them that an earlier release published
    gone: set[str] = field(default_factory=set)  # to be dropped from it, because someone has removed their files
    kept_out: set[str] = field(default_factory=set)  # withdrawn after their publisher was killed, before any link
    unfinished: dict[str, str] = field(default_factory=dict)  # our wheels that nobody listed yet, and their SHA-256
    kept_pages: set[str] = field(default_factory=set)  # projects that have a page of ours
    their_pages: set[str] = field(default_factory=set)  # projects whose pages others keep

    def applied_to(self, catalog: Catalog) -> Catalog:
        """`catalog` may be newer than the inventory, and then it knows better."""
        before, files = self.catalog.by_name(), catalog.by_name()
        for name in self.gone | self.kept_out | set(self.found):
            if files.get(name) == before.get(name) and name not in catalog.withdrawn:
                files.pop(name, None)
                if name in self.found:
                    files[name] = self.found[name]
        return catalog.with_files(files).knowing(self.index.staging, self.facts)

    def our_pages(self, catalog: Catalog) -> set[str]:
        """The projects whose pages we write."""
        return ({entry.project for entry in catalog.files} | self.kept_pages) - self.their_pages


def take_inventory(index: Index, publishing: Iterable[str] = (), torch_files: TorchFiles | None = None) -> Inventory:
    """Look at an index and write nothing. Known files cost no request; a new one of others' is examined once."""
    catalog = index.known()
    listing = index.store.listing(index.folder)
    result = Inventory(index, catalog, dict(listing.files), torch_files or TorchFiles(index.store))
    # The log outlives an index's folder, and must not bring back links to wheels that went with it.
    stored = index.catalog().by_name()
    result.gone = {each.name for each in catalog.files if each.name not in stored and each.name not in listing.files}
    known = catalog.by_name()
    ours = {*publishing, *(entry.project for entry in catalog.files if entry.origin)}
    catalogued = {entry.project for entry in catalog.files}
    remembered = {entry.project for entry in stored.values()}
    strangers = {identity[0] for name in listing.files if name not in known and (identity := identify(name))}
    new = (strangers | set(filter(is_project, listing.folders))) - set(catalog.projects)
    projects = sorted(ours | catalogued | new | set(filter(None, catalog.page_revisions)))
    for project, (page, nested) in zip(projects, parallel(lambda name: _look(index, name), projects), strict=True):
        theirs = page is not None and not pages.is_ours(page)
        if theirs and project not in ours:
            result.their_pages.add(project)
            result.gone |= {entry.name for entry in catalog.files if entry.project == project}
            continue
        if page and not theirs:
            result.kept_pages.add(project)
        result.files |= {f"{project}/{name}": listed for name, listed in nested.items()}
        # A page that no catalog stands behind is the only memory of its yanks and of its links to elsewhere.
        links = pages.parse_links(page) if page and (theirs or project not in remembered) else []
        _reconcile(index, result, project, links)
        if page or project not in catalog.projects:  # otherwise the page is lost, and says nothing
            result.kept_out |= _never_shown(catalog, project, page or b"") - result.gone
    return result


def restore(seen: Inventory, name: str, sha256: str) -> tuple[Entry, list[Fact], bytes] | None:
    """The entry, facts and metadata of one of our wheels that the log lacks, from the records published beside it."""
    index = seen.index

    def record(kind: str) -> object:
        found = index.store.read(index.folder + record_path(name, sha256, kind))
        return json.loads(found[0]) if found else None

    try:
        document, passed, not_tested = map(record, RECORD_KINDS)
        manifest = Manifest.parse(document, f"The published manifest of {name}")
        smoke = SmokeRecord.parse(passed or not_tested, f"The smoke record of {name}") if passed or not_tested else None
    except (ValueError, UsageError):
        return None
    with index.store.fetch(index.folder + name) as path:
        if not path:
            return None
        metadata = read_metadata(path, name)
    entry = Entry.of(manifest, metadata, smoke).changed(uploaded=seen.files[name].modified)
    with contextlib.suppress(UpstreamError):  # `verify-index` reports a wheel whose torch cannot be found
        entry = entry.with_torch(seen.torch_files.locate(manifest))
    facts = [Fact.of_test(smoke)] if smoke and passed else []
    return entry, facts, metadata


def _never_shown(catalog: Catalog, project: str, page: bytes) -> set[str]:
    due = as_shown([entry for entry in catalog.files if entry.project == project])
    troubled = [entry for entry, _ in due if entry.origin and not _has_clean_record(catalog, entry)]
    linked = pages.link_texts(page) if troubled else set()
    return {entry.name for entry in troubled if entry.name.encode() not in linked}


def _has_clean_record(catalog: Catalog, entry: Entry) -> bool:
    facts = catalog.facts_of(entry.name, entry.sha256)
    return all(fact.kind in ("passed", "published") for fact in facts) or not is_withheld(facts)


def _look(index: Index, project: str) -> tuple[bytes | None, dict[str, Listed]]:
    """A project's page, others' if any copy is theirs, and the files in its folder."""
    folder = f"{index.folder}{project}/"
    copies = [found[0] for key in index.store.page_keys(folder) if (found := index.store.read(key)) and found[0]]
    return min(copies, key=pages.is_ours, default=None), index.store.listing(folder).files


def _reconcile(index: Index, result: Inventory, project: str, links: list[Link]) -> None:
    """Note how a project's files differ from the catalog."""
    known = result.catalog.by_name()
    linked = {link.name: link for link in links}
    gone = {
        entry.name
        for entry in known.values()
        if entry.project == project and not entry.origin and not entry.link and entry.path not in result.files
    }
    paths: dict[str, str] = {}
    for path, listed in result.files.items():
        folder, _, name = path.rpartition("/")
        entry = None if name in gone else known.get(name)
        if entry and (entry.origin or entry.path != path or entry.stamp == listed.stamp):
            continue
        if name.endswith(".metadata") or name in result.catalog.withdrawn or folder not in ("", project):
            continue
        if (identity := identify(name)) and identity[0] == project:
            paths.setdefault(name, path)
    examined = parallel(lambda name: _examine(index, result, paths[name], linked.get(name), known.get(name)), paths)
    found = {entry.name: entry for entry in examined if entry}
    for name, link in linked.items():
        if name not in known and name not in paths and _leads_elsewhere(link) and (identity := identify(name)):
            entry = Entry(name=name, project=project, version=identity[1], sha256=link.sha256, link=link.address)
            found[name] = _as_linked(entry, link).changed(metadata_sha256=link.metadata_sha256)
    for name, link in linked.items():
        entry = None if name in gone or name in found else known.get(name)
        if entry and not entry.origin and _as_linked(entry, link) != entry:
            found[name] = _as_linked(entry, link)
    result.found |= found
    result.gone |= gone


def _examine(index: Index, result: Inventory, path: str, link: Link | None, earlier: Entry | None) -> Entry | None:
    store, listed, name = index.store, result.files[path], path.rpartition("/")[2]
    vouched = link.sha256 if link and not earlier else None
    if not (sha256 := vouched or store.digest(index.folder + path)):
        return None
    if store.stat(index.folder + record_path(name, sha256, "manifest")):
        # Its publisher lists it, with the rest of its set. Only a wheel that is public already is taken back.
        restored = restore(result, name, sha256) if link else None
        if not link or not restored:
            result.unfinished[name] = sha256
            return None
        result.facts += [*restored[1], *_facts_on_page(index, link, sha256, listed)]
        return restored[0]
    project, version = identify(name) or ("", "")
    entry = Entry(name=name, project=project, version=version, sha256=sha256, size=listed.size, nested=path != name)
    entry = entry.changed(uploaded=listed.modified, stamp=listed.stamp, yanked=earlier.yanked if earlier else None)
    if f"{path}.metadata" in result.files and (metadata := store.read(f"{index.folder}{path}.metadata")):
        entry = entry.changed(metadata_sha256=digest_of(metadata[0]), requires_python=requires_python(metadata[0]))
    return _as_linked(entry, link) if link else entry


def _facts_on_page(index: Index, link: Link, sha256: str, listed: Listed) -> list[Fact]:
    """Where an earlier release's catalog is lost, only its page still tells of a yank or a failure."""
    facts = [Fact.of_index("published", link.name, sha256, index.staging, 0)]
    yanked = link.attributes.get("data-yanked")
    if yanked is not None and not is_own_mark(yanked):
        facts.append(Fact.of_index("yanked", link.name, sha256, index.staging, 0, yanked))
    if first_format.FAILED in link.remark:
        facts.append(first_format.failure(link.name, sha256, link.remark, listed.modified))
    return facts


def _as_linked(entry: Entry, link: Link) -> Entry:
    return entry.changed(
        requires_python=entry.requires_python or link.attributes.get("data-requires-python"),
        yanked=link.attributes.get("data-yanked") if entry.yanked is None else entry.yanked,
    )


def _leads_elsewhere(link: Link) -> bool:
    """Out of the two folders that an inventory lists, and not to a script."""
    parts = urlsplit(link.address)
    folder = posixpath.dirname(posixpath.normpath(unquote(parts.path)))
    return parts.scheme in ("http", "https") or (not parts.scheme and folder not in ("", ".."))
