"""Reading from the web. `requests` is slow to import, so it is imported only when a request is made."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from apex_wheels.system.errors import UpstreamError
from apex_wheels.system.process import check_interrupted

if TYPE_CHECKING:
    from requests import Response, Session

ABSENT = (403, 404, 410)  # a bucket that may not be listed answers 403 for what it lacks
_BUSY = (429, 500, 502, 503, 504)


class TimedOut(UpstreamError):
    """The server did not answer in time."""


def local_path(url: str) -> Path | None:
    """The path of a `file:` URL. None for any other."""
    return Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None


@contextlib.contextmanager
def get(url: str, hint: str, session: "Session | None" = None, **options: Any) -> Iterator["Response"]:
    """A response whose body is not read yet. Any failure of the request raises UpstreamError, with this hint."""
    import requests

    try:
        with (session or requests).get(url, stream=True, **options) as response:
            yield response
    except requests.RequestException as error:
        kind = TimedOut if isinstance(error, requests.Timeout) else UpstreamError
        raise kind(f"Cannot read {url}:\n{error}", hint) from None


def blocks(response: "Response") -> Iterator[bytes]:
    """The body, a megabyte at a time, so that Ctrl-C ends a download in any thread."""
    for block in response.iter_content(2**20):
        check_interrupted()
        yield block


def whole_size(response: "Response") -> int | None:
    """The size of the whole file, even if the response holds only a part. None if the server does not say."""
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdigit() else None


def retrying_session() -> "Session":
    """A session that asks a busy server again, but not one that is silent or cannot be reached."""
    import requests
    from requests.adapters import HTTPAdapter, Retry  # type: ignore[attr-defined]

    retry = Retry(
        connect=0,
        read=False,
        other=0,
        status=3,
        status_forcelist=_BUSY,
        backoff_factor=0.5,
        respect_retry_after_header=False,
        raise_on_status=False,
    )
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    return session
