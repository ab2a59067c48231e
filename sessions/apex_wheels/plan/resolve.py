"""From settings and upstreams to a lock."""

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from apex_wheels.plan import siblings
from apex_wheels.plan.addresses import name_at
from apex_wheels.plan.commits import Commits, SourceChoice, this_tool
from apex_wheels.plan.config import Config
from apex_wheels.plan.hunks import patched, read_hunks
from apex_wheels.plan.matrix import exclusion
from apex_wheels.plan.metadata import ProjectFiles
from apex_wheels.plan.project_needs import BackendAnswer, ProjectNeeds, must_be_asked, needs_of
from apex_wheels.plan.series import patches_for, refuse_strays
from apex_wheels.plan.torch_sources import BeingPublished, LockRequest, lock_packages
from apex_wheels.projects import TORCH_PROJECT, project_named, torch_builder
from apex_wheels.projects.pytorch.triton import TRITON, find_triton_pin
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock, LockedCell, Packages, Problem, Source, Sources
from apex_wheels.records.recipe import build_order
from apex_wheels.system import dead_hosts
from apex_wheels.system.errors import ApexWheelsError, NotReady, UpstreamError, UsageError
from apex_wheels.system.memo import Memo
from apex_wheels.system.model import read_toml
from apex_wheels.system.workspace import Workspace, fingerprint
from apex_wheels.toolchains import Toolchain

logger = logging.getLogger(__name__)
_POLL_SECONDS = 30
_HOST_COMPILER = Path(__file__).with_name("host_compiler.toml")
# What a project's build backend asks for, in a cell of this lock. None: it cannot be run there.
AskBackend = Callable[[Lock, Cell, str], BackendAnswer | None]


@dataclass
class _Settled:
    """What has been found for one cell."""

    sources: Sources = field(default_factory=Sources)
    packages: Packages | None = None
    error: ApexWheelsError | None = None  # stops every project
    errors: dict[str, ApexWheelsError] = field(default_factory=dict)  # by project
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def passing_trouble(self) -> ApexWheelsError | None:
        """One that waiting may end."""
        return next((error for error in (self.error, *self.errors.values()) if error and _may_pass(error)), None)


def _may_pass(error: ApexWheelsError) -> bool:
    """An upstream that answers, and lacks something that is not on its way, will still lack it later."""
    return isinstance(error, BeingPublished) or (isinstance(error, UpstreamError) and not isinstance(error, NotReady))


