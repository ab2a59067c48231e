"""`invoke build` and `invoke smoke`, which are also what the Nox sessions do."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from apex_wheels.cli.common import command
from apex_wheels.plan.matrix import Selection, whole_number
from apex_wheels.plan.setup import Setup
from apex_wheels.system.errors import StageFailed, UsageError

if TYPE_CHECKING:
    from apex_wheels.pipeline.planner import Flags, Planner
    from apex_wheels.records.lock import Lock


@command(
    force="Build even if nothing changed",
    smoke="Run the smoke test where the GPU is present",
    watch="Build again whenever a file in the source folder is saved, until Ctrl-C",
    kernels="Show each changed kernel's registers, spills and occupancy beside the last build's",
    keep_assembly="Write the kernels' assembly to gpu-assembly/ in the result folder",
)
def build(
    python: Sequence[str] = (),
    torch: Sequence[str] = (),
    gfx: Sequence[str] = (),
    project: str = "",
    repo_hashtag: str = "",
    gitrepo_origin: str = "",
    torch_dir: str = "",
    require_related_commit: bool = False,
    source_dir: str = "",
    installed: bool = False,
    ops: Sequence[str] = (),
    skip_ops: Sequence[str] = (),
    jobs: str = "",
    force: bool = False,
    smoke: bool = True,
    slurm: bool = False,
    json: bool = False,
    watch: bool = False,
    kernels: bool = False,
    keep_assembly: bool = False,
    *,
    planner_for: "Callable[[Flags], Planner] | None" = None,
) -> None:
    """Build and audit the selected cells, and test those whose GPU is here."""
    from apex_wheels.cli.ci import on_slurm, output_versions
    from apex_wheels.cli.outcomes import report
    from apex_wheels.nightly.clean import trim_cache
    from apex_wheels.pipeline.planner import Flags, Planner
    from apex_wheels.pipeline.run import build_cells

    flags = Flags(
        project=project,
        repo_hashtag=repo_hashtag,
        gitrepo_origin=gitrepo_origin,
        torch_dir=torch_dir,
        require_related_commit=require_related_commit,
        source_dir=source_dir,
        installed=installed,
        ops=tuple(ops),
        skip_ops=tuple(skip_ops),
        jobs=jobs,
    )
    if slurm and watch:
        raise UsageError("--watch is for builds on this machine.", "Leave out --slurm.")
    planner = (planner_for or Planner)(flags)
    if watch:
        from apex_wheels.cli import watching

        watching.check_can_watch(planner, source_dir, json=json)
    cells = planner.cells(Selection.parse(planner.setup.config, python, torch, gfx))
    inspection = None
    if kernels or keep_assembly:
        from apex_wheels.cli.kernels import Inspection

        inspection = Inspection(kernels=kernels, assembly=keep_assembly, json=json)

    def build_from(lock: "Lock") -> None:
        planned = planner.start(lock, cells)
        if inspection:
            inspection.before(planned)
        if slurm:
            outcomes = on_slurm("build", planned, no_smoke=True, force=force, jobs=jobs)
        else:
            outcomes = build_cells(planned, force=force, smoke=smoke)
        trim_cache(planner.setup.workspace, planner.setup.config.cache)
        output_versions(outcomes)
        try:
            report(outcomes, json=json)
        finally:  # one cell's failure does not hide another's kernels
            if inspection:
                inspection.after(outcomes)

    lock = planner.lock(cells)
    if watch:
        watching.build_on_each_save(planner, lock, build_from)
    else:
        build_from(lock)


@command(
    deep="Also run the project's own tests",
    timeout="Seconds after which a test counts as hung",
    under="Start the test through this command, such as a sanitizer or an emulator. A pass then releases nothing",
)
def smoke(
    python: Sequence[str] = (),
    torch: Sequence[str] = (),
    gfx: Sequence[str] = (),
    project: str = "",
    deep: bool = False,
    under: str | None = None,
    timeout: str = "",
    slurm: bool = False,
    json: bool = False,
) -> None:
    """Test wheels that are already built, perhaps on another machine. Without the right GPU it fails."""
    from apex_wheels.cli.ci import on_slurm
    from apex_wheels.cli.outcomes import report
    from apex_wheels.nightly.clean import trim_cache
    from apex_wheels.pipeline.run import smoke_cells
    from apex_wheels.plan.job import Job
    from apex_wheels.records.manifest import MANIFEST_NAME, Manifest
    from apex_wheels.records.result import planned_folders, result_folders

    setup = Setup.load()
    config, workspace = setup.config, setup.workspace
    selection = setup.select(python, torch, gfx, project)
    limit = whole_number(timeout, "--timeout") if timeout else None
    if limit == 0:
        raise UsageError("--timeout must be at least 1.")
    if under is not None and not under.strip():  # as from a variable that is not set
        raise UsageError("--under is empty.", "Give the command that should start the test, or leave the flag out.")
    # Planned cells come first, so that one which never arrived is a failure and not a silence.
    planned = setup.replayed_lock()
    folders = planned_folders(workspace, planned) if planned else result_folders(workspace)
    jobs = [
        Job(planned or Manifest.read(folder.path / MANIFEST_NAME).lock, folder.cell, folder.project, workspace, config)
        for folder in {(each.cell, each.project): each for each in folders}.values()
        if selection.includes(folder.cell, folder.project)
    ]
    absent = [name for name in selection.projects or () if jobs and all(job.project.name != name for job in jobs)]
    found = {job.cell for job in jobs}
    named = selection.cells(config) if selection.pythons and selection.branches and selection.families else []
    missing = [cell.name for cell in named if cell not in found] + absent
    if jobs and slurm:
        report(on_slurm("smoke", jobs, deep=deep, timeout=timeout, under=under or ""), json=json)
    elif jobs:
        outcomes = smoke_cells(jobs, "deep" if deep else "usual", limit, under)
        trim_cache(workspace, config.cache)
        report(outcomes, json=json)
    if missing or not jobs:
        raise StageFailed(
            f"{workspace.dist} holds no build of {', '.join(missing) or 'the selected cells'}.",
            "Run `invoke build`, or copy the cell's folder there from the machine that built it.",
        )
