"""How the kernels of two wheels differ."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from apex_wheels.audit import AUDIT_NAME, AuditReport, audit_wheel
from apex_wheels.binary.gpu_code import Kernel
from apex_wheels.records.manifest import WheelFile
from apex_wheels.system.errors import ApexWheelsError
from apex_wheels.system.findings import listing

logger = logging.getLogger(__name__)
K = TypeVar("K", bound=Kernel)


def report_in(folder: Path, wheel: WheelFile) -> AuditReport | None:
    """The build's own report or, where that lists no kernels, a new one of the wheel beside it."""
    with contextlib.suppress(ApexWheelsError):
        stored = AuditReport.read(folder / AUDIT_NAME)
        if stored.sha256 == wheel.sha256 and all(library.kernels is not None for library in stored.libraries):
            return stored
    with contextlib.suppress(ApexWheelsError):
        fresh = audit_wheel(folder / wheel.name)
        if fresh.sha256 == wheel.sha256:
            return fresh
    logger.warning("Kernels are not compared: neither %s nor its %s was found.", wheel.name, AUDIT_NAME)
    return None


def kernel_changes(old: AuditReport, new: AuditReport) -> Iterator[tuple[str, str | None, str | None]]:
    """The kernels that came, went or began to spill: the name, and the state before and after.

    A target that only one of the wheels has is left out.
    """
    unlisted = {stem(one.path) for one in (*old.libraries, *new.libraries) if not one.all_kernels_listed}
    if unlisted:
        logger.warning("The kernels of %s are not compared, as the audit cannot list them all.", listing(unlisted))
    targets = set(old.targets or new.targets) & set(new.targets or old.targets)
    for library, was, now in differing(_kernels_by_library(old), _kernels_by_library(new)):
        kernel = now or was
        assert kernel is not None
        if library in unlisted or kernel.target not in targets:
            continue
        if was is None or now is None or (now.spills and not was.spills):
            yield kernel.name, _describe(was, library), _describe(now, library)


def _kernels_by_library(report: AuditReport) -> dict[str, tuple[Kernel, ...]]:
    return {library.path: library.kernels or () for library in report.libraries}


def _describe(kernel: Kernel | None, library: str) -> str | None:
    return f"{kernel.spills} spills in {library} for {kernel.target}" if kernel else None


def differing(
    old: Mapping[str, Iterable[K]], new: Mapping[str, Iterable[K]]
) -> Iterator[tuple[str, K | None, K | None]]:
    """Compare the kernels of each library. Yields the library, the old kernel and the new one, where they differ."""
    before, after = _copies(old), _copies(new)
    for key in sorted(before.keys() | after.keys()):
        if before[key] != after[key]:
            yield key[0], _worst(before[key]), _worst(after[key])


def _copies(libraries: Mapping[str, Iterable[K]]) -> defaultdict[tuple[str, str, str], set[K]]:
    """Group by library, name and target, since a template may be compiled into several files of a library."""
    copies = defaultdict(set)
    for path, kernels in libraries.items():
        for kernel in kernels:
            copies[stem(path), kernel.name, kernel.target].add(kernel)
    return copies


def _worst(copies: set[K]) -> K | None:
    return max(copies, key=lambda kernel: (kernel.spills, kernel.vgprs, repr(kernel)), default=None)


def stem(library: str) -> str:
    """The library's path, without the part of the name that differs for each Python."""
    folder, slash, name = library.rpartition("/")
    return folder + slash + name.partition(".")[0]
