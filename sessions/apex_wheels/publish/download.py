"""Reading a URL as an installer does, be it on a server or in a folder."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from apex_wheels.system import web
from apex_wheels.system.errors import UpstreamError
from apex_wheels.system.process import check_interrupted

_CHUNK = 2**20


class NotServed(UpstreamError):
    """The server answers, but not with the file."""

    def __init__(self, url: str, status: int, redirected: bool = False) -> None:
        super().__init__(f"{url} answers {status}" if not url.startswith("file:") else f"{url} does not exist")
        self.absent = status in web.ABSENT
        self.closed = status in (401, 403) and not redirected


@dataclass(frozen=True)
class Reply:
    chunks: Iterator[bytes]
    is_html: bool
    allows_ranges: bool
    size: int | None  # of the whole file


@contextlib.contextmanager
def opened(url: str, timeout: int, *, anonymous: bool = True, first_byte: bool = False) -> Iterator[Reply]:
    """Nothing is downloaded until `chunks` is read."""
    if local := web.local_path(url):
        path = local / "index.html" if url.endswith("/") else local
        if not path.is_file():
            raise NotServed(url, 404)
        with path.open("rb") as stream:
            chunks = _interruptible(iter(lambda: stream.read(_CHUNK), b""))
            yield Reply(chunks, path.suffix == ".html", True, path.stat().st_size)
        return
    headers = {"Accept": "text/html, */*"}
    if first_byte:
        headers |= {"Range": "bytes=0-0", "Accept-Encoding": "identity"}
    auth = (lambda request: request) if anonymous else None  # without one, requests looks in ~/.netrc
    with web.get(url, "Check the address and the network.", headers=headers, auth=auth, timeout=timeout) as reply:
        if reply.status_code not in (200, 206):
            raise NotServed(url, reply.status_code, bool(reply.history))
        is_html = "html" in reply.headers.get("Content-Type", "")
        yield Reply(web.blocks(reply), is_html, reply.status_code == 206, web.whole_size(reply))


def probe(url: str, timeout: int) -> Reply:
    """Asks for the first byte as an anonymous user, and raises unless the file is served."""
    with opened(url, timeout, first_byte=True) as reply:
        return reply


def _interruptible(chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        check_interrupted()
        yield chunk
