"""One wheel through every check."""

import re
from collections import Counter
from pathlib import Path

from apex_wheels.audit import gpu_checks, portability
from apex_wheels.audit.archive import Archive, open_wheel
from apex_wheels.audit.binaries import Binary
from apex_wheels.audit.contents import content_problems
from apex_wheels.audit.metadata import check_metadata
from apex_wheels.audit.ops import check_ops
from apex_wheels.audit.report import AuditReport, Expectation, FileSize, Kind, Library, Size
from apex_wheels.audit.symbols import SymbolResolver
from apex_wheels.projects import PROJECTS
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.findings import Findings, listing
from apex_wheels.system.workspace import sha256_of
from apex_wheels.toolchains import Toolchain, toolchain_named

_LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")


def audit_wheel(wheel: Path, expect: Expectation | None = None) -> AuditReport:
    """Judge a wheel by itself and, given `expect`, against what its build declared."""
    findings = Findings()
    library_dirs = expect.library_dirs if expect else ()
    with open_wheel(wheel, symbols=bool(library_dirs)) as archive:
        identity = check_metadata(archive, expect.requires_torch if expect else None, findings)
        ops = check_ops(archive, identity.name, expect, findings)
    binaries = sorted(archive.binaries, key=lambda binary: binary.path)
    allowed = expect or _packaged_recipe(identity.name)
    _check_archive(archive, allowed.partial_targets, findings)
    if expect:
        findings.problems += content_problems(archive, expect)

    needs = portability.WheelNeeds(binaries)
    toolchain = toolchain_named(expect.toolchain) if expect else portability.wheel_toolchain(identity, binaries)
    if toolchain and not expect:  # a build's GPU code has been compared with its targets already
        _check_vendor(binaries, toolchain, findings)
    for binary in binaries:
        findings.problems += portability.library_problems(binary, needs, toolchain, allowed.host_libraries)
        _check_cpu(binary, bool(allowed.cpu_flags), findings)
        findings.problems += gpu_checks.wave_size_problems(binary)
        findings.problems += gpu_checks.empty_kernel_problems(binary, allowed.empty_kernels)
    if toolchain:
        findings.problems += portability.package_problems(identity.requires, toolchain)
    for tag in identity.platforms:
        if problem := portability.tag_problem(tag, needs):
            findings.problems.append(problem)
    if expect:
        findings.problems += portability.floor_problems(needs, expect)

    preloaded = [pattern for project in PROJECTS for pattern in project.preloaded_libraries(archive)]
    resolver = SymbolResolver(binaries, library_dirs, preloaded) if library_dirs else None
    if binaries and not resolver:
        findings.not_checked.append(
            "Undefined symbols: they are checked only during a build, which has the right torch."
        )
    libraries = tuple(_library(binary, needs, resolver, findings) for binary in binaries)

    return AuditReport(
        ok=not findings.problems,
        problems=tuple(findings.problems),
        not_checked=tuple(findings.not_checked),
        wheel=wheel.name.encode(errors="replace").decode(),
        sha256=sha256_of(wheel),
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


def _packaged_recipe(distribution: str) -> Recipe:
    """A wheel of a packaged project gets the exceptions that our own build of it would. Any other gets none."""
    for project in PROJECTS:
        table = project.recipe_table()
        if table["distribution"] == distribution:
            return Recipe.model_validate(table)
    return Recipe(distribution="unknown")


def _check_archive(archive: Archive, may_be_partial: bool, findings: Findings) -> None:
    not_elf = [name for name, member in archive.members.items() if _LIBRARY_NAME.search(name) and not member.is_elf]
    if not_elf:
        findings.problems.append(f"These are named as libraries but are not ELF files: {listing(not_elf)}.")
    gpu_checks.check_bundles(archive.binaries, may_be_partial, findings)
    if count := archive.budget.unverified:
        findings.not_checked.append(f"The checksums of {count:,} compressed bundles; their targets were read.")


def _check_vendor(binaries: list[Binary], named: Toolchain, findings: Findings) -> None:
    found = {toolchain for binary in binaries for toolchain in binary.toolchains}
    if found and named not in found:
        vendors = listing(f"{toolchain.vendor}'s" for toolchain in found)
        findings.problems.append(f"The wheel is named for {named.title}, but all its GPU code is {vendors}.")


def _check_cpu(binary: Binary, allowed: bool, findings: Findings) -> None:
    if binary.cpu_level:
        fact = f"{binary.path} is built for {binary.cpu_level}, which some {binary.machine} machines cannot run"
        if allowed:
            findings.not_checked.append(f"{fact}; the recipe's `cpu_flags` allows that.")
        else:
            findings.problems.append(f"{fact}. Drop the compiler's -march or -m flags, or list them in `cpu_flags`.")


def _library(
    binary: Binary, needs: portability.WheelNeeds, resolver: SymbolResolver | None, findings: Findings
) -> Library:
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
