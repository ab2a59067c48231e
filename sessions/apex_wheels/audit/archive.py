"""One pass over a wheel, under the limits: every file is hashed, and every ELF file is read."""

import base64
import contextlib
import functools
import hashlib
import io
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from apex_wheels.audit.binaries import Binary, size_by_kind
from apex_wheels.audit.report import Kind
from apex_wheels.binary import elf
from apex_wheels.binary.budget import LIMITS, Budget
from apex_wheels.binary.window import Malformed, Window, spooled_file
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.findings import listing

SOURCE_SUFFIXES = frozenset({".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".h", ".hpp", ".cuh", ".inl", ".inc"})
_CHUNK_BYTES = 2**20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)


@dataclass(frozen=True)
class Member:
    size: int
    packed: int
    digest: str  # as RECORD spells it
    kinds: dict[Kind, int]
    is_elf: bool


class Archive:
    def __init__(self, path: Path, zip_file: zipfile.ZipFile, *, symbols: bool) -> None:
        self.path = path
        self.members: dict[str, Member] = {}
        self.binaries: list[Binary] = []
        self.budget = Budget()
        self._zip = zip_file
        self._symbols = symbols
        _check_directory(zip_file.infolist(), path.stat().st_size)
        for entry in zip_file.infolist():
            if not entry.is_dir():
                try:
                    self.members[entry.filename] = self._scan(entry)
                except (Malformed, *_ZIP_ERRORS) as error:
                    raise Malformed(f"{listing([entry.filename])}: {str(error) or 'its data is cut short'}") from None

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {name: member.size for name, member in self.members.items()}

    @property
    def modules(self) -> dict[str, str]:
        return {binary.module: binary.path for binary in self.binaries if binary.module}

    def text(self, name: str) -> str:
        self.budget.add_text(self.members[name].size)
        return b"".join(self._chunks(name)).decode("utf-8-sig", errors="replace")

    def digest(self, name: str, algorithm: str) -> str:
        if algorithm == "sha256":
            return self.members[name].digest
        checksum = hashlib.new(algorithm)
        for chunk in self._chunks(name):
            checksum.update(chunk)
        return _record_digest(algorithm, checksum.digest())

    def _chunks(self, name: str | zipfile.ZipInfo) -> Iterator[bytes]:
        # Asked for all at once, zipfile inflates up to 1 GiB before it compares with the declared size.
        with self._zip.open(name) as stream:
            yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")

    def _scan(self, entry: zipfile.ZipInfo) -> Member:
        checksum, size, is_elf = hashlib.sha256(), 0, False
        with spooled_file() as copy:
            for chunk in self._chunks(entry):
                if size == 0:
                    is_elf = chunk.startswith(elf.MAGIC)
                checksum.update(chunk)
                size += len(chunk)
                if is_elf:
                    copy.write(chunk)
            name = entry.filename
            kinds = self._read_elf(name, Window.whole(copy)) if is_elf else {_kind_by_name(name): size}
        return Member(size, entry.compress_size, _record_digest("sha256", checksum.digest()), kinds, is_elf)

    def _read_elf(self, name: str, content: Window) -> dict[Kind, int]:
        parsed = elf.Elf(content)
        if parsed.is_host_library:
            self.binaries.append(Binary.read(name, parsed, self.budget, symbols=self._symbols))
        return size_by_kind(parsed, content.size)


@contextlib.contextmanager
def open_wheel(path: Path, *, symbols: bool) -> Iterator[Archive]:
    """Scan a wheel, keeping its symbols if `symbols`. `Malformed` inside the `with` block becomes `StageFailed`."""
    if not path.is_file():
        cause = f"{path} is not a regular file." if path.exists() else f"There is no file {path}."
        raise UsageError(cause, "Name one .whl file.")
    try:
        with _BoundedFile(path) as file:
            try:
                zip_file = zipfile.ZipFile(file)
            except (*_ZIP_ERRORS, OSError) as error:
                raise Malformed(f"it is not a whole zip archive ({error})") from None
            with zip_file:
                yield Archive(path, zip_file, symbols=symbols)
    except Malformed as error:
        raise StageFailed(
            f"Cannot audit {path.name}: {error}.", "Check that it is a wheel, and download or build it again."
        ) from None
    except OSError as error:
        raise StageFailed(
            f"Cannot audit {path}: {error.strerror}.", "Check its permissions, and the free space in TMPDIR."
        ) from None


class _BoundedFile(io.FileIO):
    """Refuses a huge read. zipfile reads and parses the whole list of entries before we can count them."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > LIMITS.directory_bytes:
            raise Malformed(
                f"its list of entries is past the limit of {LIMITS.entries:,} entries "
                f"in {LIMITS.directory_bytes:,} bytes"
            )
        return super().read(size)


def _check_directory(entries: list[zipfile.ZipInfo], packed: int) -> None:
    unpacked = sum(entry.file_size for entry in entries)  # zipfile never yields more than is declared
    if len(entries) > LIMITS.entries:
        raise Malformed(f"it has {len(entries):,} entries, past the limit of {LIMITS.entries:,}")
    if unpacked > LIMITS.unpacked_bytes:
        raise Malformed(f"it unpacks to {unpacked:,} bytes, past the limit of {LIMITS.unpacked_bytes:,}")
    if unpacked > max(LIMITS.expansion_free_bytes, LIMITS.expansion * packed):
        raise Malformed(f"it unpacks to {unpacked:,} bytes, past the limit of {LIMITS.expansion} times its size")
    if sum(entry.compress_size for entry in entries) > packed or any(entry.header_offset < 0 for entry in entries):
        raise Malformed("its entries overlap or are cut short")
    counts = Counter(entry.filename for entry in entries if not entry.filename.endswith("/"))
    faults = {
        "appear twice": [name for name, count in counts.items() if count > 1],
        "lead out of the folder that they install to": [
            entry.filename for entry in entries if _escapes(entry.filename)
        ],
        "are symbolic links": [entry.filename for entry in entries if stat.S_ISLNK(entry.external_attr >> 16)],
        "are encrypted": [entry.filename for entry in entries if entry.flag_bits & 1],
        # zipfile cannot bound the output of its other methods.
        "are neither stored nor deflated": [
            entry.filename for entry in entries if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        ],
    }
    for fault, names in faults.items():
        if names:
            raise Malformed(f"these entries {fault}: {listing(names)}")


def _escapes(name: str) -> bool:
    return not name or name.startswith("/") or ".." in name.replace("\\", "/").split("/")


def _kind_by_name(name: str) -> Kind:
    suffix = PurePosixPath(name).suffix
    if suffix in (".py", ".pyi", ".pyc"):
        return "python"
    return "sources" if suffix in SOURCE_SUFFIXES else "other"


def _record_digest(algorithm: str, digest: bytes) -> str:
    return f"{algorithm}={base64.urlsafe_b64encode(digest).rstrip(b'=').decode()}"
