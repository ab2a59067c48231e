"""A store in a folder."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from apex_wheels.publish.store import Content, FolderListing, ListedFile, LocalFile, Stat, Store
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.workspace import sha256_of

_ABANDONED_SECONDS = 24 * 3600


class DirectoryStore(Store):
    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise UsageError(f"{root} is a file.", "Publish to a folder, or to s3://bucket/prefix.")
        self.root = root
        self.location = str(root)
        self._incoming = root / ".incoming"

    def url(self) -> str:
        return self.root.as_uri().removesuffix("/") + "/"

    def page_keys(self, folder: str) -> list[str]:
        return [f"{folder}index.html"]

    def stat(self, key: str) -> Stat | None:
        try:
            sha256 = sha256_of(self.root / key)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Stat(sha256, sha256)

    def read(self, key: str) -> tuple[bytes, str] | None:
        try:
            content = (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return content, hashlib.sha256(content).hexdigest()

    @contextlib.contextmanager
    def fetch(self, key: str) -> Iterator[Path | None]:
        path = self.root / key
        yield path if path.is_file() else None

    def put(self, key: str, content: Content, replacing: str | None = None) -> bool:
        target = self.root / key
        with self._received(content) as partial, (self._incoming / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # held for a moment only, so it blocks where a lock library would poll
            present = self.stat(key)
            if (present.tag if present else None) != replacing:
                return False
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(target)
        return True

    def listing(self, folder: str) -> FolderListing:
        found = FolderListing()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    found.folders.add(entry.name)
                    continue
                with contextlib.suppress(FileNotFoundError):  # a broken link, or just pruned
                    stat = entry.stat()
                    modified = datetime.fromtimestamp(int(stat.st_mtime), UTC)
                    found.files[entry.name] = ListedFile(stat.st_size, f"{stat.st_size}-{stat.st_mtime_ns}", modified)
        return found

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _received(self, content: Content) -> Iterator[Path]:
        """The content, whole and on the root's disk, under a name that no page links."""
        self._incoming.mkdir(parents=True, exist_ok=True)
        for left in self._incoming.glob("*.partial"):
            with contextlib.suppress(OSError):
                if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                    left.unlink()
        partial = self._incoming / f"{uuid.uuid4().hex}.partial"
        try:
            if isinstance(content, LocalFile):
                shutil.copyfile(content.path, partial)
                if sha256_of(partial) != content.sha256:
                    raise StageFailed(f"{content.path} changed while it was being published.", "Publish again.")
            else:
                partial.write_bytes(content)
            with partial.open("rb") as stream:
                os.fsync(stream.fileno())
            yield partial
        finally:
            partial.unlink(missing_ok=True)
