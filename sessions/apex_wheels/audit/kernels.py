"""Kernels that do nothing. They launch without an error and leave their output as it was."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from apex_wheels.audit.binaries import Binary
from apex_wheels.system.findings import listing

# These libraries compile a kernel for each kind of GPU or input, and leave empty those that they will not launch.
_EMPTY_ON_PURPOSE = ("rocprim::*", "hipcub::*", "thrust::*", "ck::*", "ck_tile::*", "at::*", "c10::*")
_MANGLED_START = re.compile(r"_Z+N?[KL]?")
_LENGTH = re.compile(r"L?(\d{1,4})")


def empty_kernel_problems(binary: Binary, allowed: Sequence[str]) -> list[str]:
    """`allowed` are patterns for a kernel's name, with or without its namespaces."""

    def may_be_empty(name: str) -> bool:
        spellings = (name, name.rpartition("::")[2])
        return any(fnmatchcase(each, pattern) for each in spellings for pattern in (*allowed, *_EMPTY_ON_PURPOSE))

    found = (kernel for bundle in binary.bundles for kernel in bundle.empty_kernels)
    empty = [kernel for kernel in found if not may_be_empty(plain_name(kernel.name))]
    if not empty:
        return []
    names, targets = listing(plain_name(kernel.name) for kernel in empty), listing(kernel.target for kernel in empty)
    return [
        f"{binary.path} has kernels that do nothing on {targets}: {names}. A body under `#if __CUDA_ARCH__` is left "
        "out for AMD's GPUs: add `|| defined(__HIP_DEVICE_COMPILE__)` with a patch. If a kernel is never launched, "
        "name it in the recipe's `empty_kernels`."
    ]


def plain_name(symbol: str) -> str:
    """A C++ function's name with its namespaces, and without its arguments. Any other name stays as it is."""
    start = _MANGLED_START.match(symbol)
    if not start:
        return symbol
    parts: list[str] = []
    at, is_nested = start.end(), "N" in start[0]
    while (is_nested or not parts) and (length := _LENGTH.match(symbol, at)):
        at = length.end() + int(length[1])
        parts.append(symbol[length.end() : at])
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol
