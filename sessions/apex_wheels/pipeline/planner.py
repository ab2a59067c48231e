"""From flags to a lock and its jobs, the same way for every task and session."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.plan.addresses import NamedProjects, find_projects
from apex_wheels.plan.commits import SourceChoice
from apex_wheels.plan.config import Config, Table, anchored
from apex_wheels.plan.credentials import refuse_withheld
from apex_wheels.plan.job import Job
from apex_wheels.plan.matrix import buildable, split_commas, whole_number
from apex_wheels.plan.project_needs import BackendAnswer
from apex_wheels.plan.resolve import Resolver
from apex_wheels.plan.sdist import is_sdist
from apex_wheels.plan.series import read_patches
from apex_wheels.plan.setup import Setup
from apex_wheels.plan.this_machine import for_this_machine
from apex_wheels.projects import DEFAULT_PROJECT, project_named, torch_builder
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock
from apex_wheels.system.errors import UsageError
from apex_wheels.system.model import Stored
from apex_wheels.system.workspace import typed_path

logger = logging.getLogger(__name__)


class LastBuild(Stored):
    """What `invoke shell` goes on with, so that it never swaps a wheel of one's own for upstream's."""

    flags: Flags
    home: Path
    projects: tuple[str, ...]


class Planner:
    """Keep one for a whole run: it asks each upstream once."""

    def __init__(self, flags: Flags, home: Path | None = None, *, wait: bool = True) -> None:
        self._flags, self._home, self._wait = flags, home, wait
        self._cells: dict[Cell, None] = {}
        self._siblings: list[str] = []  # taken in because the named projects need them
        self.read_settings()

    def read_settings(self) -> None:
        """Load the settings and choose the projects. The next lock asks every upstream again."""
        flags = self._flags
        without_flags = Setup.load(home=self._home)
        self.replayed = without_flags.replayed_lock()
        if self.replayed and flags.chooses_source:
            raise UsageError(
                "APEX_WHEELS_LOCK is set, and a lock fixes the sources and ops already.",
                "Unset it, or leave those flags out.",
            )
        named = self._find_projects(without_flags)
        self.projects = named.names
        self.project = self.projects[0]  # The flags that choose a source apply to this one.
        choice = _source_choice(flags, named, without_flags.workspace.home)

        settings = _as_settings(flags, wait=self._wait)
        settings["projects"] = _recipes_of_this_run(named, choice, self.replayed, without_flags.config)
        self.setup = Setup.load(settings, self._home)
        has_ops = any(self.setup.config.projects[name].ops for name in self.projects)
        if (flags.ops or flags.skip_ops) and not has_ops:
            raise UsageError(f"{', '.join(self.projects)} has no ops to choose.", "Leave out --ops and --skip-ops.")
        self._resolver = Resolver(self.setup.config, self.setup.workspace, choice, self.projects)

    def _find_projects(self, setup: Setup) -> NamedProjects:
        flags = self._flags
        is_named = flags.project and flags.project.strip().lower() != "all"
        named = find_projects(
            flags.project if is_named else _usual_projects(flags, setup.config, self.replayed),
            setup.config,
            setup.workspace,
            others=self.replayed.projects if self.replayed else (),
            ref=flags.repo_hashtag.strip(),
            from_index=self.replayed is None,
            more=self._siblings,
        )
        if self.replayed:
            _require_locked_versions(named, self.replayed)
        return named

    def cells(self, cell_flags: CellFlags) -> list[Cell]:
        """An axis left open means the lock's cells if there is a lock, and otherwise what suits this machine."""
        config = self.setup.config
        selection = cell_flags.parse(config)
        if self.replayed is None:
            selection = for_this_machine(config, selection, bool(torch_builder(self.projects)))
            return buildable(config, selection.cells(config), *self.projects)
        locked = [entry.cell for entry in self.replayed.cells.values()]
        if cells := [cell for cell in locked if selection.matches(cell)]:
            return cells
        raise UsageError("The lock has none of the selected cells.", f"It has: {', '.join(c.name for c in locked)}.")

    def whole_matrix(self, cell_flags: CellFlags) -> list[Cell]:
        """Like `cells`, but an axis left open is not narrowed to what suits this machine."""
        if self.replayed:
            return self.cells(cell_flags)
        config = self.setup.config
        return buildable(config, cell_flags.parse(config).cells(config), *self.projects)

    def lock(self, cells: Sequence[Cell], *, with_packages: bool = True) -> Lock:
        """Covers the cells of earlier calls too, so the last lock of a run describes all of it."""
        self.setup.workspace.create()
        self._cells |= dict.fromkeys(cells)
        if self.replayed:
            lock = self.replayed.only(self._cells)
            self._say_what_is_replayed(lock, cells)
            return lock
        if not with_packages:
            return self._resolver.lock(list(self._cells), with_packages=False)
        self._add_missing_siblings(cells)
        while True:  # A build backend that is asked for the lock may name more siblings.
            lock = self._resolver.lock(list(self._cells), ask=self._ask_backend)
            if not self._add_missing_siblings(cells):
                return lock

    def _add_missing_siblings(self, cells: Sequence[Cell]) -> bool:
        """Returns whether there were any."""
        known = len(self._siblings)
        while missing := set(self._resolver.missing_siblings(cells)) - set(self._siblings):
            logger.info("Also building %s, which the others need", ", ".join(sorted(missing)))
            self._siblings += sorted(missing)
            self.read_settings()
        return len(self._siblings) > known

    def _ask_backend(self, lock: Lock, cell: Cell, project: str) -> BackendAnswer | None:
        from apex_wheels.pipeline.ask import ask_backend  # slow to import, and few projects need it

        return ask_backend(self._job(lock, cell, project))

    def _say_what_is_replayed(self, lock: Lock, cells: Sequence[Cell]) -> None:
        logger.info("Replaying the lock of %s UTC, with its sources, patches and recipes:", f"{lock.created:%F %R}")
        one_for_each_source = {lock.entry(cell).sources: cell for cell in cells}
        for cell in one_for_each_source.values():
            for name in self.projects:
                source = lock.sources_of(cell).projects.get(name)
                if source is None or name not in lock.projects:
                    continue
                job = self._job(lock, cell, name)
                revision = source.version or (source.commit or "a folder")[:12]
                patches = f"{len(job.patches)} patches"
                if newer := _patches_newer_than_lock(job):
                    patches += f"; without today's {', '.join(newer)}. To apply that, lock again"
                logger.info("  %s for %s: %s, %s", name, cell.torch, revision, patches)

    def start(self, lock: Lock, cells: Sequence[Cell]) -> list[Job]:
        """Record this build as the last one, and return its jobs."""
        workspace = self.setup.workspace
        if self.replayed is None:
            lock.replace_file(workspace.last_lock)
            flags = replace(self._flags, jobs="")
            LastBuild(flags=flags, home=workspace.home, projects=self.projects).write(workspace.last_build)
        workspace.unbuilt_mark.unlink(missing_ok=True)
        return self.jobs(lock, cells)

    def jobs(self, lock: Lock, cells: Sequence[Cell]) -> list[Job]:
        if absent := [name for name in self.projects if name not in lock.projects]:
            raise UsageError(f"The lock is for {', '.join(lock.projects)}, not for {', '.join(absent)}.")
        jobs, omissions = [], []
        for cell in cells:
            jobs += [self._job(lock, cell, name) for name in lock.projects_of(cell) if name in self.projects]
            reasons = {name: lock.left_out(cell, name) for name in self.projects}
            omissions += [f"{name} is left out of {cell.name}: {reason}." for name, reason in reasons.items() if reason]
        if self.replayed:
            for job in jobs:
                _refuse_withheld_inputs(job)
        if omissions and not jobs:
            raise UsageError("\n".join(omissions), "That leaves nothing to build. Choose other cells, as with --torch.")
        for omission in omissions:
            logger.info("%s", omission)
        return jobs

    def _job(self, lock: Lock, cell: Cell, project: str) -> Job:
        return Job(lock, cell, project_named(project), self.setup.workspace, self.setup.config)


