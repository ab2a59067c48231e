"""What `doctor --upstream` prints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from rich.filesize import decimal

from apex_wheels.cli.common import print_json, print_table, say
from apex_wheels.nightly.upstream import Prospect, prospects
from apex_wheels.pipeline.planner import Flags, Planner
from apex_wheels.plan.matrix import Selection
from apex_wheels.system.errors import UpstreamError, UsageError


def report_upstream(
    axes: tuple[Sequence[str], Sequence[str], Sequence[str]], project: str, installed: bool, json: bool
) -> None:
    planner = Planner(Flags(project=project, installed=installed), wait=False)
    if planner.replayed:
        raise UsageError("--upstream cannot be used while APEX_WHEELS_LOCK is set.", "Unset it.")
    cells = planner.cells(Selection.parse(planner.setup.config, *axes))
    found = prospects(planner.jobs(planner.lock(cells), cells))
    if json:
        print_json({"cells": [asdict(each) for each in found]})
    else:
        print_table(("Cell", "Project", "Commit", "Style", "torch", "ROCm", "Download", "Index"), map(_row, found))
        _print_remarks(found)
    if lacking := {each.cell for each in found if not each.ok}:
        raise UpstreamError(f"{len(lacking)} of {len(cells)} cells lack something upstream.")


def _row(found: Prospect) -> list[str]:
    size = decimal(found.download_bytes) if found.download_bytes else ""
    source = (found.cell, found.project, (found.commit or "")[:12], found.style)
    return [text or "" for text in (*source, found.torch or "LACKS", found.rocm, size, found.index)]


def _print_remarks(found: Sequence[Prospect]) -> None:
    """Each once, under the cells that it is about."""
    remarks: dict[str, dict[str, None]] = defaultdict(dict)
    for each in found:
        if remark := "\n".join(filter(None, (each.note, each.problem, each.hint))):
            remarks[remark][each.cell] = None
    for remark, cells in remarks.items():
        say(f"\n{', '.join(cells)}:\n{remark}")
