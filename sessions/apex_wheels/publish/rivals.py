"""Tells a publisher when users will get another wheel than the one just published."""

from apex_wheels.publish.catalog import Catalog, Entry
from apex_wheels.publish.resolvers import as_shown, taken_instead


class Rivals:
    """Each method gives a sentence about one wheel, or None if there is nothing to say."""

    def __init__(self, catalog: Catalog, released: Catalog | None = None) -> None:
        """Give `released` if `catalog` is that of staging."""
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
        winner = rivals[0]
        if winner.origin and winner.stack == entry.stack and winner.cell.branch == entry.cell.branch:
            return f"Plain pip takes {winner.version}, which was built for another Python and fits this one too."
        needs_flag = ", and add --pre" if entry.rank.is_prerelease else ""
        return (
            f"Asked only for {entry.project}, pip takes {winner.version}, which is for another torch. "
            f"Name this wheel's torch too{needs_flag}."
        )