def _refuse_withheld_inputs(job: Job) -> None:
    """Check only what a build reads. The lock has resolved the origins, and a test checks `smoke` itself."""
    recipe = {key: value for key, value in job.recipe if key != "smoke" and not key.endswith("origin")}
    source = job.lock.sources_of(job.cell).projects.get(job.project.name)
    packages = job.lock.packages_if_locked(job.cell)
    without_links = packages and packages.changed(links={})
    refuse_withheld(recipe=recipe, build=job.lock.build, source=source, packages=without_links)


def _patches_newer_than_lock(job: Job) -> list[str]:
    name = job.project.name
    try:
        today = read_patches(job.workspace.home, name, job.config.projects[name], job.cell.torch)
    except UsageError:  # A runner that has only the lock needs no patches of its own.
        return []
    locked = {patch.sha256 for patch in job.patches}
    return [f"{patch.series}/{patch.name}" for patch in today if patch.sha256 not in locked]


def _usual_projects(flags: Flags, config: Config, replayed: Lock | None) -> Sequence[str]:
    """What a command means when it has no --project."""
    if replayed:
        return replayed.projects
    projects = config.matrix.projects or (DEFAULT_PROJECT.name,)
    if len(projects) > 1 and (flags.repo_hashtag or flags.gitrepo_origin or flags.source_dir):
        raise UsageError("The settings list several projects, and a source is for one.", "Name it with --project.")
    return projects


