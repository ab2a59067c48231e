"""The native libraries of an unpacked wheel."""

import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from apex_wheels.binary.elf import is_host_library


def host_libraries(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        if path.is_file() and (".so" in path.name or path.stat().st_mode & 0o100) and is_host_library(path):
            yield path


def patchelf_program() -> str:
    return shutil.which("patchelf", path=sysconfig.get_path("scripts")) or "patchelf"
