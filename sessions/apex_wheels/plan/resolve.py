"""From settings and upstreams to a lock."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name

from apex_wheels.plan.commits import Commits, SourceChoice, this_tool
from apex_wheels.plan.config import Config
from apex_wheels.plan.runtime_requirements import runtime_requirements
from apex_wheels.plan.series import read_patches
from apex_wheels.plan.torch_sources import BeingPublished, LockRequest, lock_packages
from apex_wheels.projects import TORCH_PROJECT, project_named, torch_builder
from apex_wheels.projects.pytorch.triton import TRITON, find_triton_pin
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock, LockedCell, Packages, Patch, Problem, Source, Sources
from apex_wheels.records.recipe import build_order
from apex_wheels.records.tree_state import TreeState
from apex_wheels.system import dead_hosts
from apex_wheels.system.errors import ApexWheelsError, NotReady, UpstreamError, UsageError
from apex_wheels.system.memo import Memo
from apex_wheels.system.model import read_toml
from apex_wheels.system.workspace import Workspace, fingerprint
from apex_wheels.toolchains import Toolchain

logger = logging.getLogger(__name__)
_POLL_SECONDS = 30
_HOST_COMPILER = Path(__file__).with_name("host_compiler.toml")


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
        self._settled: dict[Cell, tuple[Sources, Packages | None, Problem | None]] = {}

    def lock(self, cells: Sequence[Cell], *, with_packages: bool = True) -> Lock:
        """A cell whose upstream is broken is marked so, and the others go on."""
        patience = self.config.environment.wait_seconds
        deadline, new = time.monotonic() + patience, [cell for cell in cells if cell not in self._settled]
        waiting = self._settle(new, with_packages, may_wait=patience > 0)
        while waiting:
            left = max(deadline - time.monotonic(), 0)
            reason = next(iter(waiting.values())).cause
            logger.info("%d cells wait for their upstream, for up to %.0f s more. %s", len(waiting), left, reason)
            time.sleep(min(left, _POLL_SECONDS, patience / 4))
            self._memo = Memo()
            dead_hosts.forget()
            waiting = self._settle(list(waiting), with_packages, may_wait=time.monotonic() < deadline)
        self._mention_older_versions(new)
        return self._assemble(cells)

    def _settle(self, cells: Sequence[Cell], with_packages: bool, may_wait: bool) -> dict[Cell, ApexWheelsError]:
        """Resolve these cells; return the ones that waiting may help, each with its trouble."""
        waiting = {}
        for cell in cells:
            earlier = self._settled.get(cell)
            sources = earlier[0] if earlier and not earlier[0].problem else None
            try:
                sources = sources or self._sources(cell)
                found = self._packages(cell, sources, may_wait) if with_packages else None
                self._settled[cell] = sources, found, None
            except ApexWheelsError as error:
                problem = Problem.of(error)
                self._settled[cell] = (sources, None, problem) if sources else (Sources(problem=problem), None, None)
                # An upstream that answers, and lacks something that is not on its way, will still lack it later.
                unreachable = isinstance(error, UpstreamError) and not isinstance(error, NotReady)
                if may_wait and (unreachable or isinstance(error, BeingPublished)):
                    waiting[cell] = error
        return waiting

    def _mention_older_versions(self, cells: Sequence[Cell]) -> None:
        """One line for each branch, as a whole matrix may have a hundred such cells."""
        notes: dict[str, list[str]] = defaultdict(list)
        for cell in cells:
            if (found := self._settled[cell][1]) and found.note:
                notes[cell.torch].append(f"{cell.name}: {found.note}")
        for first, *others in notes.values():
            more = f" `doctor --upstream` lists the branch's other such cells ({len(others)})." if others else ""
            logger.warning("%s%s", first, more)

    def _assemble(self, cells: Sequence[Cell]) -> Lock:
        all_sources, all_packages, entries = {}, {}, {}
        for cell in cells:
            sources, found, problem = self._settled[cell]
            toolchain = self._toolchain(cell)
            sources_key = cell.torch if toolchain.primary else f"{cell.torch}+{toolchain.name}"
            all_sources[sources_key] = sources
            key = None
            if found:
                key = f"torch-{found.torch}-{fingerprint(found.model_dump())[:8]}"
                all_packages[key] = found
            entries[cell.name] = LockedCell(
                python=cell.python,
                torch=cell.torch,
                gfx=cell.gfx,
                sources=sources_key,
                packages=key,
                problem=problem,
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

    def _sources(self, cell: Cell) -> Sources:
        return self._memo(("sources", cell.torch, self._toolchain(cell)), lambda: self._find_sources(cell))

    @property
    def _commits(self) -> Commits:
        return Commits(self.config, self.config.git_cache(self.workspace.cache), self.choice, self._memo)

    def _find_sources(self, cell: Cell) -> Sources:
        commits, toolchain = self._commits, self._toolchain(cell)
        if self._builds_torch:
            if not toolchain.primary:
                raise UsageError(f"torch is built from source only for AMD GPUs, not for {cell.gfx}.")
            commits.built_torch = commits.of(TORCH_PROJECT.name, cell.torch, toolchain)
        found = {project: commits.of(project, cell.torch, toolchain) for project in self.projects}
        patches = {project: self._patches(project, cell.torch, found[project]) for project in self.projects}
        torch = commits.pytorch(cell.torch, needed=False)
        sources = Sources(projects={TORCH_PROJECT.name: torch, **found}, patches=patches)
        origin = self._builds_torch and self.config.projects[TORCH_PROJECT.name].triton_origin
        if origin and (triton := find_triton_pin(lambda name: commits.read(torch, name))):
            pinned = Source(repo=origin, commit=triton.commit, chosen_by="pin")
            return sources.changed(projects={**sources.projects, TRITON: pinned}, triton_version=triton.version)
        return sources

    def _patches(self, project: str, branch: str, source: Source) -> tuple[Patch, ...]:
        state = TreeState.of(Path(source.repo)) if source.chosen_by == "folder" else None
        patches = read_patches(self.workspace.home, project, self.config.projects[project], branch)
        if state is None or state.patches is None:
            return patches
        held = {patch.sha256 for patch in state.patches}  # a prepared tree has them as commits already
        if newer := [f"{patch.series}/{patch.name}" for patch in patches if patch.sha256 not in held]:
            logger.warning(
                "%s was prepared without today's %s, so this build does not apply that", source.repo, ", ".join(newer)
            )
        return ()

    def _packages(self, cell: Cell, sources: Sources, may_wait: bool) -> Packages:
        def needs() -> list[str]:
            return self._memo(("needs", cell.torch, self._toolchain(cell)), lambda: self._needs(sources))

        cache, triton = self.workspace.cache, sources.triton
        return lock_packages(
            LockRequest(self.config, cache, self._memo, cell, may_wait, needs, self._builds_torch, triton)
        )

    def _needs(self, sources: Sources) -> list[str]:
        """Locked together, though each is installed only for its own project's build or test."""
        built = {canonicalize_name(self.config.projects[name].distribution) for name in self.projects}
        lines: list[str] = []
        for name in self.projects:
            recipe, read = self.config.projects[name], partial(self._commits.read, sources.projects[name])
            to_run = runtime_requirements(read, project_named(name).requirements_file)
            lines += [*recipe.requires, *recipe.smoke.requirements]
            lines += [str(each) for each in to_run if canonicalize_name(each.name) not in built]
        return list(dict.fromkeys(lines))
