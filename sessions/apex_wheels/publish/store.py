"""What a directory and a bucket have in common: keys, and writes that take effect only on a condition."""

import abc
import contextlib
import hashlib
import json
import logging
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.model import Stored
from apex_wheels.system.process import check_interrupted
from apex_wheels.system.workspace import sha256_of

logger = logging.getLogger(__name__)

WORKERS = 8
MAX_ATTEMPTS = 40
MAX_FILE_BYTES = 5 * 2**30  # the most that S3 takes in one conditional request

Item = TypeVar("Item")
Value = TypeVar("Value")
Record = TypeVar("Record", bound=Stored)


@dataclass(frozen=True)
class LocalFile:
    """A file too large to hold in memory. A store refuses it if its bytes are no longer these."""

    path: Path
    sha256: str


Content = bytes | LocalFile


@dataclass(frozen=True)
class Stat:
    tag: str  # changes with the content; what `put` takes as `replacing`
    sha256: str | None  # as far as the store knows it without a download


@dataclass(frozen=True)
class ListedFile:
    size: int
    stamp: str  # changes when the file is replaced
    modified: datetime


@dataclass(frozen=True)
class FolderListing:
    files: dict[str, ListedFile] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)


class Store(abc.ABC):
    """Keys are relative to a channel's root. A folder's key ends in `/`, and the root's is empty."""

    location: str

    @abc.abstractmethod
    def url(self) -> str:
        """Where a client finds the root when nothing stands in front of it. Ends in `/`."""

    @abc.abstractmethod
    def page_keys(self, folder: str) -> list[str]:
        """The keys that must hold a folder's HTML page for clients to find it."""

    @abc.abstractmethod
    def stat(self, key: str) -> Stat | None: ...

    @abc.abstractmethod
    def read(self, key: str) -> tuple[bytes, str] | None:
        """A small file and its tag."""

    @abc.abstractmethod
    def fetch(self, key: str) -> contextlib.AbstractContextManager[Path | None]:
        """A file of any size, as a local path to read."""

    @abc.abstractmethod
    def put(self, key: str, content: Content, replacing: str | None = None) -> bool:
        """Write all or nothing, if the key is free or has the tag `replacing`. Say whether it was written."""

    @abc.abstractmethod
    def listing(self, folder: str) -> FolderListing:
        """The names directly in a folder."""

    @abc.abstractmethod
    def delete(self, key: str) -> None: ...

    def content(self, key: str) -> bytes:
        """A small file, which is empty if it is not there."""
        found = self.read(key)
        return found[0] if found else b""

    def digest(self, key: str) -> str | None:
        """A file's SHA-256, downloaded only if the store does not know it."""
        stat = self.stat(key)
        if stat and not stat.sha256:
            logger.info("Downloading %s to learn its hash", key)
            return self.measure(key)
        return stat.sha256 if stat else None

    def measure(self, key: str) -> str | None:
        """The SHA-256 of the bytes that are really there."""
        with self.fetch(key) as path:
            return sha256_of(path) if path else None

    def add(self, key: str, content: Content) -> str:
        """Write an immutable file unless its key is taken. Give the SHA-256 of what is there afterwards."""
        for _ in contending(key):
            if self.put(key, content):
                return digest_of(content)
            if present := self.digest(key):
                return present
        raise AssertionError

    def replace(self, key: str, content: bytes) -> None:
        """Make a key hold these bytes, whatever it held."""
        self.rewrite([key], lambda: {key: content})

    def rewrite(self, keys: Iterable[str], render: Callable[[], Mapping[str, bytes]]) -> None:
        """Bring derived files up to date.

        The tags are read before `render` reads its sources, so a slow writer cannot put older content over newer.
        """
        pending = list(keys)
        for _ in contending(", ".join(pending)):
            stats = dict(zip(pending, parallel(self.stat, pending), strict=True))
            wanted = render()
            done = parallel(lambda job: self._update(*job), [(key, wanted[key], stats[key]) for key in pending])
            pending = [key for key, written in zip(pending, done, strict=True) if not written]
            if not pending:
                return

    def _update(self, key: str, content: bytes, present: Stat | None) -> bool:
        if present and present.sha256 == digest_of(content):
            return True
        return self.put(key, content, present.tag if present else None)


def digest_of(content: Content) -> str:
    return content.sha256 if isinstance(content, LocalFile) else hashlib.sha256(content).hexdigest()


def parse_record(kind: type[Record], content: bytes, where: str) -> Record | None:
    """None if the record is damaged. One of a newer format is still an error."""
    try:
        return kind.parse(json.loads(content), where)
    except (ValueError, UsageError):
        return None


def contending(what: str) -> Iterator[int]:
    """Attempts at a write that others may win, spread out in time. Running out of them is an error."""
    for attempt in range(MAX_ATTEMPTS):
        check_interrupted()
        yield attempt
        time.sleep(random.uniform(0, min(0.05 * 2**attempt, 2)))
    raise StageFailed(f"Others changed {what} during each of {MAX_ATTEMPTS} attempts.", "Run the command again.")


def parallel(function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Like `map`. After a failure, calls that have not begun are dropped."""
    pool = ThreadPoolExecutor(WORKERS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
