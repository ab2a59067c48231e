"""What a build declares to the audit, and what the audit answers."""

from pathlib import Path
from typing import Literal

from apex_wheels.binary.gpu_code import Kernel
from apex_wheels.records.manifest import Ops
from apex_wheels.system.model import Model, Stored

AUDIT_NAME = "audit.json"
Kind = Literal["device", "host", "debug", "python", "sources", "other"]


class Expectation(Model):
    targets: tuple[str, ...]
    toolchain: str
    ops: Ops
    requires_torch: str | None = None  # the exact version that Requires-Dist must pin
    library_dirs: tuple[Path, ...] = ()  # where undefined symbols must be found
    max_glibc: str | None = None
    max_glibcxx: str | None = None
    # The recipe's keys of the same names.
    contents: tuple[str, ...] = ()
    gpu_libraries: tuple[str, ...] = ()
    host_libraries: tuple[str, ...] = ()
    required_libraries: tuple[str, ...] = ()
    partial_targets: bool = False
    cpu_flags: tuple[str, ...] = ()
    empty_kernels: tuple[str, ...] = ()


class Library(Model):
    path: str
    machine: str
    targets: tuple[str, ...]  # in any bundle; NVIDIA's PTX reads compute_90
    partial_targets: tuple[str, ...]  # in some bundles only
    bundles: int
    compressed_bundles: int
    needed: tuple[str, ...]
    runpath: tuple[str, ...]
    glibc: str | None
    glibcxx: str | None
    symbols: Literal["resolved", "missing", "not checked"]
    kernels: tuple[Kernel, ...] | None = None  # None in a report from before they were read
    all_kernels_listed: bool = False


class FileSize(Model):
    path: str
    size: int
    packed: int
    kinds: dict[Kind, int]


class Size(Model):
    packed: int
    unpacked: int
    kinds: dict[Kind, int]
    files: tuple[FileSize, ...]  # largest first


class AuditReport(Stored):
    ok: bool
    problems: tuple[str, ...]
    not_checked: tuple[str, ...]
    wheel: str
    sha256: str
    toolchain: str | None  # None for a wheel that serves several vendors, or none
    targets: tuple[str, ...]
    prebuilt_ops: tuple[str, ...]
    jit_ops: tuple[str, ...]
    platform_tags: tuple[str, ...]
    earned_platform_tag: str
    glibc: str | None
    glibcxx: str | None
    needed: dict[str, str]  # each needed library, and who supplies it
    libraries: tuple[Library, ...]
    size: Size
    imported: tuple[str, ...] = ()  # the modules that a fresh process imported from the installed wheel
