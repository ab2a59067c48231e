"""The real HIP runtime, made to load on Debian 12. It registers an extension's kernels even without a GPU."""

import re
import shutil
import struct
import sysconfig
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tools.mirror.cache import run

LIBRARIES = ("libamdhip64.so.7", "libhsa-runtime64.so.1")
NEEDS = ("libdrm.so.2", "libdrm_amdgpu.so.1", "libelf.so.1", "libnuma.so.1")
BRIDGE = "librocm_sysdeps_bridge.so"
# Debian built the runtime for its next release. These are all that it takes from there.
_NEWER_VERSIONS = ("GLIBC_2.38", "GLIBCXX_3.4.32", "CXXABI_1.3.15")
_BRIDGE_SOURCE = r"""#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
long __isoc23_strtol(const char *text, char **end, int base) { return strtol(text, end, base); }
unsigned long __isoc23_strtoul(const char *text, char **end, int base) { return strtoul(text, end, base); }
unsigned long long __isoc23_strtoull(const char *text, char **end, int base) { return strtoull(text, end, base); }
int __isoc23_sscanf(const char *text, const char *format, ...) {
  va_list values;
  va_start(values, format);
  int count = vsscanf(text, format, values);
  va_end(values);
  return count;
}
void __cxa_call_terminate(void *exception) { abort(); }
void _ZSt21ios_base_library_initv(void) {}
"""
_WEAK = 2  # the loader goes on without a version that has this flag


def patchelf(*arguments: str | Path) -> None:
    run(shutil.which("patchelf", path=sysconfig.get_path("scripts")) or "patchelf", *arguments)


def make_loadable(folder: Path) -> None:
    """`folder` holds the libraries and their needs."""
    source = folder / "bridge.c"
    source.write_text(_BRIDGE_SOURCE)
    run("gcc", "-shared", "-fPIC", "-s", f"-Wl,-soname,{BRIDGE}", source.name, "-o", BRIDGE, cwd=folder)
    source.unlink()
    for library in ((folder / name).resolve() for name in LIBRARIES):
        symbols = re.findall(r" U (\w+)@(\S+)", run("nm", "--dynamic", "--undefined-only", library))
        for name in (name for name, version in symbols if version in _NEWER_VERSIONS):
            patchelf("--clear-symbol-version", name, library)
        _weaken_newer_versions(library)
        patchelf("--add-needed", BRIDGE, library)
    for name in (*LIBRARIES, *NEEDS):
        patchelf("--set-rpath", "$ORIGIN", (folder / name).resolve())


def _weaken_newer_versions(library: Path) -> None:
    with library.open("r+b") as file:
        section = ELFFile(file).get_section_by_name(".gnu.version_r")
        table = section.data()
        hashes = [
            each["vna_hash"] for _, names in section.iter_versions() for each in names if each.name in _NEWER_VERSIONS
        ]
        for number in hashes:
            table = table.replace(struct.pack("<IH", number, 0), struct.pack("<IH", number, _WEAK))
        file.seek(section["sh_offset"])
        file.write(table)
