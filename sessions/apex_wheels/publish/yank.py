"""PEP 592 yanks: installers pass over the wheel unless it is asked for by its exact version."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from apex_wheels.publish.catalog import Catalog
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.file_names import identify, project_of
from apex_wheels.publish.front_page import write_front_page
from apex_wheels.publish.index import FamilyIndex, select_indexes
from apex_wheels.publish.inventory import Inventory, take_inventory
from apex_wheels.publish.store import parallel
from apex_wheels.publish.writing import bring_up_to_date, prepare_root
from apex_wheels.records.facts import MAX_REASON, Fact, Kind, judge
from apex_wheels.system.errors import UsageError
from apex_wheels.system.redaction import redact


@dataclass(frozen=True)
class Target:
    """One file, or all files of one exact version."""

    file: str | None = None
    project: str | None = None
    version: Version | None = None

    @classmethod
    def parse(cls, text: str) -> "Target":
        name = unquote(text.strip().partition("#")[0].rpartition("/")[2])  # a path or a link will do
        if identify(name):
            return cls(file=name)
        project, _, version = name.rpartition("==")
        try:
            return cls(project=canonicalize_name(project.strip()) or None, version=Version(version))
        except InvalidVersion:
            raise UsageError(f"{text[:200]!r} is neither a wheel's file name nor PROJECT==VERSION.") from None

    def matches(self, name: str) -> bool:
        if self.file:
            return name == self.file
        identity = identify(name)
        if not identity:
            return False
        project, version = identity
        return self.project in (None, project) and Version(version) == self.version


@dataclass(frozen=True)
class YankPlan:
    inventory: Inventory
    ours: dict[str, str]  # by name, the SHA-256. Such a wheel may be pruned already, and then it cannot come back
    theirs: dict[str, str]  # by name, the path in the index

    @property
    def keys(self) -> list[str]:
        return [self.inventory.index.folder + path for path in (*self.ours, *self.theirs.values())]

    def record(self, reason: str | None) -> None:
        """A reason of None undoes the yank."""
        staging = self.inventory.index.staging
        kind: Kind = "restored" if reason is None else "yanked"

        def decide(catalog: Catalog, number: int) -> Change:
            facts = [
                Fact.of_index(kind, name, sha256, staging, number, reason or "")
                for name, sha256 in self.ours.items()
                if judge(catalog.facts_of(name, sha256), staging).yanked != reason
            ]
            return Change(facts=tuple(facts))

        self.inventory.index.record(decide)

    def write_pages(self, reason: str | None) -> None:
        """Others' files have no facts, so the catalog alone holds their yanks."""

        def edit(catalog: Catalog) -> Catalog:
            theirs = {each.name: each.changed(yanked=reason) for each in catalog.files if each.name in self.theirs}
            return catalog.with_files(catalog.by_name() | theirs)

        bring_up_to_date(self.inventory, edit)


def yank_wheels(
    destination: Destination,
    wheel: str,
    reason: str | None,
    *,
    staging_only: bool,
    gfx: Sequence[str],
    yes: bool,
    dry: bool,
) -> list[str]:
    """Returns the keys of the files that `wheel` names. A reason of None undoes their yank."""
    target = Target.parse(wheel)
    if reason is not None:
        reason = _public_reason(reason)
    destination.require_confirmed(yes or dry)
    with destination.open() as store:
        plans = _plan(select_indexes(store, staging_only, gfx), target)
        if not dry:
            prepare_root(destination, store)
            for plan in plans:
                plan.record(reason)
            for plan in plans:
                plan.write_pages(reason)
            write_front_page(destination, store)
    return [key for plan in plans for key in plan.keys]


def _public_reason(text: str) -> str:
    """One line, which pip will print on users' terminals."""
    reason = " ".join(redact(text).split())
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise UsageError(f"--reason takes at most {MAX_REASON} printable characters.")
    return reason


def _plan(indexes: Sequence[FamilyIndex], target: Target) -> list[YankPlan]:
    plans = [plan for plan in parallel(lambda index: _plan_index(index, target), indexes) if plan]
    if not plans:
        raise UsageError(
            "No listed wheel matches.", "Give its whole file name, or its whole version with the `+` part."
        )
    projects = _projects_of(name for plan in plans for name in (*plan.ours, *plan.theirs))
    if len(projects) > 1:
        raise UsageError(f"{', '.join(sorted(projects))} all have this version.", "Say PROJECT==VERSION.")
    return plans


def _plan_index(index: FamilyIndex, target: Target) -> YankPlan | None:
    known = index.known_catalog()
    names = {*known.by_name(), *known.withdrawn, *index.store.listing(index.folder).files}
    projects = _projects_of(filter(target.matches, names))
    if not projects:
        return None
    inventory = take_inventory(index, projects)  # a leftover of others' may not be in the catalog yet
    catalog = inventory.corrected_catalog()
    entries = [entry for entry in catalog.files if target.matches(entry.name)]
    unlisted = {name: gone.sha256 for name, gone in catalog.withdrawn.items()} | inventory.unfinished
    ours = {entry.name: entry.sha256 for entry in entries if entry.origin and entry.sha256}
    ours |= {name: sha256 for name, sha256 in unlisted.items() if target.matches(name)}
    theirs = {entry.name: entry.path for entry in entries if not entry.origin}
    return YankPlan(inventory, ours, theirs) if ours or theirs else None


def _projects_of(file_names: Iterable[str]) -> set[str]:
    return set(filter(None, map(project_of, file_names)))
