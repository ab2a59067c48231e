"""Proof that the code which runs is the wheel's, and not another copy's or freshly compiled."""

import importlib
import re
import sys
import sysconfig
import zipfile
from pathlib import Path, PurePosixPath

from .report import Wrong

_BLOCK = 2**20


class Installed:
    def __init__(self, wheel: Path, jit_cache: Path, jit_only: bool) -> None:
        self.jit_only = jit_only
        self._wheel = wheel
        self._jit_cache = jit_cache
        self._site = Path(sysconfig.get_path("platlib"))
        with zipfile.ZipFile(wheel) as archive:
            names = [PurePosixPath(entry.filename) for entry in archive.infolist() if not entry.is_dir()]
        # Installers rewrite or move what lies in these two folders.
        self._members = [name for name in names if not name.parts[0].endswith((".dist-info", ".data"))]
        self._files = {(self._site / member).resolve() for member in self._members}

    def matches_wheel(self) -> str:
        with zipfile.ZipFile(self._wheel) as archive:
            for member in self._members:
                if not (self._site / member).is_file():
                    raise Wrong(f"{member} is not installed in {self._site}")
                with archive.open(str(member)) as packed, (self._site / member).open("rb") as unpacked:
                    while block := packed.read(_BLOCK):
                        if block != unpacked.read(len(block)):
                            raise Wrong(f"the installed {member} is not the wheel's")
                    if unpacked.read(1):
                        raise Wrong(f"the installed {member} is longer than the wheel's")
        return f"{len(self._members)} files"

    def load(self, op: str) -> str:
        """Import an op's library; then, where users reach it through a lazy shim, reach it that way too."""
        member = next((name for name in self._members if _is_library_of(op, name)), None)
        if member is None:
            raise Wrong(f"the wheel holds no library for {op}")
        library = importlib.import_module(".".join([*member.parent.parts, _module_name(member)]))
        if Path(library.__file__ or "").resolve() not in self._files:
            raise Wrong(f"it was loaded from {library.__file__}, which is not the wheel's")
        offered = [name for name in vars(library) if not name.startswith("_")]
        has_shim = PurePosixPath(f"{op}.py") in self._members
        if has_shim and offered and getattr(importlib.import_module(op), offered[0]) is not vars(library)[offered[0]]:
            raise Wrong(f"`import {op}` does not lead to {member}")
        return str(member)

    def library_holding(self, op: str, kernel: str) -> str:
        """The op's library as this process has mapped it. It must be the wheel's, and name the kernel."""
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        mapped = {Path(line[line.index("/") :]) for line in lines if "/" in line}
        libraries = sorted(path for path in mapped if _is_library_of(op, PurePosixPath(path)))
        for path in libraries:
            if not (path.is_relative_to(self._jit_cache) if self.jit_only else path in self._files):
                raise Wrong(f"{op} was loaded from {path}, which does not come from the wheel")
        for path in libraries:
            if re.search(kernel.encode(), path.read_bytes()):
                return path.name
        raise Wrong(f"no loaded library of {op} holds {kernel}")

    def no_strangers(self, tests: Path | None = None) -> str:
        """Another copy of the package may lie on the import path, as in AMD's containers, or among its `tests`."""
        ours = {member.parts[0].partition(".")[0] for member in self._members}
        count = 0
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] not in ours:
                continue
            # Not getattr: it would wake lazy modules. A relative path belongs to a made-up module, such as torch.ops.
            origin = getattr(module, "__dict__", {}).get("__file__")
            if not origin or not Path(origin).is_absolute():
                continue
            path = Path(origin).resolve()
            if tests and path.is_relative_to(tests) and _is_test(name):
                continue  # some wheels ship their tests too
            if path not in self._files and not (self.jit_only and path.is_relative_to(self._jit_cache)):
                raise Wrong(f"{name} was loaded from {path}, which is not the wheel's")
            count += 1
        return f"{count} modules"

    def nothing_compiled(self) -> str:
        if tried := sorted(path.name for path in self._jit_cache.iterdir()):
            raise Wrong(f"a prebuilt wheel tried to compile {', '.join(tried)}")
        return "the JIT cache is still empty"


def _is_test(module: str) -> bool:
    return any(part.startswith(("test", "conftest")) for part in module.split("."))


def _module_name(library: PurePosixPath) -> str:
    return library.name.partition(".")[0]


def _is_library_of(op: str, path: PurePosixPath) -> bool:
    return path.suffix == ".so" and _module_name(path) == op
