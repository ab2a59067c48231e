"""A file that its index gives no hash for is hashed when first downloaded, and must have that hash from then on."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from apex_wheels.system.redaction import redact
from apex_wheels.system.simple_index import IndexFile
from apex_wheels.system.workspace import fingerprint, write_atomic


@dataclass(frozen=True)
class FirstHashes:
    cache: Path
    index: str
    python: str

    def recall(self, versions: Mapping[str, Version]) -> dict[str, str]:
        """By project, for those of these versions that this machine has downloaded."""
        found = {}
        for name, version in versions.items():
            for path in (self.path(name, version, python) for python in ("", self.python)):
                with contextlib.suppress(OSError):
                    digest = path.read_bytes()
                    if re.fullmatch(rb"[0-9a-f]{64}", digest):
                        found[name] = digest.decode()
        return found

    def remember(self, name: str, file: IndexFile, sha256: str) -> None:
        for_one_python = any(tag.interpreter.startswith("cp") for tag in file.tags)
        write_atomic(self.path(name, file.version, self.python if for_one_python else ""), sha256.encode())

    def path(self, name: str, version: Version, python: str) -> Path:
        return self.folder / f"{name}-{version}-{python or 'any'}"

    @property
    def folder(self) -> Path:
        return self.cache / "hashes" / fingerprint(redact(self.index))
