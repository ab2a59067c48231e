"""What an index makes of the wheels that the gate let through, given all that it knows. Nothing here writes.

`publish` asks twice: for its plan, and again at the moment at which it adds to the log.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from apex_wheels.publish.catalog import Catalog, Entry
from apex_wheels.publish.fact_log import Change
from apex_wheels.publish.gate import Candidate, taken
from apex_wheels.publish.inventory import Inventory
from apex_wheels.publish.resolvers import as_shown, taken_instead
from apex_wheels.publish.sets import Stock
from apex_wheels.records.facts import Fact, judge, standing_failures

_RIVALS_NAMED = 3


@dataclass(frozen=True)
class Admission:
    seen: Inventory
    twin: Catalog  # of the family's other index
    failures: Sequence[Fact]  # that the publisher's result folders know of
    replay: bool

    @property
    def staging(self) -> bool:
        return self.seen.index.staging

    def decide(self, known: Catalog, number: int, candidates: Sequence[Candidate]) -> tuple[Change, dict[str, str]]:
        """The change that publishes what may be published, and the objection to each of the others, by its name."""
        catalog = self.seen.applied_to(known)
        listed = catalog.by_name()
        objections = {
            each.entry.name: objection
            for each in candidates
            if (objection := self._objection(each, catalog, listed.get(each.entry.name)))
        }
        while True:  # a wheel that is left out may be one that another needs
            admitted = [each for each in candidates if each.entry.name not in objections]
            change = self._change(catalog, number, admitted)
            further = self._objections_afterwards(self.outcome(known, change), admitted)
            if not further:
                return change, objections
            objections |= further

    def outcome(self, known: Catalog, change: Change) -> Catalog:
        return self.seen.applied_to(known).knowing(self.staging, change.facts, change.entries)

    def stock(self, catalog: Catalog, base_url: str = "") -> Stock:
        released, staged = (self.twin.files, catalog.files) if self.staging else (catalog.files, ())
        return Stock.of(base_url, self.seen.index.family, released, staged)

    def new_failures(self, catalog: Catalog) -> tuple[Fact, ...]:
        return tuple(_unknown(self.failures, catalog))

    def failures_of(self, candidate: Candidate, catalog: Catalog) -> list[Fact]:
        """Those that stand, wherever they are known."""
        return standing_failures(self._facts_of(candidate, catalog))

    def _facts_of(self, candidate: Candidate, catalog: Catalog) -> list[Fact]:
        name, sha256 = candidate.entry.name, candidate.entry.sha256
        here = [fact for fact in self.failures if fact.sha256 == sha256]
        return [*self.twin.facts_of(name, sha256), *catalog.facts_of(name, sha256), *here, *candidate.passes]

    def _objection(self, candidate: Candidate, catalog: Catalog, present: Entry | None) -> str | None:
        name, sha256 = candidate.entry.name, candidate.entry.sha256
        withdrawn = catalog.withdrawn.get(name)
        holder = present or withdrawn
        if (holder.sha256 if holder else self.seen.unfinished.get(name, sha256)) != sha256:
            return taken(name)
        if present and present.origin and present.cell != candidate.entry.cell:
            return taken(name)
        facts = self._facts_of(candidate, catalog)
        verdict = judge(facts, self.staging)
        if verdict.outcome == "failed" and verdict.decided_by:
            return f"the channel records that it failed its test: {verdict.reason}. {verdict.decided_by.remedy}"
        yanked_elsewhere = not present and judge(facts, not self.staging).yanked is not None
        if verdict.yanked is not None or yanked_elsewhere:
            where = " in staging" if verdict.yanked is None and not self.staging else ""
            return f"{name} is yanked{where}. `invoke yank {name} --undo` brings it back."
        if withdrawn and name not in self.seen.catalog.withdrawn:
            return f"{name} was withdrawn while it was being published. Publish again."
        if withdrawn and name in self.seen.files:
            way = "Run `invoke prune` again" if withdrawn.why == "pruned" else "Delete that file"
            return f"{name} was withdrawn as {withdrawn.why}, and its file is still there. {way} first."
        return None

    def _change(self, catalog: Catalog, number: int, admitted: Sequence[Candidate]) -> Change:
        ours = sorted((entry for entry in catalog.files if entry.origin), key=lambda entry: entry.precedence)
        listed = {entry.name: entry for entry in ours}
        last_published = {(entry.cell, entry.stack): entry for entry in ours}
        current = catalog.current()
        facts, entries = list(self.new_failures(catalog)), []
        for candidate in admitted:
            entry, present = candidate.entry, listed.get(candidate.entry.name)
            facts += self._new_passes(candidate, catalog)
            stays_behind = self.replay and _was_locked_before(entry, current.get(entry.cell))
            takes_turn = not present or not (stays_behind or last_published[entry.cell, entry.stack] is present)
            if takes_turn:
                published = Fact.of_index("published", entry.name, candidate.wheel.sha256, self.staging, number)
                facts.append(published.changed(reason=candidate.excuse, stays_behind=stays_behind))
            merged = _merged(present, entry, takes_turn)
            if merged != present:
                entries.append(merged)
        return Change(staging=self.staging, facts=tuple(facts), entries=tuple(entries))

    def _new_passes(self, candidate: Candidate, catalog: Catalog) -> list[Fact]:
        """A rebuild passes again every night. That is news only if it answers a failure or changes the verdict."""
        known = catalog.facts_of(candidate.entry.name, candidate.entry.sha256)
        new = _unknown(candidate.passes, catalog)
        answers = any(fact.after for fact in new) or any(fact.kind == "failed" for fact in known)
        before, after = judge(known), judge([*known, *new])
        same = all(getattr(before, part) == getattr(after, part) for part in ("outcome", "known_faults", "only_loaded"))
        return new if answers or not same else []

    def _objections_afterwards(self, catalog: Catalog, admitted: Sequence[Candidate]) -> dict[str, str]:
        stock, objections = self.stock(catalog), {}
        theirs = [entry for entry in catalog.files if not entry.origin and not entry.copy_key and entry.yanked is None]
        for entry in (candidate.entry for candidate in admitted):
            # Others' torch of a higher version is a newer torch, which may win. Of anything else we cannot tell.
            rivals = [each for each in taken_instead(entry, theirs) if not _is_newer_torch(each, entry)]
            if lacking := stock.lacking(entry):
                objections[entry.name] = (
                    f"it needs {', '.join(lacking)}, and the index has no such wheel for its torch."
                )
            elif rivals:
                names = ", ".join(rival.name for rival in rivals[:_RIVALS_NAMED])
                more = f" and {len(rivals) - _RIVALS_NAMED} more" if rivals[_RIVALS_NAMED:] else ""
                objections[entry.name] = (
                    f"it will lose to {names}{more}, which others put in {self.seen.index.folder}. "
                    "`invoke yank` them, or publish to a root of your own."
                )
        return objections


class Prospects:
    """Tells a publisher where users will get another wheel than the one just published."""

    def __init__(self, catalog: Catalog, released: Catalog | None = None) -> None:
        """`released` goes with a catalog of staging."""
        self._current = catalog.current()
        self._released = released.current() if released else {}
        self._marks = {entry.name: mark for entry, mark in as_shown(catalog.files)}
        shown = [entry for entry in catalog.files if self._marks.get(entry.name, "") is None]
        self._takeable = [entry for entry in shown if not entry.origin or self._current[entry.cell] is entry]

    def why_behind(self, entry: Entry) -> str | None:
        best = self._current[entry.cell]
        if best.name == entry.name:
            return None
        if best.stack > entry.stack:
            return f"{entry.name} is for an older ROCm or torch than {best.name}, which users keep getting."
        return (
            f"{entry.name} is a replay of an older lock than that of {best.name}, which users keep getting. "
            "To replace that, publish again without APEX_WHEELS_LOCK."
        )

    def for_install(self, entry: Entry) -> str | None:
        released = self._released.get(entry.cell)
        if released is None or released.name == entry.name:
            return None
        return (
            f"Until it is released, `install` keeps taking {released.version}. The lines below take the staged wheel."
        )

    def for_plain_pip(self, entry: Entry) -> str | None:
        if self.why_behind(entry):
            return None
        if mark := self._marks.get(entry.name):
            return f"For plain pip it is {mark}, a later wheel that fits this Python too."
        rivals = taken_instead(entry, self._takeable)
        if not rivals:
            return None
        if rivals[0].origin and rivals[0].stack == entry.stack and rivals[0].cell[1] == entry.cell[1]:
            return f"Plain pip takes {rivals[0].version}, which was built for another Python and fits this one too."
        needs_flag = ", and add --pre" if entry.rank.is_prerelease else ""
        return (
            f"Asked only for {entry.project}, pip takes {rivals[0].version}, which is for another torch. "
            f"Name this wheel's torch too{needs_flag}."
        )


def _unknown(facts: Sequence[Fact], catalog: Catalog) -> list[Fact]:
    return [fact for fact in facts if all(fact.id != known.id for known in catalog.facts.get(fact.wheel, ()))]


def _was_locked_before(entry: Entry, current: Entry | None) -> bool:
    """Every job of a nightly replays that night's lock, and only an earlier night's must not set users back."""
    if not (current and current.origin and entry.origin and entry.origin.locked):
        return False
    return entry.origin.locked < (current.origin.locked or current.uploaded or entry.origin.locked)


def _merged(present: Entry | None, entry: Entry, takes_turn: bool) -> Entry:
    """A listed wheel keeps its date, and the link to the record of its pass."""
    if not (present and present.origin and entry.origin):
        return entry
    was, now = present.origin, entry.origin
    origin = was.changed(
        torch=now.torch,
        requires=now.requires,
        siblings=now.siblings,
        smoke="smoke" if was.smoke == "smoke" else now.smoke or was.smoke,
        locked=now.locked if takes_turn else was.locked,
    )
    return present.changed(origin=origin)


def _is_newer_torch(other: Entry, entry: Entry) -> bool:
    return entry.project == "torch" and other.rank.release > entry.rank.release
