"""The cells of a lock as jobs of a CI service or a cluster."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from apex_wheels.plan.config import Config
from apex_wheels.projects import torch_builder
from apex_wheels.records.cell import Cell, branch_label
from apex_wheels.records.lock import Lock
from apex_wheels.system.errors import UsageError
from apex_wheels.system.workspace import fingerprint

MAX_JOBS = 256  # in a matrix of GitHub's, and in a stage of Azure's
_MAX_AZURE_NAME = 100


@dataclass(frozen=True)
class Group:
    """Cells of one family, which one runner can test. Their Pythons share a torch, an SDK and compiled kernels."""

    cells: tuple[Cell, ...]
    projects: tuple[str, ...] = ()
    is_part: bool = False  # the other projects of these cells have jobs of their own

    @property
    def gfx(self) -> str:
        return self.cells[0].gfx

    @property
    def pythons(self) -> list[str]:
        return list(dict.fromkeys(cell.python for cell in self.cells))

    @property
    def branches(self) -> list[str]:
        return list(dict.fromkeys(cell.torch for cell in self.cells))

    @property
    def name(self) -> str:
        first, *others = map(branch_label, self.branches)
        place = f"{first}-to-{others[-1]}-{self.gfx}" if others else f"{first}-{self.gfx}"
        return f"{place}-{self.projects[0]}" if self.is_part else place

    @property
    def selection(self) -> dict[str, str]:
        """The values of the flags that pick these cells out of their lock."""
        return {"python": ",".join(self.pythons), "torch": ",".join(self.branches), "gfx": self.gfx}


def group_cells(cells: Iterable[Cell], limit: int | None = None) -> list[Group]:
    """One group for each branch and family. Past the limit, neighbouring branches of a family share one."""
    families: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        families[cell.gfx][cell.torch].append(cell)
    if limit is not None and len(families) > limit:
        raise UsageError(f"{len(families)} families need more than the limit of {limit} jobs.", "Split them by --gfx.")
    size = 1
    while limit is not None and sum(math.ceil(len(branches) / size) for branches in families.values()) > limit:
        size += 1
    groups = []
    for branches in families.values():
        rows = list(branches.values())
        for start in range(0, len(rows), size):
            groups.append(Group(tuple(cell for row in rows[start : start + size] for cell in row)))
    return groups


def split_by_project(group: Group, lock: Lock, most: int | None = None) -> list[Group]:
    """Give projects that do not need each other jobs of their own, so that one which hangs stops no other."""
    sets = _independent_sets(group, lock)
    count = min(len(sets), most or len(sets))
    shares = [set().union(*sets[number::count]) for number in range(count)]
    return [replace(group, projects=tuple(sorted(share)), is_part=count > 1) for share in shares]


def _independent_sets(group: Group, lock: Lock) -> list[set[str]]:
    """Divide the group's projects so that none needs a project of another set."""
    if torch_builder(group.projects):
        return [set(group.projects)]
    sets = [{name} for name in group.projects]
    for cell in group.cells:
        for name, needs in lock.sources_of(cell).needs.items():
            linked = [each for each in sets if each & {name, *needs}]
            if linked:
                sets = [each for each in sets if each not in linked]
                sets.append(set().union(*linked))
    return sorted(sets, key=min)


def ci_matrices(
    groups: Sequence[Group], config: Config, service: str, lock: Lock | None = None, projects: Sequence[str] = ()
) -> dict[str, object]:
    """The build and the smoke matrix, in the shape that the service takes. Only a lock knows who needs whom."""

    def described(group: Group) -> dict[str, str]:
        return {"name": group.name, "projects": ",".join(group.projects), **group.selection}

    whole = [replace(group, projects=_buildable(group, lock) if lock else tuple(projects)) for group in groups]
    parts = whole
    if lock:
        most = MAX_JOBS // len(groups)
        parts = [part for group in whole for part in split_by_project(group, lock, most)]
    build = list(map(described, parts))
    families = {group.gfx: config.families.get(group.gfx) for group in groups}
    runners = {name: str(family.runner) for name, family in families.items() if family and family.must_be_tested}
    smoke = [described(group) | {"runner": runners[group.gfx]} for group in whole if group.gfx in runners]
    if service == "azure":
        return {"build": _for_azure(build), "smoke": _for_azure(smoke)}
    return {"build": build, "smoke": smoke}


def _buildable(group: Group, lock: Lock) -> tuple[str, ...]:
    """A project that could not be locked takes no machine. `status` reports it from the lock."""
    pairs = [(cell, name) for cell in group.cells for name in lock.projects_of(cell)]
    return tuple(dict.fromkeys(name for cell, name in pairs if not lock.problem_of(cell, name)))


def _for_azure(jobs: Sequence[dict[str, str]]) -> dict[str, dict[str, str]]:
    """Azure names a job with letters, digits and underscores, and puts each of its keys into the environment."""
    named: dict[str, dict[str, str]] = {}
    for job in jobs:
        name = re.sub(r"[^A-Za-z0-9]", "_", job["name"])
        if name in named or len(name) > _MAX_AZURE_NAME:
            name = f"{name[:80]}_{fingerprint(job['name'])}"
        named[name] = {f"JOB_{key.upper()}": value for key, value in job.items()}
    return named
