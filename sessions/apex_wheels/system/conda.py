"""Programs from the conda-forge channel, downloaded by hash and unpacked into the cache."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from apex_wheels.system import web
from apex_wheels.system.environments import shared_environment
from apex_wheels.system.errors import StageFailed, UpstreamError
from apex_wheels.system.redaction import redact
from apex_wheels.system.workspace import fingerprint, write_atomic

logger = logging.getLogger(__name__)

MACHINE = "x86_64"  # what the pinned packages run on
_CHANNEL = "conda-forge"
_CHANNEL_HINT = f"To download it from a mirror of {_CHANNEL}, set compiler.conda_channel."
_TIMEOUTS = (5, 30)  # to connect, and between two parts of an answer
_failures: dict[tuple[Path, str], UpstreamError] = {}  # so that a run of many cells waits for a dead network once


def provide(
    what: str,
    packages: Mapping[str, str],
    mirror: str | None,
    cache: Path,
    adjust: Callable[[Path], None] | None = None,
) -> Path:
    """The folder that holds the packages. `packages` gives each file's SHA-256 by its path in the channel.

    Raises UpstreamError if a file is out of reach, and StageFailed if it has other bytes.
    """

    def fill(folder: Path) -> Path:
        channel = (mirror or _default_channel()).rstrip("/")
        if (folder, channel) in _failures:
            raise _failures[folder, channel]
        logger.info("Downloading %s from %s", what, redact(channel))
        try:
            _unpack(packages, channel, folder)
        except UpstreamError as error:
            _failures[folder, channel] = error
            raise
        if adjust:
            adjust(folder)
        return folder

    return shared_environment(cache / "compilers" / fingerprint(packages), fill)


def _default_channel() -> str:
    from rattler import Channel  # slow to import

    alias = os.environ.get("CONDA_CHANNEL_ALIAS", "").strip().rstrip("/")
    return f"{alias}/{_CHANNEL}" if alias else Channel(_CHANNEL).base_url


def _unpack(packages: Mapping[str, str], channel: str, folder: Path) -> None:
    from rattler.package_streaming import extract

    for path, sha256 in packages.items():
        url = f"{channel}/{path}"
        content = _download(url)
        if hashlib.sha256(content).hexdigest() != sha256:
            raise StageFailed(f"{redact(url)} is not the file that is pinned: its SHA-256 differs.", _CHANNEL_HINT)
        archive = folder / Path(path).name
        write_atomic(archive, content)
        extract(archive, folder)
        archive.unlink()


def _download(url: str) -> bytes:
    try:
        if path := web.local_path(url):
            return path.read_bytes()
        with web.get(url, _CHANNEL_HINT, timeout=_TIMEOUTS) as response:
            response.raise_for_status()
            return b"".join(web.blocks(response))
    except OSError as error:
        raise UpstreamError(f"Cannot read {url}: {error.strerror or error}.", _CHANNEL_HINT) from None
