"""What each cell would get from the configured origins and indexes. Nothing is built, and no wheel is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from apex_wheels.plan.commits import Commits, SourceChoice
from apex_wheels.plan.job import Job
from apex_wheels.system.errors import ApexWheelsError, redact
from apex_wheels.system.memo import Memo


@dataclass(frozen=True)
class Prospect:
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


def prospects(jobs: Sequence[Job]) -> list[Prospect]:
    config, workspace = jobs[0].config, jobs[0].workspace
    commits = Commits(config, config.git_cache(workspace.cache), SourceChoice(), Memo())
    return [_prospect(job, commits) for job in jobs]


def _prospect(job: Job, commits: Commits) -> Prospect:
    """As much as could be learnt before the first thing that is missing."""
    found = Prospect(job.cell.name, job.project.name)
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
    """As the build decides it. Reading the file also shows that the origin has the commit."""
    has_builders = commits.read(job.source, "op_builder/all_ops.py") is not None
    return "jit" if has_builders and job.recipe.jit_loader else "classic"
