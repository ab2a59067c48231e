"""One built cell through the smoke test."""

from dataclasses import replace

from apex_wheels.environment.pythons import smoke_environment
from apex_wheels.environment.tools import set_up
from apex_wheels.pipeline.journal import Journal, RunningStage
from apex_wheels.pipeline.stack import sibling_wheels
from apex_wheels.plan.credentials import refuse_withheld
from apex_wheels.plan.job import Job
from apex_wheels.plan.todays_checks import todays_checks
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.result import Result
from apex_wheels.records.settings import Family
from apex_wheels.records.smoke import Level, SmokeRecord
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.smoke.launcher import ProbeLauncher
from apex_wheels.smoke.run import record_if_changed, record_not_tested, run_smoke
from apex_wheels.system.errors import Refused, StageFailed
from apex_wheels.toolchains import detect_gpus


class NotTested(StageFailed):
    """The command fails, but the wheel has not."""


def why_untestable(name: str, family: Family) -> str | None:
    """Why this machine cannot test a family, if it cannot."""
    gpus = detect_gpus()
    real = sorted({gpu.arch for gpu in gpus if not gpu.forced})
    if set(real) & set(family.reported_chips):
        return None
    has = "no GPU"
    if gpus:
        has = f"only {', '.join(real) or 'a forced architecture'}"
    return f"{name} needs {' or '.join(family.chips)}, and this machine has {has}"


def skip_smoke(job: Job, manifest: Manifest, reason: str) -> None:
    """Put on record that this machine did not test the wheel. A GPU's verdict on the same bytes stands."""
    earlier = manifest.stages.get("smoke")
    if earlier is None or earlier.outcome not in ("passed", "failed"):
        journal = Journal(job, manifest)
        with journal.stage("smoke") as step:
            record_not_tested(manifest, journal.folder, reason)
            record = Verdicts(journal.folder).latest()
            assert record is not None
            step.outcome, step.detail = record.outcome, record.reason


def with_todays_checks(job: Job, manifest: Manifest) -> Job:
    """A check that the settings have gained since the build runs too."""
    checks = todays_checks(job.config, manifest.changed(lock=job.lock))
    for path, file in checks.active_files.items():
        travelled = any(f"{path}/".startswith(f"{shipped}/") for shipped in job.recipe.tests)
        if not (file.beside_settings or travelled):
            raise Refused(f"{job.title} was built without the test file {path}.", "Build it again.")
    recipes = job.lock.recipes | {job.project.name: job.recipe.changed(smoke=checks)}
    return replace(job, lock=job.lock.changed(recipes=recipes))


def smoke_cell(
    job: Job,
    manifest: Manifest,
    level: Level = "usual",
    timeout: float | None = None,
    launcher: ProbeLauncher | None = None,
) -> SmokeRecord:
    """Raises unless the wheel passes. The caller holds the cell's lock."""
    if not manifest.audited or manifest.wheel is None:
        raise Refused(f"{job.title} has no audited wheel to test.", "Build it first.")
    # An emulator's GPU exists only for the program that it starts.
    if not launcher and (reason := why_untestable(manifest.gfx, manifest.family)):
        skip_smoke(job, manifest, reason)
        raise NotTested(f"Not tested: {reason}.", f"Copy {job.result.path} to a machine with that GPU.")
    refuse_withheld(smoke=job.recipe.smoke)
    intact = job.result.read().wheel
    siblings = sibling_wheels(job, intact) if intact else []
    journal = Journal(job, manifest)
    with journal.stage("smoke") as step, job.workspace.scratch(f"smoke {job.title}") as scratch:
        wheel = journal.folder / manifest.wheel.name
        if not wheel.is_file():
            raise StageFailed(f"{wheel} is missing.", "Copy the cell's whole result folder, or build it again.")
        if changed := record_if_changed(manifest, journal.folder):  # before the installer trips over it
            raise StageFailed(f"The smoke test failed: {changed.reason}")
        install_log = step.log.with_name("smoke-install.log")
        python = smoke_environment(job, wheel, scratch / "env", install_log, siblings)
        compilers = set_up(job, install_log, as_a_user=True).variables() if manifest.jit_only else {}
        record = run_smoke(
            manifest,
            journal.folder,
            python,
            level=level,
            timeout=timeout,
            toolchain_env=compilers,
            launcher=launcher,
            siblings=siblings,
        )
        _judge(step, record, job.result.read(), launcher)
    if record.outcome != "passed":
        raise NotTested(f"Not tested: {record.reason}", f"Log: {step.log}")
    return record


def _judge(step: RunningStage, record: SmokeRecord, result: Result, launcher: ProbeLauncher | None) -> None:
    """Raise if the wheel has failed, now or before. Otherwise give the stage its outcome."""
    if record.outcome == "failed":
        raise StageFailed(f"The smoke test failed: {record.reason}")
    if result.rejected_by_gpu:
        said = "Every check passed" if record.outcome == "passed" else "Nothing was tested"
        raise StageFailed(f"{said}, but an earlier failure stands: {result.detail}", result.remedy)
    if launcher:  # A run under a launcher never replaces a GPU's verdict.
        step.outcome = result.verdict.outcome if result.verdict else "not tested"
        step.detail = record.reason or f"every check passed under `{launcher.text}`, which opens no gate"
    elif record.outcome != "passed":
        step.outcome, step.detail = record.outcome, record.reason
    elif record.gpu and result.verdict:
        step.detail = f"{record.mode}, on {record.gpu.name}{result.verdict.reservations}"
