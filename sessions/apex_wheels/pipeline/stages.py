"""Each stage of a build: do the work, and put what came of it in the manifest."""

import logging
import shutil
import time
from pathlib import Path
from typing import Literal

from packaging.version import Version

from apex_wheels.audit import earned_platform_tag
from apex_wheels.compile import backend, outside
from apex_wheels.compile.progress import progress, unsplit_files
from apex_wheels.environment.tools import set_up
from apex_wheels.package import naming, wheel
from apex_wheels.pipeline.journal import Journal
from apex_wheels.plan import inputs
from apex_wheels.plan.job import Job
from apex_wheels.plan.late_pins import lock_for_wheel
from apex_wheels.plan.tools import Tools
from apex_wheels.plan.version import History, Identity
from apex_wheels.projects.base import UnpackedWheel
from apex_wheels.records.manifest import TESTS_ARCHIVE, PatchOutcome, WheelFile
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.settings import Build
from apex_wheels.records.tree_state import AppliedPatch
from apex_wheels.source import preflight
from apex_wheels.source.checkout import UPSTREAM, base_version, check_out
from apex_wheels.source.hipify import hipify as run_hipify
from apex_wheels.source.hipify import hipify_by_script
from apex_wheels.source.patch import apply_patches, describe_patches
from apex_wheels.source.tree_version import final_version
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import git
from apex_wheels.system.interpreters import Interpreter
from apex_wheels.system.workspace import sha256_of

logger = logging.getLogger(__name__)


def lock(journal: Journal) -> None:
    with journal.stage("lock") as step:
        step.detail = f"torch {journal.job.torch.version or 'from source'}"


def checkout(journal: Journal, tree: Path) -> History:
    job = journal.job
    with journal.stage("checkout") as step:
        history = check_out(job.project_source, tree, step.log)
        step.detail = f"{job.source.repo} {(job.source.commit or '')[:12]}{' with edits' if job.source.dirty else ''}"
    return history


def patch(journal: Journal, tree: Path) -> Version:
    job = journal.job
    with journal.stage("patch") as step:
        applied = apply_patches(tree, job.patches, step.log)
        journal.note(patches=tuple(map(_patch_outcome, applied)))
        step.detail = describe_patches(applied)
        _archive_tests(job.recipe, tree, journal.folder / TESTS_ARCHIVE)
        preflight.check_tree(job.project_source, tree, _python_if_present(job))
        return base_version(job.project_source, tree, job.cell.torch, job.toolchain)


def _python_if_present(job: Job) -> Interpreter | None:
    """A missing Python is for the environment stage to report."""
    try:
        return job.torch.find_python(job.cell.python)
    except StageFailed:
        return None


def _patch_outcome(patch: AppliedPatch) -> PatchOutcome:
    outcome: Literal["applied", "already merged"] = "applied" if patch.commit else "already merged"
    return PatchOutcome(series=patch.series, name=patch.name, sha256=patch.sha256, outcome=outcome)


def _archive_tests(recipe: Recipe, tree: Path, archive: Path) -> None:
    test_files = [path for path, file in recipe.smoke.active_files.items() if not file.beside_settings]
    missing = [path for path in (*recipe.tests, *test_files) if not git(tree, "ls-tree", "HEAD", "--", path)]
    if missing:
        raise StageFailed(
            f"The recipe's `tests` or `smoke.test_files` names {', '.join(missing)}, which this source does not have.",
            "Correct the path, take it out of `tests`, or set `enabled = false` for that test file.",
        )
    if recipe.tests:
        git(tree, "archive", "--output", archive, "HEAD", "--", *recipe.tests)


def environment(journal: Journal) -> Tools:
    job = journal.job
    with journal.stage("environment") as step:
        tools = set_up(job, step.log)
        journal.note(lock=job.recorded_lock)
        journal.note(versions=tools.versions, inputs=inputs.planned_inputs(job) | inputs.machine_inputs(job, tools))
        step.detail = f"Python {tools.python.version}, {job.toolchain.name} {tools.sdk.version}"
    return tools


