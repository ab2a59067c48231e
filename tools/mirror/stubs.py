"""Small libraries in place of the 4 GB of CUDA code that torch loads and a build never calls."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from tools.mirror.cache import run

TORCH_CUDA = "libtorch_cuda.so"
NVIDIA = ("libcudart.so.12", "libcupti.so.12", "libcudnn.so.9", "libcusparseLt.so.0", "libcufile.so.0")
SYSTEM = ("libstdc++.so.6", "libgcc_s.so.1", "libm.so.6", "libc.so.6")
HIP = ("libc10_hip.so", "libtorch_hip.so")
# ROCm's torch has these, and CUDA's has no counterpart.
_ONLY_IN_ROCM = (
    "_ZN3c103hip37HIPCachingAllocatorMasqueradingAsCUDA3getEv",
    "_ZN3c103hip37HIPCachingAllocatorMasqueradingAsCUDA30recordStreamMasqueradingAsCUDA"
    "ERKNS_7DataPtrENS0_27HIPStreamMasqueradingAsCUDAE",
)
_HIP_TYPES = {"CUstream_st": "ihipStream_t", "CUevent_st": "ihipEvent_t", "cudaError": "hipError_t"}
_MANGLED_PART = re.compile(r"[ST][0-9A-Z]?_|L[a-z]\d+E|(\d+)|.")

PRELUDE = r"""#include <stdio.h>
#include <stdlib.h>
__attribute__((unused)) static long refuse(const char *name) {
  fprintf(stderr, "No HIP GPUs are available: the mirror's torch is compile-only and has no %s\n", name);
  abort();
}
extern char class_type_info[] __asm__("_ZTVN10__cxxabiv117__class_type_infoE");
__attribute__((unused)) static long slot;
"""
NO_DRIVER = 35  # cudaErrorInsufficientDriver: what the real runtime says without a GPU
# The few functions that `import torch` calls, or whose result is no error code.
ANSWERS = {
    "cudaGetErrorString": '(long)"compile-only torch"',
    "cudaGetErrorName": '(long)"compile-only torch"',
    "_ZN4c10d15get_gil_checkerEv": "(long)&slot",
    "_ZN4c10d17nvshmem_extension20is_nvshmem_availableEv": "0",
    "_ZN3sdp28is_flash_attention_availableEv": "0",
}


def write_stubs(real: Iterable[Path], folder: Path) -> list[Path]:
    """Build libraries that define whatever `real` needs from the ones left out."""
    system = [Path(run("gcc", f"-print-file-name={name}").strip()) for name in SYSTEM]
    needed = _missing_symbols([*real, *system])
    return [_write_library(soname, needed[soname], folder) for soname in (TORCH_CUDA, *NVIDIA)]


def write_hip_libraries(c10_cuda: Path, torch_cuda: Path, folder: Path) -> None:
    """Build libraries that define what an extension may call in these two, with the names of ROCm's torch."""
    rows = re.findall(r" (\w) (_Z\w*c104cuda\w+)", _defined_in(c10_cuda))
    of_c10 = {_renamed(name, _as_hipified): "FUNC" if letter in "TW" else "OBJECT" for letter, name in rows}
    # hipify leaves the namespace at::cuda as it is.
    functions = re.findall(r" T (_ZNK?2at(?:4cuda|17CUDAGeneratorImpl)\w+)", _defined_in(torch_cuda))
    of_torch = [_renamed(name, lambda part: _HIP_TYPES.get(part, part)) for name in functions]
    _write_library(HIP[0], of_c10, folder)
    _write_library(HIP[1], dict.fromkeys([*of_torch, *_ONLY_IN_ROCM], "FUNC"), folder)


def _write_library(soname: str, kinds: dict[str, str], folder: Path) -> Path:
    source = folder / f"{soname}.c"
    definitions = (_define(index, name, kind, soname) for index, (name, kind) in enumerate(sorted(kinds.items())))
    source.write_text(PRELUDE + "".join(definitions))
    # NVIDIA versions each symbol with its library's soname.
    versioned = ["-Wl,--default-symver"] if soname in NVIDIA else []
    link = ["-shared", "-fPIC", "-s", f"-Wl,-soname,{soname}", *versioned]
    run("gcc", *link, source.name, "-o", soname, "-Wl,--as-needed", "-lstdc++", cwd=folder)
    source.unlink()
    return folder / soname


def _defined_in(library: Path) -> str:
    return run("nm", "--dynamic", "--defined-only", library)


def _as_hipified(name: str) -> str:
    return _HIP_TYPES.get(name) or name.replace("cuda", "hip").replace("CUDA", "HIP")


def _renamed(mangled: str, rename: Callable[[str], str]) -> str:
    """In a mangled symbol, each name follows its length."""
    parts, at = [], 0
    while part := _MANGLED_PART.match(mangled, at):
        at = part.end() + int(part[1] or 0)
        name = rename(mangled[part.end() : at])
        parts.append(f"{len(name)}{name}" if name else part[0])
    return "".join(parts)


def _missing_symbols(libraries: Iterable[Path]) -> dict[str, dict[str, str]]:
    defined, undefined = set(), {}
    for library in libraries:
        for line in run("readelf", "--dyn-syms", "--wide", library).splitlines():
            fields = line.split()
            if len(fields) < 8 or not fields[0][:-1].isdigit():
                continue
            kind, binding, _, section, symbol = fields[3:8]
            if section != "UND":
                defined.add(symbol.partition("@")[0])
            elif binding == "GLOBAL":
                undefined[symbol] = kind
    needed: dict[str, dict[str, str]] = defaultdict(dict)
    for symbol, kind in undefined.items():
        name, _, version = symbol.partition("@")
        if name not in defined and not name.startswith(("Py", "_Py")):
            needed[version or TORCH_CUDA][name] = kind
    return needed


def _define(index: int, name: str, kind: str, soname: str) -> str:
    if name.startswith("_ZTI"):
        # pybind11 reads a class's name from its typeinfo while torch is imported.
        return f'const void *s{index}[] __asm__("{name}") = {{class_type_info + 16, "{name[4:]}"}};\n'
    if kind == "OBJECT":
        return f'long s{index}[64] __asm__("{name}");\n'
    result = ANSWERS.get(name, str(NO_DRIVER) if soname in NVIDIA else f'refuse("{name}")')
    return f'long s{index}(void) __asm__("{name}");\nlong s{index}(void) {{ return {result}; }}\n'
