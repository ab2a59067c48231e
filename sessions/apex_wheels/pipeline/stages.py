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
from apex_wheels.plan.credentials import refuse_withheld
from apex_wheels.plan.job import Job
from apex_wheels.plan.late_pins import lock_for_wheel
from apex_wheels.plan.tools import Tools
from apex_wheels.plan.version import History, Identity
from apex_wheels.records.manifest import TESTS_ARCHIVE, PatchOutcome, WheelFile
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.tree_state import AppliedPatch
from apex_wheels.source import preflight
from apex_wheels.source.checkout import UPSTREAM, base_version, check_out
from apex_wheels.source.hipify import hipify as run_hipify
from apex_wheels.source.hipify import hipify_by_script
from apex_wheels.source.patch import apply_patches, describe_patches
from apex_wheels.source.tree_version import final_version
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import git
from apex_wheels.system.workspace import sha256_of

logger = logging.getLogger(__name__)
_NOT_NEEDED_TO_BUILD = {"smoke", "origin", "nightly_origin", "cuda_origin", "triton_origin"}


def confirm_lock(journal: Journal) -> None:
    job = journal.job
    with journal.stage("lock") as step:
        refuse_withheld(
            recipe=job.recipe.model_dump(exclude=_NOT_NEEDED_TO_BUILD),
            source=job.source,
            build=job.build,
            packages=job.packages,
        )
        step.detail = f"torch {job.torch.version or 'from source'}"


def checkout(journal: Journal, tree: Path) -> History:
    job = journal.job
    with journal.stage("checkout") as step:
        history = check_out(job, tree, step.log)
        step.detail = f"{job.source.repo} {(job.source.commit or '')[:12]}{' with edits' if job.source.dirty else ''}"
    return history


def patch(journal: Journal, tree: Path) -> Version:
    job = journal.job
    with journal.stage("patch") as step:
        applied = apply_patches(tree, job.patches, step.log)
        journal.note(patches=tuple(map(_patch_outcome, applied)))
        step.detail = describe_patches(applied)
        _archive_tests(job.recipe, tree, journal.folder / TESTS_ARCHIVE)
        preflight.check_tree(job, tree)
        return base_version(job, tree)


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
        if not job.toolchain.needs_hipify or job.recipe.hipify == "none":
            step.outcome = "not needed"
            return
        if job.recipe.hipify == "script":
            report = hipify_by_script(tree, job.recipe.hipify_script, step.log)
        else:
            report = run_hipify(job, tree, tools.python, step.log)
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
        wheel.make_portable(job, tree, unpacked, step.log)
        if job.lock.build.debug_info:
            wheel.set_debug_info_aside(tools.host.objcopy, unpacked, journal.folder, step.log)
        journal.note(inputs=journal.manifest.inputs | {"contents": naming.contents_digest(unpacked)})
        named = naming.name_after_contents(job, unpacked, identity, journal.manifest.inputs)
        version = final_version(job.recipe, named, unpacked)
        if job.project.provides_torch:
            journal.note(versions=tools.versions.changed(torch=str(version)))
        preflight.check_unpacked(job, tree, unpacked, tools.python)
        mends = wheel.finish(job, tools, unpacked, version, journal.manifest)
        packed = wheel.pack(job, unpacked, version, journal.manifest, _platform_tag(job, tools, unpacked), step.log)
        path = Path(shutil.move(packed, journal.folder))
        file = WheelFile(name=path.name, version=str(version), sha256=sha256_of(path), size=path.stat().st_size)
        journal.note(mends=mends, wheel=file)
        journal.note(lock=lock_for_wheel(job, path))


def _platform_tag(job: Job, tools: Tools, unpacked: Path) -> str:
    if job.lock.build.platform_tag != "manylinux":
        return wheel.native_platform_tag()
    return tools.host.platform_tag(earned_platform_tag(unpacked))
