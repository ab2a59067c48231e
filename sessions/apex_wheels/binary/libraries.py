"""The native libraries of an unpacked wheel."""

import shutil
import stat
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from apex_wheels.binary.elf import is_host_library


def host_libraries(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        if not path.is_file():
            continue
        is_executable = path.stat().st_mode & stat.S_IXUSR
        if (".so" in path.name or is_executable) and is_host_library(path):
            yield path


def patchelf_program() -> str:
    return shutil.which("patchelf", path=sysconfig.get_path("scripts")) or "patchelf"
