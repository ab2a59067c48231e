"""Makes the entry of a wheel of ours that the log lacks, from the records that were published beside it."""

import contextlib
import json
from dataclasses import dataclass
from datetime import datetime

from apex_wheels.publish.catalog import RECORD_KINDS, Entry, read_metadata, record_path
from apex_wheels.publish.index import FamilyIndex
from apex_wheels.publish.torch_files import TorchFiles
from apex_wheels.records.facts import Fact
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.system.errors import UpstreamError, UsageError


@dataclass(frozen=True)
class RecoveredWheel:
    entry: Entry
    passes: list[Fact]
    metadata: bytes


def recover(
    index: FamilyIndex, name: str, sha256: str, uploaded: datetime, torch_files: TorchFiles
) -> RecoveredWheel | None:
    """None if the wheel is gone, or its records are damaged."""

    def read_record(kind: str) -> object:
        found = index.store.read(index.folder + record_path(name, sha256, kind))
        return json.loads(found[0]) if found else None

    try:
        built, passed, not_tested = map(read_record, RECORD_KINDS)
        manifest = Manifest.parse(built, f"The published manifest of {name}")
        tested = passed or not_tested
        smoke = SmokeRecord.parse(tested, f"The smoke record of {name}") if tested else None
    except (ValueError, UsageError):
        return None
    with index.store.fetch(index.folder + name) as path:
        if not path:
            return None
        metadata = read_metadata(path, name)
    entry = Entry.of(manifest, metadata, smoke).changed(uploaded=uploaded)
    with contextlib.suppress(UpstreamError):  # `verify-index` reports a wheel whose torch cannot be found
        entry = entry.with_torch(torch_files.locate(manifest))
    passes = [Fact.of_test(smoke)] if smoke and passed else []
    return RecoveredWheel(entry, passes, metadata)
