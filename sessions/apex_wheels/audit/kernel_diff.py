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
    stored = None
    with contextlib.suppress(ApexWheelsError):
        stored = AuditReport.read(folder / AUDIT_NAME)
    if stored and stored.sha256 == wheel.sha256 and all(one.kernels is not None for one in stored.libraries):
        return stored
    with contextlib.suppress(ApexWheelsError):
        if (report := audit_wheel(folder / wheel.name)).sha256 == wheel.sha256:
            return report
    logger.warning("Kernels are not compared: neither %s nor its %s was found.", wheel.name, AUDIT_NAME)
    return None


def kernel_changes(old: AuditReport, new: AuditReport) -> Iterator[tuple[str, str | None, str | None]]:
    """Each kernel's name, what it was and what it is. A target that only one of the wheels has is left out."""
    unlisted = {stem(one.path) for one in (*old.libraries, *new.libraries) if not one.all_kernels_listed}
    if unlisted:
        logger.warning("The kernels of %s are not compared, as the audit cannot list them all.", listing(unlisted))
    targets = set(old.targets or new.targets) & set(new.targets or old.targets)
    before, after = ({one.path: one.kernels or () for one in report.libraries} for report in (old, new))
    for library, was, now in differing(before, after):
        kernel = now or was
        assert kernel is not None
        if (
            library not in unlisted
            and kernel.target in targets
            and (not (was and now) or (now.spills and not was.spills))
        ):
            where = f"in {library} for {kernel.target}"
            first, second = (f"{one.spills} spills {where}" if one else None for one in (was, now))
            yield kernel.name, first, second


def differing(
    old: Mapping[str, Iterable[K]], new: Mapping[str, Iterable[K]]
) -> Iterator[tuple[str, K | None, K | None]]:
    """From the kernels of each library: the library, and what a kernel was and is."""
    before, after = _copies(old), _copies(new)
    for key in sorted(before.keys() | after.keys()):
        if before[key] != after[key]:
            yield key[0], _worst(before[key]), _worst(after[key])


def _copies(libraries: Mapping[str, Iterable[K]]) -> defaultdict[tuple[str, str, str], set[K]]:
    """A template may be compiled into several files of a library."""
    copies = defaultdict(set)
    for path, kernels in libraries.items():
        for kernel in kernels:
            copies[stem(path), kernel.name, kernel.target].add(kernel)
    return copies


def _worst(copies: set[K]) -> K | None:
    return max(copies, key=lambda kernel: (kernel.spills, kernel.vgprs, repr(kernel)), default=None)


def stem(library: str) -> str:
    """Its path, without the part of the name that differs for each Python."""
    folder, slash, name = library.rpartition("/")
    return folder + slash + name.partition(".")[0]
