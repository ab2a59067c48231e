"""Which wheels an index accepts, given all that it knows. Nothing here writes.

`gate` has already judged each by its result folder alone.
`publish` asks twice: for its plan, and again at the moment at which it adds to the log.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from apex_wheels.publish.catalog import Catalog, Entry
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.gate import Candidate, name_is_taken
from apex_wheels.publish.inventory import Inventory
from apex_wheels.publish.resolvers import taken_instead
from apex_wheels.publish.sets import Stock
from apex_wheels.records.facts import Fact, judge, standing_failures
from apex_wheels.system.findings import first_of

_RIVALS_NAMED = 3


@dataclass(frozen=True)
class Admission:
    inventory: Inventory
    other_catalog: Catalog  # of the family's other index
    failures: Sequence[Fact]  # that the publisher's result folders know of
    replay: bool

    @property
    def staging(self) -> bool:
        return self.inventory.index.staging

    def decide(self, known: Catalog, number: int, candidates: Sequence[Candidate]) -> tuple[Change, dict[str, str]]:
        """The change that publishes what may be published, and the objection to each of the others, by its name."""
        catalog = self.inventory.applied_to(known)
        listed = catalog.by_name()
        objections = {}
        for candidate in candidates:
            if objection := self._objection(candidate, catalog, listed.get(candidate.entry.name)):
                objections[candidate.entry.name] = objection
        while True:  # a wheel that is left out may be one that another needs
            admitted = [each for each in candidates if each.entry.name not in objections]
            change = self._change(catalog, number, admitted)
            further = self._objections_afterwards(self.outcome(known, change), admitted)
            if not further:
                return change, objections
            objections |= further

    def outcome(self, known: Catalog, change: Change) -> Catalog:
        return self.inventory.applied_to(known).with_facts(self.staging, change.facts, change.entries)

    def stock(self, catalog: Catalog, base_url: str = "") -> Stock:
        family = self.inventory.index.family
        if self.staging:
            return Stock.of(base_url, family, self.other_catalog.files, catalog.files)
        return Stock.of(base_url, family, catalog.files)

    def new_failures(self, catalog: Catalog) -> tuple[Fact, ...]:
        return tuple(_unknown(self.failures, catalog))

    def failures_of(self, candidate: Candidate, catalog: Catalog) -> list[Fact]:
        """Those that stand, wherever they are known."""
        return standing_failures(self._facts_of(candidate, catalog))

    def _facts_of(self, candidate: Candidate, catalog: Catalog) -> list[Fact]:
        name, sha256 = candidate.entry.name, candidate.entry.sha256
        here = [fact for fact in self.failures if fact.sha256 == sha256]
        return [*self.other_catalog.facts_of(name, sha256), *catalog.facts_of(name, sha256), *here, *candidate.passes]

    def _objection(self, candidate: Candidate, catalog: Catalog, present: Entry | None) -> str | None:
        name, sha256 = candidate.entry.name, candidate.entry.sha256
        withdrawn = catalog.withdrawn.get(name)
        holder = present or withdrawn
        sha256_there = holder.sha256 if holder else self.inventory.unfinished.get(name, sha256)
        in_other_cell = present and present.origin and present.cell != candidate.entry.cell
        if sha256_there != sha256 or in_other_cell:
            return name_is_taken(name)

        facts = self._facts_of(candidate, catalog)
        verdict = judge(facts, self.staging)
        if verdict.outcome == "failed" and verdict.decided_by:
            return f"the channel records that it failed its test: {verdict.reason}. {verdict.decided_by.remedy}"
        undo = f"`invoke yank {name} --undo` brings it back."
        if verdict.yanked is not None:
            return f"{name} is yanked. {undo}"
        if not present and judge(facts, not self.staging).yanked is not None:
            where = "" if self.staging else " in staging"
            return f"{name} is yanked{where}. {undo}"

        if withdrawn and name not in self.inventory.catalog.withdrawn:
            return f"{name} was withdrawn while it was being published. Publish again."
        if withdrawn and name in self.inventory.files:
            way = "Run `invoke prune` again" if withdrawn.why == "pruned" else "Delete that file"
            return f"{name} was withdrawn as {withdrawn.why}, and its file is still there. {way} first."
        return None

    def _change(self, catalog: Catalog, number: int, admitted: Sequence[Candidate]) -> Change:
        ours = sorted(catalog.ours(), key=lambda entry: entry.precedence)
        listed = {entry.name: entry for entry in ours}
        last_published = {(entry.cell, entry.stack): entry for entry in ours}
        current = catalog.current()
        facts = list(self.new_failures(catalog))
        entries = []
        for candidate in admitted:
            entry = candidate.entry
            present = listed.get(entry.name)
            facts += self._new_passes(candidate, catalog)
            stays_behind = self.replay and _was_locked_before(entry, current.get(entry.cell))
            # To publish a listed wheel again puts it in front of those that were published after it.
            keeps_place = present is not None and (stays_behind or last_published[entry.cell, entry.stack] is present)
            if not keeps_place:
                published = entry.fact("published", self.staging, number)
                facts.append(published.changed(reason=candidate.excuse, stays_behind=stays_behind))
            merged = _merged(present, entry, keeps_place) if present else entry
            if merged != present:
                entries.append(merged)
        return Change(staging=self.staging, facts=tuple(facts), entries=tuple(entries))

    def _new_passes(self, candidate: Candidate, catalog: Catalog) -> list[Fact]:
        """A rebuild passes again every night. That is news only if it answers a failure or changes the verdict."""
        known = catalog.facts_of(candidate.entry.name, candidate.entry.sha256)
        new = _unknown(candidate.passes, catalog)
        answers = any(fact.after for fact in new) or any(fact.kind == "failed" for fact in known)
        before, after = judge(known), judge([*known, *new])
        parts = ("outcome", "known_faults", "only_loaded", "too_large", "beside")
        same = all(getattr(before, part) == getattr(after, part) for part in parts)
        return new if answers or not same else []

    def _objections_afterwards(self, catalog: Catalog, admitted: Sequence[Candidate]) -> dict[str, str]:
        """The objections that only show in the catalog as it would be: a missing sibling, or a rival that wins."""
        stock = self.stock(catalog)
        theirs = [entry for entry in catalog.files if not entry.origin and not entry.copy_key and entry.yanked is None]
        objections = {}
        for candidate in admitted:
            entry = candidate.entry
            # Others' torch of a higher version is a newer torch, which may win. Of anything else we cannot tell.
            rivals = [each for each in taken_instead(entry, theirs) if not _is_newer_torch(each, entry)]
            if lacking := stock.lacking(entry):
                objections[entry.name] = (
                    f"it needs {', '.join(lacking)}, and the index has no such wheel for its torch."
                )
            elif rivals:
                names = first_of([rival.name for rival in rivals], _RIVALS_NAMED)
                objections[entry.name] = (
                    f"it will lose to {names}, which others put in {self.inventory.index.folder}. "
                    "`invoke yank` them, or publish to a root of your own."
                )
        return objections


def _unknown(facts: Sequence[Fact], catalog: Catalog) -> list[Fact]:
    def is_known(fact: Fact) -> bool:
        return any(fact.id == known.id for known in catalog.facts.get(fact.wheel, ()))

    return [fact for fact in facts if not is_known(fact)]


def _was_locked_before(entry: Entry, current: Entry | None) -> bool:
    """Every job of a nightly replays that night's lock, and only an earlier night's must not set users back."""
    locked = entry.our_origin.locked
    if not current or not locked:
        return False
    return locked < (current.our_origin.locked or current.uploaded or locked)


def _merged(present: Entry, entry: Entry, keeps_place: bool) -> Entry:
    """A listed wheel keeps its date, and the link to the record of its pass."""
    was, now = present.our_origin, entry.our_origin
    origin = was.changed(
        torch=now.torch,
        requires=now.requires,
        siblings=now.siblings,
        smoke="smoke" if was.smoke == "smoke" else now.smoke or was.smoke,
        locked=was.locked if keeps_place else now.locked,
    )
    return present.changed(origin=origin)


def _is_newer_torch(other: Entry, entry: Entry) -> bool:
    return entry.project == "torch" and other.rank.release > entry.rank.release
