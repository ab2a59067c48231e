"""Finding the builds that `invoke smoke` is to test."""

from collections.abc import Sequence

from apex_wheels.plan.job import Job
from apex_wheels.plan.matrix import Selection
from apex_wheels.plan.setup import Setup
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest
from apex_wheels.records.result import planned_folders, result_folders
from apex_wheels.system.errors import StageFailed


def built_jobs(setup: Setup, selection: Selection) -> list[Job]:
    """A replayed lock decides which there are, so that a cell which never arrived fails and is not skipped."""
    replayed = setup.replayed_lock()
    folders = planned_folders(setup.workspace, replayed) if replayed else result_folders(setup.workspace)
    distinct = {(folder.cell, folder.project): folder for folder in folders}
    jobs = []
    for folder in distinct.values():
        if selection.includes(folder.cell, folder.project):
            lock = replayed or Manifest.read(folder.path / MANIFEST_NAME).lock
            jobs.append(Job(lock, folder.cell, folder.project, setup.workspace, setup.config))
    return jobs


def require_all_built(setup: Setup, selection: Selection, jobs: Sequence[Job]) -> None:
    """Fail if there is no job, or none for a cell or a project that the flags named."""
    missing = []
    if selection.pythons and selection.branches and selection.families:
        cells = {job.cell for job in jobs}
        missing += [cell.name for cell in selection.cells(setup.config) if cell not in cells]
    if jobs and selection.projects:
        projects = {job.project.name for job in jobs}
        missing += [name for name in selection.projects if name not in projects]
    if missing or not jobs:
        raise StageFailed(
            f"{setup.workspace.dist} holds no build of {', '.join(missing) or 'the selected cells'}.",
            "Run `invoke build`, or copy the cell's folder there from the machine that built it.",
        )
