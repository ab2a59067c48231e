"""Checks of the GPU code in a library: its bundles, its targets and its kernels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from apex_wheels.audit.binaries import Binary
from apex_wheels.system.findings import Findings, listing

# These libraries compile a kernel for each kind of GPU or input, and leave empty those that they will not launch.
_EMPTY_ON_PURPOSE = ("rocprim::*", "hipcub::*", "thrust::*", "ck::*", "ck_tile::*", "at::*", "c10::*")
_MANGLED_START = re.compile(r"_Z+N?[KL]?")
_LENGTH = re.compile(r"L?(\d{1,4})")


def check_bundles(binaries: Sequence[Binary], may_be_partial: bool, findings: Findings) -> None:
    for binary in binaries:
        if binary.bundles and not binary.targets:
            findings.problems.append(f"{binary.path} has offload bundles with no GPU code in them.")
        if partial := binary.partial_targets:
            counts = Counter(target for bundle in binary.bundles for target in bundle.targets & partial)
            shares = listing(f"{target} in {count}" for target, count in counts.items())
            messages = findings.not_checked if may_be_partial else findings.problems
            messages.append(
                f"{binary.path} has targets that only some of its {len(binary.bundles)} bundles hold, "
                f"so some kernels are missing on those GPUs: {shares}."
            )
        if binary.code_elsewhere:
            findings.not_checked.append(f"The targets of {binary.path}: its GPU code was moved out of the library.")
    unlisted = [binary.path for binary in binaries if not binary.all_kernels_listed]
    if unlisted:
        findings.not_checked.append(
            f"Some kernels of {listing(unlisted)}: they are past a limit, or have no metadata that the audit can read."
        )


def wave_size_problems(binary: Binary) -> list[str]:
    groups = defaultdict(list)
    for kernel in binary.kernels:
        groups[kernel.target, kernel.wavefront_size].append(kernel.name)
    return [
        f"{binary.path} has kernels for waves of {size} lanes, which {target} cannot run: {listing(names, 3)}."
        for (target, size), names in groups.items()
        if size not in binary.vendors[target].code.wave_sizes(target)
    ]


def empty_kernel_problems(binary: Binary, allowed: Sequence[str]) -> list[str]:
    """An empty kernel launches without an error and leaves its output as it was.

    `allowed` are patterns for a kernel's name, with or without its namespaces.
    """
    patterns = (*allowed, *_EMPTY_ON_PURPOSE)

    def may_be_empty(name: str) -> bool:
        short_name = name.rpartition("::")[2]
        return any(fnmatchcase(name, pattern) or fnmatchcase(short_name, pattern) for pattern in patterns)

    found = (kernel for bundle in binary.bundles for kernel in bundle.empty_kernels)
    empty = [kernel for kernel in found if not may_be_empty(plain_name(kernel.name))]
    if not empty:
        return []
    names = listing(plain_name(kernel.name) for kernel in empty)
    targets = listing(kernel.target for kernel in empty)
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
    is_nested = "N" in start[0]
    parts = []
    position = start.end()
    while length := _LENGTH.match(symbol, position):  # each part of the name follows its length
        position = length.end() + int(length[1])
        parts.append(symbol[length.end() : position])
        if not is_nested:
            break
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol
