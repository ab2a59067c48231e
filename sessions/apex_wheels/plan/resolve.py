"""From settings and upstreams to a lock: each cell gets its sources, and then the packages that they need."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from apex_wheels.plan.commits import SourceChoice
from apex_wheels.plan.config import Config
from apex_wheels.plan.matrix import exclusion
from apex_wheels.plan.packages import applying
from apex_wheels.plan.project_needs import BackendAnswer, ProjectNeeds
from apex_wheels.plan.run_sources import RunSources
from apex_wheels.plan.this_tool import this_tool
from apex_wheels.plan.torch_sources import BeingPublished, LockRequest, lock_packages, locked_source
from apex_wheels.plan.torch_sources.installing import versions_in
from apex_wheels.projects import torch_builder
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock, LockedCell, Packages, Problem, Sources
from apex_wheels.records.recipe import build_order
from apex_wheels.system import dead_hosts
from apex_wheels.system.clashes import find_clash
from apex_wheels.system.errors import ApexWheelsError, NotReady, UpstreamError, UsageError
from apex_wheels.system.memo import Memo
from apex_wheels.system.model import read_toml
from apex_wheels.system.versions import RUNNING_PYTHON, parse_requirement
from apex_wheels.system.workspace import Workspace, fingerprint

logger = logging.getLogger(__name__)
_POLL_SECONDS = 30
_HOST_COMPILER = Path(__file__).with_name("host_compiler.toml")
# What a project's build backend asks for, in a cell of this lock. None: it cannot be run there.
AskBackend = Callable[[Lock, Cell, str], BackendAnswer | None]


@dataclass
class _CellPlan:
    """What has been found for one cell."""

    cell: Cell
    sources: Sources = field(default_factory=Sources)
    packages: Packages | None = None
    error: ApexWheelsError | None = None  # stops every project
    errors: dict[str, ApexWheelsError] = field(default_factory=dict)  # by project
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by project
    needs: dict[str, ProjectNeeds] = field(default_factory=dict)  # of the projects whose files were read

    @property
    def temporary_error(self) -> ApexWheelsError | None:
        errors = (self.error, *self.errors.values())
        return next((error for error in errors if error and _is_temporary(error)), None)


def _is_temporary(error: ApexWheelsError) -> bool:
    """Whether waiting may help. An upstream that answers, and is not publishing, will still lack a thing later."""
    if isinstance(error, NotReady):
        return isinstance(error, BeingPublished)
    return isinstance(error, UpstreamError)


class Resolver:
    """Asks each upstream once. Every lock that one resolver makes agrees with the others."""

    def __init__(self, config: Config, workspace: Workspace, choice: SourceChoice, projects: Sequence[str]) -> None:
        self.config = config
        self.workspace = workspace
        self.projects = build_order(projects, config.projects)
        self.created = datetime.now(UTC)  # not rounded: it is compared with the times of uploads and builds
        self._memo = Memo()
        self._sources = RunSources(config, workspace, choice, self.projects, self._memo)
        self._plans: dict[Cell, _CellPlan] = {}

    def lock(self, cells: Sequence[Cell], *, with_packages: bool = True, ask: AskBackend | None = None) -> Lock:
        """A cell or a project whose upstream is broken is marked so, and the others go on."""
        new = [cell for cell in cells if cell not in self._plans]
        self._plan_and_wait(new, with_packages)
        if ask and with_packages:
            learned_more = self._ask_backends(new, ask)
            if learned_more:
                self._plans |= {cell: self._plan(cell, with_packages, may_wait=False) for cell in new}
        self._mention_older_versions(new)
        return self._assemble(cells)

    def missing_siblings(self, cells: Sequence[Cell]) -> list[str]:
        """The team's projects that these need and that are not among them, as words for --project."""
        for cell in cells:
            self._plan(cell, with_packages=False, may_wait=False)
        return self._sources.missing_siblings(cells)

    def _plan_and_wait(self, cells: Sequence[Cell], with_packages: bool) -> None:
        """Plan the cells. Those with a temporary error are planned again, for as long as the settings allow."""
        wait_seconds = self.config.environment.wait_seconds
        deadline = time.monotonic() + wait_seconds
        while True:
            may_wait = time.monotonic() < deadline
            self._plans |= {cell: self._plan(cell, with_packages, may_wait) for cell in cells}
            cells = [cell for cell in cells if self._plans[cell].temporary_error]
            if not (cells and may_wait):
                return
            left = max(deadline - time.monotonic(), 0)
            reason = str(self._plans[cells[0]].temporary_error).partition("\n")[0]
            logger.info("%d cells wait for their upstream, for up to %.0f s more. %s", len(cells), left, reason)
            time.sleep(min(left, _POLL_SECONDS, wait_seconds / 4))
            self._memo.clear()
            dead_hosts.forget()

    def _plan(self, cell: Cell, with_packages: bool, may_wait: bool) -> _CellPlan:
        try:
            sources, errors = self._sources.of(cell)
        except ApexWheelsError as error:
            return _CellPlan(cell, Sources(problem=Problem.of(error)), error=error)
        plan = _CellPlan(cell, sources)
        for project in self.projects:
            if reason := exclusion(self.config, cell, project):
                plan.left_out[project] = reason
            elif project in errors:
                plan.errors[project] = errors[project]
        if with_packages and self._still_wanted(plan):
            try:
                self._add_packages(plan, may_wait)
            except ApexWheelsError as error:
                plan.error = error
        if plan.errors and not self._still_wanted(plan):
            plan.error = plan.error or next(iter(plan.errors.values()))
        return plan

    def _still_wanted(self, plan: _CellPlan) -> list[str]:
        return [name for name in self.projects if name not in plan.errors and name not in plan.left_out]

    def _add_packages(self, plan: _CellPlan, may_wait: bool) -> None:
        """Lock one set of packages for all the projects, and leave out those that do not accept its torch."""
        request = LockRequest(
            config=self.config,
            cache=self.workspace.cache,
            memo=self._memo,
            cell=plan.cell,
            may_wait=may_wait,
            for_recipes=lambda: self._read_needs(plan),
            siblings=[self.config.projects[name].distribution for name in self.projects],
            builds_torch=torch_builder(self.projects) is not None,
            triton=plan.sources.triton,
        )
        try:
            plan.packages = lock_packages(request)
        except ApexWheelsError as error:
            less_may_do = len(plan.needs) > 1 or any(needs.likely for needs in plan.needs.values())
            if _is_temporary(error) or not less_may_do:
                raise
            plan.packages = _lock_one_by_one(plan, request)
        versions = {name: str(version) for name, version in versions_in(plan.packages, plan.cell.python).items()}
        if torch := locked_source(plan.packages).version:
            versions["torch"] = torch
        for project, needs in plan.needs.items():
            if reason := needs.objection_to(versions, plan.cell.python):
                plan.left_out[project] = reason

    def _read_needs(self, plan: _CellPlan) -> list[str]:
        """All that the projects require. Only a source of torch that installs packages has their files read."""
        for project in self._still_wanted(plan):
            try:
                plan.needs[project] = self._sources.needs(plan.cell, plan.sources, project)
            except ApexWheelsError as error:
                plan.errors[project] = error
        return [line for needs in plan.needs.values() for line in (*needs.certain, *needs.likely)]

    def _ask_backends(self, cells: Sequence[Cell], ask: AskBackend) -> bool:
        """Ask in one cell of each branch, of the running Python if possible. Returns whether any backend answered."""
        asked = set()
        answered = False
        for cell in sorted(cells, key=lambda cell: cell.python != RUNNING_PYTHON):
            plan = self._plans[cell]
            if not (plan.packages and _can_use_answers(plan.packages)):
                continue
            for project in self._still_wanted(plan):
                question = (self._sources.key(cell), project)
                if question in asked:
                    continue
                asked.add(question)
                if not self._sources.backend_must_be_asked(cell, plan.sources, project):
                    continue
                if answer := ask(self._assemble([cell]), cell, project):
                    self._sources.note_answer(cell, project, answer)
                    answered = True
        return answered

    def _mention_older_versions(self, cells: Sequence[Cell]) -> None:
        """Warn once for each branch, as a whole matrix may have a hundred such cells."""
        notes: dict[str, list[str]] = defaultdict(list)
        for cell in cells:
            packages = self._plans[cell].packages
            if packages and packages.note:
                notes[cell.torch].append(f"{cell.name}: {packages.note}")
        for first, *others in notes.values():
            more = f" `doctor --upstream` lists the branch's other such cells ({len(others)})." if others else ""
            logger.warning("%s%s", first, more)

    def _assemble(self, cells: Sequence[Cell]) -> Lock:
        all_sources, all_packages, entries = {}, {}, {}
        for cell in cells:
            plan = self._plans[cell]
            sources_key = self._sources.key(cell)
            all_sources[sources_key] = plan.sources
            packages_key = None
            if plan.packages:
                packages_key = f"torch-{plan.packages.torch}-{fingerprint(plan.packages.model_dump())[:8]}"
                all_packages[packages_key] = plan.packages
            entries[cell.name] = LockedCell(
                python=cell.python,
                torch=cell.torch,
                gfx=cell.gfx,
                sources=sources_key,
                packages=packages_key,
                problem=Problem.of(plan.error) if plan.error and not plan.sources.problem else None,
                problems={project: Problem.of(error) for project, error in plan.errors.items()},
                left_out=plan.left_out,
            )
        tool, tool_version = self._memo("tool", this_tool)
        return Lock(
            created=self.created,
            tool=tool,
            tool_version=tool_version,
            projects=self.projects,
            recipes={project: self.config.projects[project] for project in self.projects},
            build=self.config.build,
            families={cell.gfx: self.config.families[cell.gfx] for cell in cells},
            sources=all_sources,
            packages=all_packages,
            cells=entries,
            host_compiler=read_toml(_HOST_COMPILER) if self.config.build.host_compiler == "pinned" else {},
        )


def _lock_one_by_one(plan: _CellPlan, request: LockRequest) -> Packages:
    """Add the projects' needs one after another. A project whose needs do not fit gets an error in the plan."""

    def lock_with(lines: list[str]) -> Packages:
        return lock_packages(replace(request, for_recipes=lambda: lines))

    agreed: list[str] = []
    packages = lock_with(agreed)
    for project, needs in plan.needs.items():
        for lines in ([*agreed, *needs.certain, *needs.likely], [*agreed, *needs.certain]):
            try:
                packages = lock_with(lines)
            except ApexWheelsError as error:
                plan.errors[project] = error
            else:
                plan.errors.pop(project, None)
                agreed = lines
                break
        else:
            plan.errors[project] = _clash_of(project, plan) or plan.errors[project]
    return packages


def _clash_of(project: str, plan: _CellPlan) -> ApexWheelsError | None:
    """The error for a project that rules out every version of a package that an earlier one accepts."""
    earlier = itertools.takewhile(lambda name: name != project, plan.needs)
    names = [*(name for name in earlier if name not in plan.errors), project]
    lines = {name: applying(map(parse_requirement, plan.needs[name].certain), plan.cell.python) for name in names}
    clash = find_clash(lines)
    hint = "A team's projects are installed together. Patch one of them, or use `drop_requirements` in its recipe."
    return UsageError(f"{clash}.", hint) if clash else None


def _can_use_answers(packages: Packages) -> bool:
    """A backend runs only where torch exists already, and its answer helps only where packages are installed."""
    source = locked_source(packages)
    return source.version is not None and source.installs_pins