def _require_locked_versions(named: NamedProjects, lock: Lock) -> None:
    for name, recipe in named.recipes.items():
        version = recipe.get("version")
        if not version or name not in lock.recipes:
            continue
        sources = (each.projects[name] for each in lock.sources.values() if name in each.projects)
        locked = {lock.recipes[name].version, *(source.version for source in sources)}
        if Version(version) not in {Version(each) for each in locked if each}:
            raise UsageError(f"The lock is not for {name} {version}.", "Unset APEX_WHEELS_LOCK to build that.")


def _source_choice(flags: Flags, named: NamedProjects, home: Path) -> SourceChoice:
    if flags.source_dir and (flags.repo_hashtag or flags.gitrepo_origin):
        raise UsageError(
            "--source-dir builds a folder as it is, so no other source can be chosen.",
            "Leave out --repo-hashtag and --gitrepo-origin.",
        )
    folder = _existing_folder("--source-dir", flags.source_dir, home, or_sdist=True)
    torch_folder = _existing_folder("--torch-dir", flags.torch_dir, home)
    if torch_folder and torch_builder(named.names):
        raise UsageError(
            "--torch-dir only supplies pins for other projects, so torch cannot be built from it.",
            "To build that folder: --project torch --source-dir.",
        )
    return SourceChoice(
        project=named.names[0],
        ref=flags.repo_hashtag.strip() or None,
        origin=anchored(flags.gitrepo_origin, home) or None,
        folder=folder,
        torch_folder=torch_folder,
        require_pin=flags.require_related_commit,
        by_address=named.by_address,
        unfound=named.errors,
    )


def _existing_folder(flag: str, text: str, home: Path, *, or_sdist: bool = False) -> Path | None:
    if not text:
        return None
    path = typed_path(text, home).resolve()
    if path.is_dir() or (or_sdist and path.is_file() and is_sdist(path.name)):
        return path
    raise UsageError(f"{flag} {text}: there is no such folder.")


def _as_settings(flags: Flags, *, wait: bool) -> Table:
    """A flag that was not given must not override the settings files, so it is left out."""
    settings: Table = {"environment": {}, "build": {}}
    if flags.installed:
        settings["environment"]["installed"] = True
    if not wait:
        settings["environment"]["wait_seconds"] = 0
    if ops := split_commas(flags.ops):
        settings["build"]["ops"] = ops
    if skip_ops := split_commas(flags.skip_ops):
        settings["build"]["skip_ops"] = skip_ops
    if flags.jobs:
        settings["compiler"] = {"jobs": whole_number(flags.jobs, "--jobs")}
    return settings


def _recipes_of_this_run(named: NamedProjects, choice: SourceChoice, replayed: Lock | None, config: Config) -> Table:
    """What the flags and a replayed lock add to the recipes in the settings."""
    recipes: Table = dict(named.recipes)
    if choice.origin:
        recipes[choice.project] = recipes.get(choice.project, {}) | {"origin": choice.origin}
    if replayed:
        recipes |= {name: dict(recipe) for name, recipe in replayed.recipes.items() if name not in config.projects}
    return recipes
