"""Following the folders that a lock was made from: each save gives a new lock, in which nothing else has moved.

Only other settings make the whole lock anew.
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
from apex_wheels.records.lock import Lock, Problem, Source
from apex_wheels.system import dead_hosts
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.system.file_events import stirrings
from apex_wheels.system.git import try_git
from apex_wheels.system.workspace import Workspace

logger = logging.getLogger(__name__)
_LOGS = ("*.log", "nohup.out")  # as in `| tee build.log`, where each build would start the next
_RECIPE_SOURCES = ("setup.py", "setup.cfg", "pyproject.toml")  # a project without a recipe gets one from these
_SETTLE_SECONDS = 0.3

Snapshots = Mapping[str, Source]  # by project
# A new lock and its settings, if the settings are no longer these.
Replan = Callable[[Config], tuple[Lock, Config] | None]


def folders_in(lock: Lock) -> Snapshots:
    return {name: source for each in lock.sources.values() for name, source in each.projects.items() if source.tree}


class Watch:
    def __init__(self, lock: Lock, config: Config, workspace: Workspace, replan: Replan) -> None:
        self._workspace, self._replan = workspace, replan
        self._settings_read: object = None
        self._follow(lock, config)

    def _follow(self, lock: Lock, config: Config) -> None:
        workspace = self._workspace
        self._lock, self._config, self._cache = lock, config, config.git_cache(workspace.cache)
        self._folders = {name: Path(source.repo) for name, source in folders_in(lock).items()}
        if workspace.root in self._folders.values():
            raise UsageError(
                f"{workspace.root} is the work folder too, so each build would start the next.",
                "Set APEX_WHEELS_WORKDIR to another folder.",
            )
        ours = (workspace.root, workspace.cache, *(Path(f"/proc/self/fd/{stream}").resolve() for stream in (1, 2)))
        # A prepared tree lies in the work folder, and is watched all the same.
        self._ours = [path for path in ours if any(folder in path.parents for folder in self._folders.values())]

    def locks(self) -> Iterator[Lock]:
        """The first lock, and then one for each change, without end."""
        lock = self._lock
        while True:
            yield lock
            saved = self._next_save(folders_in(lock))
            dead_hosts.forget()
            lock = self._with(saved)

    def _with(self, saved: Snapshots) -> Lock:
        """The lock with these snapshots, and with the patches as they are now."""
        sources = dict(self._lock.sources)
        for key, branch in {entry.sources: entry.torch for entry in self._lock.cells.values()}.items():
            if sources[key].problem:
                continue
            projects = sources[key].projects | {name: saved[name] for name in saved if name in sources[key].projects}
            sources[key] = sources[key].changed(projects=projects)
            try:
                refuse_strays(self._workspace.home, self._config.series_in_use())
                patches = {
                    name: patches_for(self._workspace.home, name, self._lock.recipes[name], branch, projects[name])
                    for name in sources[key].patches
                }
                sources[key] = sources[key].changed(patches=patches)
            except ApexWheelsError as error:
                sources[key] = sources[key].changed(problem=Problem.of(error))
        return self._lock.changed(sources=sources)

    def _next_save(self, built: Snapshots) -> Snapshots:
        """Events only say when to look. Contents decide, so the first look finds what was saved during the build."""
        said, folders = "", list(self._folders.values())
        waiting = f"Watching {', '.join(map(str, folders))}. Ctrl-C ends the watch."
        with contextlib.closing(stirrings(folders, self._matters, self._settings)) as events:
            while True:
                next(events)
                try:
                    now = self._look()
                    changed = [path for name in now for path in self._changes(built[name], now[name])]
                    if self._take_new_settings(changed):
                        return folders_in(self._lock)
                except (ApexWheelsError, OSError) as error:
                    if said != (said := str(error)):
                        logger.warning("%s\nThe watch goes on.", error)
                    continue
                if changed:
                    more = f" and {len(changed) - 3} more" if changed[3:] else ""
                    logger.info("\nChanged: %s%s", ", ".join(changed[:3]), more)
                    return now
                if said != (said := waiting):
                    logger.info("%s", waiting)

    def _take_new_settings(self, changed: list[str]) -> bool:
        """Whether there were any. While they are wrong this raises, so nothing is built with the old ones."""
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

    def _look(self) -> Snapshots:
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
        first, now = folders_in(self._lock)[name], snapshot(self._folders[name], self._cache, self._lock.recipes[name])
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
        return not (
            any(map(path.is_relative_to, [*self._ours, *(folder / ".git" for folder in self._folders.values())]))
            or any(fnmatch.fnmatchcase(path.name, pattern) for pattern in (*EDITOR_FILES, *_LOGS))
        )
