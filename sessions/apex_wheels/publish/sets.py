"""Which wheels are installed together: those asked for and the siblings that they need, all for one torch.

The requirements files, the front page, `install` and `prune` all choose here.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from apex_wheels.publish.catalog import Entry
from apex_wheels.publish.file_names import parse_version
from apex_wheels.publish.index import index_url
from apex_wheels.publish.lines import InstallLines, Offer
from apex_wheels.system.clashes import Clash, find_clash
from apex_wheels.system.versions import parse_requirement, torch_age

Shelf = dict[str, list[Offer]]  # the wheels for one Python and one torch: by project, the best first


def _has_addresses(offer: Offer) -> bool:
    """The first release's wheels lack those of torch's files, until `verify-index --repair` adds them."""
    return not offer.origin.torch.unlocated


class Stock:
    """The wheels that one GPU family of a channel offers."""

    def __init__(self, listed: Iterable[Offer], usable: Callable[[Offer], bool] = _has_addresses) -> None:
        """`listed` has the withdrawn wheels too: their projects stay ours, and no other index may supply them."""
        self.listed = sorted(listed, key=lambda offer: (offer.staging, offer.entry.precedence), reverse=True)
        # A wheel that was taken back from users does not return to them through its copy in staging.
        taken_back = {offer.entry.name for offer in self.listed if not (offer.staging or offer.entry.is_offered)}
        sound = [offer for offer in self.listed if offer.entry.is_offered and offer.entry.name not in taken_back]
        self.offers = list(filter(usable, sound))
        self._ours = {offer.entry.project for offer in self.listed} - {"torch"}
        self._own_torches = {_torch_of(offer) for offer in self.listed if offer.entry.project == "torch"}
        self._shelves: dict[tuple[str, str], dict[Version, Shelf]] = defaultdict(dict)
        self._newest: dict[tuple[str, str], dict[str, Offer]] = defaultdict(dict)
        for offer in self.offers:
            cell = offer.origin.branch, offer.origin.python
            shelf = self._shelves[cell].setdefault(_torch_of(offer), {})
            shelf.setdefault(offer.entry.project, []).append(offer)
            self._newest[cell].setdefault(offer.entry.project, offer)

    @classmethod
    def of(cls, base_url: str, family: str, released: Sequence[Entry], staged: Sequence[Entry] = ()) -> "Stock":
        """A staged wheel comes before a released one. So give `staged` only for users of staging."""
        offers = []
        for staging, entries in ((False, released), (True, staged)):
            url = index_url(base_url, family, staging)
            offers += [Offer(entry, url, staging) for entry in entries if entry.origin]
        return cls(offers)

    @property
    def branches(self) -> set[str]:
        return {branch for branch, _ in self._newest}

    def pythons(self, branch: str) -> list[str]:
        return sorted((python for each, python in self._newest if each == branch), key=parse_version)

    def projects(self, branch: str) -> list[str]:
        """Those that can be installed on this torch branch. One whose sibling is gone must not stop the others."""
        names = {name for python in self.pythons(branch) for name in self._newest[branch, python]}
        return sorted(name for name in names if self.newest_sets([name], branch))

    def absent_from(self, branch: str) -> list[str]:
        """The other projects that have a wheel."""
        return sorted({name for newest in self._newest.values() for name in newest} - set(self.projects(branch)))

    def newest_set(self, projects: Collection[str], branch: str, python: str) -> list[Offer] | None:
        """Each project's newest wheel. If those disagree about torch, the wheels of the newest torch that has all."""
        shelves = self._shelves.get((branch, python), {})
        newest = self._newest.get((branch, python), {})
        complete = [torch for torch, shelf in shelves.items() if all(name in shelf for name in projects)]

        def merit(torch: Version) -> tuple[bool, object]:
            return all(_torch_of(newest[name]) == torch for name in projects), torch_age(torch)

        sets = (self._fit(shelves[torch], projects) for torch in sorted(complete, key=merit, reverse=True))
        return next(filter(None, sets), None)

    def newest_sets(self, projects: Collection[str], branch: str) -> dict[str, list[Offer]]:
        """By Python, for those that have one."""
        sets = {python: self.newest_set(projects, branch, python) for python in self.pythons(branch)}
        return {python: wheels for python, wheels in sets.items() if wheels}

    def in_use(self) -> set[str]:
        """The names of the wheels that the requirements files lead to."""
        names = set()
        for branch in self.branches:
            projects = self.projects(branch)
            one_by_one = [[project] for project in projects]
            for wanted in (projects, *one_by_one):
                for wheels in self.newest_sets(wanted, branch).values():
                    names |= {offer.entry.name for offer in wheels}
        return names

    def compromise(self, wheels: Sequence[Offer]) -> str:
        origin = wheels[0].origin
        newest = self._newest[origin.branch, origin.python]
        return compromise(wheels, [newest[wheel.entry.project] for wheel in wheels])

    def newest_torches(self, branch: str) -> str:
        """Shows where the projects disagree, if no set has them all."""
        projects, found = self.projects(branch), []
        for python in self.pythons(branch):
            by_torch: dict[str, list[str]] = defaultdict(list)
            for name in projects:
                offer = self._newest[branch, python].get(name)
                by_torch[f"torch {offer.origin.torch.version} for" if offer else "no wheel of"].append(name)
            listed = "; ".join(f"{torch} {', '.join(names)}" for torch, names in by_torch.items())
            clash = _clash_among(self._newest[branch, python].values())
            found.append(f"Python {python}: {clash or listed}.")
        return " ".join(found)

    def set_around(self, offer: Offer) -> list[Offer] | None:
        """This very wheel, and the siblings that it needs."""
        return self._fit(self._shelf_beside(offer), [offer.entry.project])

    def siblings_of(self, entry: Entry) -> list[Entry]:
        wheels = self.set_around(self._by_name[entry.name]) or []
        return [offer.entry for offer in wheels[1:]]

    def lacking(self, entry: Entry) -> list[str]:
        """What it needs of our projects and cannot get, for its Python and torch."""
        offer = self._by_name[entry.name]
        if self.set_around(offer):
            return []
        shelf, needs = self._shelf_beside(offer), self.needs(offer)
        unmet = [need for need in needs if not any(map(self.set_around, _fitting(shelf, need)))]
        return [str(need) for need in unmet or needs]

    def lines(self, entry: Entry) -> InstallLines:
        """For a wheel that lacks nothing."""
        wheels = self.set_around(self._by_name[entry.name])
        assert wheels, f"{entry.name} lacks a sibling"
        return InstallLines(wheels)

    def needs(self, offer: Offer, extras: Iterable[str] = ()) -> list[Requirement]:
        """Its requirements that only wheels of ours may meet."""
        origin = offer.origin
        of_extras = [line for extra in extras for line in origin.extras.get(canonicalize_name(extra), ())]
        requirements = map(parse_requirement, [*origin.requires, *of_extras])
        needs = [each for each in requirements if each.name in self._ours or each.name in origin.siblings]
        names_own_torch = any(not (file.is_upstream or file.copy_key) for file in origin.torch.files or ())
        first_release = origin.torch.files is None and _torch_of(offer) in self._own_torches
        if offer.entry.project != "torch" and (names_own_torch or first_release):
            needs.append(parse_requirement("torch"))
        return needs

    @functools.cached_property
    def _by_name(self) -> dict[str, Offer]:
        return {offer.entry.name: offer for offer in reversed(self.listed)}

    def _shelf_beside(self, offer: Offer) -> Shelf:
        shelves = self._shelves.get((offer.origin.branch, offer.origin.python), {})
        return shelves.get(_torch_of(offer), {}) | {offer.entry.project: [offer]}

    def _fit(self, shelf: Shelf, projects: Collection[str]) -> list[Offer] | None:
        """Wheels that have passed together if there are such, and else any whose versions fit each other."""
        return self._narrow(shelf, projects, proven_among=shelf) or self._narrow(shelf, projects, proven_among={})

    def _narrow(self, shelf: Shelf, projects: Collection[str], proven_among: Shelf) -> list[Offer] | None:
        """Gives up wheels, the newest first, until nothing speaks against the best of the rest."""
        while all(shelf.get(name) for name in projects):
            names, unfit = self._walk(shelf, projects)
            unfit = unfit or _unproven(shelf, names, proven_among) or _clashing(shelf, names)
            if unfit is None:
                return [shelf[name][0] for name in names]
            shelf = shelf | {unfit: shelf[unfit][1:]}
        return None

    def _walk(self, shelf: Shelf, projects: Collection[str]) -> tuple[list[str], str | None]:
        """The projects that these lead to, and the first one whose best wheel will not do."""
        pending = [(name, frozenset[str]()) for name in projects]
        for name, extras in pending:
            for need in self.needs(shelf[name][0], extras):
                fitting = _fitting(shelf, need)
                if not fitting:
                    return [], name
                if fitting[0] is not shelf[need.name][0]:
                    return [], need.name
                if (need.name, frozenset(need.extras)) not in pending:
                    pending.append((need.name, frozenset(need.extras)))
        return list(dict.fromkeys(name for name, _ in pending)), None