def hipify(journal: Journal, tree: Path, tools: Tools) -> None:
    job = journal.job
    with journal.stage("hipify") as step:
        if job.converter == "none":
            step.outcome = "not needed"
            return
        if job.converter == "script":
            report = hipify_by_script(tree, job.recipe.hipify_script, step.log)
        else:
            report = run_hipify(tree, tools.python, step.log)
        step.detail = report.summary()


def compile_tree(journal: Journal, tree: Path, tools: Tools, identity: Identity) -> Path:
    """Returns the folder in which the project's own wheel lies unpacked."""
    job, started = journal.job, time.time_ns()
    with journal.stage("compile") as step:
        step.progress = lambda: progress(tree.parent)
        # setup.py writes HEAD's id into the wheel: let that be upstream's commit, at a fixed length.
        git(tree, "reset", "--soft", UPSTREAM)
        git(tree, "config", "core.abbrev", "8")
        version = identity.in_style(job.build.version_style)
        compiled = backend.compile_tree(job, tools, tree, version, journal.manifest.inputs, step.log)
        pins_downloads = job.project.provides_torch  # PyTorch's source holds AOTriton's hash
        outside.record(tree.parent, job.workspace.cache, started, journal.folder, downloads_are_pinned=pins_downloads)
        if unsplit := unsplit_files(tree.parent):
            logger.info("%s: %s", job.title, unsplit)
        journal.note(ops=compiled.ops, cache=compiled.cache)
        step.detail = backend.describe_cache(compiled.cache)
    return compiled.unpacked


def package(journal: Journal, tree: Path, unpacked: Path, tools: Tools, identity: Identity) -> None:
    job = journal.job
    with journal.stage("package") as step:
        wheel.make_portable(job.project, job.recipe, tree, unpacked, step.log)
        pure = wheel.is_pure(job.project, job.recipe, unpacked)
        if job.lock.build.debug_info:
            wheel.set_debug_info_aside(tools.host.objcopy, unpacked, journal.folder, step.log)
        journal.note(inputs=journal.manifest.inputs | {"contents": naming.contents_digest(unpacked)})
        style = job.build.version_style
        named = naming.name_after_contents(unpacked, identity, journal.manifest.inputs, style, pure=pure)
        version = final_version(job.recipe, named, unpacked)
        if job.project.provides_torch:
            journal.note(versions=tools.versions.changed(torch=str(version)))
        preflight.check_unpacked(job.project_source, tree, unpacked, tools.python)
        mends = _add_own_files(journal, tools, unpacked)
        platform_tag = None if pure else _platform_tag(job.build, tools, unpacked)
        packed = wheel.pack(unpacked, version, journal.manifest, job.torch, platform_tag, step.log)
        path = Path(shutil.move(packed, journal.folder))
        file = WheelFile(name=path.name, version=str(version), sha256=sha256_of(path), size=path.stat().st_size)
        journal.note(mends=mends, wheel=file)
        journal.note(lock=lock_for_wheel(job, path))


def _add_own_files(journal: Journal, tools: Tools, folder: Path) -> dict[str, str]:
    """Add what the project needs in order to run. Returns the mends."""
    job, ops, torch = journal.job, journal.manifest.ops, tools.python.torch
    assert ops
    unpacked = UnpackedWheel(
        folder=folder,
        sdk_from_pip=tools.sdk.from_pip,
        toolchain=job.toolchain,
        targets=job.family.targets,
        torch=torch,
        cxx_standard=tools.cxx_standard if torch else None,
        prebuilt=ops.prebuilt,
        host_only=ops.host_only,
        mends=job.recipe.mends,
    )
    return job.project.finish_wheel(unpacked) or {}


def _platform_tag(build: Build, tools: Tools, unpacked: Path) -> str:
    if build.platform_tag != "manylinux":
        return wheel.native_platform_tag()
    return tools.host.platform_tag(earned_platform_tag(unpacked))
