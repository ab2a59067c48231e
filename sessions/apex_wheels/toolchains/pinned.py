"""The pinned host compiler: conda-forge's GCC with the headers and libraries of glibc 2.28, unpacked into the cache."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from apex_wheels.system import conda
from apex_wheels.system.errors import UpstreamError
from apex_wheels.system.workspace import write_atomic

GLIBC_MINOR = 28
_TARGET = "x86_64-conda-linux-gnu"
# These take the place of the compiler's own libraries. The linker takes every function that the old library has from
# it, so the user's copy serves. The few newer ones are copied into the wheel from the static library.
_LINKER_SCRIPTS = {
    "libstdc++.so": "GROUP ( ../../../libstdc++.so.6 libstdc++.a )\n",
    # glibc 2.34 moved these four into libc, so a project that is developed on a newer system may not name them.
    "libgcc_s.so": "GROUP ( ../../../libgcc_s.so.1 libgcc.a AS_NEEDED ( -lpthread -ldl -lrt -lutil ) )\n",
}


def provide(packages: Mapping[str, str], mirror: str | None, cache: Path) -> Path:
    """Its folder. No other compiler takes its place when it is out of reach, since that would give another wheel."""
    try:
        return conda.provide("the pinned host compiler", packages, mirror, cache, _adjust)
    except UpstreamError as error:
        raise UpstreamError(
            f"The pinned host compiler is out of reach. {error.cause}",
            f'{error.hint} To build with this machine\'s compiler, set build.host_compiler = "machine".',
        ) from None


def program(folder: Path, name: str) -> Path:
    return folder / "bin" / f"{_TARGET}-{name}"


def gcc_folder(folder: Path) -> Path:
    return next((folder / "lib" / "gcc" / _TARGET).iterdir())


def sysroot(folder: Path) -> Path:
    return folder / _TARGET / "sysroot"


def _adjust(folder: Path) -> None:
    libraries = gcc_folder(folder)
    (libraries / "specs").unlink()  # would give every library a search path into the folder where GCC was built
    for name, script in _LINKER_SCRIPTS.items():
        write_atomic(libraries / name, script.encode())
    shutil.rmtree(sysroot(folder) / "usr" / "lib64" / "locale")  # a third of the size, and of no use to a compiler
