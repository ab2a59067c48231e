"""One family's index in a store: its facts, the catalog that follows from them, and the pages that follow from that."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

from apex_wheels.plan.config import known
from apex_wheels.plan.matrix import split_commas
from apex_wheels.publish import pages
from apex_wheels.publish.catalog import CATALOG_NAME, Catalog
from apex_wheels.publish.fact_log import Change, DamagedCatalog, FactLog
from apex_wheels.publish.store import Store, contending, parallel
from apex_wheels.system.errors import UsageError

RELEASED, STAGING = "v2", "v2-staging"


def index_folder(family: str, staging: bool) -> str:
    return f"{STAGING if staging else RELEASED}/{family}/"


def index_url(base_url: str, family: str, staging: bool) -> str:
    return base_url + quote(index_folder(family, staging))


@dataclass(frozen=True)
class FamilyIndex:
    store: Store
    family: str
    staging: bool
    forgiving: bool = False  # takes a damaged file for an empty one, as a repair must

    @property
    def folder(self) -> str:
        return index_folder(self.family, self.staging)

    def url(self, base: str) -> str:
        return index_url(base, self.family, self.staging)

    @property
    def counterpart(self) -> "FamilyIndex":
        """The family's other index: staging for the released one, and the reverse."""
        return replace(self, staging=not self.staging)

    @property
    def log(self) -> FactLog:
        return FactLog(self.store, self.family, self.forgiving)

    def catalog(self) -> Catalog:
        """As it is stored, and so as users see it."""
        return self._read()[0]

    def known_catalog(self) -> Catalog:
        """With all that the log has recorded since. Decisions are taken from this."""
        return self._caught_up(self.catalog())

    def record(self, decide: Callable[[Catalog, int], Change]) -> None:
        """Add to the log. `decide` gets all that is known and its number, again whenever another writer comes first."""
        for _ in contending(self.log.folder):
            # If the end of the log is lost, the other index would pass over a number that it has already seen.
            seen_by_other = replace(self.counterpart, forgiving=True).catalog().logged
            catalog = self.known_catalog()
            number = max(catalog.logged or 0, seen_by_other or 0) + 1
            change = decide(catalog, number)
            if change.is_empty or self.log.append(number, change):
                return

    def change(self, edit: Callable[[Catalog], Catalog]) -> Catalog:
        """Store the catalog as it is known, after `edit`. That runs again whenever another writer comes between."""
        for _ in contending(self.folder + CATALOG_NAME):
            before, tag = self._read()
            after = edit(self._caught_up(before))
            if after == before:
                return before
            after = after.numbered_after(before)
            if self.store.put(self.folder + CATALOG_NAME, after.to_bytes(), tag):
                return after
        raise AssertionError

    def write_pages(self, projects: Iterable[str], others: Iterable[str] = ()) -> None:
        """Bring these projects' pages up to date, and only then name them and `others` on the index's own page."""
        ours = sorted(set(projects))
        self._rewrite(list(ours))
        named = {*ours, *others}
        self.change(lambda catalog: catalog.changed(projects=tuple(sorted(named.union(catalog.projects)))))
        self._rewrite([None])

    def keys_of(self, project: str | None) -> list[str]:
        """Where a project's pages lie, or the index's own: HTML first, JSON last."""
        folder = f"{self.folder}{project}/" if project else self.folder
        return [*self.store.page_keys(folder), folder + pages.JSON_NAME]

    def render(self, catalog: Catalog, project: str | None) -> dict[str, bytes]:
        revision = catalog.page_revisions.get(project or "", 0)
        if project:
            entries = [entry for entry in catalog.files if entry.project == project]
            html = pages.project_html(project, entries, revision)
            document = pages.project_json(project, entries, revision)
        else:
            html = pages.root_html(catalog.projects, revision)
            document = pages.root_json(catalog.projects, revision)
        *html_keys, json_key = self.keys_of(project)
        return dict.fromkeys(html_keys, html) | {json_key: document}

    def _rewrite(self, projects: list[str | None]) -> None:
        def render() -> dict[str, bytes]:
            catalog = self.catalog()
            return {key: page for project in projects for key, page in self.render(catalog, project).items()}

        if projects:
            self.store.rewrite([key for project in projects for key in self.keys_of(project)], render)

    def _caught_up(self, catalog: Catalog) -> Catalog:
        last = catalog.logged or 0
        changes = self.log.since(last)
        if changes:
            facts = [fact for change in changes.values() for fact in change.facts]
            own_changes = [change for change in changes.values() if change.staging == self.staging]
            entries = [entry for change in own_changes for entry in change.entries]
            catalog = catalog.with_facts(self.staging, facts, entries)
        return catalog.changed(logged=max(changes, default=last))

    def _read(self) -> tuple[Catalog, str | None]:
        found = self.store.read(self.folder + CATALOG_NAME)
        if not found:
            return Catalog(), None
        content, tag = found
        where = f"{self.store.location}/{self.folder}{CATALOG_NAME}"
        try:
            return _parsed(content, where, self.staging), tag
        except (ValueError, UsageError):
            if self.forgiving:
                return Catalog(), tag
            raise DamagedCatalog(where) from None


@functools.lru_cache(maxsize=32)
def _parsed(content: bytes, where: str, staging: bool) -> Catalog:
    """One command reads each catalog many times, and parsing takes far longer than reading."""
    catalog = Catalog.parse(json.loads(content), where)
    if catalog.logged is not None:
        return catalog
    # A catalog of the first format does not say which of the two indexes it belongs to.
    facts = [fact.placed(staging) for about in catalog.facts.values() for fact in about]
    return catalog.changed(facts={}).with_facts(staging, facts)


def indexes_in(store: Store, kinds: Iterable[bool] = (False, True)) -> list[FamilyIndex]:
    """The indexes that exist: released (False), staging (True) or both."""

    def of_kind(staging: bool) -> list[FamilyIndex]:
        families = store.listing(f"{STAGING if staging else RELEASED}/").folders
        return [FamilyIndex(store, family, staging) for family in sorted(families)]

    return [index for found in parallel(of_kind, kinds) for index in found]


def select_indexes(store: Store, staging_only: bool, gfx: Sequence[str]) -> list[FamilyIndex]:
    """Those that `--staging` and `--gfx` name. The store may have a family that the settings no longer do."""
    found = indexes_in(store, (True,) if staging_only else (False, True))
    if not found:
        kind = "staging index" if staging_only else "index"
        raise UsageError(f"There is no {kind} at {store.location}.", "Check the channel and --to.")
    words = split_commas(gfx)
    if not gfx or "all" in map(str.lower, words):
        return found
    published = [index.family for index in found]
    families = {known(word, published, "published family") for word in words or [""]}
    return [index for index in found if index.family in families]
