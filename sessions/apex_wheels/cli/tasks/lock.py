"""`invoke lock`, `diff` and `check-patches`."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from apex_wheels.cli.common import command, print_json, print_table, say
from apex_wheels.plan.matrix import Selection, buildable
from apex_wheels.plan.setup import Setup
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock
from apex_wheels.system.errors import UsageError, error_for
from apex_wheels.system.workspace import typed_path

if TYPE_CHECKING:
    from apex_wheels.pipeline.planner import Planner

logger = logging.getLogger(__name__)
T = TypeVar("T")


@command(
    out="Where to write the lock. Default: lock.json in the work folder",
)
def lock(
    python: Sequence[str] = (),
    torch: Sequence[str] = (),
    gfx: Sequence[str] = (),
    project: str = "",
    repo_hashtag: str = "",
    gitrepo_origin: str = "",
    torch_dir: str = "",
    require_related_commit: bool = False,
    installed: bool = False,
    ops: Sequence[str] = (),
    skip_ops: Sequence[str] = (),
    out: str = "",
    json: bool = False,
) -> None:
    """Freeze the commits, patches, packages and date of a run. A broken branch is marked, and the others go on."""
    from apex_wheels.pipeline.planner import Flags, Planner
    from apex_wheels.plan.torch_sources import configured_source

    planner = Planner(
        Flags(
            project=project,
            repo_hashtag=repo_hashtag,
            gitrepo_origin=gitrepo_origin,
            torch_dir=torch_dir,
            require_related_commit=require_related_commit,
            installed=installed,
            ops=tuple(ops),
            skip_ops=tuple(skip_ops),
        )
    )
    workspace = planner.setup.workspace
    selection = Selection.parse(planner.setup.config, python, torch, gfx)
    covers_matrix = configured_source(planner.setup.config).covers_matrix
    cells = _whole_matrix(planner, selection) if covers_matrix else planner.cells(selection)
    frozen = planner.lock(cells)
    path = typed_path(out, workspace.home) if out else workspace.last_lock
    frozen.write(path)
    if path == workspace.last_lock:
        workspace.unbuilt_mark.touch()
    _report(frozen, cells, path, json)


def _report(frozen: Lock, cells: Sequence[Cell], path: Path, json: bool) -> None:
    problems = {cell.name: problem for cell in cells if (problem := frozen.problem_of(cell))}
    whole_cells = list(problems.values())
    left_out: dict[str, str] = {}
    for cell in cells:
        entry = frozen.entry(cell)
        own = {name: problem for name, problem in entry.problems.items() if problem != problems.get(cell.name)}
        problems |= {f"{name} {cell.name}": problem for name, problem in own.items()}
        left_out |= {f"{name} {cell.name}": reason for name, reason in entry.left_out.items()}
    for problem, title in _first_of_each(problems):
        logger.warning("%s:\n%s", title, problem.error())
    for reason, title in _first_of_each(left_out):
        logger.info("Left out: %s: %s.", title, reason)
    if json:
        broken = {name: problem.cause for name, problem in problems.items()}
        document = {"path": path, "created": frozen.created.isoformat(), "cells": list(frozen.cells)}
        print_json(document | {"broken": broken, "left_out": left_out})
    else:
        rows = Counter(_row(frozen, cell) for cell in cells)
        print_table(("Branch", *frozen.projects, "torch", "ROCm", "Cells"), [(*row, str(n)) for row, n in rows.items()])
        say(f"To build from it, set APEX_WHEELS_LOCK={path}")
    if len(whole_cells) == len(cells):
        raise error_for(min(problem.exit_code for problem in whole_cells), "No cell could be locked.")
    if not any(map(frozen.projects_of, cells)):
        raise UsageError("Every project is left out of every cell.", "Choose other cells, as with --torch.")


def _first_of_each(found: Mapping[str, T]) -> Iterator[tuple[T, str]]:
    """Each value once, with a title that names the first key that has it and counts the others."""
    for value in dict.fromkeys(found.values()):
        first, *others = (name for name, each in found.items() if each == value)
        yield value, f"{first} and {len(others)} more" if others else first


def _row(frozen: Lock, cell: Cell) -> tuple[str, ...]:
    def state_of(project: str) -> str:
        source = frozen.sources_of(cell).projects.get(project)
        if frozen.left_out(cell, project):
            return "left out"
        if source is None or project in frozen.entry(cell).problems:
            return "broken"
        return source.version or (source.commit or "")[:12]

    packages = frozen.packages.get(frozen.entry(cell).packages or "")
    versions = (packages.torch, packages.rocm or "") if packages else ("broken", "")
    return (cell.torch, *map(state_of, frozen.projects), *versions)


def _whole_matrix(planner: "Planner", selection: Selection) -> list[Cell]:
    """Unlike in a build, an axis that is left open is not narrowed to what suits this machine."""
    config = planner.setup.config
    if planner.replayed:
        return planner.cells(selection)
    return buildable(config, selection.cells(config), *planner.projects)


@command(
    old="The earlier lock, manifest or result folder; or a channel, for each cell's last wheel there",
    new="The later lock, manifest or result folder",
    markdown="Print Markdown",
    to="That channel's root, a folder or s3://bucket/prefix, instead of the configured one",
)
def diff(old: str, new: str, markdown: bool = False, json: bool = False, to: str = "") -> None:
    """Say what changed since an earlier run: commits, torch, ROCm, tools, patches, settings and kernels."""
    from apex_wheels.nightly.diff import Run, compare, compare_by_cell, describe
    from apex_wheels.nightly.reports import as_text
    from apex_wheels.publish.destination import Destination
    from apex_wheels.publish.published import Published

    setup = Setup.load()
    config, cache, after = setup.config, setup.workspace.cache, Run.read(typed_path(new))
    if channel := next((name for name in config.channels if name == old.strip().lower()), None):
        with Published.open(Destination.choose(config, setup.workspace, channel, to or None)) as published:
            last_good = published.last_good(after.lock)
            changes = compare_by_cell(last_good, published, after, config, cache)
        since = min((manifest.lock.created for manifest in last_good.values()), default=None)
        start, earlier = f"each cell's last wheel in {channel}", set(last_good)
    elif to:
        raise UsageError(f"--to needs a channel, and {old} is not one.", f"Name one of {', '.join(config.channels)}.")
    else:
        before = Run.read(typed_path(old))
        changes, since = compare(before, after, config, cache), before.lock.created
        start, earlier = f"{since:%Y-%m-%d %H:%M}", set(before.cells)
    if json:
        dates = {"old": since and since.isoformat(), "new": after.lock.created.isoformat()}
        print_json(dates | {"changes": [asdict(change) for change in changes]})
        return
    period = f"from {start} to {after.lock.created:%Y-%m-%d %H:%M} UTC"
    title = f"Changes {period}" if changes else f"Nothing changed {period}"
    say(f"## {title}\n" if markdown else title)
    compared = [cell for cell in after.cells if cell in earlier]
    for heading, *lines in describe(changes, compared):
        say(f"- {as_text(heading)}" if markdown else heading)
        for line in lines:
            say(f"  - {as_text(line)}" if markdown else f"  {line}")


@command()
def check_patches(torch: Sequence[str] = (), project: str = "", json: bool = False) -> None:
    """Try the patches on every branch's commit, without installing or compiling anything."""
    from apex_wheels.pipeline.planner import Flags, Planner
    from apex_wheels.source.patch import describe_patches
    from apex_wheels.workbench.patch_check import check_patches as check

    planner = Planner(Flags(project=project), wait=False)
    matrix = _whole_matrix(planner, Selection.parse(planner.setup.config, torch=torch))
    families = planner.replayed.families if planner.replayed else planner.setup.config.families
    cells = list({(cell.torch, families[cell.gfx].toolchain): cell for cell in matrix}.values())
    results = [check(job) for job in planner.jobs(planner.lock(cells, with_packages=False), cells)]
    if json:
        print_json(
            [
                {
                    "torch": each.job.cell.torch,
                    "project": each.job.project.name,
                    "commit": each.commit,
                    "patches": [
                        {"series": p.series, "name": p.name, "outcome": "applied" if p.commit else "already merged"}
                        for p in each.patches
                    ],
                    "error": each.error.cause if each.error else None,
                }
                for each in results
            ]
        )
    else:
        rows = [
            (
                r.job.cell.torch,
                r.job.project.name,
                (r.commit or "")[:12],
                "failed" if r.error else describe_patches(r.patches),
            )
            for r in results
        ]
        print_table(("Branch", "Project", "Commit", "Patches"), rows)
    if failed := [(each.job.cell.torch, each.error) for each in results if each.error]:
        causes = "".join(f"\n{branch}: {error}" for branch, error in failed)
        raise error_for(min(error.exit_code for _, error in failed), f"{len(failed)} of {len(results)} failed.{causes}")
