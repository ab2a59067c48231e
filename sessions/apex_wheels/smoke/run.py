"""The smoke test: runs an installed wheel on a GPU, and records the verdict beside the wheel."""

import logging
import tempfile
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from apex_wheels.projects import project_named
from apex_wheels.records.manifest import Manifest, WheelFile
from apex_wheels.records.smoke import SETUP, Level, SmokeRecord
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.smoke.environment import jit_cache, probe_environment
from apex_wheels.smoke.junit import JUNIT_NAME, junit_xml
from apex_wheels.smoke.launcher import ProbeLauncher
from apex_wheels.smoke.own_tests import forget_results, run_own_tests
from apex_wheels.smoke.probe import Probe, SmokeFindings
from apex_wheels.system.errors import UsageError
from apex_wheels.system.workspace import sha256_of, write_atomic

logger = logging.getLogger(__name__)

SMOKE_LOG = "logs/smoke.log"
USUAL_TIMEOUT = 900.0  # a GPU that other programs share may be ten times slower
LONG_TIMEOUT = 3600.0  # for compiling on first use, for the deep level, and under a launcher
_SUPPORTING_GROUPS = (SETUP, "kernels", "speed")  # they look at no result, so they alone cannot pass a wheel
_PROJECT_CHECKS = "project_checks"  # the name under which the probe imports them


def run_smoke(
    manifest: Manifest,
    folder: Path,
    python: Path,
    *,
    level: Level = "usual",
    timeout: float | None = None,
    toolchain_env: Mapping[str, str],
    launcher: ProbeLauncher | None = None,
    siblings: Sequence[Path] = (),
) -> SmokeRecord:
    """Test the wheel in `folder`, which is installed in the environment of `python`."""
    started = time.monotonic()
    folder, python = folder.absolute(), python.absolute()
    if changed := record_if_changed(manifest, folder):
        return changed
    wheel = _wheel_of(manifest)
    earlier = Verdicts(folder).on(wheel.sha256)
    if level == "usual" and earlier and earlier.failed_deep and not launcher:
        logger.warning("%s failed at the deep level, so only that level can clear it.", manifest.cell)
        level = "deep"
    if timeout is None:
        timeout = LONG_TIMEOUT if manifest.jit_only or level == "deep" or launcher else USUAL_TIMEOUT

    found = SmokeFindings()
    if overrides := manifest.family.toolchain.overrides():
        found.not_tested = f"{', '.join(overrides)} overrides the GPU's architecture, which is no evidence. Unset it."
    else:
        found = _examine(manifest, folder / wheel.name, python, level, timeout, toolchain_env, launcher)
    seconds = round(time.monotonic() - started, 1)
    record = _judge(manifest, found).changed(level=level, seconds=seconds, under=launcher.text if launcher else None)
    return _save(record.changed(beside=tuple(sibling.name for sibling in siblings)), folder)


def record_if_changed(manifest: Manifest, folder: Path) -> SmokeRecord | None:
    """The failure of a wheel whose bytes are not the manifest's, as after a copy that was cut short."""
    declared = _wheel_of(manifest)
    wheel = folder / declared.name
    if not wheel.is_file():
        raise UsageError(f"{wheel} is missing.", "Copy the cell's whole result folder, or build the cell again.")
    digest = sha256_of(wheel)
    if digest == declared.sha256:
        return None
    reason = f"{wheel.name} is not the file that the manifest describes. Copy or build it again."
    record = _judge(manifest, SmokeFindings(failure="wheel changed", reason=reason))
    return _save(record.changed(wheel_sha256=digest), folder)


def record_not_tested(manifest: Manifest, folder: Path, reason: str) -> SmokeRecord:
    """For a machine without the right GPU."""
    return _save(_judge(manifest, SmokeFindings(not_tested=reason or "No GPU was available.")), folder)


