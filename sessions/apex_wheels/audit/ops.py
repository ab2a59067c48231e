"""The declared ops against the libraries that the wheel holds, and their GPU code against the declared targets."""

from fnmatch import fnmatchcase

from apex_wheels.audit.archive import Archive
from apex_wheels.audit.binaries import Binary
from apex_wheels.audit.includes import check_jit_sources
from apex_wheels.audit.report import Expectation
from apex_wheels.projects import PROJECTS, Project
from apex_wheels.projects.base import WheelOps
from apex_wheels.system.findings import Findings, listing
from apex_wheels.toolchains import toolchain_named


def check_ops(archive: Archive, distribution: str, expect: Expectation | None, findings: Findings) -> WheelOps:
    project = next((each for each in PROJECTS if each.recognises(distribution, archive)), Project(distribution))
    declared = WheelOps(expect.ops.prebuilt, expect.ops.jit, style=expect.ops.style) if expect else None
    ops = project.check_ops(archive, declared, findings)
    check_jit_sources(archive, ops.jit_sources, findings)
    op_labels = {}  # how messages name each op's library that must hold GPU code
    for name in ops.prebuilt:
        archive.budget.add_records(len(archive.binaries))
        libraries = [binary for binary in archive.binaries if f".{binary.module}".endswith(f".{name}")]
        if expect and not libraries:
            findings.problems.append(
                f"The op {name} is declared prebuilt, but the wheel has no compiled library for it."
            )
        for binary in libraries:
            label = f"The op {name} ({binary.path})"
            _check_entry_point(binary, name.rpartition(".")[2], label, findings)
            if expect and (binary.bundles or name not in expect.ops.host_only):
                op_labels[binary.path] = label
    if expect:
        # Any library with GPU code must have the right targets, even if it is no declared op.
        gpu_libraries = [binary for binary in archive.binaries if binary.bundles or binary.path in op_labels]
        if gpu_libraries and not expect.targets:
            findings.problems.append("The build declares no GPU target.")
        else:
            for binary in gpu_libraries:
                _check_targets(binary, op_labels.get(binary.path), expect, findings)
    return ops


def _check_entry_point(binary: Binary, module: str, label: str, findings: Findings) -> None:
    if not binary.has_sections or module in binary.entry_points:
        return
    if binary.registers_ops and not binary.entry_points:  # torch loads such a library, and nothing imports it
        return
    others = f" It is built as the module {listing(binary.entry_points)}." if binary.entry_points else ""
    findings.problems.append(f"{label} cannot be imported: it has no function PyInit_{module}.{others}")


def _check_targets(binary: Binary, op_label: str | None, expect: Expectation, findings: Findings) -> None:
    code = toolchain_named(expect.toolchain).code
    wanted = set(map(code.canonical, expect.targets))
    missing = wanted - binary.targets
    extra = binary.targets - wanted - set(map(code.fall_back, wanted))
    if expect.partial_targets and extra <= binary.partial_targets:
        extra = frozenset()
    # With `partial_targets`, only the ops and the libraries that the recipe names must serve every target.
    is_named = op_label or any(fnmatchcase(binary.path, pattern) for pattern in expect.gpu_libraries)
    is_strict = is_named or not expect.partial_targets
    label = op_label or binary.path
    if missing:
        messages = findings.problems if is_strict else findings.not_checked
        messages.append(f"{label} has no code for {listing(missing)}; it holds {listing(binary.targets)}.")
    elif extra and is_strict:
        findings.problems.append(f"{label} holds code for {listing(extra)}, which the build did not ask for.")
