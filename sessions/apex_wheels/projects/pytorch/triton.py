"""The Triton that a PyTorch tree pins."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import Version

from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import is_commit_id
from apex_wheels.system.versions import parse_version

logger = logging.getLogger(__name__)

TRITON = "triton"
WITHOUT_TRITON = 'To build a torch that does not require Triton, set triton_origin = "" under [projects.pytorch].'
_COMMIT_FILE = ".ci/docker/ci_commit_pins/triton.txt"
_VERSION_FILE = ".ci/docker/triton_version.txt"


@dataclass(frozen=True)
class TritonPin:
    version: str
    commit: str

    def allows(self, version: Version) -> bool:
        """Only some builds name their commit."""
        named = re.search(r"(?:^|\.)git([0-9a-f]{7,40})", version.local or "")
        return version.public == self.version and (not named or self.commit.startswith(named[1]))


def find_triton_pin(read: Callable[[str], bytes | None]) -> TritonPin | None:
    """`read` gives a file of PyTorch's tree."""

    def text_of(name: str) -> str:
        return (read(name) or b"").decode("utf-8-sig", errors="replace").strip()

    commit, version = text_of(_COMMIT_FILE), text_of(_VERSION_FILE)
    if not (commit or version):
        logger.warning("This PyTorch tree has no %s, so its wheel will not require Triton", _COMMIT_FILE)
        return None
    if not is_commit_id(commit):
        raise StageFailed(f"{_COMMIT_FILE} has {commit[:60]!r} in place of a full commit id.", WITHOUT_TRITON)
    return TritonPin(parse_version(version, _VERSION_FILE).public, commit.lower())
