"""Reads published wheels back as an installer does: the project's page by its URL, then each link."""

import hashlib
import logging
import time
from collections.abc import Sequence
from urllib.parse import urljoin

from apex_wheels.publish import pages
from apex_wheels.publish.catalog import Entry
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.download import NotServed, opened, probe
from apex_wheels.publish.index import FamilyIndex
from apex_wheels.publish.store import parallel
from apex_wheels.system.errors import StageFailed, UpstreamError

logger = logging.getLogger(__name__)

PAUSES = (1, 2, 4)  # for a cache in front of the bucket to catch up


def read_back(destination: Destination, index: FamilyIndex, entries: Sequence[Entry]) -> None:
    url = index.url(destination.base_url(index.store))
    may_be_cached = destination.on_s3 or destination.address(index.store)
    pauses = list(PAUSES) if may_be_cached else []
    while True:
        try:
            if is_private(destination, index):
                problem = _check_privately(index, entries)
            else:
                _check_publicly(url, entries, destination.settings.timeout_seconds)
                problem = ""
            break
        except UpstreamError as error:
            problem = error.cause
            if not pauses:
                break
            time.sleep(pauses.pop(0))
    if not problem:
        return
    hint = f"Check what serves {url}, and run `invoke verify-index --{destination.channel}`."
    if destination.on_s3 and problem.endswith((" 301", " 400")):
        hint += " A bucket answers 301 or 400 at another region's address: set AWS_REGION to its own."
    raise StageFailed(f"The files are published, but a client does not get them: {problem}", hint)


def is_private(destination: Destination, index: FamilyIndex) -> bool:
    """A bucket may refuse strangers as long as no address is promised to them. No other answer is an excuse."""
    if not destination.on_s3 or destination.address(index.store):
        return False
    try:
        with opened(index.url(index.store.url()), destination.settings.timeout_seconds):
            return False
    except NotServed as error:
        if error.closed:
            logger.warning(
                "The index is not public at the bucket's own address (%s), so it is read with your credentials. "
                "Set channels.%s.url to where users reach it.",
                error.cause,
                destination.channel,
            )
        return error.closed


def _check_publicly(index_url: str, entries: Sequence[Entry], timeout: int) -> None:
    for project in sorted({entry.project for entry in entries}):
        wanted = [entry for entry in entries if entry.project == project]
        _check_project(f"{index_url}{project}/", wanted, timeout)


def _check_project(url: str, entries: Sequence[Entry], timeout: int) -> None:
    with opened(url, timeout) as reply:
        if not reply.is_html:
            raise UpstreamError(f"{url} is not served as HTML")
        page = b"".join(reply.chunks)
    # Parsing takes longer than all the rest once a page has thousands of links.
    names = {entry.name.encode() for entry in entries}
    lines = [line for line in page.splitlines() if not names.isdisjoint(pages.link_texts(line))]
    links = {link.name: link for link in pages.parse_links(b"\n".join(lines))}

    def check(entry: Entry) -> None:
        link = links.get(entry.name)
        if not link or link.sha256 != entry.sha256:
            raise UpstreamError(f"{url} does not list {entry.name} with its hash")
        address = urljoin(url, link.address)
        for target, expected in ((address, entry.sha256), (f"{address}.metadata", link.metadata_sha256)):
            digest = hashlib.sha256()
            with opened(target, timeout) as reply:
                for chunk in reply.chunks:
                    digest.update(chunk)
            if digest.hexdigest() != expected:
                raise UpstreamError(f"{target} does not have the SHA-256 that its link names")

    parallel(check, entries)
    for file in {file for entry in entries for file in entry.copies}:  # too large to download again
        probe(file.address(urljoin(url, "..")), timeout)


def _check_privately(index: FamilyIndex, entries: Sequence[Entry]) -> str:
    """Reads with the publisher's credentials, and says what is wrong. Empty if nothing is."""
    listed = set()
    for project in {entry.project for entry in entries}:
        page = index.store.content(index.keys_of(project)[0])
        listed |= {(link.name, link.sha256) for link in pages.parse_links(page)}
    measured = parallel(lambda entry: index.store.measure(index.folder + entry.name), entries)
    return "; ".join(
        f"{entry.name} is missing or has other bytes"
        for entry, sha256 in zip(entries, measured, strict=True)
        if sha256 != entry.sha256 or (entry.name, sha256) not in listed
    )
