"""Running cells as Slurm jobs. Each is our own command with the run's lock, in a work folder that nodes share."""

import contextlib
import logging
import os
import re
import shlex
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from apex_wheels.nightly.groups import Group, group_cells, split_by_project
from apex_wheels.pipeline.build import refuse_broken_lock
from apex_wheels.pipeline.run import CellOutcome
from apex_wheels.pipeline.smoke import NotTested
from apex_wheels.plan.config import Config
from apex_wheels.plan.job import Job
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import MANIFEST_NAME
from apex_wheels.records.result import Result
from apex_wheels.records.settings import SlurmRequest
from apex_wheels.system import process
from apex_wheels.system.errors import ApexWheelsError, StageFailed, UsageError, error_for
from apex_wheels.system.workspace import exclusive

logger = logging.getLogger(__name__)
Verb = Literal["build", "smoke"]

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_FORGOTTEN = "ended"  # The job left the queue before we saw how it ended.
_LONGEST_POLL_SECONDS = 30
_OUTAGE_SECONDS = 900  # Running jobs survive an outage of the controller, so we wait this long for it.

# These would change what sbatch answers, or how the job runs. Others, such as SBATCH_ACCOUNT, are the user's defaults.
_UNWANTED_BY_SBATCH = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_SIGNAL", "SBATCH_ERROR", "GITHUB_OUTPUT")
# Each of these narrows or redirects squeue and scancel, so that a running job would seem to have ended.
_QUERY_FILTERS = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")


@dataclass(frozen=True)
class _Submitted:
    id: str
    cluster: str  # empty for the login node's own; ids are unique only within one
    log: Path

    def __str__(self) -> str:
        return f"Slurm job {self.id} on {self.cluster}" if self.cluster else f"Slurm job {self.id}"


@dataclass
class _Batch:
    """One Slurm job."""

    jobs: list[Job]
    before: list[Result]  # to tell this job's results from an earlier one's
    submitted: _Submitted | None = None
    error: ApexWheelsError | None = None
    state: str = ""


def _active(batches: Sequence[_Batch]) -> dict[_Submitted, _Batch]:
    return {each.submitted: each for each in batches if each.submitted and each.state not in (*_ENDED, _FORGOTTEN)}


def why_no_slurm() -> UsageError | None:
    if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
        return UsageError(f"Slurm's {', '.join(missing)} is not on PATH.", "Run this on the cluster's login node.")
    return None


def run_on_slurm(verb: Verb, jobs: Sequence[Job], command: Sequence[str]) -> list[CellOutcome]:
    """Submit `command` for each group of cells, wait, and give every job an outcome. Ctrl-C cancels what is left."""
    if obstacle := why_no_slurm():
        raise obstacle
    workspace = jobs[0].workspace
    outcomes: dict[str, CellOutcome] = {}
    for job in jobs:
        if obstacle_of_job := _obstacle(verb, job):
            outcomes[job.title] = CellOutcome(job, job.result.read(), obstacle_of_job, 0)
    ready = [job for job in jobs if job.title not in outcomes]
    (workspace.root / "slurm").mkdir(parents=True, exist_ok=True)
    batches: list[_Batch] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_cancel, batches)
        for group in _groups(verb, ready):
            members = [job for job in ready if job.cell in group.cells and job.project.name in group.projects]
            batch = _Batch(members, [_read_result(job) for job in members])
            batches.append(batch)
            prefix = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{verb}-{group.name}-"
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=workspace.root / "slurm"))
            stack.enter_context(exclusive(folder))
            try:
                batch.submitted = _submit(verb, group, members, command, folder)
            except ApexWheelsError as error:
                batch.error = error
        _wait(batches)
    for batch in batches:
        for job, before in zip(batch.jobs, batch.before, strict=True):
            outcomes[job.title] = _outcome(verb, batch, job, before)
    return [outcomes[job.title] for job in jobs]