class Resolver:
    """Asks each upstream once. Every lock that one resolver makes agrees with the others."""

    def __init__(self, config: Config, workspace: Workspace, choice: SourceChoice, projects: Sequence[str]) -> None:
        self.config = config
        self.workspace = workspace
        self.choice = choice
        self.projects = build_order(projects, config.projects)
        self.created = datetime.now(UTC)  # not rounded: it is compared with the times of uploads and builds
        self._builds_torch = bool(torch_builder(self.projects))
        self._memo = Memo()
        self._names_asked_for: set[str] = set()
        self._settled: dict[Cell, _Settled] = {}
        self._found: dict[tuple[str, str], Source] = {}  # by key of Lock.sources and project; it outlasts a wait
        self._answers: dict[tuple[str, str], BackendAnswer] = {}  # by the same keys

    def lock(self, cells: Sequence[Cell], *, with_packages: bool = True, ask: AskBackend | None = None) -> Lock:
        """A cell or a project whose upstream is broken is marked so, and the others go on."""
        patience = self.config.environment.wait_seconds
        deadline = time.monotonic() + patience
        new = [cell for cell in cells if cell not in self._settled]
        waiting = new
        while True:
            may_wait = time.monotonic() < deadline
            self._settled |= {cell: self._settle(cell, with_packages, may_wait) for cell in waiting}
            waiting = [cell for cell in waiting if may_wait and self._settled[cell].passing_trouble]
            if not waiting:
                break
            left = max(deadline - time.monotonic(), 0)
            reason = str(self._settled[waiting[0]].passing_trouble).partition("\n")[0]
            logger.info("%d cells wait for their upstream, for up to %.0f s more. %s", len(waiting), left, reason)
            time.sleep(min(left, _POLL_SECONDS, patience / 4))
            self._memo = Memo()
            dead_hosts.forget()
        if ask and with_packages and self._ask_backends(new, ask):
            self._settled |= {cell: self._settle(cell, with_packages, may_wait=False) for cell in new}
        self._mention_older_versions(new)
        return self._assemble(cells)

    def missing_siblings(self, cells: Sequence[Cell]) -> list[str]:
        """The team's projects that these need and that are not among them, as words for --project."""
        for cell in cells:
            self._settle(cell, with_packages=False, may_wait=False)
        read_name = partial(name_at, config=self.config, workspace=self.workspace)
        return siblings.missing_from(self.projects, self._names_asked_for, self.config, read_name)

    def _siblings_of(self, project: str, sources: Sources) -> tuple[str, ...]:
        names = siblings.names_asked_for(project, self.config, self._files(project, sources), self.projects)
        self._names_asked_for |= names
        return siblings.answering_to(names, self.projects, self.config.projects)

    def _settle(self, cell: Cell, with_packages: bool, may_wait: bool) -> _Settled:
        settled = _Settled()
        for project in self.projects:
            if reason := exclusion(self.config, cell, project):
                settled.left_out[project] = reason
        try:
            settled.sources, errors = self._memo(("sources", self._sources_key(cell)), lambda: self._sources(cell))
        except ApexWheelsError as error:
            return _Settled(Sources(problem=Problem.of(error)), error=error)
        settled.errors = {project: error for project, error in errors.items() if project not in settled.left_out}
        try:
            if with_packages and self._still_wanted(settled):
                self._settle_packages(cell, settled, may_wait)
        except ApexWheelsError as error:
            settled.error = error
        if settled.errors and not self._still_wanted(settled):
            settled.error = settled.error or next(iter(settled.errors.values()))
        return settled

    def _still_wanted(self, settled: _Settled) -> list[str]:
        return [name for name in self.projects if name not in settled.errors and name not in settled.left_out]

    def _settle_packages(self, cell: Cell, settled: _Settled, may_wait: bool) -> None:
        """One set for all the projects. If there is none, they are added one by one, to find those at fault."""
        ours = [self.config.projects[name].distribution for name in self.projects]
        needs: dict[str, ProjectNeeds] = {}

        def packages_for(lines: Callable[[], Sequence[str]]) -> Packages:
            cache, triton = self.workspace.cache, settled.sources.triton
            request = LockRequest(
                self.config, cache, self._memo, cell, may_wait, lines, ours, self._builds_torch, triton
            )
            return lock_packages(request)

        def all_lines() -> list[str]:
            """Only a source of torch that installs packages calls this, so no other reads the projects' files."""
            for name in self._still_wanted(settled):
                try:
                    needs[name] = self._needs(cell, settled.sources, name)
                except ApexWheelsError as error:
                    settled.errors[name] = error
            return [line for each in needs.values() for line in (*each.certain, *each.likely)]

        try:
            settled.packages = packages_for(all_lines)
        except ApexWheelsError as error:
            if _may_pass(error) or (len(needs) < 2 and not any(each.likely for each in needs.values())):
                raise
            agreed: list[str] = []
            settled.packages = packages_for(list)
            for name, each in needs.items():
                for lines in ([*agreed, *each.certain, *each.likely], [*agreed, *each.certain]):
                    try:
                        settled.packages, agreed = packages_for(lines.copy), lines
                        break
                    except ApexWheelsError as own_error:
                        failure = own_error
                else:
                    settled.errors[name] = failure
        if not settled.packages.from_source:
            for name, each in needs.items():
                if reason := each.objection_to(settled.packages.torch, cell.python):
                    settled.left_out[name] = reason

    def _needs(self, cell: Cell, sources: Sources, project: str) -> ProjectNeeds:
        recipes = [self.config.projects[name] for name in self.projects]
        answer = self._answers.get((self._sources_key(cell), project))

        def read() -> ProjectNeeds:
            files, patches = self._files(project, sources), sources.patches[project]
            return needs_of(project, self.config.projects[project], files, patches, answer or BackendAnswer(), recipes)

        return self._memo(("needs", self._sources_key(cell), project, bool(answer)), read)

    def _files(self, project: str, sources: Sources) -> ProjectFiles:
        """As its patches leave them."""
        source, commits = sources.projects[project], self._commits
        hunks = [hunk for patch in sources.patches[project] if not patch.submodule for hunk in read_hunks(patch.data)]
        files = ProjectFiles(lambda name: patched(commits.read(source, name), name, hunks), source.repo)
        return files.below(self.config.projects[project].subdirectory)

    def _ask_backends(self, cells: Sequence[Cell], ask: AskBackend) -> bool:
        """Each in one cell of its branch: of this Python, if there is one. Returns whether any gave an answer."""
        running = "{}.{}".format(*sys.version_info)
        before, asked = len(self._answers), set(self._answers)
        for cell in sorted(cells, key=lambda cell: cell.python != running):
            settled, key = self._settled[cell], self._sources_key(cell)
            # A torch that the run builds is not there to be imported yet, and an installed one gets no packages.
            if not settled.packages or settled.packages.from_source or settled.packages.installed:
                continue
            for project in (name for name in self._still_wanted(settled) if (key, name) not in asked):
                asked.add((key, project))
                files = self._files(project, settled.sources)
                if not must_be_asked(project, self.config.projects[project], files, settled.sources.patches[project]):
                    continue
                if answer := ask(self._assemble([cell]), cell, project):
                    self._answers[key, project] = answer
                    self._memo.forget(("sources", key))
        return len(self._answers) > before

    def _mention_older_versions(self, cells: Sequence[Cell]) -> None:
        """One line for each branch, as a whole matrix may have a hundred such cells."""
        notes: dict[str, list[str]] = defaultdict(list)
        for cell in cells:
            if (found := self._settled[cell].packages) and found.note:
                notes[cell.torch].append(f"{cell.name}: {found.note}")
        for first, *others in notes.values():
            more = f" `doctor --upstream` lists the branch's other such cells ({len(others)})." if others else ""
            logger.warning("%s%s", first, more)

    def _assemble(self, cells: Sequence[Cell]) -> Lock:
        all_sources, all_packages, entries = {}, {}, {}
        for cell in cells:
            settled = self._settled[cell]
            all_sources[self._sources_key(cell)] = settled.sources
            key = None
            if found := settled.packages:
                key = f"torch-{found.torch}-{fingerprint(found.model_dump())[:8]}"
                all_packages[key] = found
            entries[cell.name] = LockedCell(
                python=cell.python,
                torch=cell.torch,
                gfx=cell.gfx,
                sources=self._sources_key(cell),
                packages=key,
                problem=Problem.of(settled.error) if settled.error and not settled.sources.problem else None,
                problems={project: Problem.of(error) for project, error in settled.errors.items()},
                left_out=settled.left_out,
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

    def _toolchain(self, cell: Cell) -> Toolchain:
        return self.config.families[cell.gfx].toolchain

    def _sources_key(self, cell: Cell) -> str:
        toolchain = self._toolchain(cell)
        return cell.torch if toolchain.primary else f"{cell.torch}+{toolchain.name}"

    @property
    def _commits(self) -> Commits:
        return Commits(self.config, self.config.git_cache(self.workspace.cache), self.choice, self._memo)

    def _sources(self, cell: Cell) -> tuple[Sources, dict[str, ApexWheelsError]]:
        """With the errors of single projects. It fails only if that leaves nothing to build."""
        commits, toolchain, key = self._commits, self._toolchain(cell), self._sources_key(cell)
        if self._builds_torch and not toolchain.primary:
            raise UsageError(f"torch is built from source only for AMD GPUs, not for {cell.gfx}.")
        refuse_strays(self.workspace.home, self.config.series_in_use())
        found, patches, asked_for, errors = {}, {}, {}, {}
        for project in self.projects:
            recipe = self.config.projects[project]
            try:
                source = self._found.get((key, project)) or commits.of(project, cell.torch, toolchain)
                patches[project] = patches_for(self.workspace.home, project, recipe, cell.torch, source)
            except ApexWheelsError as error:
                if project_named(project).provides_torch:
                    raise
                errors[project] = error
                continue
            found[project] = self._found[key, project] = source
            if project_named(project).provides_torch:
                commits.built_torch = source
            if (answer := self._answers.get((key, project))) and answer.to_build:
                asked_for[project] = tuple(answer.to_build)
        if not found and len(errors) == 1:
            raise errors.popitem()[1]
        torch = commits.pytorch(cell.torch, needed=False)
        sources = Sources(projects={TORCH_PROJECT.name: torch, **found}, patches=patches, backend_requires=asked_for)
        sources = sources.changed(needs={name: self._siblings_of(name, sources) for name in found})
        origin = self._builds_torch and self.config.projects[TORCH_PROJECT.name].triton_origin
        if origin and (triton := find_triton_pin(lambda name: commits.read(torch, name))):
            pinned = Source(repo=origin, commit=triton.commit, chosen_by="pin")
            sources = sources.changed(projects={**sources.projects, TRITON: pinned}, triton_version=triton.version)
        return sources, errors
