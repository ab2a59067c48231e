"""Whether each undefined symbol is defined where the loader will look for it."""

import itertools
import re
import sysconfig
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from apex_wheels.audit.binaries import Binary
from apex_wheels.audit.gpu_checks import plain_name
from apex_wheels.audit.policy import is_system, provider_of
from apex_wheels.binary.elf import Elf
from apex_wheels.binary.window import Malformed, Window
from apex_wheels.system.findings import Findings, listing

_INTERPRETER_SYMBOL = re.compile(r"_?Py[A-Z_]")
# `import torch` loads this one and its needs globally, so they serve every extension.
_GLOBAL_LIBRARY = "libtorch_global_deps.so"
_MULTIARCH = sysconfig.get_config_var("MULTIARCH") or ""
_SYSTEM_DIRS = tuple(map(Path, (f"/usr/lib/{_MULTIARCH}", f"/lib/{_MULTIARCH}", "/usr/lib64", "/lib64", "/usr/lib")))


@dataclass(frozen=True)
class _Loaded:
    needed: tuple[str, ...]
    exports: frozenset[str]


class SymbolResolver:
    def __init__(self, binaries: Sequence[Binary], library_dirs: Sequence[Path], preloaded: Sequence[str] = ()) -> None:
        """`preloaded` are patterns for libraries that the wheel loads globally before its own."""
        self._preloaded: list[str] = []
        for folder, pattern in itertools.product(library_dirs, preloaded):
            self._preloaded += [path.name for path in folder.glob(pattern)]
        self._binaries = binaries
        self._dirs = list(library_dirs)  # grows by the search paths of each library that is read
        self._loaded: dict[str, _Loaded] = {}
        for binary in binaries:
            for name in (binary.name, binary.linkage.soname or binary.name):
                self._loaded[name] = _Loaded(binary.linkage.needed, binary.exports)

    def check(self, binary: Binary, findings: Findings) -> Literal["resolved", "missing", "not checked"]:
        # The system's versioned symbols are covered by the check of the platform tag.
        wanted = {
            name
            for name, library in binary.imports.items()
            if not _INTERPRETER_SYMBOL.match(name) and not (library and is_system(library))
        }
        absent = [name for name in binary.linkage.needed if _belongs_to_torch(name) and not self._load(name)]
        if absent:
            findings.problems.append(f"{binary.path} needs {listing(absent)}, which this torch lacks.")
            return "missing"

        undefined, not_here = self._search(binary, wanted)
        # A library that is absent here, such as the driver's, may define the symbols that look like its own.
        excused = {name: {symbol for symbol in undefined if _may_define(name, symbol)} for name in not_here}
        unknown = {symbol for symbols in excused.values() for symbol in symbols}
        if unknown:
            blamed = [name for name, symbols in excused.items() if symbols]
            findings.not_checked.append(
                f"{binary.path}: {len(unknown)} undefined symbol(s) may be in {listing(blamed)}, which is absent here."
            )
        if missing := undefined - unknown:
            findings.problems.append(
                f"{binary.path} would fail to load: neither this torch nor its other libraries define "
                f"{listing(map(_shown, missing))}."
            )
            return "missing"
        return "not checked" if unknown else "resolved"

    def _search(self, binary: Binary, wanted: set[str]) -> tuple[set[str], list[str]]:
        """Returns the symbols that no library in reach defines, and the libraries that are absent."""
        queue = deque(binary.linkage.needed)
        if self._load(_GLOBAL_LIBRARY):
            queue.append(_GLOBAL_LIBRARY)
        queue += self._preloaded
        # A library also sees the symbols of the one that loads it. torch's SHMEM library depends on that.
        names = {binary.name, binary.linkage.soname}
        queue += [other.name for other in self._binaries if not names.isdisjoint(other.linkage.needed)]
        undefined, not_here, seen = wanted, [], set()
        while queue and undefined:
            name = queue.popleft()
            if name in seen:
                continue
            seen.add(name)
            library = self._load(name)
            if library:
                undefined = undefined - library.exports
                queue += library.needed
            else:
                not_here.append(name)
        return undefined, not_here

    def _load(self, soname: str) -> _Loaded | None:
        if soname not in self._loaded and "/" not in soname:
            system_dirs = () if _belongs_to_torch(soname) else _SYSTEM_DIRS
            for folder in (*self._dirs, *system_dirs):
                path = folder / soname
                if path.is_file():
                    self._loaded[soname] = self._read(path)
                    break
        return self._loaded.get(soname)

    def _read(self, path: Path) -> _Loaded:
        with path.open("rb") as file:
            try:
                parsed = Elf(Window.whole(file))
                linkage, exports = parsed.linkage(), parsed.exports()
            except Malformed:  # no bytes at all, or a linker script
                return _Loaded((), frozenset())
        # What torch finds through its own search paths is in the process by the time an extension loads.
        for entry in linkage.search_paths:
            folder = Path(re.sub(r"\$\{?ORIGIN\}?", lambda _: str(path.parent), entry))
            if folder.is_absolute() and folder not in self._dirs:
                self._dirs.append(folder)
        return _Loaded(linkage.needed, exports)


def _shown(symbol: str) -> str:
    return symbol if plain_name(symbol) == symbol else f"{plain_name(symbol)} ({symbol})"


def _belongs_to_torch(soname: str) -> bool:
    return soname.startswith(("libc10", "libtorch"))


def _may_define(soname: str, symbol: str) -> bool:
    provider = provider_of(soname)
    return bool(provider and provider.symbols and re.fullmatch(provider.symbols, symbol))
