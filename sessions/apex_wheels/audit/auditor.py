"""One wheel through every check."""

import hashlib
import re
from collections import Counter, defaultdict
from pathlib import Path

from apex_wheels.audit import portability
from apex_wheels.audit.archive import Archive, open_wheel
from apex_wheels.audit.binaries import Binary
from apex_wheels.audit.contents import content_problems
from apex_wheels.audit.kernels import empty_kernel_problems
from apex_wheels.audit.metadata import check_metadata
from apex_wheels.audit.ops import check_ops
from apex_wheels.audit.report import AuditReport, Expectation, FileSize, Kind, Library, Size
from apex_wheels.audit.symbols import Resolver
from apex_wheels.projects import PROJECTS
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.findings import Findings, listing
from apex_wheels.system.model import read_toml
from apex_wheels.toolchains import toolchain_named

_LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")


def audit_wheel(wheel: Path, expect: Expectation | None = None) -> AuditReport:
    """Judge a wheel by itself and, given `expect`, against what its build declared."""
    findings = Findings()
    library_dirs = expect.library_dirs if expect else ()
    with open_wheel(wheel, symbols=bool(library_dirs)) as archive:
        identity = check_metadata(archive, expect.requires_torch if expect else None, findings)
        ops = check_ops(archive, identity.name, expect, findings)
    binaries = sorted(archive.binaries, key=lambda binary: binary.path)
    allowed = expect or _own_recipe(identity.name)
    _check_gpu_code(archive, bool(allowed and allowed.partial_targets), findings)
    if expect:
        findings.problems += content_problems(archive, expect)

    needs = portability.Needs(binaries)
    toolchain = toolchain_named(expect.toolchain) if expect else portability.wheel_toolchain(identity, binaries)
    held = {vendor for binary in binaries for vendor in binary.toolchains}
    if not expect and toolchain and held and toolchain not in held:  # a build's own targets say more
        owners = listing(f"{each.vendor}'s" for each in held)
        findings.problems.append(f"The wheel is named for {toolchain.title}, but all its GPU code is {owners}.")
    from_host = allowed.host_libraries if allowed else ()
    for binary in binaries:
        findings.problems += portability.library_problems(binary, needs, toolchain, from_host)
        _check_cpu(binary, bool(allowed and allowed.cpu_flags), findings)
        _check_kernels(binary, findings)
        findings.problems += empty_kernel_problems(binary, allowed.empty_kernels if allowed else ())
    if toolchain:
        findings.problems += portability.package_problems(identity.requires, toolchain)
    findings.problems += portability.tag_problems(identity.platforms, needs)
    if expect:
        findings.problems += portability.floor_problems(needs, expect)

    preloaded = [pattern for project in PROJECTS for pattern in project.preloaded_libraries(archive)]
    resolver = Resolver(binaries, library_dirs, preloaded) if library_dirs else None
    if binaries and not resolver:
        findings.not_checked.append(
            "Undefined symbols: they are checked only during a build, which has the right torch."
        )
    libraries = tuple(_library(binary, needs, resolver, findings) for binary in binaries)

    with wheel.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return AuditReport(
        ok=not findings.problems,
        problems=tuple(findings.problems),
        not_checked=tuple(findings.not_checked),
        wheel=wheel.name.encode(errors="replace").decode(),
        sha256=sha256,
        toolchain=toolchain.name if toolchain else None,
        targets=tuple(sorted({target for library in libraries for target in library.targets})),
        prebuilt_ops=ops.prebuilt,
        jit_ops=ops.jit,
        platform_tags=identity.platforms,
        earned_platform_tag=needs.earned_tag(),
        glibc=needs.floors.get("GLIBC"),
        glibcxx=needs.floors.get("GLIBCXX"),
        needed=needs.suppliers,
        libraries=libraries,
        size=_size(archive),
    )


