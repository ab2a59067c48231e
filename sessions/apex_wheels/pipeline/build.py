"""One cell through the stages."""

import logging
from pathlib import Path

from apex_wheels.compile import inputs, outside
from apex_wheels.compile.clangd import offer_database
from apex_wheels.compile.tools import set_up
from apex_wheels.pipeline import stack
from apex_wheels.pipeline.journal import Journal, fresh_manifest
from apex_wheels.plan.job import Job
from apex_wheels.plan.late_pins import lock_for_wheel
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.result import Result
from apex_wheels.system.errors import ApexWheelsError

logger = logging.getLogger(__name__)
_PATHS_SHOWN = 3


def build_cell(job: Job, *, force: bool = False) -> Manifest:
    """An audited wheel in the result folder, or else a record of the failure. The caller holds the cell's lock."""
    refuse_broken_lock(job)
    try:
        job = stack.on_its_torch(job)
    except stack.LeftOut:
        Journal.start(job)  # an earlier wheel must not pass for this run's
        raise
    previous = job.result.read()
    reason = "--force" if force else why_rebuild(job, previous)
    if previous.manifest and previous.wheel and not reason:
        return _reuse(job, previous.manifest, previous.wheel)
    logger.info("%s: building, because %s", job.title, reason)
    journal = Journal.start(job)
    with job.workspace.scratch(f"build {job.title}") as scratch:
        _run_stages(journal, scratch / "tree")
    journal.drop_last_good()
    return journal.manifest


def refuse_broken_lock(job: Job) -> None:
    """A cell that could not be locked fails on record, so that an earlier wheel does not pass for this run's."""
    if problem := job.problem:
        with Journal.start(job).stage("lock"):
            raise problem.error()


def _run_stages(journal: Journal, tree: Path) -> None:
    from apex_wheels.pipeline import audit, stages  # slow to import, and a reused wheel needs none

    stages.confirm_lock(journal)
    history = stages.checkout(journal, tree)
    base_version = stages.patch(journal, tree)
    tools = stages.environment(journal)
    stages.hipify(journal, tree, tools)
    stages.compile_wheel(journal, tree, tools, base_version, history)
    audit.audit(journal, tools)


def why_rebuild(job: Job, previous: Result) -> str | None:
    if previous.manifest is None:
        return "it was not built here before"
    if previous.wheel is None:
        return "its wheel is missing or was changed" if previous.manifest.audited else "its last build did not finish"
    if previous.manifest.recipe.tests != job.recipe.tests:
        return "other tests are to travel with it"
    before = previous.manifest.inputs
    try:
        changed = inputs.changes(before, inputs.planned_inputs(job))
        changed = changed or inputs.changes(before, inputs.machine_inputs(job, set_up(job)))
    except (ApexWheelsError, OSError):  # the stage that meets this again puts it on record
        return "its environment is no longer as it was"
    changed = changed or outside.changes(job.result.path)[:_PATHS_SHOWN]
    return f"these changed: {', '.join(changed)}" if changed else None


def _reuse(job: Job, previous: Manifest, wheel: Path) -> Manifest:
    """The same wheel, now on record as this run's."""
    logger.info("%s: nothing changed, so the wheel is reused", job.title)
    current, journal = fresh_manifest(job), Journal(job, previous)
    journal.note(started=current.started, sources=current.sources, lock=lock_for_wheel(job, wheel))
    offer_database(job, moved=previous.sources[job.project.name].repo != job.source.repo)
    return journal.manifest
