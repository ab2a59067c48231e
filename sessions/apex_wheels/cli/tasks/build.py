"""`invoke build` and `invoke smoke`, which are also what the Nox sessions do."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from apex_wheels.cli.common import command
from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.plan.matrix import whole_number
from apex_wheels.plan.setup import Setup
from apex_wheels.system.errors import UsageError

if TYPE_CHECKING:
    from apex_wheels.pipeline.planner import Planner
    from apex_wheels.records.lock import Lock


@command(
    force="Build even if nothing changed",
    smoke="Run the smoke test where the GPU is present",
    watch="Build again whenever a file in the source folder is saved, until Ctrl-C",
    kernels="Show each changed kernel's registers, spills and occupancy beside the last build's",
    keep_assembly="Write the kernels' assembly to gpu-assembly/ in the result folder",
)
def build(
    cell_flags: CellFlags,
    flags: Flags,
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
    from apex_wheels.pipeline.planner import Planner
    from apex_wheels.pipeline.run import build_cells

    if watch and slurm:
        raise UsageError("--watch is for builds on this machine.", "Leave out --slurm.")
    if watch and json:
        raise UsageError(
            "--json prints one document at the end, and --watch has no end.",
            "Leave out --json. `invoke status --json` describes the latest build at any time.",
        )
    planner = (planner_for or Planner)(flags)
    if watch:
        from apex_wheels.workbench import rebuild

        rebuild.require_watchable(planner, flags.source_dir)
    cells = planner.cells(cell_flags)
    kernel_report = None
    if kernels or keep_assembly:
        from apex_wheels.cli.kernels import KernelReport

        kernel_report = KernelReport(kernels=kernels, assembly=keep_assembly, json=json)

    def build_from(lock: "Lock") -> None:
        jobs = planner.start(lock, cells)
        if kernel_report:
            kernel_report.before(jobs)
        if slurm:
            outcomes = on_slurm("build", jobs, no_smoke=True, force=force, jobs=flags.jobs)
        else:
            outcomes = build_cells(jobs, force=force, smoke=smoke)
        trim_cache(planner.setup.workspace, planner.setup.config.cache)
        output_versions(outcomes)
        try:
            report(outcomes, json=json)
        finally:  # One cell's failure does not hide another's kernels.
            if kernel_report:
                kernel_report.after(outcomes)

    lock = planner.lock(cells)
    if watch:
        rebuild.build_on_each_save(planner, lock, build_from)
    else:
        build_from(lock)


@command(
    deep="Also run the project's own tests",
    timeout="Seconds after which a test counts as hung",
    under="Start the test through this command, such as a sanitizer or an emulator. A pass then releases nothing",
)
def smoke(
    cell_flags: CellFlags,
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
    from apex_wheels.pipeline.built import built_jobs, require_all_built
    from apex_wheels.pipeline.run import smoke_cells

    setup = Setup.load()
    selection = cell_flags.parse_for_results(setup, project)
    limit = whole_number(timeout, "--timeout") if timeout else None
    if limit == 0:
        raise UsageError("--timeout must be at least 1.")
    if under is not None and not under.strip():  # as from a variable that is not set
        raise UsageError("--under is empty.", "Give the command that should start the test, or leave the flag out.")
    jobs = built_jobs(setup, selection)
    if jobs and slurm:
        outcomes = on_slurm("smoke", jobs, deep=deep, timeout=timeout, under=under or "")
        report(outcomes, json=json)
    elif jobs:
        outcomes = smoke_cells(jobs, "deep" if deep else "usual", limit, under)
        trim_cache(setup.workspace, setup.config.cache)
        report(outcomes, json=json)
    require_all_built(setup, selection, jobs)
