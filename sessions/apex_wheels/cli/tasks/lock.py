"""`invoke lock` and `diff`."""

from collections import Counter
from dataclasses import asdict

from apex_wheels.cli.common import command, print_json, print_table, say
from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock


@command(without=("source_dir", "jobs"), out="Where to write the lock. Default: lock.json in the work folder")
def lock(cell_flags: CellFlags, flags: Flags, out: str = "", json: bool = False) -> None:
    """Freeze the commits, patches, packages and date of a run. A broken branch is marked, and the others go on."""
    from apex_wheels.nightly.locking import write_lock

    written = write_lock(cell_flags, flags, out)
    if json:
        print_json(
            {
                "path": written.path,
                "created": written.lock.created.isoformat(),
                "cells": list(written.lock.cells),
                "broken": {name: problem.cause for name, problem in written.problems.items()},
                "left_out": written.left_out,
            }
        )
    else:
        counts = Counter(_row(written.lock, cell) for cell in written.cells)
        rows = [(*row, str(count)) for row, count in counts.items()]
        print_table(("Branch", *written.lock.projects, "torch", "ROCm", "Cells"), rows)
        say(f"To build from it, set APEX_WHEELS_LOCK={written.path}")
    written.require_usable()


def _row(frozen: Lock, cell: Cell) -> tuple[str, ...]:
    revisions = [_revision(frozen, cell, project) for project in frozen.projects]
    packages = frozen.packages_if_locked(cell)
    versions = (packages.torch, packages.rocm or "") if packages else ("broken", "")
    return (cell.torch, *revisions, *versions)


def _revision(frozen: Lock, cell: Cell, project: str) -> str:
    source = frozen.sources_of(cell).projects.get(project)
    if frozen.left_out(cell, project):
        return "left out"
    if source is None or project in frozen.entry(cell).problems:
        return "broken"
    return source.version or (source.commit or "")[:12]


@command(
    old="The earlier lock, manifest or result folder; or a channel, for each cell's last wheel there",
    new="The later lock, manifest or result folder",
    markdown="Print Markdown",
    to="That channel's root, a folder or s3://bucket/prefix, instead of the configured one",
)
def diff(old: str, new: str, markdown: bool = False, json: bool = False, to: str = "") -> None:
    """Say what changed since an earlier run: commits, torch, ROCm, tools, patches, settings and kernels."""
    from apex_wheels.nightly.diff import compare
    from apex_wheels.nightly.diff_text import describe

    comparison = compare(old, new, to)
    if json:
        since = comparison.since.isoformat() if comparison.since else None
        changes = [asdict(each) for each in comparison.differences]
        print_json({"old": since, "new": comparison.until.isoformat(), "changes": changes})
    else:
        for line in describe(comparison, markdown=markdown):
            say(line)
