"""`invoke shell`."""

import sys
from collections.abc import Sequence

from apex_wheels.cli.common import command
from apex_wheels.plan.matrix import Selection
from apex_wheels.system.errors import UsageError


@command(
    build="Bring the wheel up to date first. Without source flags, those of the last build apply",
)
def shell(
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
    build: bool = True,
) -> None:
    """Open a shell with a cell's torch, compilers and wheel, or run the command after `--` in each selected cell."""
    from apex_wheels.cli.entering import enter, plan
    from apex_wheels.pipeline.planner import Flags

    # Invoke hands these over joined by spaces, which loses their quoting.
    words = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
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
    if not build and flags.chooses_source:
        raise UsageError("--no-build takes the wheels as they are.", "Leave out the flags that choose a source or ops.")
    planner, projects = plan(flags, build=build)
    cells = planner.cells(Selection.parse(planner.setup.config, python, torch, gfx))
    if cells[1:] and not words:
        raise UsageError(
            f"A shell opens in one cell, and {len(cells)} are selected.",
            "Select one, or give a command for all of them after `--`.",
        )
    enter(planner, projects, cells, words, build=build)
