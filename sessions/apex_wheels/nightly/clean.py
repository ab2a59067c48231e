"""Freeing the disk of what can be made again. Edits, unpublished wheels and what a run is using are spared."""

import contextlib
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.records.manifest import MANIFEST_NAME, Manifest
from apex_wheels.records.receipt import publications
from apex_wheels.records.settings import Cache
from apex_wheels.records.tree_state import TreeState
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.source.checkout import BRANCH, UPSTREAM
from apex_wheels.source.prepared import edits_in
from apex_wheels.system.environments import if_unused, last_use, remove_if_unused, stop_using_environments
from apex_wheels.system.errors import ApexWheelsError
from apex_wheels.system.git import git
from apex_wheels.system.workspace import Workspace, if_free, is_held, scratch_elsewhere

logger = logging.getLogger(__name__)

_IN_USE = "a run is using it"
_FINGERPRINT = re.compile(r"[0-9a-f]{16}(\.partial)?")
_ENVIRONMENT_CACHES = ("envs", "sdks", "compilers", "headers", "shells", "precompiled")
_KEYED_CACHES = (*_ENVIRONMENT_CACHES, "git")
_WHOLE_CACHES = ("ccache", "sccache", "digests", "hipified", "pins")  # Only earlier releases wrote the last two.


@dataclass(frozen=True)
class Item:
    path: Path
    size: int
    spared: str | None  # why it is kept, if it is


def trim_cache(workspace: Workspace, settings: Cache) -> None:
    """Call this after a build or a test. Each night brings a new torch and SDK, which would fill any disk."""
    for item in Cleaner(workspace, dry=False).stale_environments(settings):
        logger.info("Removed %s (%.1f GB) from the cache, as the [cache] settings ask", item.path, item.size / 1e9)
    stop_using_environments()


class Cleaner:
    """Each folder is judged and removed under the lock that a run would take for it."""

    def __init__(self, workspace: Workspace, *, dry: bool) -> None:
        self._workspace = workspace
        self._dry = dry
        self._counted: set[tuple[int, int]] = set()

    def work_folder(self) -> Iterator[Item]:
        root = self._workspace.root
        for cell in _folders(self._workspace.dist):
            with contextlib.ExitStack() as held:
                free = all(held.enter_context(if_free(lock)) for lock in self._workspace.locks_of(cell.name))
                yield self._remove_unless(cell, _why_keep_result(cell) if free else _IN_USE)
        for tree in _folders(root / "src"):
            with if_free(root / "locks" / tree.name) as free:
                yield self._remove_unless(tree, _why_keep_tree(tree) if free else _IN_USE)
        for run in _folders(root / "slurm"):
            if (run / "lock.json").exists():
                with if_free(run) as free:
                    yield self._remove_unless(run, None if free else _IN_USE)
        for scratch in _keyed_in(self._workspace.cache, ["scratch"]):
            with if_free(scratch) as free:
                if kept := scratch_elsewhere(scratch):
                    yield self._remove_unless(kept, None if free else _IN_USE)
                yield self._remove_unless(scratch, None if free else _IN_USE)
        index = root / "index"
        if index.is_dir():
            yield self._remove_unless(index, "it is a published index; `invoke prune` thins it")

    def caches(self) -> Iterator[Item]:
        """A build holds its scratch folder from start to end, and may need any cache meanwhile."""
        cache = self._workspace.cache
        locks = (*cache.glob("scratch/*.lock"), *self._workspace.root.glob("locks/*.lock"))
        busy = any(is_held(lock.with_suffix("")) for lock in locks)
        for folder in _keyed_in(cache, _KEYED_CACHES):
            hold = if_unused if folder.parent.name in _ENVIRONMENT_CACHES else if_free  # an open shell has no scratch
            with hold(folder.with_suffix("")) as free:
                yield self._remove_unless(folder, None if free and not busy else _IN_USE)
        for folder in _folders(cache):
            if folder.name in _WHOLE_CACHES:
                yield self._remove_unless(folder, _IN_USE if busy else None)

    def stale_environments(self, settings: Cache) -> Iterator[Item]:
        """Remove those that were not used for too long, and the oldest of the rest until they fit the limit."""
        folders = _keyed_in(self._workspace.cache, _ENVIRONMENT_CACHES)
        newest_first = sorted(((last_use(folder), folder) for folder in folders), reverse=True)
        oldest_kept = time.time() - settings.keep_days * 86400
        room = settings.max_gigabytes * 1e9 if settings.max_gigabytes else math.inf
        for used, folder in newest_first:
            is_old = used < oldest_kept
            size = self._size(folder) if is_old or settings.max_gigabytes else 0  # Measuring is slow.
            room -= size
            if (is_old or room < 0) and remove_if_unused(folder):
                yield Item(folder, size, None)

    def _remove_unless(self, folder: Path, spared: str | None) -> Item:
        item = Item(folder, self._size(folder), spared)
        if not spared and not self._dry:
            shutil.rmtree(folder)
        return item

    def _size(self, folder: Path) -> int:
        """Blocks on the disk. Environments link the same files, which count once."""
        total = 0
        for parent, _, names in os.walk(folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    found = Path(parent, name).lstat()
                    if (found.st_dev, found.st_ino) not in self._counted:
                        self._counted.add((found.st_dev, found.st_ino))
                        total += found.st_blocks * 512
        return total


def _folders(parent: Path) -> list[Path]:
    """Links are left out, because what they lead to is not ours to remove."""
    return sorted(path for path in parent.glob("*") if path.is_dir() and not path.is_symlink())


def _keyed_in(cache: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield the folders of these caches that are named by a fingerprint, as ours are."""
    for name in names:
        yield from (folder for folder in _folders(cache / name) if _FINGERPRINT.fullmatch(folder.name))


def _why_keep_result(cell: Path) -> str | None:
    paths = [*cell.glob(MANIFEST_NAME), *cell.glob(f"*/{MANIFEST_NAME}")]
    if not paths:
        return "it holds no manifest, so it may not be a result"
    safe = set()
    for path in paths:
        try:
            manifest = Manifest.read(path)
            if Verdicts(path.parent).any_failure_stands():
                return "it records a failure on a GPU, which a rebuild of the same wheel must not forget"
        except ApexWheelsError as error:
            return error.cause
        # Staging is not the end of a wheel's way: it is tested and promoted from this folder.
        if manifest.wheel and any(not each.staging for each in publications(path.parent, manifest)):
            safe.add(path.parent / manifest.wheel.name)
    return "it holds a wheel that is not published" if set(cell.rglob("*.whl")) - safe else None


def _why_keep_tree(tree: Path) -> str | None:
    try:
        state = TreeState.of(tree)
        if state is None:
            return "apex-wheels did not make it"
        if state.moving:
            return "its last update was interrupted, so edits cannot be told from it"
        if edits := edits_in(tree):
            return f"it has {edits}"
        if set(git(tree, "for-each-ref", "--format=%(refname)").split()) - {f"refs/heads/{BRANCH}", UPSTREAM}:
            return "it has branches, tags or stashes of yours"
        if git(tree, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"):
            return "it has files that git ignores"
    except ApexWheelsError as error:
        return error.cause
    return None
