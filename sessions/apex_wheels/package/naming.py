"""A wheel's name depends on its contents, so that other bytes never get the same name.

A project's build is told a version, and may write it into its files. That version is made from the inputs alone, and
differs from the final one only in its digest.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from apex_wheels.plan.version import Identity
from apex_wheels.system.workspace import fingerprint, sha256_of


def name_after_contents(
    unpacked: Path, told: Identity, inputs: Mapping[str, str], style: str, *, pure: bool
) -> Version:
    """`inputs` include the contents. The new digest replaces the one that the build was told."""
    final = replace(told, digest=fingerprint(dict(inputs)))
    restamp(unpacked, told.in_style(style), final.in_style(style))
    # A pure wheel's tag names no Python, so only the full version tells the cells apart.
    return final.full() if pure else final.in_style(style)


def contents_digest(unpacked: Path) -> str:
    files = sorted(path for path in unpacked.rglob("*") if path.is_file() and not path.match("*.dist-info/RECORD"))
    return fingerprint(
        [(str(path.relative_to(unpacked)), bool(path.stat().st_mode & 0o100), sha256_of(path)) for path in files]
    )


def restamp(unpacked: Path, told: Version, final: Version) -> None:
    """Put the final digest wherever the build wrote the one that it was told. The length stays, as a library needs."""
    segments = zip((told.local or "").split("."), (final.local or "").split("."), strict=True)
    changes = [(old.encode(), new.encode()) for old, new in segments if old != new]
    for old, new in changes:
        assert len(old) == len(new)
        for path in filter(Path.is_file, unpacked.rglob("*")):
            content = path.read_bytes()
            if old in content:
                path.write_bytes(content.replace(old, new))
