"""Bringing the tree that a person works in up to checkout, patch or hipify."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from apex_wheels.environment.pythons import build_environment
from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.pipeline.planner import Planner
from apex_wheels.pipeline.stack import on_its_torch
from apex_wheels.plan.job import Job
from apex_wheels.records.cell import Cell, branch_label
from apex_wheels.records.lock import Source
from apex_wheels.records.tree_state import AppliedPatch, TreeState
from apex_wheels.source.checkout import check_out
from apex_wheels.source.hipify import HipifyReport, hipify, hipify_by_script
from apex_wheels.source.patch import apply_patches, describe_patches
from apex_wheels.source.prepared import adopt, edits_in
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.git import git
from apex_wheels.system.workspace import exclusive

logger = logging.getLogger(__name__)
Goal = Literal["checkout", "patch", "hipify"]


@dataclass(frozen=True)
class Prepared:
    job: Job
    tree: Path
    state: TreeState
    hipified: HipifyReport | None = None

    @property
    def sources(self) -> Mapping[str, Source]:
        return self.job.lock.sources_of(self.job.cell).projects


def jobs_to_prepare(cell_flags: CellFlags, flags: Flags, goal: Goal, *, one_branch: bool) -> list[Job]:
    """Return a job for each project and branch, since the cells of a branch share a tree."""
    planner = Planner(flags)
    by_branch: dict[str, Cell] = {}
    for cell in planner.cells(cell_flags):
        by_branch.setdefault(cell.torch, cell)
    cells = list(by_branch.values())
    if one_branch and len(cells) > 1:
        raise UsageError("With --json, name one torch branch.")
    recipes = planner.setup.config.projects
    needs_torch = goal == "hipify" and any(recipes[name].hipify == "torch" for name in planner.projects)
    return planner.jobs(planner.lock(cells, with_packages=needs_torch), cells)


def prepare_tree(job: Job, goal: Goal) -> Prepared:
    """The work is done in a scratch copy, so a failure never leaves the person's tree half changed."""
    tree = job.workspace.tree(job.project.name, branch_label(job.cell.torch))
    if goal == "hipify" and job.converter == "none":
        goal = "patch"
    log = job.workspace.root / "logs" / f"{tree.name}.log"
    with exclusive(job.workspace.root / "locks" / tree.name), job.workspace.scratch(f"prepare {tree.name}") as scratch:
        log.unlink(missing_ok=True)
        staged = scratch / "tree"
        check_out(job.project_source, staged, log, with_history=True)
        head = git(staged, "rev-parse", "HEAD")
        state = TreeState(upstream=head, head=head)
        current = TreeState.of(tree)
        if current is None or current.moving or current.upstream != head:
            adopt(tree, staged, state)  # so that a conflict below can be worked out there
            current = state
        if goal == "checkout":
            return Prepared(job, tree, current)
        try:
            applied = apply_patches(staged, job.patches, log)
        except StageFailed as conflict:
            raise StageFailed(conflict.cause, f"{conflict.hint}\nTree: {tree}") from None
        logger.info("%s: %s", tree.name, describe_patches(applied))
        state = state.changed(patches=applied, head=git(staged, "rev-parse", "HEAD"))
        report = None
        if goal == "hipify":
            report, converter = _convert(job, staged, log)
            logger.info("%s: %s", tree.name, report.summary())
            state = state.changed(head=report.commit, hipified_with=converter)
        if _covers(current, state):
            if edits := edits_in(tree):
                logger.info("%s has %s, and was left as it is", tree, edits)
            return Prepared(job, tree, current, report)
        adopt(tree, staged, state)
        return Prepared(job, tree, state, report)


def _convert(job: Job, tree: Path, log: Path) -> tuple[HipifyReport, str]:
    """Return the report, and the script or the version of torch that converted the tree."""
    if job.converter == "script":
        return hipify_by_script(tree, job.recipe.hipify_script, log), job.recipe.hipify_script
    job = on_its_torch(job)
    python = build_environment(job, job.torch.find_python(job.cell.python), log)
    return hipify(tree, python, log), str(job.torch.version)


def _covers(current: TreeState, wanted: TreeState) -> bool:
    """Whether the tree already has all that is wanted, and perhaps more."""
    if current.patches is None or wanted.hipified_with not in (None, current.hipified_with):
        return False
    wanted_patches = wanted.patches or ()
    same_commits = _digests_of_commits(current.patches) == _digests_of_commits(wanted_patches)
    return same_commits and {each.sha256 for each in current.patches} == {each.sha256 for each in wanted_patches}


def _digests_of_commits(patches: Sequence[AppliedPatch]) -> list[str]:
    return [patch.sha256 for patch in patches if patch.commit]
