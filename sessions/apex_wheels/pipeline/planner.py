"""From flags to a lock and its jobs, the same way for every task and session."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from apex_wheels.plan.addresses import NamedProjects, find_projects
from apex_wheels.plan.commits import SourceChoice
from apex_wheels.plan.config import Config, Table, anchored
from apex_wheels.plan.credentials import refuse_withheld
from apex_wheels.plan.job import Job
from apex_wheels.plan.matrix import Selection, buildable, split_commas, whole_number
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


@dataclass(frozen=True)
class Flags:
    """The flags that say what to build, as typed."""

    project: str = ""
    repo_hashtag: str = ""
    gitrepo_origin: str = ""
    torch_dir: str = ""
    require_related_commit: bool = False
    source_dir: str = ""
    installed: bool = False
    ops: tuple[str, ...] = ()
    skip_ops: tuple[str, ...] = ()
    jobs: str = ""

    @property
    def chooses_source(self) -> bool:
        """Or ops: whatever a lock would fix."""
        return replace(self, project="", jobs="", installed=False) != Flags()

    def __str__(self) -> str:
        words = []
        for name, value in asdict(self).items():
            if value:
                words.append(f"--{name.replace('_', '-')}")
                words += [] if value is True else [value if isinstance(value, str) else ",".join(value)]
        return shlex.join(words)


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
        """And choose the projects. The next lock asks every upstream again."""
        flags, home, wait = self._flags, self._home, self._wait
        plain = Setup.load(home=home)
        self.replayed = plain.replayed_lock()
        if self.replayed and flags.chooses_source:
            raise UsageError(
                "APEX_WHEELS_LOCK is set, and a lock fixes the sources and ops already.",
                "Unset it, or leave those flags out.",
            )
        is_named = flags.project and flags.project.strip().lower() != "all"
        named = find_projects(
            flags.project if is_named else _usual_projects(flags, plain.config, self.replayed),
            plain.config,
            plain.workspace,
            others=self.replayed.projects if self.replayed else (),
            ref=flags.repo_hashtag.strip(),
            from_index=self.replayed is None,
            more=self._siblings,
        )
        if self.replayed:
            _require_locked_versions(named, self.replayed)
        self.projects = named.names
        self.project = self.projects[0]  # the one that the flags for a source speak of
        choice = _source_choice(flags, self.project, plain.workspace.home)
        choice = replace(choice, by_address=named.by_address, unfound=named.errors)
        if choice.torch_folder and torch_builder(self.projects):
            raise UsageError(
                "--torch-dir only supplies pins for other projects, so torch cannot be built from it.",
                "To build that folder: --project torch --source-dir.",
            )
        settings = _as_settings(flags, choice)
        for name, recipe in named.recipes.items():
            settings["projects"][name] = recipe | settings["projects"].get(name, {})
        for name, locked in self.replayed.recipes.items() if self.replayed else ():
            if name not in plain.config.projects:
                settings["projects"][name] = dict(locked)
        if not wait:
            settings["environment"]["wait_seconds"] = 0
        self.setup = Setup.load(settings, home)
        if (flags.ops or flags.skip_ops) and not any(self.setup.config.projects[name].ops for name in self.projects):
            raise UsageError(f"{', '.join(self.projects)} has no ops to choose.", "Leave out --ops and --skip-ops.")
        self._resolver = Resolver(self.setup.config, self.setup.workspace, choice, self.projects)

    def cells(self, selection: Selection) -> list[Cell]:
        """An axis left open means the lock's cells if there is a lock, and otherwise what suits this machine."""
        if self.replayed is None:
            config = self.setup.config
            cells = for_this_machine(config, selection, bool(torch_builder(self.projects))).cells(config)
            return buildable(config, cells, *self.projects)
        locked = [entry.cell for entry in self.replayed.cells.values()]
        if cells := [cell for cell in locked if selection.matches(cell)]:
            return cells
        raise UsageError("The lock has none of the selected cells.", f"It has: {', '.join(c.name for c in locked)}.")

    def lock(self, cells: Sequence[Cell], *, with_packages: bool = True) -> Lock:
        """Covers the cells of earlier calls too, so the last lock of a run describes all of it."""
        self.setup.workspace.create()
        self._cells |= dict.fromkeys(cells)
        if self.replayed:
            lock = self.replayed.only(self._cells)
            self._say_what_is_replayed(lock, cells)
            return lock
        while with_packages and (missing := set(self._resolver.missing_siblings(cells)) - set(self._siblings)):
            logger.info("Also building %s, which the others need", ", ".join(sorted(missing)))
            self._siblings += sorted(missing)
            self.read_settings()
        return self._resolver.lock(list(self._cells), with_packages=with_packages, ask=self._ask_backend)

    def _ask_backend(self, lock: Lock, cell: Cell, project: str) -> BackendAnswer | None:
        from apex_wheels.pipeline.ask import ask_backend  # slow to import, and few projects need it

        return ask_backend(self._job(lock, cell, project))

    def _say_what_is_replayed(self, lock: Lock, cells: Sequence[Cell]) -> None:
        logger.info("Replaying the lock of %s UTC, with its sources, patches and recipes:", f"{lock.created:%F %R}")
        for cell in {lock.entry(cell).sources: cell for cell in cells}.values():
            for name in self.projects:
                if source := name in lock.projects and lock.sources_of(cell).projects.get(name):
                    job = self._job(lock, cell, name)
                    revision = source.version or (source.commit or "a folder")[:12]
                    patches = f"{len(job.patches)} patches{_unlike_todays_patches(job)}"
                    logger.info("  %s for %s: %s, %s", name, cell.torch, revision, patches)

    def start(self, lock: Lock, cells: Sequence[Cell]) -> list[Job]:
        """The jobs of a build, which is now on record as the last one."""
        workspace = self.setup.workspace
        if self.replayed is None:
            lock.write(workspace.last_lock)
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
        for job in jobs if self.replayed else ():
            _refuse_withheld_inputs(job)
        if omissions and not jobs:
            raise UsageError("\n".join(omissions), "That leaves nothing to build. Choose other cells, as with --torch.")
        for omission in omissions:
            logger.info("%s", omission)
        return jobs

    def _job(self, lock: Lock, cell: Cell, project: str) -> Job:
        return Job(lock, cell, project_named(project), self.setup.workspace, self.setup.config)


