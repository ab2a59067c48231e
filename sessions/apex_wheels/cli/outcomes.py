"""How a build or a smoke run ends: a table or JSON, and one exit code."""

import sys
from collections.abc import Sequence

from apex_wheels.cli.common import plain, print_json, print_table
from apex_wheels.pipeline.run import CellOutcome, require_success


def report(outcomes: Sequence[CellOutcome], *, json: bool = False) -> None:
    """Print each error once and then every outcome. Raise if a cell failed."""
    failed = {outcome.job.title: outcome.error for outcome in outcomes if outcome.error}
    for message in dict.fromkeys(map(str, failed.values())):
        titles = ", ".join(title for title, error in failed.items() if str(error) == message)
        print(plain(f"\nerror: {titles}:\n{message}\n"), file=sys.stderr)
    if json:
        print_json([_as_json(outcome) for outcome in outcomes])
    else:
        print_table(("Cell", "Outcome", "Time", "Wheel"), map(_row, outcomes))
    require_success(outcomes)


def _row(outcome: CellOutcome) -> tuple[str, ...]:
    text = outcome.verdict
    if text == "passed" and outcome.result.verdict:
        text += outcome.result.verdict.reservations
    return outcome.job.title, text, f"{outcome.seconds:.0f} s", str(outcome.result.wheel or "")


def _as_json(outcome: CellOutcome) -> dict[str, object]:
    return {
        "cell": outcome.job.cell.name,
        "project": outcome.job.project.name,
        "outcome": outcome.verdict,
        "wheel": outcome.result.wheel,
        "error": outcome.error.cause if outcome.error else None,
    }
