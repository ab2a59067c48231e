"""`published.json`: where a result folder's wheel has gone, so that nobody cleans away the only copy."""

import logging
from datetime import UTC, datetime
from pathlib import Path

from pydantic import AwareDatetime

from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import UsageError
from apex_wheels.system.model import Model, Stored, Url

logger = logging.getLogger(__name__)

RECEIPT_NAME = "published.json"


class Delivery(Model):
    channel: str
    staging: bool
    index_url: Url
    at: AwareDatetime


class Receipt(Stored):
    wheel_sha256: str
    publications: tuple[Delivery, ...]


def publications(folder: Path, manifest: Manifest) -> tuple[Delivery, ...]:
    """Where the wheel that `manifest` names was published from this folder. Empty if nowhere."""
    try:
        receipt = Receipt.read(folder / RECEIPT_NAME)
    except UsageError:
        return ()
    return receipt.publications if manifest.wheel and manifest.wheel.sha256 == receipt.wheel_sha256 else ()


def note_publication(folder: Path, manifest: Manifest, channel: str, staging: bool, index_url: str) -> None:
    assert manifest.wheel
    earlier = publications(folder, manifest)
    if any(each.index_url == index_url for each in earlier):
        return
    new = Delivery(channel=channel, staging=staging, index_url=index_url, at=datetime.now(UTC))
    try:
        Receipt(wheel_sha256=manifest.wheel.sha256, publications=(*earlier, new)).write(folder / RECEIPT_NAME)
    except OSError as error:
        logger.warning("Cannot record in %s that the wheel was published: %s.", folder, error.strerror)