def _unproven(shelf: Shelf, names: Sequence[str], whole_shelf: Shelf) -> str | None:
    """The project to go back in, where one wheel has passed with other wheels of a sibling than the best one."""
    for name, sibling in itertools.permutations(names, 2):
        beside = shelf[name][0].origin.beside
        proven = [offer for offer in whole_shelf.get(sibling, ()) if offer.entry.name in beside] if beside else []
        if proven and shelf[sibling][0] not in proven:
            return sibling if any(offer in shelf[sibling] for offer in proven) else name
    return None


def _clashing(shelf: Shelf, names: Sequence[str]) -> str | None:
    """The project to go back in, where two wheels rule out each other's requirements."""
    clash = _clash_among(shelf[name][0] for name in names)
    if clash is None:
        return None
    has_a_way_out = any(not _clash_among([older, shelf[clash.other][0]]) for older in shelf[clash.one])
    return clash.one if has_a_way_out else clash.other


def compromise(wheels: Sequence[Offer], newest: Sequence[Offer]) -> str:
    """Says why a set is not made of `newest`, the wheels that its projects would get alone. Empty if it is."""
    taken = {wheel.entry.name for wheel in wheels}
    passed_over = [offer for offer in newest if offer.entry.name not in taken]
    names = ", ".join(offer.entry.project for offer in passed_over)
    if any(_torch_of(offer) != _torch_of(wheels[0]) for offer in passed_over):
        return (
            f"These wheels are for torch {wheels[0].origin.torch.version}, the newest for which all of them exist. "
            f"The newest wheels of {names} are for another torch."
        )
    why = "as the others do not fit them or have not passed with them"
    return f"The newest wheels of {names} are passed over, {why}." if names else ""


def _clash_among(wheels: Iterable[Offer]) -> Clash | None:
    return find_clash({wheel.entry.project: wheel.origin.requires for wheel in wheels})


def _torch_of(offer: Offer) -> Version:
    return parse_version(offer.origin.torch.version)


def _fitting(shelf: Shelf, need: Requirement) -> list[Offer]:
    offers = shelf.get(need.name, [])
    return [offer for offer in offers if need.specifier.contains(parse_version(offer.entry.version), prereleases=True)]
