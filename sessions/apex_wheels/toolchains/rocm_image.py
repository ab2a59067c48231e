"""The machine code in an AMD code object, read so that a kernel which only moved does not count as changed."""

import bisect
import hashlib
import re

from apex_wheels.binary.elf import Elf
from apex_wheels.binary.window import Malformed

_DESCRIPTOR_BYTES = 64
# Code finds a function or a variable by adding a distance to its own address, with a few waits in between.
_REFERENCE = re.compile(
    rb"""( \0[\x1c\x1f\x47][\x80-\xff]\xbe (?:.{4}){0,3}?  # s_getpc_b64
           (?: .\xff.\x80 | .\xfe.\xa9 ) ) (.{4})          # s_add_u32 or s_add_nc_u64, and the distance
         ( (?:.{4}){0,2}? .\xff.\x82 | ) (?: \0{4} | \xff{4} )  # s_addc_u32 after s_add_u32, and the sign""",
    re.DOTALL | re.VERBOSE,
)


class Image:
    def __init__(self, elf: Elf) -> None:
        self._sections = [section for section in elf.sections if section.address]
        self._named = {symbol.name: symbol for symbol in elf.definitions()}
        self._symbols = {symbol.address: symbol for symbol in self._named.values()}
        self._starts = sorted(self._symbols)
        self._contents: dict[int, tuple[bytes, list[int]]] = {}  # without the distances, and the addresses they lead to
        for address, symbol in self._symbols.items():
            content = self._read(address, symbol.size)
            found = _REFERENCE.finditer(content)
            leads = [address + one.start() + 4 + int.from_bytes(one[2], "little", signed=True) for one in found]
            self._contents[address] = symbol.name.encode() + _REFERENCE.sub(rb"\1\3", content), leads
        # A string or a function's own table has no symbol. It ends where the next thing starts.
        self._ends = sorted({*self._starts, *(lead for _, leads in self._contents.values() for lead in leads)})

    def descriptor(self, kernel: str) -> bytes:
        """How the GPU is to start the kernel, less the distance to its code."""
        symbol = self._named.get(f"{kernel}.kd")
        content = self._read(symbol.address, symbol.size) if symbol and kernel in self._named else b""
        if len(content) != _DESCRIPTOR_BYTES:
            raise Malformed("a kernel has no code or no descriptor")
        return content[:16] + bytes(8) + content[24:]

    def digest(self, kernel: str) -> str:
        """It covers the functions that the kernel calls, and the constants that they all read."""
        checksum, reached = hashlib.sha256(self.descriptor(kernel)), [self._named[kernel].address]
        for address in reached:
            content, leads = self._contents.get(address) or (self._unnamed(address), [])
            checksum.update(content)
            for lead in leads:
                if (start := self._start_of(lead)) not in reached:
                    reached.append(start)
                checksum.update(b"%d+%d " % (reached.index(start), lead - start))
        return checksum.hexdigest()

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
