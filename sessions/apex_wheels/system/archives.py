"""Reading tar and zip files: unpacking one safely, and finding the metadata of a wheel or an sdist."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

# What reading a damaged archive raises. A KeyError means a hard link to a member that is not there.
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError)
_MAX_METADATA_BYTES = 16 * 2**20


class BadArchive(Exception):
    """Its text completes a sentence that starts with the archive's name."""


@dataclass(frozen=True)
class _Member:
    name: str
    content: IO[bytes] | str  # the file's bytes, or the target of a link
    size: int = 0
    mode: int = 0


def unpack(archive: Path, folder: Path, max_bytes: int, max_files: int) -> None:
    """Into a new folder, and without any `.git`. tarfile's own filters need Python 3.11.4, which Debian 12 lacks."""
    folder.mkdir()
    total = 0
    try:
        for count, member in enumerate(_members(archive), 1):
            total += member.size
            if total > max_bytes or count > max_files:
                raise BadArchive(f"is over the limit of {max_bytes:,} bytes and {max_files:,} files")
            path = folder / member.name
            if not path.resolve().is_relative_to(folder.resolve()):
                raise BadArchive(f"holds {member.name!r}, which leads out of the archive")
            if ".git" not in PurePosixPath(member.name).parts:
                _write(member, path)
    except DAMAGE:
        raise BadArchive("is not a whole tar or zip archive") from None


def metadata_of_wheel(wheel: IO[bytes] | Path) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        found = [item for item in archive.infolist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", item.filename)]
        if len(found) != 1 or found[0].file_size > _MAX_METADATA_BYTES:
            raise ValueError("it needs one METADATA file of at most 16 MiB")
        return archive.read(found[0])


def metadata_of_sdist(sdist: IO[bytes]) -> bytes:
    for member in _tar_members(sdist):
        if re.fullmatch(r"[^/]+/PKG-INFO", member.name) and not isinstance(member.content, str):
            return member.content.read()
    raise ValueError("it has no PKG-INFO")


def _write(member: _Member, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(member.content, str):
        path.symlink_to(member.content)
        return
    with path.open("wb") as stream:
        shutil.copyfileobj(member.content, stream)
    path.chmod(0o755 if member.mode & 0o100 else 0o644)


def _members(archive: Path) -> Iterator[_Member]:
    read = _tar_members if tarfile.is_tarfile(archive) else _zip_members
    with archive.open("rb") as stream:
        yield from read(stream)


def _tar_members(stream: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream) as tar:
        for entry in tar:
            if entry.issym():
                yield _Member(entry.name, entry.linkname)
            elif content := tar.extractfile(entry):
                size = tar.getmember(entry.linkname).size if entry.islnk() else entry.size
                yield _Member(entry.name, content, size, entry.mode)


def _zip_members(stream: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist():
            if not info.is_dir():
                yield _Member(info.filename, archive.open(info), info.file_size, info.external_attr >> 16)
