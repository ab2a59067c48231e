"""Many cells: built side by side under one job budget, tested one at a time, and each with an outcome."""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from apex_wheels.pipeline.build import build_cell
from apex_wheels.pipeline.smoke import NotTested, skip_smoke, smoke_cell, why_untestable, with_todays_checks
from apex_wheels.pipeline.stack import LeftOut, as_it_was_built, record_outcomes
from apex_wheels.plan.job import Job
from apex_wheels.projects import project_named, torch_builder
from apex_wheels.records.cell import Cell, branch_label
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.result import Result
from apex_wheels.records.smoke import Level
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.smoke.launcher import ProbeLauncher
from apex_wheels.source.prepared import edits_in
from apex_wheels.system import process
from apex_wheels.system.cores import job_budget
from apex_wheels.system.errors import ApexWheelsError, Refused, StageFailed, error_for

logger = logging.getLogger(__name__)
_one_test_at_a_time = threading.Lock()


class EarlierFailure(StageFailed):
    """The command did its work, and the verdict on the wheel is still a failure."""


@dataclass(frozen=True)
class CellOutcome:
    """What one command did for one job. `error` is the command's own; the rest is read from the result folder."""

    job: Job
    result: Result
    error: ApexWheelsError | None
    seconds: float

    @property
    def verdict(self) -> str:
        if isinstance(self.error, LeftOut):
            return "left out"
        if self.error and not isinstance(self.error, NotTested | EarlierFailure):
            return "failed"
        if self.result.failed:
            return "built, failed its test" if self.result.wheel else "failed"
        return "passed" if self.result.outcome == "passed" else "built, not tested"


def require_success(outcomes: Sequence[CellOutcome]) -> None:
    """Of several exit codes the lowest wins, so a broken build outranks a late upstream."""
    failed = {outcome.job.title: outcome.error for outcome in outcomes if outcome.error}
    if failed:
        # What was left out follows from another failure, whose code says more.
        code = min((error.exit_code for error in failed.values() if not isinstance(error, LeftOut)), default=1)
        raise error_for(code, f"{len(failed)} of {len(outcomes)} cells failed: {', '.join(failed)}")