def _groups(verb: Verb, jobs: Sequence[Job]) -> Iterator[Group]:
    """Tests have time limits of their own, so the projects of a cell share a GPU job."""
    for group in group_cells(dict.fromkeys(job.cell for job in jobs)):
        projects = dict.fromkeys(job.project.name for job in jobs if job.cell in group.cells)
        whole = replace(group, projects=tuple(projects))
        yield from split_by_project(whole, jobs[0].lock) if verb == "build" else [whole]


def _obstacle(verb: Verb, job: Job) -> ApexWheelsError | None:
    """What would make the job fail after its wait in the queue."""
    if verb == "smoke":
        manifest = job.result.manifest()
        if manifest and manifest.audited:
            return None
        return StageFailed(f"{job.title} has no audited wheel to test.", "Build it first.")
    try:
        with job.workspace.cell_lock(job.project.qualify(job.cell.name)):
            refuse_broken_lock(job)
    except ApexWheelsError as error:
        return error
    return None


def _request(verb: Verb, config: Config, family: str) -> SlurmRequest:
    if verb == "build":
        return config.slurm.build
    for name, request in config.slurm.smoke.items():
        if config.family_name(name) == family:
            return request.changed(gres=request.gres or "gpu:1")
    raise UsageError(
        f"The settings do not say which Slurm nodes have a GPU of {family}.",
        f"Set `partition` and `gres` under [slurm.smoke.{family}] in apex-wheels.toml.",
    )


def _submit(verb: Verb, group: Group, members: Sequence[Job], command: Sequence[str], folder: Path) -> _Submitted:
    first = members[0]
    workspace = first.workspace
    request = _request(verb, first.config, group.gfx)
    lock = first.lock.only(group.cells) if verb == "build" else _lock_for_tests(members)
    lock.write(folder / "lock.json")
    places = {
        "APEX_WHEELS_LOCK": folder / "lock.json",
        "APEX_WHEELS_WORKDIR": workspace.root,
        "APEX_WHEELS_CACHE": workspace.cache,
    }
    log = folder / "job.log"
    command = [*command, f"--project={','.join(group.projects)}"]
    options = {
        "job-name": f"{verb}-{group.name}",
        "nodes": 1,
        "partition": request.partition,
        "gres": request.gres,
        "cpus-per-task": request.cpus,
        "mem": request.memory,
        "time": request.minutes,
        "chdir": workspace.home,
        "output": _not_a_pattern(str(log)),
        "export": "ALL",
        "no-requeue": True,
        **request.options,
        "parsable": True,
        "wrap": shlex.join(["exec", "env", *(f"{name}={path}" for name, path in places.items()), *command]),
    }
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value]
    answer = process.run(["sbatch", *flags], env=_environment_without(_UNWANTED_BY_SBATCH), check=False)
    # A site's plugins may print lines of their own.
    given = re.search(r"(?m)^(\d+)(?:;(\S+))?$", answer.stdout)
    if not answer.ok or not given:
        raise UsageError(
            f"Slurm refused the job: {answer.tail()}",
            "Check [slurm] in apex-wheels.toml. An account, a wckey or a cluster goes in `options`.",
        )
    submitted = _Submitted(given[1], given[2] or "", log)
    logger.info("%s: %s %s. Log: %s", submitted, verb, group.name, log)
    return submitted


