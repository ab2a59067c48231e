"""Installing a wheel beside its torch, its siblings and its requirements, for the audit to import it."""

import importlib.metadata
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from apex_wheels.audit import AuditReport
from apex_wheels.audit.import_trial import Outcome, Trial
from apex_wheels.audit.portability import indirect_package_problem, other_vendor_of
from apex_wheels.pipeline.stack import LeftOut, sibling_wheels
from apex_wheels.plan.job import Job
from apex_wheels.plan.packages import only_from_torch_index
from apex_wheels.plan.tools import Tools
from apex_wheels.plan.torch_sources import Contents
from apex_wheels.plan.torch_sources.installing import pins_for, with_pins_of
from apex_wheels.records.needs import requirements_of, sibling_distributions
from apex_wheels.system.archives import metadata_of_wheel
from apex_wheels.system.environments import shared_environment
from apex_wheels.system.findings import listing
from apex_wheels.system.interpreters import describe
from apex_wheels.system.uv import install_wheels
from apex_wheels.system.workspace import fingerprint, sha256_of, write_atomic

logger = logging.getLogger(__name__)


def with_import_trial(job: Job, tools: Tools, wheel: Path, report: AuditReport, log: Path) -> AuditReport:
    if job.project.provides_torch:
        outcome = Outcome(not_checked="torch is imported by the builds that stand on it")
    else:
        wheels = _with_siblings(job, wheel)
        job = _with_late_pins(job, wheels)
        outcome = _try_unless_known(job, tools, wheels, report, log)
    if outcome.problem:
        return report.changed(ok=False, problems=(outcome.problem,))
    if outcome.not_checked:
        return report.changed(not_checked=(*report.not_checked, f"The import, on this machine: {outcome.not_checked}."))
    return report.changed(imported=outcome.imported)


def _with_siblings(job: Job, wheel: Path) -> list[Path]:
    try:
        return [wheel, *sibling_wheels(job, wheel)]
    except LeftOut:  # another job may build it, and the smoke test insists on it
        return [wheel]


def _with_late_pins(job: Job, wheels: Sequence[Path]) -> Job:
    key = job.lock.entry(job.cell).packages
    packages = job.lock.packages | {key: with_pins_of(wheels, job.packages, job.cell.python)}
    return replace(job, lock=job.lock.changed(packages=packages))


def _try_unless_known(job: Job, tools: Tools, wheels: list[Path], report: AuditReport, log: Path) -> Outcome:
    """Importing torch takes seconds, so these very bytes are not imported again among the same locked packages."""
    digests = [sha256_of(wheel) for wheel in wheels]
    locked = (tools.python.executable, job.packages.pins, job.recipe.smoke.imports)
    known = job.workspace.cache / "digests" / fingerprint("imported", digests, locked)
    if known.is_file() and not job.torch.preinstalled:
        return Outcome(imported=tuple(known.read_text(encoding="utf-8").split()))
    with job.workspace.scratch(f"import {job.title}") as scratch:
        outcome = _try(job, tools, wheels, report, scratch, log)
    if outcome.imported:
        write_atomic(known, " ".join(outcome.imported).encode())
    return outcome


def _try(job: Job, tools: Tools, wheels: list[Path], report: AuditReport, scratch: Path, log: Path) -> Outcome:
    site, python = scratch / "site", tools.python.executable
    install_wheels(python, wheels, "--target", site, log=log)
    env = {
        **{name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
        **tools.variables(),
        **job.toolchain.target_variables(job.family.targets),
        "HOME": str(scratch),
    }
    trial = Trial(report, site, python, env, tools.library_dirs, log, job.recipe.smoke.imports)
    required, siblings = _requirements(job, wheels)
    from_an_index = [line for line in required if _name(line) not in siblings]
    if problem := _brings_other_vendor(job, from_an_index, log):
        return Outcome(problem=problem)
    # The build's tools are left out, because a user lacks them.
    folders = list(tools.python.site_packages) if job.torch.preinstalled else [tools.torch.folder.parent]
    # Requirements may be large, and most wheels import without them.
    outcome = None if _folder_for(job, from_an_index).exists() else trial.run(folders)
    if outcome is None or (from_an_index and outcome.problem):
        folders = [*_install_requirements(job, from_an_index, log), *folders]
        outcome = trial.run(folders)
    distributions = importlib.metadata.distributions(path=[str(folder) for folder in (site, *folders)])
    absent = {_name(line) for line in required} - {canonicalize_name(each.name or "") for each in distributions}
    if outcome.missing_package and absent:
        return Outcome(not_checked=f"it needs {outcome.missing_package}, and {listing(absent)} is not installed")
    return outcome


def _brings_other_vendor(job: Job, requirements: Sequence[str], log: Path) -> str | None:
    """The lock is for all of a run's projects, so only an install tells whose requirements lead to such a package."""
    locked = pins_for(job.packages, job.cell.python)
    if not requirements or not any(other_vendor_of(name, job.toolchain) for name in locked):
        return None
    installed = importlib.metadata.distributions(path=list(map(str, _install_requirements(job, requirements, log))))
    return indirect_package_problem(map(_name, requirements), installed, job.toolchain)


def _requirements(job: Job, wheels: Sequence[Path]) -> tuple[list[str], set[str]]:
    """Return what the wheels require, and the names among that which only a wheel of ours may satisfy."""
    manifest = job.result.manifest()
    assert manifest
    metadata = [metadata_of_wheel(wheel) for wheel in wheels]
    required = sorted({line for text in metadata for line in requirements_of(manifest, text)})
    return required, {name for text in metadata for name in sibling_distributions(manifest, text)}


def _install_requirements(job: Job, requirements: Sequence[str], log: Path) -> Sequence[Path]:
    """Return the folders that hold these packages, as the lock pins them."""
    cache, base = job.workspace.cache, job.torch.find_python(job.cell.python)

    def install(folder: Path) -> Path:
        logger.info("%s: installing the wheel's requirements", job.title)
        return job.torch.install(job.config, cache, base, folder, Contents(requirements, with_torch=False), log)

    return describe(shared_environment(_folder_for(job, requirements), install)).site_packages


def _folder_for(job: Job, requirements: Sequence[str]) -> Path:
    """Unless one of them comes from torch's index, the folder serves the next night's torch too."""
    base, pins = job.torch.find_python(job.cell.python), pins_for(job.packages, job.cell.python)
    if not any(only_from_torch_index(_name(line)) for line in requirements):
        pins = {name: pin for name, pin in pins.items() if not only_from_torch_index(name)}
    key = fingerprint(base.executable.resolve(), base.version, requirements, pins)
    return job.workspace.cache / "envs" / key


def _name(line: str) -> str:
    return canonicalize_name(Requirement(line).name)
