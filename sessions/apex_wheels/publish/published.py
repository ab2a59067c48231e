"""Reading what a channel has published."""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name

from apex_wheels.publish.catalog import CATALOG_NAME, Catalog, Entry
from apex_wheels.publish.destination import MARKER, Destination, Marker
from apex_wheels.publish.download import NotServed, opened
from apex_wheels.publish.front_page import SPARE_NAME
from apex_wheels.publish.index import RELEASED, STAGING, index_folder
from apex_wheels.publish.lines import Offer
from apex_wheels.publish.pages import is_ours, parse_links
from apex_wheels.publish.sets import Stock
from apex_wheels.publish.store import Record, Store, parallel
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import UsageError


class Published:
    """The indexes of one channel: released ones, unless a call says `staging`."""

    def __init__(self, base_url: str, read: Callable[[str], bytes | None]) -> None:
        self.base_url = base_url
        self.read = read
        self._listed: dict[str, list[Offer]] = {}

    @classmethod
    def at(cls, url: str, timeout: int) -> "Published":
        return cls(url, functools.partial(_download, url, timeout))

    @classmethod
    @contextlib.contextmanager
    def open(cls, destination: Destination) -> Iterator["Published"]:
        """Through the channel's public address where it has one: a user holds no key to the bucket."""
        if url := destination.public_url:
            yield cls.at(url, destination.settings.timeout_seconds)
        else:
            with destination.open() as store:
                yield cls(store.url(), functools.partial(_read, store))

    def owner(self) -> str:
        """The name of the channel."""
        if marker := self.record(Marker, MARKER):
            return marker.channel
        root = re.split(rf"/(?:{RELEASED}|{STAGING})/", self.base_url)[0] + "/"
        guess = f"Try {root}" if root != self.base_url else "Give the address of its front page."
        raise UsageError(f"{self.base_url} is not a channel's root: it has no {MARKER} that you may read.", guess)

    def families(self) -> list[str]:
        """Those that the front page links, as a static host lists no folder."""
        pages = (self.read(key) or b"" for key in ("index.html", SPARE_NAME))
        page = next(filter(is_ours, pages), b"")
        paths = (unquote(link.address).split("/") for link in parse_links(page))
        return sorted({path[1] for path in paths if path[0] in (RELEASED, STAGING)})

    def catalog(self, family: str, staging: bool = False) -> Catalog:
        return self.record(Catalog, index_folder(family, staging) + CATALOG_NAME) or Catalog()

    def listed(self, family: str) -> list[Offer]:
        """Our wheels in both indexes of a family, withdrawn ones too."""
        if family not in self._listed:
            released, staged = parallel(lambda staging: self.catalog(family, staging).files, (False, True))
            self._listed[family] = Stock.of(self.base_url, family, released, staged).listed
        return self._listed[family]

    def manifest(self, entry: Entry, family: str, staging: bool = False) -> Manifest | None:
        return self.record(Manifest, index_folder(family, staging) + entry.record("manifest"))

    def wheel(self, family: str, name: str) -> bytes:
        """Empty if it is neither released nor staged."""
        return self.read(index_folder(family, False) + name) or self.read(index_folder(family, True) + name) or b""

    def record(self, kind: type[Record], key: str) -> Record | None:
        content, url = self.read(key), self.base_url + quote(key)
        try:
            return None if content is None else kind.parse(json.loads(content), url)
        except ValueError:
            raise UsageError(f"{url} is not valid JSON.", "Try `invoke verify-index`.") from None

    def last_good(self, lock: Lock) -> dict[Cell, Manifest]:
        """For each of the lock's cells, the last build that was published before that run and is still offered.

        Of several projects it is that of the one which has waited longest. Staging counts only for a family that has
        released nothing yet.
        """
        projects = {canonicalize_name(lock.recipes[name].distribution) for name in lock.projects}
        last: dict[Cell, dict[str, Offer]] = defaultdict(dict)
        for family, listed in zip(lock.families, parallel(self.listed, lock.families), strict=True):
            released = [offer for offer in listed if not offer.staging]
            for offer in sorted(released or listed, key=_uploaded):
                cell, entry = Cell(offer.origin.python, offer.origin.branch, family), offer.entry
                wanted = cell.name in lock.cells and entry.project in projects
                if wanted and entry.is_offered and _uploaded(offer) < lock.created:
                    last[cell][entry.project] = offer

        def manifest_of(cell: Cell) -> Manifest | None:
            oldest = min(last[cell].values(), key=_uploaded)
            return self.manifest(oldest.entry, cell.gfx, oldest.staging)

        return {cell: manifest for cell, manifest in zip(last, parallel(manifest_of, last), strict=True) if manifest}


def _uploaded(offer: Offer) -> datetime:
    assert offer.entry.uploaded
    return offer.entry.uploaded


def _read(store: Store, key: str) -> bytes | None:
    found = store.read(key)
    return found[0] if found else None


def _download(base_url: str, timeout: int, key: str) -> bytes | None:
    try:
        with opened(base_url + quote(key), timeout, anonymous=False) as reply:
            return b"".join(reply.chunks)
    except NotServed as error:
        if error.absent:
            return None
        raise