def _refuse_withheld_inputs(job: Job) -> None:
    """Only what a build reads. The recipe's origins have had their say, and a test looks at `smoke` itself."""
    recipe = {key: value for key, value in job.recipe if key != "smoke" and not key.endswith("origin")}
    source = job.lock.sources_of(job.cell).projects.get(job.project.name)
    packages = job.lock.packages.get(job.lock.entry(job.cell).packages or "")
    without_links = packages and packages.changed(links={})
    refuse_withheld(recipe=recipe, build=job.lock.build, source=source, packages=without_links)


def _unlike_todays_patches(job: Job) -> str:
    """The end of a sentence. A runner that has the lock alone needs no patches of its own."""
    try:
        today = read_patches(
            job.workspace.home, job.project.name, job.config.projects[job.project.name], job.cell.torch
        )
    except UsageError:
        return ""
    locked = {patch.sha256 for patch in job.patches}
    newer = [f"{patch.series}/{patch.name}" for patch in today if patch.sha256 not in locked]
    return f"; without today's {', '.join(newer)}. To apply that, lock again" if newer else ""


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
        if name in lock.recipes and (version := recipe.get("version")):
            sources = (each.projects[name] for each in lock.sources.values() if name in each.projects)
            locked = {lock.recipes[name].version, *(source.version for source in sources)}
            if Version(version) not in {Version(each) for each in locked if each}:
                raise UsageError(f"The lock is not for {name} {version}.", "Unset APEX_WHEELS_LOCK to build that.")


def _source_choice(flags: Flags, project: str, home: Path) -> SourceChoice:
    def folder(text: str, flag: str) -> Path | None:
        path = typed_path(text, home).resolve()
        if text and not (path.is_dir() or (flag == "--source-dir" and path.is_file() and is_sdist(path.name))):
            raise UsageError(f"{flag} {text}: there is no such folder.")
        return path if text else None

    if flags.source_dir and (flags.repo_hashtag or flags.gitrepo_origin):
        raise UsageError(
            "--source-dir builds a folder as it is, so no other source can be chosen.",
            "Leave out --repo-hashtag and --gitrepo-origin.",
        )
    return SourceChoice(
        project=project,
        ref=flags.repo_hashtag.strip() or None,
        origin=anchored(flags.gitrepo_origin, home) or None,
        folder=folder(flags.source_dir, "--source-dir"),
        torch_folder=folder(flags.torch_dir, "--torch-dir"),
        require_pin=flags.require_related_commit,
    )


def _as_settings(flags: Flags, choice: SourceChoice) -> Table:
    sections: dict[str, dict[str, Any]] = {
        "environment": {"installed": flags.installed},
        "build": {"ops": split_commas(flags.ops), "skip_ops": split_commas(flags.skip_ops)},
        "projects": {choice.project: {"origin": choice.origin} if choice.origin else None},
    }
    settings = {name: {key: value for key, value in section.items() if value} for name, section in sections.items()}
    return settings | ({"compiler": {"jobs": whole_number(flags.jobs, "--jobs")}} if flags.jobs else {})
