"""`invoke shell`."""

import sys

import invoke

from apex_wheels.cli.common import command, print_table
from apex_wheels.pipeline.flags import CellFlags, Flags


@command(build="Bring the wheel up to date first. Without source flags, those of the last build apply")
def shell(cell_flags: CellFlags, flags: Flags, build: bool = True) -> None:
    """Open a shell with a cell's torch, compilers and wheel, or run the command after `--` in each selected cell."""
    from apex_wheels.workbench.enter import run_in_cells

    # Invoke hands these over joined by spaces, which loses their quoting.
    words = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    outcomes = run_in_cells(cell_flags, flags, words, build=build)
    if len(outcomes) > 1:  # With one cell, standard output is the command's alone.
        rows = [(each.cell.name, each.summary, _time(each.seconds)) for each in outcomes]
        print()
        print_table(("Cell", "Outcome", "Time"), rows)
    for outcome in outcomes:
        if outcome.exit_code:
            raise invoke.Exit(code=outcome.exit_code)


def _time(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.0f} s"
