"""What the front page shows of one GPU family: a row for each torch branch, and in it a cell for each project."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from apex_wheels.projects import project_named
from apex_wheels.publish.catalog import Entry
from apex_wheels.publish.file_names import parse_version
from apex_wheels.publish.index import index_folder, index_url
from apex_wheels.publish.lines import ALL, PIP, UV, InstallLines, Offer
from apex_wheels.publish.requirements import requirements_name, sets_in_file, shared_command
from apex_wheels.publish.sets import Stock
from apex_wheels.records.settings import NIGHTLY
from apex_wheels.system.versions import major_minor

ByProjectAndPython = dict[str, dict[str, list[Offer]]]


@dataclass(frozen=True)
class Mark:
    """A wheel's standing in a word or two, for the table."""

    text: str
    style: str  # a class of the page


# Only the first says "tested", as the others would need the sentence that goes with them.
_TESTED = Mark("Tested", "tested")
_TOO_LARGE = Mark("Large checks not run", "qualified")
_ONLY_LOADED = Mark("Some ops only loaded", "qualified")
_KNOWN_FAULTS = Mark("Known faults", "qualified")
_UNTESTED = Mark("Untested", "untested")
_UNUSABLE = Mark("Cannot be installed", "failed")
_FAILED = Mark("Failed its test", "failed")
_BEST_TO_WORST = (_TESTED, _TOO_LARGE, _ONLY_LOADED, _KNOWN_FAULTS, _UNTESTED, _UNUSABLE, _FAILED)


@dataclass(frozen=True)
class WheelView:
    offer: Offer
    folder: str  # of its index, as a link
    lines: InstallLines | None  # None: it is not offered
    lacking: Sequence[str]  # the siblings that keep it from being offered

    @property
    def mark(self) -> Mark:
        verdict = self.offer.origin.verdict
        if verdict.outcome == "failed":
            return _FAILED
        if self.lacking:
            return _UNUSABLE
        if verdict.outcome != "passed":
            return _UNTESTED
        if verdict.is_plain_pass:
            return _TESTED
        if verdict.known_faults:
            return _KNOWN_FAULTS
        return _ONLY_LOADED if verdict.only_loaded else _TOO_LARGE


@dataclass(frozen=True)
class FileView:
    """A requirements file that installs something."""

    pip: str
    uv: str
    staging: bool
    pythons: Sequence[str]
    projects: Sequence[str]
    remarks: Sequence[str]


@dataclass(frozen=True)
class CellView:
    """One project on one torch branch. For each Python: what users get, then any newer wheel that they do not."""

    wheels: dict[str, list[WheelView]]
    file: FileView | None

    @property
    def leading(self) -> list[WheelView]:
        return [wheels[0] for wheels in self.wheels.values()]

    @property
    def versions(self) -> list[str]:
        return sorted({parse_version(each.offer.entry.version).public for each in self.leading}, key=parse_version)

    @property
    def mark(self) -> Mark:
        return max((each.mark for each in self.leading), key=_BEST_TO_WORST.index)

    @property
    def newer_failed(self) -> bool:
        return any(each.mark == _FAILED for wheels in self.wheels.values() for each in wheels[1:])


@dataclass(frozen=True)
class Row:
    branch: str
    pythons: list[str]
    cells: dict[str, CellView]  # by project
    file: FileView | None  # for all projects
    disagreement: str  # why there is none


