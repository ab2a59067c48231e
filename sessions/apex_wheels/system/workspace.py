"""Where a run keeps its files, and how it writes them safely."""

import contextlib
import glob
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from apex_wheels.system.errors import naming
from apex_wheels.system.process import check_interrupted
from apex_wheels.system.redaction import redact

logger = logging.getLogger(__name__)

PACKAGE = Path(__file__).resolve().parents[1]
_TEMPORARY = "apex-wheels-"
_ELSEWHERE = "elsewhere"
_KEPT = "kept"


@dataclass(frozen=True)
class Workspace:
    home: Path  # the folder the user ran from
    root: Path  # everything a run makes
    cache: Path  # shared by work folders

    @classmethod
    def locate(cls, home: Path) -> "Workspace":
        def setting(name: str, default: Path) -> Path:
            return typed_path(os.environ.get(name, "").strip() or default, home).resolve()

        cache = setting("APEX_WHEELS_CACHE", platformdirs.user_cache_path("apex-wheels"))
        return cls(home.resolve(), setting("APEX_WHEELS_WORKDIR", Path(".work")), cache)

    @property
    def dist(self) -> Path:
        return self.root / "dist"

    @property
    def last_lock(self) -> Path:
        return self.root / "lock.json"

    @property
    def last_build(self) -> Path:
        return self.root / "last-build.json"

    @property
    def unbuilt_mark(self) -> Path:
        """It exists while the last lock is only a plan, which no build has started on."""
        return self.root / "lock.unbuilt"

    def tree(self, project: str, branch_label: str) -> Path:
        """The prepared tree that a person works in."""
        return self.root / "src" / f"{project}-{branch_label}"

    @contextlib.contextmanager
    def scratch(self, purpose: str) -> Iterator[Path]:
        """An empty folder for the length of one job.

        It lies in the cache, so that the way from a tree to the SDK is the same on every machine, which the compiler
        cache needs. ninja, hipify and distutils each choke on some characters, so an unusual path is avoided.
        """
        place = self.cache / "scratch" / fingerprint(self.root, purpose)
        with exclusive(place):
            _remove_scratch(place)  # kept by the last run, or left by a killed one
            place.mkdir(exist_ok=True)
            folder = place
            if not re.fullmatch(r"[A-Za-z0-9_./+-]+", str(self.cache)):
                folder = Path(tempfile.mkdtemp(prefix=_TEMPORARY)).resolve()
                (place / _ELSEWHERE).symlink_to(folder)
            try:
                yield folder
            finally:
                if not (folder / _KEPT).exists():
                    _remove_scratch(place)

    def create(self) -> None:
        """Make the work folder, hidden from git in case it lies inside the user's own checkout."""
        if not self.root.exists():
            write_atomic(self.root / ".gitignore", b"*\n")

    def index(self, channel: str) -> Path:
        return self.root / "index" / channel

    def cell_lock(self, title: str) -> contextlib.AbstractContextManager[None]:
        """For one project in one cell. The title is the cell's name, as `Project.qualify` gives it."""
        return exclusive(self.root / "locks" / title)

    def cell_is_busy(self, title: str) -> bool:
        return is_held(self.root / "locks" / title)

    def locks_of(self, cell: str) -> list[Path]:
        """Those of every project that has been in the cell."""
        others = (self.root / "locks").glob(f"* {glob.escape(cell)}.lock")
        return [self.root / "locks" / cell, *(path.with_suffix("") for path in others)]


def keep_scratch(folder: Path) -> None:
    """Let it outlive its job, until that job is done again or `invoke clean` runs."""
    (folder / _KEPT).touch()


def scratch_elsewhere(place: Path) -> Path | None:
    """The temporary folder that stands in for one in a cache with an unusual path."""
    folder = (place / _ELSEWHERE).resolve()
    is_ours = folder.name.startswith(_TEMPORARY) and folder.is_dir() and folder.stat().st_uid == os.geteuid()
    return folder if is_ours else None


def _remove_scratch(place: Path) -> None:
    for folder in filter(None, (scratch_elsewhere(place), place)):
        shutil.rmtree(folder, ignore_errors=True)


def typed_path(text: str | Path, folder: Path = Path()) -> Path:
    """A path as a person gives it: absolute, from `~`, or from `folder`."""
    return folder / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises on a mistyped ~name


@contextlib.contextmanager
def exclusive(path: Path, *, quietly: bool = False) -> Iterator[None]:
    """Hold `path` against other runs and threads. The kernel lets go when the holder dies."""
    import filelock  # slow to import, and listing cells needs no lock

    lock = filelock.FileLock(path.with_name(f"{path.name}.lock"))
    for second in itertools.count():
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=1)
            break
        check_interrupted()  # a signal wakes only the main thread
        if second == 0 and not quietly:
            logger.info("Waiting for %s, which is in use", path.name)
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def if_free(path: Path) -> Iterator[bool]:
    """Like `exclusive`, but says whether it got hold of `path` instead of waiting for it."""
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path.with_name(f"{path.name}.lock"), blocking=False))
            free = True
        except filelock.Timeout:
            free = False
        yield free


def is_held(path: Path) -> bool:
    if not path.with_name(f"{path.name}.lock").exists():
        return False
    with if_free(path) as free:
        return not free


def write_atomic(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with naming(path):
            partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def fingerprint(*values: object) -> str:
    """A short, stable name for JSON-like values. A changed password does not change it."""
    return hashlib.sha256(redact(json.dumps(values, sort_keys=True, default=str)).encode()).hexdigest()[:16]
