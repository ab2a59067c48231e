"""What a project's page must say so that plain pip and uv take the wheel that the catalog puts first.

They take the highest version, and a version cannot tell what was published last: it is a function of the inputs alone.
So the page marks as yanked each wheel that would be taken in place of a better one. Such a wheel still installs by its
address or its exact version, and loses the mark when the better one is withdrawn.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import parse_wheel_filename

from apex_wheels.publish.catalog import Entry

_SUPERSEDED, _FAILED = "superseded by ", "failed its test: "


def as_shown(entries: Sequence[Entry]) -> list[tuple[Entry, str | None]]:
    """The files on the page, each with the reason for which resolvers must pass over it, if there is one."""
    offered = sorted((entry for entry in entries if entry.is_offered), key=lambda entry: entry.precedence)
    best_of_cell = {entry.cell: entry for entry in offered}
    best_of_stack = {(entry.cell, entry.stack): entry for entry in offered}  # for those who name an older torch
    # A pure-Python wheel installs in every Python, so it competes with those of the other Pythons' cells.
    portable = defaultdict(list)
    for entry in best_of_stack.values():
        if entry.name.endswith("-none-any.whl") or "-abi3-" in entry.name:
            portable[entry.project, entry.cell.branch, entry.stack].append(entry)

    def later_stand_ins(entry: Entry) -> list[Entry]:
        others = portable.get((entry.project, entry.cell.branch, entry.stack), ())
        later = [other for other in others if other.our_origin.turn > entry.our_origin.turn]
        return [other for other in later if _fits(other, entry.cell.python)]

    def mark(entry: Entry) -> str | None:
        if entry.yanked is not None or not entry.origin:
            return entry.yanked
        if entry.origin.failed:
            return _FAILED + entry.origin.untested
        for best in (best_of_cell[entry.cell], best_of_stack[entry.cell, entry.stack], *later_stand_ins(entry)):
            if best is not entry and entry.rank >= best.rank:
                return _SUPERSEDED + best.version
        return None

    def hides_a_prerelease(entry: Entry) -> bool:
        """pip sees no pre-release while the page has a final one, even a yanked one. So that must leave the page."""
        best = entry.origin and best_of_cell.get(entry.cell)
        return bool(best and best.rank.is_prerelease and not entry.rank.is_prerelease)

    return [(entry, mark(entry)) for entry in entries if not hides_a_prerelease(entry)]


def is_own_mark(reason: str) -> bool:
    """Whether `as_shown` gave this reason, and not a person."""
    return reason.startswith((_SUPERSEDED, _FAILED))


def taken_instead(entry: Entry, takeable: Sequence[Entry]) -> list[Entry]:
    """Those of the unmarked files that a resolver in the wheel's Python would prefer, the highest first."""

    def wins(other: Entry) -> bool:
        return other.rank > entry.rank or (entry.rank.is_prerelease and not other.rank.is_prerelease)

    rivals = [other for other in takeable if other.project == entry.project and wins(other)]
    fitting = [other for other in rivals if _fits(other, entry.cell.python)]
    return sorted(fitting, key=lambda other: other.rank, reverse=True)


def _fits(entry: Entry, python: str) -> bool:
    """Whether an installer in that Python on Linux would consider the file."""
    return _file_fits(entry.name, entry.requires_python, python)


@functools.cache
def _file_fits(name: str, requires_python: str | None, python: str) -> bool:
    with contextlib.suppress(InvalidSpecifier):  # installers ignore such a one
        if not SpecifierSet(requires_python or "").contains(f"{python}.99"):
            return False
    if not name.endswith(".whl"):
        return True
    own = "cp" + python.replace(".", "")
    stable = {f"cp3{minor}" for minor in range(int(python.partition(".")[2]))}
    tags = [tag for tag in parse_wheel_filename(name)[3] if not tag.platform.startswith(("win", "macosx"))]
    return any(tag.interpreter in ("py3", own) or (tag.abi == "abi3" and tag.interpreter in stable) for tag in tags)