def _examine(
    manifest: Manifest,
    wheel: Path,
    python: Path,
    level: Level,
    timeout: float,
    toolchain_env: Mapping[str, str],
    launcher: ProbeLauncher | None,
) -> SmokeFindings:
    log = wheel.parent / SMOKE_LOG
    log.unlink(missing_ok=True)
    forget_results(wheel.parent)
    with tempfile.TemporaryDirectory(prefix="apex-wheels-smoke-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        env = probe_environment(manifest, python, scratch, toolchain_env)
        probe = Probe(python, scratch, env, log, timeout, launcher)
        probe.facts = _facts(manifest, wheel, probe)
        if checks := project_named(manifest.project).checks:
            probe.copy_package(checks, _PROJECT_CHECKS)
            probe.facts["project_checks"] = _PROJECT_CHECKS
        spec = manifest.recipe.smoke
        probe.run_checks(spec.active_limits)
        found = probe.findings
        has_failed = found.failure or any(check.outcome == "failed" for check in found.checks)
        if not (has_failed or found.not_tested) and (level == "deep" or not spec.only):
            run_own_tests(manifest, wheel.parent, probe, level)
    return probe.findings


def _facts(manifest: Manifest, wheel: Path, probe: Probe) -> dict[str, Any]:
    return {
        "wheel": str(wheel),
        "torch": manifest.versions.torch if manifest.versions else None,
        "family": manifest.gfx,
        "chips": manifest.family.reported_chips,
        "prebuilt": manifest.ops.prebuilt if manifest.ops else (),
        "jit_only": manifest.jit_only,
        "jit_cache": str(jit_cache(probe.scratch)),
        "seed": _wheel_of(manifest).sha256,
        "under_launcher": probe.launcher is not None,
        "project_checks": None,
        "spec": manifest.recipe.smoke.model_dump(),
    }


def _judge(manifest: Manifest, found: SmokeFindings) -> SmokeRecord:
    wheel = _wheel_of(manifest)
    record = SmokeRecord(
        outcome="failed",
        cell=manifest.cell,
        wheel=wheel.name,
        wheel_sha256=wheel.sha256,
        torch=found.torch,
        gpu=found.gpu,
        mode="jit" if manifest.jit_only else "prebuilt",
        finished=datetime.now(UTC),
        timings=tuple(found.timings),
        checks=tuple(found.checks),
        ops=found.ops,
        limits=found.limits,
        too_large=found.too_large,
        asked=manifest.recipe.smoke.asked(project_named(manifest.project).checks),
    )
    if found.failure:
        return record.changed(failure=found.failure, reason=found.reason)
    failed = [check for check in found.checks if check.outcome == "failed" and check.blocking]
    if failed:
        first = f"{failed[0].group}: {failed[0].name}: {failed[0].detail}"
        reason = f"{len(failed)} of {len(found.checks)} checks failed. The first is {first}"
        return record.changed(failure="check failed", reason=reason)
    if found.not_tested:
        return record.changed(outcome="not tested", reason=found.not_tested)
    if manifest.recipe.smoke.only:
        reason = "Only some checks ran, and none failed. Remove `smoke.only` to test the wheel."
        return record.changed(outcome="not tested", reason=reason)
    if not any(check.outcome == "passed" and check.group not in _SUPPORTING_GROUPS for check in found.checks):
        hint = f"Declare some under [projects.{manifest.project}.smoke]."
        if not manifest.recipe.has_checks:
            return record.changed(outcome="not tested", reason=f"The wheel loads, but its recipe has no checks. {hint}")
        reason = f"No check of the wheel's results ran. {hint}"
        return record.changed(failure="no checks", reason=reason)
    return record.changed(outcome="passed")


def _save(record: SmokeRecord, folder: Path) -> SmokeRecord:
    """`smoke.json` repeats the verdict that stands, unless this record overturns it or tells of a failure."""
    verdicts = Verdicts(folder)
    verdicts.save(record)
    latest = record
    if record.outcome != "failed":
        latest = verdicts.on(record.wheel_sha256) or record
    write_atomic(folder / JUNIT_NAME, junit_xml(latest))
    verdicts.save(latest)
    return record


def _wheel_of(manifest: Manifest) -> WheelFile:
    if manifest.wheel is None:
        raise UsageError(f"{manifest.cell} has no wheel to test.", "Build it first.")
    return manifest.wheel