def _not_a_pattern(path: str) -> str:
    """Slurm fills in `%j` and the like, unless the path has a backslash. Then it takes those as escapes."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _environment_without(prefixes: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def _cluster_flags(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _lock_for_tests(jobs: Sequence[Job]) -> Lock:
    """A lock that only names what to test. The cells may be of several runs; each test goes by its own manifest."""
    locks = [job.lock.only([job.cell]) for job in jobs]
    tables: dict[str, dict[str, object]] = defaultdict(dict)
    for lock in locks:
        for name in ("recipes", "families", "sources", "packages", "cells"):
            tables[name] |= getattr(lock, name)
    return locks[0].changed(projects=tuple(dict.fromkeys(job.project.name for job in jobs)), **tables)


def _wait(batches: Sequence[_Batch]) -> None:
    """Asks squeue, once for each cluster. A cluster without accounting never answers sacct."""
    started = time.monotonic()
    answered: dict[str, float] = {}
    while active := _active(batches):
        time.sleep(min(_LONGEST_POLL_SECONDS, 0.5 + (time.monotonic() - started) / 20))
        for cluster in {job.cluster for job in active}:
            command = [
                "squeue",
                *_cluster_flags(cluster),
                "--me",
                "--all",
                "--noheader",
                "--states=all",
                "--format=%i %T %r",
            ]
            queue = process.run(command, env=_environment_without(_QUERY_FILTERS), check=False)
            if queue.ok:
                answered[cluster] = time.monotonic()
                _note_states({job: batch for job, batch in active.items() if job.cluster == cluster}, queue.stdout)
            elif time.monotonic() - answered.get(cluster, started) > _OUTAGE_SECONDS:
                raise StageFailed(f"Slurm has not answered for {_OUTAGE_SECONDS} s:\n{queue.tail()}")


def _note_states(batches: dict[_Submitted, _Batch], queue: str) -> None:
    rows = [line.split(None, 2) for line in queue.splitlines()]
    listed = {row[0]: row[1:] for row in rows if len(row) == 3}
    for job, batch in batches.items():
        state, reason = listed.get(job.id, (_FORGOTTEN, "None"))
        if state == "PENDING" and reason != "None":
            state += f" ({reason})"
        if state != batch.state:
            logger.info("%s: %s", job, state)
        batch.state = state


def _cancel(batches: Sequence[_Batch]) -> None:
    for job in _active(batches):
        logger.info("Cancelling %s", job)
        process.clean_up(["scancel", *_cluster_flags(job.cluster), job.id], _environment_without(_QUERY_FILTERS))


def _read_result(job: Job) -> Result:
    # NFS answers from its cache. Listing the folders makes it ask the server.
    with contextlib.suppress(FileNotFoundError):
        for folder in reversed((job.result.path / MANIFEST_NAME).relative_to(job.workspace.root).parents):
            list((job.workspace.root / folder).iterdir())
    return job.result.read()


def _outcome(verb: Verb, batch: _Batch, job: Job, before: Result) -> CellOutcome:
    result = _read_result(job)
    reported = (result.manifest, result.smoke) != (before.manifest, before.smoke)
    if batch.error or not reported:
        result = Result(job.cell, job.project, result.folder)
    stages = result.manifest.stages if result.manifest else {}
    seconds = sum(stage.seconds for name, stage in stages.items() if (name == "smoke") == (verb == "smoke"))
    # A pass under a launcher leaves the result as it was, so there the job's own ending counts.
    passed = result.outcome == "passed" or (reported and batch.state == "COMPLETED")
    done = result.wheel is not None if verb == "build" else passed
    return CellOutcome(job, result, None if done else batch.error or _why_not_done(batch, result), seconds)


def _why_not_done(batch: _Batch, result: Result) -> ApexWheelsError:
    assert batch.submitted
    output = batch.submitted.log
    if batch.state in ("FAILED", _FORGOTTEN):
        if result.outcome == "not tested":
            return NotTested(f"Not tested: {result.detail}.", f"Log: {output}")
        if result.outcome in ("failed", "upstream"):
            return error_for(result.exit_code, result.detail, f"Log: {result.log or output}")
    advice = {"TIMEOUT": "Raise `minutes` under [slurm]. ", "OUT_OF_MEMORY": "Raise `memory` under [slurm]. "}
    never = "finished" if result.manifest else "reported"
    return StageFailed(
        f"{batch.submitted} is {batch.state}, and the cell never {never}.",
        f"{advice.get(batch.state, '')}Log: {output}",
    )
