"""Following the folders that a lock was made from: each save gives a new lock, in which nothing else has moved.

The whole lock is made again only when the settings change.
"""

import contextlib
import fnmatch
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from apex_wheels.plan.config import Config, settings_files
from apex_wheels.plan.editor_files import EDITOR_FILES
from apex_wheels.plan.folder import snapshot
from apex_wheels.plan.series import patches_for, refuse_strays
from apex_wheels.records.lock import Lock, Problem, Source, Sources
from apex_wheels.system import dead_hosts
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.system.file_events import folder_events
from apex_wheels.system.findings import first_of
from apex_wheels.system.git import try_git
from apex_wheels.system.workspace import Workspace

logger = logging.getLogger(__name__)
_LOGS = ("*.log", "nohup.out")  # as in `| tee build.log`, where each build would start the next
_RECIPE_SOURCES = ("setup.py", "setup.cfg", "pyproject.toml")  # a project without a recipe gets one from these
_SETTLE_SECONDS = 0.3
_PATHS_SHOWN = 3

Snapshots = Mapping[str, Source]  # by project
# Takes the settings in use. If they have changed, it returns a new lock and the new settings.
Replan = Callable[[Config], tuple[Lock, Config] | None]


def folders_in(lock: Lock) -> Snapshots:
    folders: dict[str, Source] = {}
    for sources in lock.sources.values():
        folders |= {name: source for name, source in sources.projects.items() if source.tree}
    return folders


class Watch:
    def __init__(self, lock: Lock, config: Config, workspace: Workspace, replan: Replan) -> None:
        self._workspace, self._replan = workspace, replan
        self._settings_read: object = None
        self._follow(lock, config)

    def _follow(self, lock: Lock, config: Config) -> None:
        workspace = self._workspace
        self._lock, self._config = lock, config
        self._cache = config.git_cache(workspace.cache)
        self._folders = {name: Path(source.repo) for name, source in folders_in(lock).items()}
        if workspace.root in self._folders.values():
            raise UsageError(
                f"{workspace.root} is the work folder too, so each build would start the next.",
                "Set APEX_WHEELS_WORKDIR to another folder.",
            )
        streams = [Path(f"/proc/self/fd/{number}").resolve() for number in (1, 2)]
        outputs = [workspace.root, workspace.cache, *streams]
        # A prepared tree lies in the work folder, and is watched all the same.
        watched = set(self._folders.values())
        self._own_outputs = [path for path in outputs if not watched.isdisjoint(path.parents)]

    def locks(self) -> Iterator[Lock]:
        """The first lock, and then one for each change, without end."""
        lock = self._lock
        while True:
            yield lock
            saved = self._next_save(folders_in(lock))
            dead_hosts.forget()
            lock = self._relocked(saved)

    def _relocked(self, saved: Snapshots) -> Lock:
        """The lock with these snapshots, and with the patches as they are now."""
        sources = dict(self._lock.sources)
        branches = {entry.sources: entry.torch for entry in self._lock.cells.values()}
        for key, branch in branches.items():
            if not sources[key].problem:
                sources[key] = self._updated(sources[key], branch, saved)
        return self._lock.changed(sources=sources)

    def _updated(self, sources: Sources, branch: str, saved: Snapshots) -> Sources:
        home, recipes = self._workspace.home, self._lock.recipes
        projects = {name: saved.get(name, source) for name, source in sources.projects.items()}
        try:
            refuse_strays(home, self._config.series_in_use())
            patches = {name: patches_for(home, name, recipes[name], branch, projects[name]) for name in sources.patches}
        except ApexWheelsError as error:
            return sources.changed(projects=projects, problem=Problem.of(error))
        return sources.changed(projects=projects, patches=patches)

    def _next_save(self, built: Snapshots) -> Snapshots:
        """Events only say when to look. Contents decide, so the first look finds what was saved during the build."""
        folders = list(self._folders.values())
        waiting = f"Watching {', '.join(map(str, folders))}. Ctrl-C ends the watch."
        last_message = ""
        with contextlib.closing(folder_events(folders, self._matters, self._settings)) as events:
            while True:
                next(events)
                try:
                    now = self._snapshots_with_retry()
                    changed = [path for name in now for path in self._changes(built[name], now[name])]
                    if self._take_new_settings(changed):
                        return folders_in(self._lock)
                except (ApexWheelsError, OSError) as error:
                    level, message = logging.WARNING, f"{error}\nThe watch goes on."
                else:
                    if changed:
                        logger.info("\nChanged: %s", first_of(changed, _PATHS_SHOWN))
                        return now
                    level, message = logging.INFO, waiting
                if message != last_message:
                    logger.log(level, "%s", message)
                last_message = message

    def _take_new_settings(self, changed: list[str]) -> bool:
        """Return whether the settings changed. While they are wrong this raises, so that nothing is built."""
        settings = self._settings()
        if settings == self._settings_read and not any(Path(path).name in _RECIPE_SOURCES for path in changed):
            return False
        self._settings_read = None
        if planned := self._replan(self._config):
            self._follow(*planned)
        self._settings_read = settings
        return bool(planned)

    def _settings(self) -> list[bytes]:
        with contextlib.suppress(OSError):
            return [path.read_bytes() for path in settings_files(self._workspace.home)]
        return []

    def _snapshots_with_retry(self) -> Snapshots:
        with contextlib.suppress(ApexWheelsError, OSError):  # git fails on a file that is renamed as it reads
            return self._snapshots()
        time.sleep(_SETTLE_SECONDS)
        return self._snapshots()

    def _snapshots(self) -> Snapshots:
        if gone := [folder for folder in self._folders.values() if not folder.is_dir()]:
            raise UsageError(f"{gone[0]} is gone.")
        os.chdir(self._workspace.home)  # it may have been replaced, and git cannot start in a deleted folder
        return {name: self._snapshot(name) for name in self._folders}

    def _snapshot(self, name: str) -> Source:
        first = folders_in(self._lock)[name]
        now = snapshot(self._folders[name], self._cache, self._lock.recipes[name])
        return now.changed(tag=first.tag, tag_commit=first.tag_commit)

    def _changes(self, old: Source, new: Source) -> list[str]:
        if old.tree == new.tree:
            return []
        repository = self._cache.whole(new.repo).path
        listed = try_git(repository, "diff-tree", "-r", "-z", "--name-only", str(old.tree), str(new.tree))
        if not listed.ok:  # the cache was emptied
            return [new.repo]
        return [name for name in listed.stdout.split("\0") if name and self._matters(Path(new.repo, name))]

    def _matters(self, path: Path) -> bool:
        ignored_folders = [*self._own_outputs, *(folder / ".git" for folder in self._folders.values())]
        if any(map(path.is_relative_to, ignored_folders)):
            return False
        return not any(fnmatch.fnmatchcase(path.name, pattern) for pattern in (*EDITOR_FILES, *_LOGS))
