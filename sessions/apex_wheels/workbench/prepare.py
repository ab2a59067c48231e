"""Bringing the tree that a person works in up to checkout, patch or hipify."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from apex_wheels.environment.pythons import build_environment
from apex_wheels.pipeline.stack import on_its_torch
from apex_wheels.plan.job import Job
from apex_wheels.records.cell import branch_label
from apex_wheels.records.tree_state import TreeState
from apex_wheels.source.checkout import check_out
from apex_wheels.source.hipify import HipifyReport, hipify, hipify_by_script
from apex_wheels.source.patch import apply_patches, describe_patches
from apex_wheels.source.prepared import adopt, edits_in
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import git
from apex_wheels.system.workspace import exclusive

logger = logging.getLogger(__name__)
Goal = Literal["checkout", "patch", "hipify"]


@dataclass(frozen=True)
class Prepared:
    tree: Path
    state: TreeState
    hipified: HipifyReport | None = None


def prepare_tree(job: Job, goal: Goal) -> Prepared:
    """The work is done in a scratch copy, so a failure never leaves the person's tree half changed."""
    tree = job.workspace.tree(job.project.name, branch_label(job.cell.torch))
    if goal == "hipify" and (not job.toolchain.needs_hipify or job.recipe.hipify == "none"):
        goal = "patch"
    log = job.workspace.root / "logs" / f"{tree.name}.log"
    with exclusive(job.workspace.root / "locks" / tree.name), job.workspace.scratch(f"prepare {tree.name}") as scratch:
        log.unlink(missing_ok=True)
        staged = scratch / "tree"
        check_out(job, staged, log, with_history=True)
        head = git(staged, "rev-parse", "HEAD")
        state, found, report = TreeState(upstream=head, head=head), TreeState.of(tree), None
        current = found if found and not found.moving and found.upstream == head else None
        if current is None:
            adopt(tree, staged, state)  # so that a conflict below can be worked out there
            current = state
        if goal == "checkout":
            return Prepared(tree, current)
        try:
            applied = apply_patches(staged, job.patches, log)
        except StageFailed as conflict:
            raise StageFailed(conflict.cause, f"{conflict.hint}\nTree: {tree}") from None
        logger.info("%s: %s", tree.name, describe_patches(applied))
        state = state.changed(patches=applied, head=git(staged, "rev-parse", "HEAD"))
        if goal == "hipify":
            report, converter = _convert(job, staged, log)
            logger.info("%s: %s", tree.name, report.summary())
            state = state.changed(head=report.commit, hipified_with=converter)
        if _covers(current, state):
            if edits := edits_in(tree):
                logger.info("%s has %s, and was left as it is", tree, edits)
            return Prepared(tree, current, report)
        adopt(tree, staged, state)
        return Prepared(tree, state, report)


def _convert(job: Job, tree: Path, log: Path) -> tuple[HipifyReport, str]:
    """The report, and whose hipify it was."""
    if job.recipe.hipify == "script":
        return hipify_by_script(tree, job.recipe.hipify_script, log), job.recipe.hipify_script
    job = on_its_torch(job)
    return hipify(job, tree, build_environment(job, log), log), str(job.torch.version)


def _covers(current: TreeState, wanted: TreeState) -> bool:
    """Whether the tree already has all that is wanted, and perhaps more."""
    if current.patches is None or wanted.hipified_with not in (None, current.hipified_with):
        return False
    held, asked = ([each.sha256 for each in state.patches or () if each.commit] for state in (current, wanted))
    return held == asked and {each.sha256 for each in current.patches} == {each.sha256 for each in wanted.patches or ()}