def build_cells(jobs: Sequence[Job], *, force: bool = False, smoke: bool = True) -> list[CellOutcome]:
    _refuse_unbuilt_edits(jobs)
    _warn_of_missing_checks(jobs)
    by_cell: dict[Cell, list[Job]] = defaultdict(list)
    for job in jobs:
        by_cell[job.cell].append(job)
    budget = jobs[0].config.compiler.jobs or job_budget()
    # A cell keeps several compilers busy. More cells than this would only hold more copies of torch in memory.
    with ThreadPoolExecutor(budget // 2 + 2) as pool:
        finished = pool.map(partial(_build_and_test, force=force, smoke=smoke), by_cell.values())
        return [outcome for outcomes in finished for outcome in outcomes]


def _build_and_test(jobs: Sequence[Job], *, force: bool, smoke: bool) -> list[CellOutcome]:
    """Build all of one cell's projects before testing any, since a test installs the siblings that its wheel needs."""
    first = jobs[0]
    held = {name for job in jobs for name in _project_and_torch(job)}  # Another command may hold the cell's others.
    built = []
    try:
        with _holding(first, held) as release:
            for job in jobs:
                built.append(_attempt(job, partial(_build, force=force)))
                if job is not jobs[-1] and not job.project.provides_torch:
                    release[job.project.name]()  # Another command may use it while the next one compiles.
            if len(jobs) == 1:  # No lock was released, so nothing comes between the build and its test.
                return [_with_test(built[0], smoke)]
        with _holding(first, held):
            return [_with_test(outcome, smoke) for outcome in built]
    finally:
        with _holding(first, held):
            record_outcomes(first, held)


def _build(job: Job, *, force: bool) -> None:
    Verdicts(job.result.path).keep_latest()  # Otherwise the last verdict could seem to be the new run's.
    build_cell(job, force=force)


def _with_test(built: CellOutcome, smoke: bool) -> CellOutcome:
    if built.error:
        return built
    tested = _with_verdict(_attempt(built.job, partial(_test_if_possible, smoke=smoke)))
    return replace(tested, seconds=built.seconds + tested.seconds)


def _test_if_possible(job: Job, *, smoke: bool) -> None:
    manifest = _manifest_of(job)
    reason = why_untestable(job.cell.gfx, job.family) if smoke else "the smoke test was not asked for"
    if reason:
        skip_smoke(job, manifest, reason)
        return
    with _one_test_at_a_time:
        try:
            smoke_cell(as_it_was_built(job, manifest), manifest)
        except NotTested:
            if job.recipe.has_checks:
                raise


def smoke_cells(
    jobs: Sequence[Job], level: Level = "usual", timeout: float | None = None, under: str | None = None
) -> list[CellOutcome]:
    launcher = None if under is None else ProbeLauncher.parse(under)

    def smoke(job: Job) -> None:
        manifest = _manifest_of(job)
        job = with_todays_checks(as_it_was_built(job, manifest), manifest)
        smoke_cell(job, manifest.changed(lock=job.lock), level, timeout, launcher)

    def attempt(job: Job) -> CellOutcome:
        with _holding(job, _project_and_torch(job)):
            return _with_verdict(_attempt(job, smoke))

    return [attempt(job) for job in jobs]


def _manifest_of(job: Job) -> Manifest:
    manifest = job.result.manifest()
    if manifest is None:
        raise StageFailed(
            f"{job.title} is not built: {job.result.path} has no manifest.", "Build it, or copy its folder here."
        )
    return manifest


def _project_and_torch(job: Job) -> set[str]:
    return {project.name for project in (job.project, torch_builder(job.lock.projects)) if project}


def _with_verdict(outcome: CellOutcome) -> CellOutcome:
    """A command fails as long as the verdict on its wheel is a failure."""
    result = outcome.result
    if outcome.error or not result.failed:
        return outcome
    return replace(outcome, error=EarlierFailure(result.summary, result.remedy))


@contextlib.contextmanager
def _holding(job: Job, projects: Iterable[str]) -> Iterator[dict[str, Callable[[], None]]]:
    """Lock these projects' results in the job's cell. Yield for each a function that releases it early."""
    with contextlib.ExitStack() as held:
        release = {}
        for name in sorted(projects):  # in one order, so that two runs never wait for each other
            one = held.enter_context(contextlib.ExitStack())
            one.enter_context(job.workspace.cell_lock(project_named(name).qualify(job.cell.name)))
            release[name] = one.close
        yield release


def _attempt(job: Job, work: Callable[[Job], None]) -> CellOutcome:
    process.check_interrupted()
    started, error = time.monotonic(), None
    try:
        work(job)
    except ApexWheelsError as failure:
        error = failure
    return CellOutcome(job, job.result.read(), error, time.monotonic() - started)


def _warn_of_missing_checks(jobs: Sequence[Job]) -> None:
    for name in dict.fromkeys(job.project.name for job in jobs if not job.recipe.has_checks):
        logger.warning(
            "%s has no check of its results, so its wheel can be staged but never released. "
            "Add `smoke.checks` or `smoke.test_files` to its recipe, which `invoke recipe` prints.",
            name,
        )


def _refuse_unbuilt_edits(jobs: Sequence[Job]) -> None:
    """Whoever has edited the tree that `invoke checkout` made, and names no other source, expects those edits."""
    by_default = [job for job in jobs if not job.problem and job.source.chosen_by in ("pin", "branch")]
    for tree in {job.workspace.tree(job.project.name, branch_label(job.cell.torch)) for job in by_default}:
        if edits := edits_in(tree):
            raise Refused(
                f"{tree} has {edits}, which this build would leave out.",
                f"Build them with --source-dir {tree}, or commit them and run `invoke save-patches`. "
                "To build without them, move that folder away.",
            )
