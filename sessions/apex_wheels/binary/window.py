"""Bounds-checked reads from a part of a file, so that a large library is never held in memory."""

import io
import struct
import tempfile
from dataclasses import dataclass
from typing import IO, Any, Self

_SCAN_BYTES = 2**16
_IN_MEMORY_BYTES = 32 * 2**20


class Malformed(Exception):
    """A binary is cut short, corrupt or past a limit. The caller adds the file's name to the message."""


@dataclass(frozen=True)
class Window:
    """A range of a file. Offsets count from its start, and `what` names the data in an error message."""

    file: IO[bytes]
    start: int
    size: int

    @classmethod
    def whole(cls, file: IO[bytes]) -> Self:
        return cls(file, 0, file.seek(0, io.SEEK_END))

    def part(self, offset: int, size: int, what: str) -> "Window":
        if size < 0 or offset + size > self.size:
            raise Malformed(f"{what} is cut short")
        return Window(self.file, self.start + offset, size)

    def rest(self, offset: int) -> "Window":
        return self.part(offset, self.size - offset, "a header")

    def peek(self, offset: int, size: int) -> bytes:
        """Like `read`, but returns fewer bytes where the window ends."""
        if offset >= self.size:
            return b""
        self.file.seek(self.start + offset)
        return self.file.read(min(size, self.size - offset))

    def read(self, offset: int, size: int, what: str) -> bytes:
        return self.part(offset, size, what).peek(0, size)

    def unpack(self, layout: str, offset: int, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout), what))

    def skip_zeros(self, offset: int) -> int:
        """The offset of the next byte that is not padding, or the size."""
        step = 64
        while chunk := self.peek(offset, step):
            if chunk != bytes(len(chunk)):
                return offset + len(chunk) - len(chunk.lstrip(b"\0"))
            offset += len(chunk)
            step = min(step * 8, _SCAN_BYTES)
        return self.size


def spooled_file() -> IO[bytes]:
    """A place for unpacked data, which moves from memory to a temporary file when it grows large."""
    return tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)
