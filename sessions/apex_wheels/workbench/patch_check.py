"""Whether each branch's patches still apply to the commit that it pins. Nothing is installed or compiled."""

from collections.abc import Sequence
from dataclasses import dataclass

from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.pipeline.planner import Planner
from apex_wheels.plan.job import Job
from apex_wheels.records.tree_state import AppliedPatch
from apex_wheels.source.checkout import base_version, check_out
from apex_wheels.source.patch import apply_patches
from apex_wheels.system.errors import ApexWheelsError, error_for


@dataclass(frozen=True)
class PatchCheck:
    job: Job
    commit: str | None = None
    patches: tuple[AppliedPatch, ...] = ()
    error: ApexWheelsError | None = None


def check_branches(torch: Sequence[str], project: str) -> list[PatchCheck]:
    """Check one cell for each branch and vendor, since those decide the source."""
    planner = Planner(Flags(project=project), wait=False)
    matrix = planner.whole_matrix(CellFlags(torch=tuple(torch)))
    families = planner.replayed.families if planner.replayed else planner.setup.config.families
    distinct = {(cell.torch, families[cell.gfx].toolchain): cell for cell in matrix}
    cells = list(distinct.values())
    lock = planner.lock(cells, with_packages=False)
    return [_check(job) for job in planner.jobs(lock, cells)]


def require_all_apply(checks: Sequence[PatchCheck]) -> None:
    failed = [(check.job.cell.torch, check.error) for check in checks if check.error]
    if failed:
        causes = "".join(f"\n{branch}: {error}" for branch, error in failed)
        raise error_for(min(error.exit_code for _, error in failed), f"{len(failed)} of {len(checks)} failed.{causes}")


def _check(job: Job) -> PatchCheck:
    """Works in a scratch tree, so the one that a person edits is not touched."""
    if job.problem:
        return PatchCheck(job, error=job.problem.error())
    with job.workspace.scratch(f"check {job.title}") as scratch:
        try:
            check_out(job.project_source, scratch / "tree")
            applied = apply_patches(scratch / "tree", job.patches)
            base_version(job.project_source, scratch / "tree", job.cell.torch, job.toolchain)
        except ApexWheelsError as error:
            return PatchCheck(job, job.source.commit, error=error)
    return PatchCheck(job, job.source.commit, applied)
