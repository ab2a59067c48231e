"""How a build or a smoke run ends: a table or JSON, and one exit code."""

import sys
from collections.abc import Sequence

from apex_wheels.cli.common import plain, print_json, print_table
from apex_wheels.pipeline.run import CellOutcome
from apex_wheels.pipeline.stack import LeftOut
from apex_wheels.system.errors import error_for


def report(outcomes: Sequence[CellOutcome], *, json: bool = False) -> None:
    """Raises if a cell failed. Of several exit codes, the lowest wins: a broken build outranks a late upstream."""
    failed = {outcome.job.title: outcome.error for outcome in outcomes if outcome.error}
    for message in dict.fromkeys(map(str, failed.values())):
        titles = ", ".join(title for title, error in failed.items() if str(error) == message)
        print(plain(f"\nerror: {titles}:\n{message}\n"), file=sys.stderr)
    if json:
        print_json([_as_json(outcome) for outcome in outcomes])
    else:
        rows = [
            (o.job.title, o.verdict + _reservations(o), f"{o.seconds:.0f} s", str(o.result.wheel or ""))
            for o in outcomes
        ]
        print_table(("Cell", "Outcome", "Time", "Wheel"), rows)
    if failed:
        # What was left out follows from another failure, whose code says more.
        code = min((error.exit_code for error in failed.values() if not isinstance(error, LeftOut)), default=1)
        raise error_for(code, f"{len(failed)} of {len(outcomes)} cells failed: {', '.join(failed)}")


def _reservations(outcome: CellOutcome) -> str:
    verdict = outcome.result.verdict
    return verdict.reservations if verdict and outcome.verdict == "passed" else ""


def _as_json(outcome: CellOutcome) -> dict[str, object]:
    return {
        "cell": outcome.job.cell.name,
        "project": outcome.job.project.name,
        "outcome": outcome.verdict,
        "wheel": outcome.result.wheel,
        "error": outcome.error.cause if outcome.error else None,
    }
