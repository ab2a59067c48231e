"""Reading a pip index: its pages, and what a file requires, without downloading the file."""

import contextlib
import email.utils
import logging
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from apex_wheels.system import dead_hosts, web
from apex_wheels.system.archives import DAMAGE, metadata_of_sdist, metadata_of_wheel
from apex_wheels.system.errors import NotReady, UpstreamError
from apex_wheels.system.memo import Memo
from apex_wheels.system.redaction import redact
from apex_wheels.system.uv import certificates, named_default_index
from apex_wheels.system.workspace import fingerprint, write_atomic

if TYPE_CHECKING:
    import requests

logger = logging.getLogger(__name__)
INDEX_HINT = "Check the network. To use a mirror, set `url` under [indexes.<name>] in apex-wheels.toml."
_TAIL_BYTES = (2**14, 2**18, 2**22, 2**26)  # how much of a wheel's end is read, until its METADATA is listed there
_SEE_ZIP64 = 0xFFFFFFFF  # stands for a number that is too large for its field
_METADATA_ENTRY = re.compile(rb"PK\x01\x02.{42}[\w.+!-]+\.dist-info/METADATA", re.DOTALL)


class BadFile(NotReady):
    """A page lists it, but it is gone or damaged."""


@dataclass(frozen=True)
class IndexFile:
    filename: str
    url: str  # absolute, and without the index's credentials
    version: Version
    tags: frozenset[Tag]  # empty for an sdist
    sha256: str | None
    has_metadata: bool
    yanked: bool


@dataclass(frozen=True)
class FileFacts:
    size: int | None
    uploaded: datetime | None
    in_ranges: bool = False  # the server sends a part of it on request


class SimpleIndex:
    """Asks for each thing once, so that an index that is being written to looks still."""

    def __init__(self, url: str, patience_seconds: float, cache: Path | None = None) -> None:
        self.url = redact(url)
        self._patience = patience_seconds
        self._cache = cache
        self._memo = Memo()
        # A whole matrix asks a thousand times, and one failure would cost every cell that shares the page.
        self._session = web.retrying_session()
        self._session.verify = certificates()
        parts = urlsplit(url)
        self._login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None

    def files(self, project: str) -> list[IndexFile]:
        """Wheels and sdists. Empty if the index lacks the project; an index that cannot be read is an error."""
        name = canonicalize_name(project)
        return self._memo(("page", name), lambda: self._read_page(name))

    def facts(self, file: IndexFile) -> FileFacts:
        return self._memo(("facts", file.url), lambda: self._ask_about(file))

    def metadata(self, file: IndexFile) -> bytes:
        """A wheel's METADATA or an sdist's PKG-INFO. No code of the package runs."""
        try:
            if file.has_metadata:
                with self._get(f"{file.url}.metadata", absent_is_ok=True) as response:
                    if response.ok:
                        return response.content
            can_read_parts = file.tags and self.facts(file).in_ranges
            found = self._metadata_by_ranges(file) if can_read_parts else None
            return found or self._metadata_of_whole(file)
        except (*DAMAGE, struct.error, ValueError) as error:
            raise BadFile(f"{file.url} is damaged ({error})") from None

    def _read_page(self, project: str) -> list[IndexFile]:
        import pypi_simple
        from requests.utils import requote_uri

        url = f"{self.url.rstrip('/')}/{project}/"
        if folder := web.local_path(url):
            html = folder / "index.html"
            if not html.is_file():
                return []
            page = pypi_simple.ProjectPage.from_html(project, html.read_bytes(), url)
        else:
            with self._get(url, absent_is_ok=True, Accept=pypi_simple.ACCEPT_ANY) as response:
                if not response.ok:
                    return []
                page = pypi_simple.ProjectPage.from_response(response, project)
        files = []
        for link in page.packages:
            with contextlib.suppress(ValueError):  # an egg, or a name that pip would pass over too
                if link.filename.endswith(".whl"):
                    _, version, _, tags = parse_wheel_filename(link.filename)
                else:
                    version, tags = parse_sdist_filename(link.filename)[1], frozenset()
                file = IndexFile(
                    filename=link.filename,
                    url=requote_uri(link.url),
                    version=version,
                    tags=tags,
                    sha256=link.digests.get("sha256"),
                    has_metadata=bool(link.has_metadata),
                    yanked=link.is_yanked,
                )
                files.append(file)
        return files

    def _ask_about(self, file: IndexFile) -> FileFacts:
        if path := web.local_path(file.url):
            with self._whole(file):
                return FileFacts(path.stat().st_size, datetime.fromtimestamp(path.stat().st_mtime, UTC))
        # Not HEAD, which the signed address behind a redirect may refuse.
        with self._get(file.url, Range="bytes=0-0") as response:
            size, in_ranges = web.whole_size(response), response.status_code == 206
            stamp = email.utils.parsedate_tz(response.headers.get("Last-Modified"))
            if in_ranges:
                _ = response.content  # read to the end, so that the connection serves the next request
        uploaded = datetime.fromtimestamp(email.utils.mktime_tz(stamp), UTC) if stamp else None
        return FileFacts(size, uploaded, in_ranges and size is not None)

    def _metadata_by_ranges(self, file: IndexFile) -> bytes | None:
        """zipfile would read the whole list of members, a megabyte for torch. METADATA is near the end of it."""
        size = self.facts(file).size or 0

        def read(start: int, length: int) -> bytes:
            if start >= size - len(tail):
                return tail[start - size :][:length]
            with self._get(file.url, Range=f"bytes={start}-{min(start + length, size) - 1}") as response:
                return response.content

        tail = b""
        for length in _TAIL_BYTES:
            tail = read(max(size - length, 0), length)
            if entry := _METADATA_ENTRY.search(tail):
                method, packed, offset = struct.unpack_from("<10xH8xL18xL", tail, entry.start())
                if offset == _SEE_ZIP64:  # then the offset is the last number of the field that follows the name
                    (field_length,) = struct.unpack_from("<2xH", tail, entry.end())
                    (offset,) = struct.unpack_from("<Q", tail, entry.end() + field_length - 4)
                if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or packed == _SEE_ZIP64:
                    return None
                member = read(offset, packed + 1024)  # with room for its header
                name_length, extra_length = struct.unpack_from("<26xHH", member)
                content = member[30 + name_length + extra_length :][:packed]
                return zlib.decompress(content, -zlib.MAX_WBITS) if method == zipfile.ZIP_DEFLATED else content
        return None

    def _metadata_of_whole(self, file: IndexFile) -> bytes:
        """The metadata of a downloaded wheel is kept in the cache, as it may have cost gigabytes."""
        kept = None
        if self._cache and file.tags and not web.local_path(file.url):
            kept = self._cache / "metadata" / fingerprint(file.url, str(self.facts(file)))
        if kept and kept.is_file() and kept.stat().st_size:
            return kept.read_bytes()
        with self._whole(file) as content:
            found = metadata_of_wheel(content) if file.tags else metadata_of_sdist(content)
        if kept:
            write_atomic(kept, found)
        return found

    @contextlib.contextmanager
    def _whole(self, file: IndexFile) -> Iterator[IO[bytes]]:
        if path := web.local_path(file.url):
            if not path.is_file():
                raise BadFile(f"{path} is listed, but is not there")
            with path.open("rb") as content:
                yield content
            return
        with self._get(file.url) as response, tempfile.TemporaryFile() as download:
            if int(response.headers.get("Content-Length", 0)) > 10**7:
                logger.warning(
                    "The index cannot send a part of %s, so all of it is read for its metadata", file.filename
                )
            download.writelines(web.blocks(response))
            download.seek(0)
            yield download

    @contextlib.contextmanager
    def _get(self, url: str, *, absent_is_ok: bool = False, **headers: str) -> Iterator["requests.Response"]:
        import pypi_simple

        silence = UpstreamError(
            f"Cannot read {url}: no answer in {self._patience:g} s.",
            f"For a slow server, raise `patience_seconds` under [environment]. {INDEX_HINT}",
        )
        if dead_hosts.is_silent(self.url):
            raise silence
        login = self._login if urlsplit(url)[:2] == urlsplit(self.url)[:2] else None
        if "Range" in headers:
            headers["Accept-Encoding"] = "identity"
        try:
            with web.get(url, INDEX_HINT, self._session, headers=headers, auth=login, timeout=self._patience) as reply:
                dead_hosts.note(self.url, answered=True)
                if reply.status_code == 401:
                    hint = "Put a user name and password that it accepts in the index's `url`, or in ~/.netrc."
                    raise NotReady(f"{url} asks for credentials (HTTP 401).", hint)
                if reply.status_code not in web.ABSENT:
                    reply.raise_for_status()
                elif not absent_is_ok:
                    raise BadFile(f"{url} is listed, but cannot be had (HTTP {reply.status_code})")
                yield reply
        except web.TimedOut:
            dead_hosts.note(self.url, answered=False)
            raise silence from None
        except (pypi_simple.UnsupportedRepoVersionError, ValueError) as error:
            raise UpstreamError(f"Cannot read {url}:\n{error}", INDEX_HINT) from None


def files_on_default_index(project: str, patience_seconds: float) -> list[IndexFile]:
    from pypi_simple import PYPI_SIMPLE_ENDPOINT

    try:
        return SimpleIndex(named_default_index() or PYPI_SIMPLE_ENDPOINT, patience_seconds).files(project)
    except UpstreamError as error:
        hint = "Check the network, and the index's address and login in pip's or uv's settings."
        raise type(error)(error.cause, hint) from None
