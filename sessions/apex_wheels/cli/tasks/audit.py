"""`invoke audit`."""

from collections import defaultdict
from typing import TYPE_CHECKING

from apex_wheels.cli.common import command, print_json, print_table, readable_size, say
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.workspace import typed_path
from apex_wheels.toolchains import TOOLCHAINS

if TYPE_CHECKING:
    from apex_wheels.audit import AuditReport, Library

_SUPPLIERS = {
    "system": "Linux",
    "torch": "torch",
    **{toolchain.name: toolchain.title for toolchain in TOOLCHAINS},
    "wheel": "the wheel itself",
    "unknown": "nothing that the policy knows",
}
_KINDS = {
    "device": "device code",
    "host": "host code",
    "debug": "debug information",
    "python": "Python",
    "sources": "C++ and GPU sources",
    "other": "other",
}
_LARGEST_FILES = 8


@command(wheel="The .whl file to read")
def audit(wheel: str, json: bool = False) -> None:
    """Read any wheel without running it: GPU code, portability, metadata and size."""
    from apex_wheels.audit import audit_wheel

    report = audit_wheel(typed_path(wheel))
    if json:
        print_json(report)
    else:
        say(f"{report.wheel}\nsha256 {report.sha256}")
        for section in (_gpu_code, _portability, _names, _size, _verdict):
            section(report)
    if not report.ok:
        raise StageFailed(f"The audit found {len(report.problems)} problem(s) in {report.wheel}.")


def _gpu_code(report: "AuditReport") -> None:
    say("\nIs the GPU code there?")
    holders = [library for library in report.libraries if library.bundles]
    if report.targets:
        say(f"In {len(holders)} of {len(report.libraries)} libraries.")
        print_table(["library", "bundles", "targets", "kernels"], map(_gpu_row, holders))
    else:
        say(f"No. No library in this wheel holds {' or '.join(toolchain.vendor for toolchain in TOOLCHAINS)} code.")
    if report.prebuilt_ops:
        say(f"Prebuilt ops: {', '.join(report.prebuilt_ops)}")
    if report.jit_ops:
        label = "Compiled on first use" if report.prebuilt_ops else "JIT only. Every op is compiled on first use"
        say(f"{label}, which takes a GPU compiler: {', '.join(report.jit_ops)}")


def _gpu_row(library: "Library") -> list[str]:
    compressed = f" ({library.compressed_bundles} compressed)" if library.compressed_bundles else ""
    targets = (f"{target} (partial)" if target in library.partial_targets else target for target in library.targets)
    spilling = sum(bool(kernel.spills) for kernel in library.kernels or ())
    kernels = f"{len(library.kernels):,} ({spilling:,} spilling)" if library.kernels else "-"
    return [library.path, f"{library.bundles}{compressed}", " ".join(targets), kernels]


def _portability(report: "AuditReport") -> None:
    say("\nIs it portable?")
    tagged = f"Tagged {', '.join(report.platform_tags) or 'nothing'}"
    if not report.libraries:
        say(f"{tagged}. It holds no Linux library.")
        return
    say(f"{tagged}; its libraries meet the limits of {report.earned_platform_tag}.")
    say(f"Needs at least: glibc {report.glibc or 'none'}, libstdc++ (GLIBCXX) {report.glibcxx or 'none'}.")
    groups = defaultdict(list)
    for name, supplier in report.needed.items():
        groups[supplier].append(name)
    for supplier, label in _SUPPLIERS.items():
        if supplier in groups:
            say(f"From {label}: {' '.join(groups[supplier])}")
    paths = dict.fromkeys(path for library in report.libraries for path in library.runpath)
    say(f"Search paths: {' '.join(paths) or 'none'}")


def _names(report: "AuditReport") -> None:
    from apex_wheels.audit.policy import vendor_of

    for toolchain in TOOLCHAINS:
        words, vendor, title = toolchain.code.borrowed_names, toolchain.vendor, toolchain.title
        named = [file.path for file in report.size.files if any(word in file.path.lower() for word in words)]
        if not named:
            continue
        say(f"\nWhy are files named {' or '.join(words)}?")
        count = f"{len(named)} file(s) are, such as {named[0]}."
        needed = " ".join(name for name in report.needed if vendor_of(name) is toolchain)
        if needed or any(target.startswith(toolchain.code.target_prefixes) for target in report.targets):
            say(f"{count} The wheel holds or needs {vendor} code; {title} libraries needed: {needed or 'none'}.")
        else:
            say(f"{count} They are only names: the wheel holds no {vendor} code and needs no {title} library.")
            if report.toolchain:
                say("Ports keep upstream's names for modules and interfaces, so that imports keep working.")


def _size(report: "AuditReport") -> None:
    size = report.size
    say(f"\nWhy is it this big?\n{_amount(size.packed)} packed, {_amount(size.unpacked)} unpacked.")
    print_table(
        ["kind", "unpacked", "share"],
        ([_KINDS[kind], _amount(part), f"{part / size.unpacked:.0%}"] for kind, part in size.kinds.items() if part),
    )
    say("")
    rows = []
    for file in size.files[:_LARGEST_FILES]:
        parts = [file.kinds.get(kind, 0) for kind in ("device", "host", "debug")]
        rows.append([file.path, *map(_amount, (file.packed, file.size, *parts))])
    print_table(["largest files", "packed", "unpacked", "device", "host", "debug"], rows)


def _verdict(report: "AuditReport") -> None:
    for title, lines in (("Not checked", report.not_checked), ("Problems", report.problems)):
        if lines:
            say(f"\n{title}")
        for line in lines:
            say("- " + line.replace("\n", "?"))
    if report.ok:
        say("\nNo problems found.")


def _amount(size: int) -> str:
    return readable_size(size) if size else "-"
