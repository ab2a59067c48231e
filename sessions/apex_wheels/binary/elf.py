"""The few ELF tables that the audit needs, read raw.

pyelftools takes over ten times as long on libtorch's symbols, and follows a corrupt file's counts without a bound.
"""

import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from apex_wheels.binary.budget import LIMITS
from apex_wheels.binary.window import Malformed, Window

MAGIC = b"\x7fELF"

_MACHINES = {3: "i686", 21: "ppc64le", 22: "s390x", 40: "armv7l", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_X86 = ("i686", "x86_64")
_GPU_MACHINES = (190, 224)  # EM_CUDA, EM_AMDGPU
_LOADABLE = (2, 3)  # ET_EXEC, ET_DYN
_SYMTAB, _DYNAMIC, _NOBITS, _DYNSYM, _VERNEED, _VERSYM = 2, 6, 8, 11, 0x6FFFFFFE, 0x6FFFFFFF  # kinds of section
_NEEDED, _SONAME, _RPATH, _RUNPATH = 1, 14, 15, 29  # tags in the dynamic section
_LOCAL, _GLOBAL = 0, 1  # bindings of a symbol
_INTERPRETER, _NOTES, _STACK = 3, 4, 0x6474E551  # kinds of segment
_EXECUTABLE = 1  # a segment's flag
_32_BIT, _64_BIT = 1, 2
_BYTE_ORDERS = {1: "<", 2: ">"}
_PROPERTIES, _X86_ISA_NEEDED = 5, 0xC0008002
_MAX_SEGMENTS = _MAX_NOTES = 64
_MAX_DYNAMIC_RECORDS = 4096
_MAX_DYNAMIC_TEXT = 2**16


class _Layouts(NamedTuple):
    """The `struct` format of each record, which skips the fields that are not needed."""

    header: str
    segment: str  # type, flags, offset, size, alignment; the 32-bit form has the flags after the size
    section: str  # name, type, address, offset, size, link
    dynamic: str
    symbol: str  # name, binding and type, section


_LAYOUTS = {
    _32_BIT: _Layouts("HH8xII6xHHHHH", "II8xI4xII", "II4xIIII12x", "II", "I8xBxH"),
    _64_BIT: _Layouts("HH12xQQ6xHHHHH", "IIQ16xQ8xQ", "II8xQQQI20x", "QQ", "IBxH16x"),
}


class _Header(NamedTuple):
    type: int
    machine: int
    segments_offset: int
    sections_offset: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_section: int


class Section(NamedTuple):
    name: str
    type: int
    content: Window  # empty for a section that takes no room in the file
    link: int
    address: int


class Symbol(NamedTuple):
    name: str
    address: int
    size: int


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    alignment: int


@dataclass(frozen=True)
class Linkage:
    soname: str | None
    needed: tuple[str, ...]
    search_paths: tuple[str, ...]
    versions: tuple[tuple[str, str], ...]  # (library, symbol version), such as (libc.so.6, GLIBC_2.34)


class _Strings:
    def __init__(self, table: bytes) -> None:
        self._table = table
        # Names may share their tails, but a crafted table could make each of them as long as the whole.
        self._allowance = 8 * len(table) + 2**20

    def at(self, offset: int) -> str:
        end = self._table.find(b"\0", offset) if offset < len(self._table) else -1
        self._allowance -= end - offset
        if end < 0 or self._allowance < 0:
            raise Malformed("a string table is corrupt")
        return self._table[offset:end].decode(errors="replace")


class Elf:
    def __init__(self, file: Window) -> None:
        magic, width, order = file.unpack("4sBB", 0, "the ELF header")
        if magic != MAGIC or width not in _LAYOUTS or order not in _BYTE_ORDERS:
            raise Malformed("the ELF header is corrupt")
        self._file = file
        self._width = width
        self._order = _BYTE_ORDERS[order]
        self._layouts = _LAYOUTS[width]
        self._header = _Header(*file.unpack(self._order + self._layouts.header, 16, "the ELF header"))
        machine = self._header.machine
        self.machine = _MACHINES.get(machine, f"machine_{machine}")
        self.is_gpu_code = machine in _GPU_MACHINES
        self.is_host_library = self._header.type in _LOADABLE and not self.is_gpu_code

    @functools.cached_property
    def sections(self) -> list[Section]:
        header = self._header
        if not (self.is_host_library or self.is_gpu_code) or not header.sections_offset or not header.section_count:
            return []
        if header.section_size != self._size_of(self._layouts.section) or header.names_section >= header.section_count:
            raise Malformed("the section table is corrupt")
        table = self._file.part(header.sections_offset, header.section_count * header.section_size, "the section table")
        name_offsets, unnamed = [], []
        for name_offset, kind, address, offset, size, link in self._records(table, self._layouts.section):
            if kind in (0, _NOBITS):
                offset = size = 0
            name_offsets.append(name_offset)
            unnamed.append(Section("", kind, self._file.part(offset, size, "a section"), link, address))
        if sum(section.content.size for section in unnamed) > self._file.size:
            raise Malformed("its sections overlap")
        names = _Strings(_load(unnamed[header.names_section].content))
        return [section._replace(name=names.at(offset)) for section, offset in zip(unnamed, name_offsets, strict=True)]

    @functools.cached_property
    def segments(self) -> list[Segment]:
        count, entry_size = self._header.segment_count, self._header.segment_size
        if count and (entry_size != self._size_of(self._layouts.segment) or count > _MAX_SEGMENTS):
            raise Malformed("the segment table is corrupt")
        table = self._file.part(self._header.segments_offset, count * entry_size, "the segment table")
        rows = self._records(table, self._layouts.segment)
        if self._width == _64_BIT:
            return [Segment(*row) for row in rows]
        return [Segment(kind, flags, offset, size, alignment) for kind, offset, size, flags, alignment in rows]

    def notes(self, owner: bytes, kind: int) -> Iterator[Window]:
        what = "a note"
        for segment in self.segments:
            if segment.type != _NOTES:
                continue
            notes = self._file.part(segment.offset, segment.size, what)
            alignment = max(segment.alignment, 4)
            offset = 0
            for _ in range(_MAX_NOTES):
                if offset >= notes.size:
                    break
                name_size, size, note_kind = notes.unpack(f"{self._order}III", offset, what)
                name_start = offset + 12
                start = _aligned(name_start + name_size, alignment)
                if note_kind == kind and notes.peek(name_start, len(owner) + 1) == owner + b"\0":
                    yield notes.part(start, size, what)
                offset = _aligned(start + size, alignment)

    def needs_executable_stack(self) -> bool:
        """Whether loading this library makes the stack executable. On x86, that is the default."""
        flags = {segment.type: segment.flags for segment in self.segments}
        unstated = _EXECUTABLE if self.machine in _X86 else 0
        return _INTERPRETER not in flags and bool(flags.get(_STACK, unstated) & _EXECUTABLE)

    def cpu_level(self) -> str | None:
        """The level above plain x86-64, such as x86-64-v3, that the compiler or linker marked it as needing."""
        if self.machine not in _X86:
            return None
        for note in self.notes(b"GNU", _PROPERTIES):
            offset = 0
            while offset < min(note.size, _MAX_DYNAMIC_TEXT):
                kind, size = note.unpack("<II", offset, "a property")
                if kind == _X86_ISA_NEEDED:
                    (level_bits,) = note.unpack("<I", offset + 8, "a property")
                    level = level_bits.bit_length()
                    return f"x86-64-v{level}" if level > 1 else None
                offset = _aligned(offset + 8 + size, 4 * self._width)
        return None

    def linkage(self) -> Linkage:
        values: dict[int, list[str]] = {_NEEDED: [], _SONAME: [], _RPATH: [], _RUNPATH: []}
        if dynamic := self._section(_DYNAMIC):
            strings = self._strings(dynamic.link)
            for index, (tag, value) in enumerate(self._records(dynamic.content, self._layouts.dynamic)):
                if not tag:
                    break
                if index > _MAX_DYNAMIC_RECORDS:
                    raise Malformed("the dynamic section has no end")
                if tag in values:
                    values[tag].append(strings.at(value))
        if sum(len(text) for texts in values.values() for text in texts) > _MAX_DYNAMIC_TEXT:
            raise Malformed(f"its needs and search paths are past the limit of {_MAX_DYNAMIC_TEXT:,} characters")
        search_paths = []
        for text in values[_RUNPATH] + values[_RPATH]:
            if text:
                search_paths += text.split(":")
        return Linkage(
            soname=next(iter(values[_SONAME]), None),
            needed=tuple(values[_NEEDED]),
            search_paths=tuple(dict.fromkeys(search_paths)),
            versions=tuple(self._needed_versions().values()),
        )

    def exports(self) -> frozenset[str]:
        table = self._section(_DYNSYM)
        if not table:
            return frozenset()
        strings = self._strings(table.link)
        symbols = self._records(table.content, self._layouts.symbol)
        return frozenset(strings.at(name) for name, info, section in symbols if section and info >> 4 != _LOCAL)

    def definitions(self) -> list[Symbol]:
        """The functions and variables of a 64-bit file, with the local ones unless it is stripped."""
        table = self._section(_SYMTAB) or self._section(_DYNSYM)
        if not table:
            return []
        strings, symbols = self._strings(table.link), self._records(table.content, "I4xQQ")
        return [Symbol(strings.at(name), address, size) for name, address, size in symbols if size]

    def imports(self) -> dict[str, str | None]:
        """The symbols that must be found at load time, each with the library that versions it, if one does."""
        table = self._section(_DYNSYM)
        if not table:
            return {}
        strings, versions = self._strings(table.link), self._needed_versions()
        versym = self._section(_VERSYM)
        indexes = self._records(versym.content, "H") if versym else iter(())
        found = {}
        for name, info, section in self._records(table.content, self._layouts.symbol):
            (index,) = next(indexes, (0,))
            version = versions.get(index & 0x7FFF)  # the top bit only marks a hidden version
            if not section and info >> 4 == _GLOBAL:
                found[strings.at(name)] = version[0] if version else None
        return found

    def _needed_versions(self) -> dict[int, tuple[str, str]]:
        """The library and the name of each symbol version, by the index that symbols refer to it with."""
        section = self._section(_VERNEED)
        if not section:
            return {}
        what = "the table of symbol versions"
        strings = self._strings(section.link)
        versions, offset, remaining = {}, 0, _MAX_DYNAMIC_RECORDS
        while True:
            count, library, first, following = section.content.unpack(f"{self._order}2xHIII", offset, what)
            remaining -= count + 1
            if remaining < 0:
                raise Malformed(f"{what} has no end")
            position = offset + first
            for _ in range(count):
                index, name, step = section.content.unpack(f"{self._order}6xHII", position, what)
                versions[index] = (strings.at(library), strings.at(name))
                position += step
            if not following:
                return versions
            offset += following

    def _section(self, kind: int) -> Section | None:
        return next((section for section in self.sections if section.type == kind), None)

    def _strings(self, index: int) -> _Strings:
        if index >= len(self.sections):
            raise Malformed("a string table is missing")
        return _Strings(_load(self.sections[index].content))

    def _size_of(self, layout: str) -> int:
        return struct.calcsize(self._order + layout)

    def _records(self, table: Window, layout: str) -> Iterator[tuple[Any, ...]]:
        if table.size % self._size_of(layout):
            raise Malformed("a table is cut short")
        return struct.iter_unpack(self._order + layout, _load(table))


def is_host_library(path: Path) -> bool:
    """Programs count too. Object files and GPU code, which are ELF files as well, do not."""
    with path.open("rb") as file:
        try:
            return Elf(Window.whole(file)).is_host_library
        except Malformed:  # a damaged library counts, so that its reader reports the damage
            return Window.whole(file).peek(0, len(MAGIC)) == MAGIC


def _aligned(offset: int, step: int) -> int:
    return offset + -offset % step


def _load(table: Window) -> bytes:
    if table.size > LIMITS.table_bytes:
        raise Malformed(f"a table is larger than the limit of {LIMITS.table_bytes:,} bytes")
    return table.peek(0, table.size)
