"""The machine code in an AMD code object, read so that a kernel which only moved does not count as changed."""

import bisect
import hashlib
import re
from typing import NamedTuple

from apex_wheels.binary.elf import Elf, Symbol
from apex_wheels.binary.window import Malformed

_DESCRIPTOR_BYTES = 64
# Code finds a function or a variable by adding a distance to its own address, with a few waits in between.
_REFERENCE = re.compile(
    rb"""( \0[\x1c\x1f\x47][\x80-\xff]\xbe (?:.{4}){0,3}?  # s_getpc_b64
           (?: .\xff.\x80 | .\xfe.\xa9 ) ) (.{4})          # s_add_u32 or s_add_nc_u64, and the distance
         ( (?:.{4}){0,2}? .\xff.\x82 | ) (?: \0{4} | \xff{4} )  # s_addc_u32 after s_add_u32, and the sign""",
    re.DOTALL | re.VERBOSE,
)


class _Piece(NamedTuple):
    """A function or a constant."""

    content: bytes  # without the distances to other pieces
    references: list[int]  # the addresses that those distances lead to


class Image:
    def __init__(self, elf: Elf) -> None:
        self._sections = [section for section in elf.sections if section.address]
        self._named = {symbol.name: symbol for symbol in elf.definitions()}
        self._symbols = {symbol.address: symbol for symbol in self._named.values()}
        self._starts = sorted(self._symbols)
        self._pieces = {address: self._piece(symbol) for address, symbol in self._symbols.items()}
        # A string or a function's own table has no symbol. It ends where the next thing starts.
        referenced = {address for piece in self._pieces.values() for address in piece.references}
        self._ends = sorted(referenced.union(self._starts))

    def descriptor(self, kernel: str) -> bytes:
        """How the GPU is to start the kernel, less the distance to its code."""
        symbol = self._named.get(f"{kernel}.kd")
        content = self._read(symbol.address, symbol.size) if symbol and kernel in self._named else b""
        if len(content) != _DESCRIPTOR_BYTES:
            raise Malformed("a kernel has no code or no descriptor")
        return content[:16] + bytes(8) + content[24:]

    def digest(self, kernel: str) -> str:
        """It covers the functions that the kernel calls, and the constants that they all read."""
        checksum = hashlib.sha256(self.descriptor(kernel))
        reached = [self._named[kernel].address]
        for address in reached:  # the list grows as the loop runs
            piece = self._pieces.get(address) or _Piece(self._unnamed(address), [])
            checksum.update(piece.content)
            for reference in piece.references:
                start = self._start_of(reference)
                if start not in reached:
                    reached.append(start)
                checksum.update(b"%d+%d " % (reached.index(start), reference - start))
        return checksum.hexdigest()

    def _piece(self, symbol: Symbol) -> _Piece:
        content = self._read(symbol.address, symbol.size)
        references = []
        for match in _REFERENCE.finditer(content):
            next_instruction = symbol.address + match.start() + 4  # what s_getpc_b64 returns
            references.append(next_instruction + int.from_bytes(match[2], "little", signed=True))
        return _Piece(symbol.name.encode() + _REFERENCE.sub(rb"\1\3", content), references)

    def _start_of(self, address: int) -> int:
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        return start if 0 <= address - start < self._symbols[start].size else address

    def _unnamed(self, address: int) -> bytes:
        following = bisect.bisect(self._ends, address)
        size = self._ends[following] - address if following < len(self._ends) else 2**32
        return self._read(address, size).rstrip(b"\0")

    def _read(self, address: int, size: int) -> bytes:
        for section in self._sections:
            if 0 <= address - section.address < section.content.size:
                return section.content.peek(address - section.address, size)
        return b""
