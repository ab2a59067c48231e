"""Which upstreams just timed out, so that a run of many cells waits for a dead one once and not for each."""

import re
import time

_MEMORY_SECONDS = 60  # a long run may find it alive again
_silent: dict[str, float] = {}  # by host or page: until when it counts as silent
_answered: set[str] = set()


def note(url: str, *, answered: bool) -> None:
    """One silent page of a host that has answered says nothing of its other pages."""
    if answered:
        _answered.add(_host(url))
    else:
        silent = url if _host(url) in _answered else _host(url)
        _silent[silent] = time.monotonic() + _MEMORY_SECONDS


def is_silent(url: str) -> bool:
    return any(_silent.get(name, 0) > time.monotonic() for name in (url, _host(url)))


def forget() -> None:
    _silent.clear()


def _host(url: str) -> str:
    """The host with its scheme and port. A local repository is a host of its own."""
    match = re.match(r"\w+://[^/]+|[^/:]+:(?!//)", url)
    return match[0] if match else url
