"""PEP 592 yanks: installers pass over the wheel unless it is asked for by its exact version."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from apex_wheels.publish.catalog import Catalog
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.file_names import identify
from apex_wheels.publish.index import Index
from apex_wheels.publish.inventory import Inventory, take_inventory
from apex_wheels.publish.store import parallel
from apex_wheels.publish.writing import bring_up_to_date
from apex_wheels.records.facts import MAX_REASON, Fact, judge
from apex_wheels.system.errors import UsageError, redact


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
        if self.file or not (identity := identify(name)):
            return name == self.file
        return self.project in (None, identity[0]) and Version(identity[1]) == self.version


@dataclass(frozen=True)
class YankPlan:
    seen: Inventory
    ours: dict[str, str]  # by name, the SHA-256. Such a wheel may be pruned already, and then it cannot come back
    theirs: dict[str, str]  # by name, the path in the index

    @property
    def keys(self) -> list[str]:
        return [self.seen.index.folder + path for path in (*self.ours, *self.theirs.values())]

    def record(self, reason: str | None) -> None:
        """A reason of None undoes the yank."""
        staging = self.seen.index.staging

        def decide(catalog: Catalog, number: int) -> Change:
            facts = [
                Fact.of_index("restored" if reason is None else "yanked", name, sha256, staging, number, reason or "")
                for name, sha256 in self.ours.items()
                if judge(catalog.facts_of(name, sha256), staging).yanked != reason
            ]
            return Change(facts=tuple(facts))

        self.seen.index.record(decide)

    def show(self, reason: str | None) -> None:
        def edit(catalog: Catalog) -> Catalog:
            theirs = {each.name: each.changed(yanked=reason) for each in catalog.files if each.name in self.theirs}
            return catalog.with_files(catalog.by_name() | theirs)

        bring_up_to_date(self.seen, edit)


def public_reason(text: str) -> str:
    """One line, which pip will print on users' terminals."""
    reason = " ".join(redact(text).split())
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise UsageError(f"--reason takes at most {MAX_REASON} printable characters.")
    return reason


def plan_yank(indexes: Sequence[Index], target: Target) -> list[YankPlan]:
    def in_index(index: Index) -> YankPlan | None:
        known = index.known()
        names = {*known.by_name(), *known.withdrawn, *index.store.listing(index.folder).files}
        projects = {identity[0] for name in names if target.matches(name) and (identity := identify(name))}
        if not projects:
            return None
        seen = take_inventory(index, projects)  # a leftover of others' may not be in the catalog yet
        catalog = seen.applied_to(seen.catalog)
        entries = [entry for entry in catalog.files if target.matches(entry.name)]
        unlisted = {name: gone.sha256 for name, gone in catalog.withdrawn.items()} | seen.unfinished
        ours = {entry.name: entry.sha256 for entry in entries if entry.origin and entry.sha256}
        ours |= {name: sha256 for name, sha256 in unlisted.items() if target.matches(name)}
        theirs = {entry.name: entry.path for entry in entries if not entry.origin}
        return YankPlan(seen, ours, theirs) if ours or theirs else None

    plans = [plan for plan in parallel(in_index, indexes) if plan]
    if not plans:
        raise UsageError(
            "No listed wheel matches.", "Give its whole file name, or its whole version with the `+` part."
        )
    identities = filter(None, (identify(name) for plan in plans for name in (*plan.ours, *plan.theirs)))
    projects = {project for project, _ in identities}
    if len(projects) > 1:
        raise UsageError(f"{', '.join(sorted(projects))} all have this version.", "Say PROJECT==VERSION.")
    return plans