class FamilyView:
    def __init__(self, base_url: str, name: str, released: Sequence[Entry], staged: Sequence[Entry]) -> None:
        self.name, self._base_url = name, base_url
        # By whether staging counts.
        self._stocks = {False: Stock.of(base_url, name, released), True: Stock.of(base_url, name, released, staged)}
        found: dict[str, ByProjectAndPython] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        yanked = {entry.name for entry in released if entry.yanked is not None}
        for offer in self._stocks[True].listed:
            if offer.entry.yanked is None and offer.entry.name not in yanked:
                found[offer.origin.branch][offer.entry.project][offer.origin.python].append(offer)
        self.rows = [self._row(branch, found[branch]) for branch in sorted(found, key=_branch_order, reverse=True)]
        self.projects = sorted({project for row in self.rows for project in row.cells}, key=project_order)

    @property
    def lead(self) -> Row | None:
        """The row whose line a newcomer should take: released, with the most projects, and for a release of torch."""

        def merit(row: Row) -> tuple[bool, int, bool, int]:
            assert row.file
            return not row.file.staging, len(row.file.projects), row.branch != NIGHTLY, len(row.file.pythons)

        return max((row for row in self.rows if row.file), key=merit, default=None)

    def pythons_of(self, project: str) -> list[str]:
        cells = [row.cells[project] for row in self.rows if project in row.cells]
        return sorted({python for cell in cells for python in cell.wheels}, key=parse_version)

    def _row(self, branch: str, offers: ByProjectAndPython) -> Row:
        pythons = sorted({python for by_python in offers.values() for python in by_python}, key=parse_version)
        cells = {
            project: CellView(
                {python: self._shown(by_python[python]) for python in pythons if python in by_python},
                self._file(project, branch),
            )
            for project, by_python in offers.items()
        }
        file = self._file(ALL, branch)
        stock = self._stocks[self._is_only_staged(ALL, branch)]
        disagreement = stock.newest_torches(branch) if not file and stock.projects(branch) else ""
        return Row(branch, pythons, cells, file, disagreement)

    def _shown(self, offers: Sequence[Offer]) -> list[WheelView]:
        """Of one project, branch and Python, the best first."""
        first = offers[0]
        released = [offer for offer in offers if not offer.staging]
        staged = [offer for offer in offers if offer.staging]
        shown: dict[str, Offer] = {}
        for staging, candidates in ((False, released), (True, staged)):
            current = self._stocks[staging].newest_set([first.entry.project], first.origin.branch, first.origin.python)
            taken = current[:1] if current else []
            for offer in [*taken, *candidates[:1]]:
                is_outdated = offer.staging and released and _age(offer) <= _age(released[0])
                if not is_outdated:
                    shown.setdefault(offer.entry.name, offer)
        return [self._view(offer) for offer in shown.values()]

    def _view(self, offer: Offer) -> WheelView:
        stock, entry = self._stocks[offer.staging], offer.entry
        has_line = entry.is_offered and not offer.origin.torch.unlocated
        lacking = stock.lacking(entry) if has_line else []
        lines = stock.lines(entry) if has_line and not lacking else None
        return WheelView(offer, quote(index_folder(self.name, offer.staging)), lines, lacking)

    def _is_only_staged(self, project: str, branch: str) -> bool:
        released = self._stocks[False].projects(branch)
        return not released if project == ALL else project not in released

    def _file(self, project: str, branch: str) -> FileView | None:
        """The released index's, or that of staging if nothing of it is released."""
        staging = self._is_only_staged(project, branch)
        stock = self._stocks[staging]
        sets = sets_in_file(stock, project, branch)
        if not sets:
            return None
        url = index_url(self._base_url, self.name, staging)
        name = requirements_name(project, branch)
        offers = [offer for wheels in sets.values() for offer in wheels]
        projects = sorted({offer.entry.project for offer in offers}, key=project_order)
        remarks = [text for wheels in sets.values() for text in (stock.compromise(wheels), InstallLines(wheels).note)]
        doubtful = {offer.entry.project for offer in offers if not offer.origin.verdict.is_plain_pass}
        if doubtful and project == ALL:
            remarks.append(f"Before you rely on {', '.join(sorted(doubtful))}, see what the table says.")
        return FileView(
            pip=shared_command(PIP, url, name),
            uv=shared_command(UV, url, name),
            staging=staging,
            pythons=list(sets),
            projects=projects,
            remarks=list(dict.fromkeys(filter(None, remarks))),
        )


def project_order(name: str) -> tuple[bool, str]:
    return not project_named(name).is_default, name


def _age(offer: Offer) -> tuple[object, ...]:
    """Compares wheels of two indexes, each of which counts its publishes for itself."""
    return offer.entry.stack, offer.entry.uploaded


def _branch_order(branch: str) -> tuple[bool, tuple[int, ...]]:
    return branch == NIGHTLY, major_minor(branch)
