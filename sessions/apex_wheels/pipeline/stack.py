"""Several projects in one cell: the torch and the siblings that each one needs, and what became of each."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from apex_wheels.plan.job import Job
from apex_wheels.plan.torch_sources import BuiltTorch
from apex_wheels.projects import Project, project_named, torch_builder
from apex_wheels.projects.pytorch.triton import TRITON
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest, ProjectOutcome
from apex_wheels.records.needs import projects_needed
from apex_wheels.records.result import Result
from apex_wheels.system.archives import metadata_of_wheel
from apex_wheels.system.errors import StageFailed


class LeftOut(StageFailed):
    """A project was not tried, because a project that it needs is not there."""


def on_its_torch(job: Job) -> Job:
    """Where the lock builds torch, the job with that wheel. No other torch ever stands in for it."""
    builder = torch_builder(job.lock.projects)
    if builder is None or builder == job.project:
        return job
    torch = _result_of(job, builder)
    hint = f"Build {builder} first, or copy the cell's whole result folder."
    if torch.manifest is None or torch.manifest.wheel is None or not torch.manifest.audited:
        raise LeftOut(f"Left out: {torch.folder} holds no audited torch of this run.", hint)
    if torch.wheel is None:
        raise LeftOut(f"Left out: {torch.folder / torch.manifest.wheel.name} is missing or was changed.", hint)
    return replace(job, built_torch=BuiltTorch(torch.wheel, torch.manifest.wheel.version, torch.sha256))


def as_it_was_built(job: Job, manifest: Manifest) -> Job:
    """The job for testing a wheel: with the lock and the very torch that it was built with."""
    job = on_its_torch(replace(job, lock=job.config.restore_credentials(manifest.lock)))
    if manifest.torch_wheel and job.built_torch and job.built_torch.sha256 != manifest.torch_wheel.sha256:
        raise LeftOut(f"Left out: torch was built again after {job.project}.", f"Build {job.project} again too.")
    return job


def sibling_wheels(job: Job, wheel: Path) -> list[Path]:
    """Our wheels that must be installed beside this one for its test, apart from torch."""
    manifest = job.result.manifest()
    assert manifest
    found = {job.project.name: wheel}
    pending = list(projects_needed(manifest.changed(lock=job.lock), metadata_of_wheel(wheel), to_test=True).items())
    for name, extras in pending:
        project = project_named(name)
        if name == job.project.name or project.provides_torch:
            continue
        sibling = job.result_of(project).read()
        if not (sibling.manifest and sibling.wheel and _torch_of(sibling.manifest) == _torch_of(manifest)):
            raise LeftOut(
                f"Left out: {job.project} needs {name}, and {sibling.folder} holds no audited wheel for its torch.",
                f"Build {name} too, or copy the cell's whole result folder.",
            )
        found[name] = sibling.wheel
        further = projects_needed(sibling.manifest, metadata_of_wheel(sibling.wheel), extras)
        pending += [need for need in further.items() if need not in pending]
    return [path for path in found.values() if path != wheel]


def _torch_of(manifest: Manifest) -> str:
    if manifest.torch_wheel:
        return manifest.torch_wheel.sha256
    return manifest.lock.packages_of(manifest.matrix_cell).torch


def record_outcomes(job: Job, held: Collection[str]) -> None:
    """Tell the cell's manifests how each project ended. `held` are the projects whose locks the caller holds."""
    if job.lock.sources_of(job.cell).problem:
        return
    results = {name: _result_of(job, project_named(name)) for name in job.lock.projects}
    outcomes = {
        name: _outcome(results[name]) if name in results else _taken_ready_made(job, name)
        for name in job.lock.sources_of(job.cell).projects
    }
    for name in held:
        result = results[name]
        if result.manifest and result.manifest.projects != outcomes:
            result.manifest.changed(projects=outcomes).write(result.folder / MANIFEST_NAME)


def _result_of(job: Job, project: Project) -> Result:
    """The result has no manifest if its folder holds a build of another set."""
    result = job.result_of(project).read()
    lock = result.manifest and result.manifest.lock
    ours = lock and lock.projects == job.lock.projects and job.lock.agrees_with(lock, job.cell)
    return result if ours else Result(result.cell, project, result.folder)


def _outcome(result: Result) -> ProjectOutcome:
    manifest = result.manifest
    if manifest and manifest.wheel and result.wheel:
        return ProjectOutcome(outcome="built", version=manifest.wheel.version)
    if manifest and manifest.stages:
        return ProjectOutcome(outcome="failed", reason=f"{result.stage}: {result.detail or result.outcome}")
    return ProjectOutcome(outcome="left out", reason="torch was not built" if manifest else "this run did not reach it")


def _taken_ready_made(job: Job, project: str) -> ProjectOutcome:
    """The outcome of Triton, and of PyTorch where only its pins were read."""
    packages = job.lock.packages_if_locked(job.cell)
    version = packages and (packages.triton if project == TRITON else packages.torch)
    return ProjectOutcome(outcome="left out", version=version, reason="a ready-made wheel is used")
