"""The manifest of a running build: each stage's outcome, log and progress."""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from apex_wheels.compile.clangd import DATABASE
from apex_wheels.plan.job import Job
from apex_wheels.records.lock import TOOL
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest, Outcome, Stage, StageName, WheelFile
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.system.errors import ApexWheelsError, error_for, explained

logger = logging.getLogger(__name__)
LAST_GOOD = "last-good"  # keeps the previous wheel until a build succeeds; nothing publishes from it
ASSEMBLY = "gpu-assembly"  # the folder that --keep-assembly fills
_FIRST_HEARTBEAT_SECONDS = 3
_HEARTBEAT_SECONDS = 15


@dataclass
class RunningStage:
    """What a stage may say about itself while it runs."""

    log: Path
    outcome: Outcome = "passed"
    detail: str = ""
    progress: Callable[[], str] = str


class Journal:
    def __init__(self, job: Job, manifest: Manifest) -> None:
        self.job = job
        self.folder = job.result.path
        self.manifest = manifest

    @classmethod
    def start(cls, job: Job) -> "Journal":
        """Clear the last result, so that nothing but this run's output can be taken for it."""
        journal = cls(job, fresh_manifest(job))
        previous = job.result.read()
        Verdicts(journal.folder).keep_latest()
        journal.note()
        shutil.rmtree(journal.folder / ASSEMBLY, ignore_errors=True)
        if previous.wheel and not previous.rejected_by_gpu:
            journal.drop_last_good()
            (journal.folder / LAST_GOOD).mkdir()
            previous.wheel.rename(journal.folder / LAST_GOOD / previous.wheel.name)
        for path in (*journal.folder.iterdir(), *journal.folder.glob("logs/*")):
            if path.is_file() and path.name not in (MANIFEST_NAME, DATABASE):  # An editor needs the database meanwhile.
                path.unlink()
        return journal

    def drop_last_good(self) -> None:
        shutil.rmtree(self.folder / LAST_GOOD, ignore_errors=True)

    def note(self, **facts: Any) -> None:
        self.manifest = self.manifest.changed(**facts)
        self.manifest.write(self.folder / MANIFEST_NAME)

    @contextlib.contextmanager
    def stage(self, name: StageName) -> Iterator[RunningStage]:
        step = RunningStage(self.folder / "logs" / f"{name}.log")
        started = time.monotonic()
        step.log.parent.mkdir(exist_ok=True)
        step.log.write_text("", encoding="utf-8")

        def record(outcome: Outcome, detail: str = "", exit_code: int = 0) -> None:
            seconds = round(time.monotonic() - started, 2)
            stage = Stage(outcome=outcome, seconds=seconds, log=f"logs/{name}.log", detail=detail, exit_code=exit_code)
            self.note(stages={**self.manifest.stages, name: stage})
            if outcome != "running":
                said = f": {detail}" if detail and outcome != "failed" else ""
                logger.info("%s: %s %s in %.1f s%s", self.job.title, name, outcome, seconds, said)

        record("running")
        try:
            with _heartbeat(lambda: f"{self.job.title}: {name}, {time.monotonic() - started:.0f} s: {step.progress()}"):
                yield step
        except KeyboardInterrupt:
            record("interrupted", exit_code=1)
            raise
        except (ApexWheelsError, OSError) as cause:
            error = explained(cause, self.folder, self.job.workspace.cache) if isinstance(cause, OSError) else cause
            record("failed", error.cause, error.exit_code)
            with contextlib.suppress(OSError), step.log.open("a", encoding="utf-8") as log:  # the disk may be full
                log.write(f"{error}\n")
            hint = error.hint if str(step.log) in error.hint else f"{error.hint}\nLog: {step.log}".strip()
            raise error_for(error.exit_code, error.cause, hint) from None
        except Exception as bug:
            record("failed", repr(bug), 1)
            raise
        record(step.outcome, step.detail)


def fresh_manifest(job: Job) -> Manifest:
    cell, sources = job.cell, job.lock.sources_of(job.cell).projects
    torch_wheel = None
    if torch := job.built_torch:
        size = torch.wheel.stat().st_size
        torch_wheel = WheelFile(name=torch.wheel.name, version=torch.version, sha256=torch.sha256, size=size)
    return Manifest(
        cell=cell.name,
        project=job.project.name,
        python=cell.python,
        torch=cell.torch,
        gfx=cell.gfx,
        started=datetime.now(UTC),
        sources={**sources, TOOL: job.lock.tool},
        torch_wheel=torch_wheel,
        lock=job.recorded_lock,
    )


@contextlib.contextmanager
def _heartbeat(message: Callable[[], str]) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        pause = _FIRST_HEARTBEAT_SECONDS
        while not ended.wait(pause):
            logger.info("%s", message().removesuffix(": "))
            pause = min(2 * pause, _HEARTBEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
