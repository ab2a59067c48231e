"""A comparison of two runs, as `invoke diff` prints it."""

import re
from collections.abc import Iterator, Sequence

from apex_wheels.nightly.diff import Comparison, Difference
from apex_wheels.nightly.reports import as_text
from apex_wheels.records.cell import Cell

_MAX_KERNELS_SHOWN = 50


def describe(comparison: Comparison, *, markdown: bool) -> Iterator[str]:
    yield f"## {_title(comparison)}\n" if markdown else _title(comparison)
    kernels = [each for each in comparison.differences if each.kind == "kernel"]
    sections = [_section(each, comparison.cells) for each in comparison.differences if each.kind != "kernel"]
    for heading, *lines in [*sections, *_kernel_sections(kernels)]:
        yield f"- {as_text(heading)}" if markdown else heading
        for line in lines:
            yield f"  - {as_text(line)}" if markdown else f"  {line}"


def _title(comparison: Comparison) -> str:
    channel = comparison.channel
    start = f"each cell's last wheel in {channel}" if channel else f"{comparison.since:%Y-%m-%d %H:%M}"
    period = f"from {start} to {comparison.until:%Y-%m-%d %H:%M} UTC"
    return f"Changes {period}" if comparison.differences else f"Nothing changed {period}"


def _section(change: Difference, compared: Sequence[Cell]) -> list[str]:
    """Return a heading, and then the lines under it."""
    old, new = change.old, change.new
    if change.kind == "cell":
        return [f"{change.name}: {old or new}", *change.cells]
    if change.kind == "commit":
        old, new = _abbreviated(old), _abbreviated(new)
    name = change.name if change.kind in ("torch", "rocm", "index") else f"{change.kind} {change.name}"
    lines = [f"{name}: {old or 'none'} -> {new or 'none'}{_where(change, compared)}"]
    lines += [f"{each['commit'][:12]} {each['subject']}" for each in change.commits]
    lines += [f"dropped: {each['commit'][:12]} {each['subject']}" for each in change.dropped]
    return [*lines, change.note] if change.note else lines


def _kernel_sections(kernels: Sequence[Difference]) -> Iterator[list[str]]:
    groups = {
        "appeared": [each for each in kernels if each.old is None],
        "vanished": [each for each in kernels if each.new is None],
        "began to spill": [each for each in kernels if each.old and each.new],
    }
    for what, group in groups.items():
        lines = [f"{each.name}: {each.new or each.old}" for each in group[:_MAX_KERNELS_SHOWN]]
        if len(group) > _MAX_KERNELS_SHOWN:
            lines.append(f"and {len(group) - _MAX_KERNELS_SHOWN} more, which --json lists")
        if lines:
            yield [f"kernels that {what}: {len(group)}", *lines]


def _abbreviated(revision: str | None) -> str | None:
    return revision and re.sub(r"^([0-9a-f]{12})[0-9a-f]{28}", r"\1", revision)


def _where(change: Difference, compared: Sequence[Cell]) -> str:
    """Name the branches, families or Pythons that the change touches, unless it touches all of them."""
    names = set(change.cells)
    touched = [cell for cell in compared if cell.name in names]
    parts = []
    for axis in ("torch", "gfx", "python"):
        values = dict.fromkeys(getattr(cell, axis) for cell in touched)
        if len(values) < len({getattr(cell, axis) for cell in compared}):
            parts.append(", ".join(values))
    return f" [{'; '.join(parts)}]" if parts else ""
