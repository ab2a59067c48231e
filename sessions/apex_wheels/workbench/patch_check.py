"""Whether each branch's patches still apply to the commit that it pins. Nothing is installed or compiled."""

from dataclasses import dataclass

from apex_wheels.plan.job import Job
from apex_wheels.records.tree_state import AppliedPatch
from apex_wheels.source.checkout import base_version, check_out
from apex_wheels.source.patch import apply_patches
from apex_wheels.system.errors import ApexWheelsError


@dataclass(frozen=True)
class PatchCheck:
    job: Job
    commit: str | None = None
    patches: tuple[AppliedPatch, ...] = ()
    error: ApexWheelsError | None = None


def check_patches(job: Job) -> PatchCheck:
    """Works in a scratch tree, so the one that a person edits is not touched."""
    if job.problem:
        return PatchCheck(job, error=job.problem.error())
    with job.workspace.scratch(f"check {job.title}") as scratch:
        try:
            check_out(job, scratch / "tree")
            applied = apply_patches(scratch / "tree", job.patches)
            base_version(job, scratch / "tree")
        except ApexWheelsError as error:
            return PatchCheck(job, job.source.commit, error=error)
    return PatchCheck(job, job.source.commit, applied)
