"""What each cell would get from the configured origins and indexes. Nothing is built, and no wheel is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.pipeline.planner import Planner
from apex_wheels.plan.commits import Commits, SourceChoice
from apex_wheels.plan.job import Job
from apex_wheels.system.errors import ApexWheelsError, UpstreamError, UsageError
from apex_wheels.system.memo import Memo
from apex_wheels.system.redaction import redact


@dataclass(frozen=True)
class Availability:
    cell: str
    project: str
    ok: bool = False
    commit: str | None = None
    style: str | None = None
    torch: str | None = None
    rocm: str | None = None
    index: str | None = None
    download_bytes: int | None = None  # roughly, of the torch index's own packages
    note: str | None = None  # why it is not the newest torch
    problem: str | None = None
    hint: str | None = None


def ask_upstreams(cell_flags: CellFlags, flags: Flags) -> list[Availability]:
    planner = Planner(flags, wait=False)
    if planner.replayed:
        raise UsageError("--upstream cannot be used while APEX_WHEELS_LOCK is set.", "Unset it.")
    cells = planner.cells(cell_flags)
    jobs = planner.jobs(planner.lock(cells), cells)
    config, workspace = planner.setup.config, planner.setup.workspace
    commits = Commits(config, config.git_cache(workspace.cache), SourceChoice(), Memo())
    return [_availability(job, commits) for job in jobs]


def require_available(found: Sequence[Availability]) -> None:
    cells = {each.cell for each in found}
    if lacking := {each.cell for each in found if not each.ok}:
        raise UpstreamError(f"{len(lacking)} of {len(cells)} cells lack something upstream.")


def _availability(job: Job, commits: Commits) -> Availability:
    """Return what could be learnt before the first thing that is missing."""
    found = Availability(job.cell.name, job.project.name)
    try:
        found = replace(found, commit=job.source.commit)
        found = replace(found, style=_style(job, commits))
        if job.problem:
            raise job.problem.error()
        packages = job.packages
    except ApexWheelsError as error:
        return replace(found, problem=error.cause, hint=error.hint)
    return replace(
        found,
        ok=True,
        torch=packages.torch,
        rocm=packages.rocm,
        index=redact(job.torch.location),
        download_bytes=packages.download_bytes,
        note=packages.note or None,
    )


def _style(job: Job, commits: Commits) -> str:
    """Decide the style as a build does. Reading the file also shows that the origin has the commit."""
    has_builders = commits.read(job.source, "op_builder/all_ops.py") is not None
    return "jit" if has_builders and job.recipe.jit_loader else "classic"
