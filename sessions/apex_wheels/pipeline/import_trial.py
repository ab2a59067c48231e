"""Installing a wheel beside its torch, its siblings and its requirements, for the audit to import it."""

import importlib.metadata
import os
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from apex_wheels.audit import AUDIT_NAME, AuditReport
from apex_wheels.audit.import_trial import Outcome, Trial
from apex_wheels.audit.portability import indirect_package_problem, other_vendor_of
from apex_wheels.environment.required import RequiredPackages
from apex_wheels.pipeline.stack import LeftOut, sibling_wheels
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.plan.torch_sources import TorchSource, locked_source
from apex_wheels.plan.torch_sources.installing import with_pins_of
from apex_wheels.records.needs import requirements_of, sibling_distributions
from apex_wheels.system.archives import metadata_of_wheel
from apex_wheels.system.findings import listing
from apex_wheels.system.uv import install_wheels
from apex_wheels.system.versions import requirement_name
from apex_wheels.system.workspace import fingerprint, sha256_of, write_atomic
from apex_wheels.toolchains import Toolchain


def with_import_trial(job: Job, tools: Tools, wheel: Path, report: AuditReport, log: Path) -> AuditReport:
    if job.project.provides_torch:
        outcome = Outcome(not_checked="torch is imported by the builds that stand on it")
    else:
        wheels = _with_siblings(job, wheel)
        outcome = _try_unless_known(job, tools, wheels, report, log)
    if outcome.problem:
        return report.changed(ok=False, problems=(outcome.problem,))
    if outcome.not_checked:
        return report.changed(not_checked=(*report.not_checked, f"The import, on this machine: {outcome.not_checked}."))
    return report.changed(imported=outcome.imported)


def still_imports(job: Job, tools: Tools, wheel: Path) -> bool:
    """Try an audited wheel again, beside the siblings that it has now. Its record stays as it is."""
    report = AuditReport.read(job.result.path / AUDIT_NAME)
    with job.workspace.scratch(f"siblings {job.title}") as scratch:
        return with_import_trial(job, tools, wheel, report, scratch / "import.log").ok


def _with_siblings(job: Job, wheel: Path) -> list[Path]:
    try:
        return [wheel, *sibling_wheels(job, wheel)]
    except LeftOut:  # another job may build it, and the smoke test insists on it
        return [wheel]


def _try_unless_known(job: Job, tools: Tools, wheels: list[Path], report: AuditReport, log: Path) -> Outcome:
    """Importing torch takes seconds, so these very bytes are not imported again among the same locked packages."""
    digests = [sha256_of(wheel) for wheel in wheels]
    torch = locked_source(with_pins_of(wheels, job.packages, job.cell.python), job.built_torch)
    locked = (tools.python.executable, torch.packages.pins, job.recipe.smoke.imports)
    known = job.workspace.cache / "digests" / fingerprint("imported", digests, locked)
    if known.is_file() and not job.torch.preinstalled:
        return Outcome(imported=tuple(known.read_text(encoding="utf-8").split()))
    with job.workspace.scratch(f"import {job.title}") as scratch:
        outcome = _try(job, tools, torch, wheels, report, scratch, log)
    if outcome.imported:
        write_atomic(known, " ".join(outcome.imported).encode())
    return outcome


def _try(
    job: Job, tools: Tools, torch: TorchSource, wheels: list[Path], report: AuditReport, scratch: Path, log: Path
) -> Outcome:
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
    lines = [line for line in required if requirement_name(line) not in siblings]
    from_an_index = RequiredPackages(lines, torch, torch.find_python(job.cell.python), job.config, job.workspace.cache)
    if problem := _brings_other_vendor(from_an_index, job.toolchain, log):
        return Outcome(problem=problem)
    # The build's tools are left out, because a user lacks them.
    folders = list(tools.python.site_packages) if job.torch.preinstalled else [tools.torch.folder.parent]
    # Requirements may be large, and most wheels import without them.
    outcome = None if from_an_index.folder.exists() else trial.run(folders)
    if outcome is None or (lines and outcome.problem):
        folders = [*from_an_index.install(log), *folders]
        outcome = trial.run(folders)
    distributions = importlib.metadata.distributions(path=[str(folder) for folder in (site, *folders)])
    absent = set(map(requirement_name, required)) - {canonicalize_name(each.name or "") for each in distributions}
    if outcome.missing_package and absent:
        return Outcome(not_checked=f"it needs {outcome.missing_package}, and {listing(absent)} is not installed")
    return outcome


def _brings_other_vendor(required: RequiredPackages, toolchain: Toolchain, log: Path) -> str | None:
    """The lock is for all of a run's projects, so only an install tells whose requirements lead to such a package."""
    if not required.lines or not any(other_vendor_of(name, toolchain) for name in required.pins):
        return None
    installed = importlib.metadata.distributions(path=list(map(str, required.install(log))))
    return indirect_package_problem(map(requirement_name, required.lines), installed, toolchain)


def _requirements(job: Job, wheels: Sequence[Path]) -> tuple[list[str], set[str]]:
    """Return what the wheels require, and the names among that which only a wheel of ours may satisfy."""
    manifest = job.result.manifest()
    assert manifest
    metadata = [metadata_of_wheel(wheel) for wheel in wheels]
    required = sorted({line for text in metadata for line in requirements_of(manifest, text)})
    return required, {name for text in metadata for name in sibling_distributions(manifest, text)}