def _own_recipe(distribution: str) -> Recipe | None:
    """A wheel of a project that we know is allowed what our own build of it would be."""
    tables = (read_toml(project.recipe_file)["projects"][project.name] for project in PROJECTS)
    return next((Recipe.model_validate(table) for table in tables if table["distribution"] == distribution), None)


def _check_cpu(binary: Binary, allowed: bool, findings: Findings) -> None:
    if binary.cpu_level:
        fact = f"{binary.path} is built for {binary.cpu_level}, which some {binary.machine} machines cannot run"
        if allowed:
            findings.not_checked.append(f"{fact}; the recipe's `cpu_flags` allows that.")
        else:
            findings.problems.append(f"{fact}. Drop the compiler's -march or -m flags, or list them in `cpu_flags`.")


def _check_kernels(binary: Binary, findings: Findings) -> None:
    groups = defaultdict(list)
    for kernel in binary.kernels:
        groups[kernel.target, kernel.wavefront_size].append(kernel.name)
    for (target, size), names in groups.items():
        if size not in binary.vendors[target].code.wave_sizes(target):
            findings.problems.append(
                f"{binary.path} has kernels for waves of {size} lanes, which {target} cannot run: {listing(names, 3)}."
            )


def _check_gpu_code(archive: Archive, may_be_partial: bool, findings: Findings) -> None:
    if hollow := [name for name, member in archive.members.items() if _LIBRARY_NAME.search(name) and not member.is_elf]:
        findings.problems.append(f"These are named as libraries but are not ELF files: {listing(hollow)}.")
    for binary in archive.binaries:
        if binary.bundles and not binary.targets:
            findings.problems.append(f"{binary.path} has offload bundles with no GPU code in them.")
        if partial := binary.partial_targets:
            counts = Counter(target for bundle in binary.bundles for target in bundle.targets & partial)
            shares = (f"{target} in {count}" for target, count in counts.items())
            (findings.not_checked if may_be_partial else findings.problems).append(
                f"{binary.path} has targets that only some of its {len(binary.bundles)} bundles hold, "
                f"so some kernels are missing on those GPUs: {listing(shares)}."
            )
        if binary.code_elsewhere:
            findings.not_checked.append(f"The targets of {binary.path}: its GPU code was moved out of the library.")
    if unlisted := [binary.path for binary in archive.binaries if not binary.all_kernels_listed]:
        findings.not_checked.append(
            f"Some kernels of {listing(unlisted)}: they are past a limit, or have no metadata that the audit can read."
        )
    if count := archive.budget.unverified:
        findings.not_checked.append(f"The checksums of {count:,} compressed bundles; their targets were read.")


def _library(binary: Binary, needs: portability.Needs, resolver: Resolver | None, findings: Findings) -> Library:
    floors = needs.floors_of([binary])
    return Library(
        path=binary.path,
        machine=binary.machine,
        targets=tuple(sorted(binary.targets)),
        partial_targets=tuple(sorted(binary.partial_targets)),
        bundles=len(binary.bundles),
        compressed_bundles=sum(bundle.compressed for bundle in binary.bundles),
        needed=binary.linkage.needed,
        runpath=binary.linkage.search_paths,
        glibc=floors.get("GLIBC"),
        glibcxx=floors.get("GLIBCXX"),
        symbols=resolver.check(binary, findings) if resolver else "not checked",
        kernels=binary.kernels,
        all_kernels_listed=binary.all_kernels_listed,
    )


def _size(archive: Archive) -> Size:
    kinds: Counter[Kind] = Counter()
    files = []
    for name, member in sorted(archive.members.items(), key=lambda item: (-item[1].size, item[0])):
        kinds.update(member.kinds)
        files.append(FileSize(path=name, size=member.size, packed=member.packed, kinds=member.kinds))
    return Size(
        packed=archive.path.stat().st_size, unpacked=kinds.total(), kinds=dict(kinds.most_common()), files=tuple(files)
    )
