"""One cell through the stages."""

import logging
from pathlib import Path

from apex_wheels.compile.clangd import offer_database
from apex_wheels.environment.tools import set_up
from apex_wheels.pipeline import reuse, stack
from apex_wheels.pipeline.journal import Journal, fresh_manifest
from apex_wheels.plan.inputs import wheel_identity
from apex_wheels.plan.job import Job
from apex_wheels.plan.late_pins import lock_for_wheel
from apex_wheels.plan.tools import Tools
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.result import Result
from apex_wheels.system.errors import ApexWheelsError

logger = logging.getLogger(__name__)


def build_cell(planned: Job, *, force: bool = False) -> Manifest:
    """An audited wheel in the result folder, or else a record of the failure. The caller holds the cell's lock."""
    job = _ready_to_build(planned)
    previous = job.result.read()
    reason = "--force" if force else _reason_to_build(job, previous)
    if previous.manifest and previous.wheel and not reason:
        return _reuse(job, previous.manifest, previous.wheel)
    logger.info("%s: building, because %s", job.title, reason)
    journal = Journal.start(job)
    with job.workspace.scratch(f"build {job.title}") as scratch:
        _run_stages(journal, scratch / "tree")
    journal.drop_last_good()
    return journal.manifest


def _run_stages(journal: Journal, tree: Path) -> None:
    from apex_wheels.pipeline import audit, stages  # slow to import, and a reused wheel needs none

    stages.lock(journal)
    history = stages.checkout(journal, tree)
    base_version = stages.patch(journal, tree)
    tools = stages.environment(journal)
    stages.hipify(journal, tree, tools)
    identity = wheel_identity(journal.job, tools, base_version, history, journal.manifest.inputs)
    unpacked = stages.compile_tree(journal, tree, tools, identity)
    stages.package(journal, tree, unpacked, tools, identity)
    audit.audit(journal, tools)


def refuse_broken_lock(job: Job) -> None:
    """A cell that could not be locked fails on record, so that an earlier wheel does not pass for this run's."""
    if problem := job.problem:
        with Journal.start(job).stage("lock"):
            raise problem.error()


def _ready_to_build(planned: Job) -> Job:
    """A torch that the run builds itself exists only now. From here on, the job does not change."""
    refuse_broken_lock(planned)
    try:
        return stack.on_its_torch(planned)
    except stack.LeftOut:
        Journal.start(planned)  # an earlier wheel must not pass for this run's
        raise


def _reason_to_build(job: Job, previous: Result) -> str | None:
    reason = reuse.reason_in_the_lock(job, previous)
    if reason or previous.manifest is None:
        return reason
    try:
        tools = set_up(job)
        reason = reuse.reason_on_this_machine(job, tools, previous.manifest)
        return reason or _reason_in_siblings(job, tools, previous)
    except (ApexWheelsError, OSError):  # the stage that meets this again puts it on record
        return "its environment is no longer as it was"


def _reason_in_siblings(job: Job, tools: Tools, previous: Result) -> str | None:
    """A sibling may have lost what the wheel imports. The build's own audit then puts that on record."""
    if not (previous.wheel and job.lock.sources_of(job.cell).needs.get(job.project.name)):
        return None
    from apex_wheels.pipeline.import_trial import still_imports  # slow to import, and few projects need it

    return None if still_imports(job, tools, previous.wheel) else "it no longer imports beside its siblings"


def _reuse(job: Job, previous: Manifest, wheel: Path) -> Manifest:
    """The same wheel, now on record as this run's."""
    logger.info("%s: nothing changed, so the wheel is reused", job.title)
    current, journal = fresh_manifest(job), Journal(job, previous)
    journal.note(started=current.started, sources=current.sources, lock=lock_for_wheel(job, wheel))
    offer_database(job, moved=previous.sources[job.project.name].repo != job.source.repo)
    return journal.manifest
