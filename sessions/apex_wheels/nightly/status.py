"""Every planned cell's result, as `invoke status` shows it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from apex_wheels.plan.config import Config
from apex_wheels.plan.matrix import Selection
from apex_wheels.plan.setup import Setup
from apex_wheels.plan.todays_checks import todays_checks
from apex_wheels.records.receipt import publications
from apex_wheels.records.result import Result, read_results
from apex_wheels.system.errors import StageFailed, UsageError


def read_statuses(setup: Setup, selection: Selection, *, require_tests: bool) -> list[Result]:
    lock = setup.replayed_lock()
    results = read_results(setup.workspace, lock, selection.includes)
    statuses = [_judged_by_current_settings(result, setup.config, require_tests=require_tests) for result in results]
    if lock and not statuses:
        raise UsageError("The lock has none of the selected cells.", "`invoke matrix` lists them.")
    return statuses


def require_none_failed(statuses: Sequence[Result]) -> None:
    if failed := [status for status in statuses if status.failed]:
        raise StageFailed(
            f"{len(failed)} of {len(statuses)} cells did not pass: {tally(failed)}.",
            "docs/how-to/troubleshoot.md says what each outcome means, and how to replay a cell.",
        )


def _judged_by_current_settings(result: Result, config: Config, *, require_tests: bool) -> Result:
    """With `require_tests`, a cell also fails if its family's runner gave no verdict, or if its set is broken."""
    if result.manifest:
        result = result.asked_for(todays_checks(config, result.manifest))
    if result.broken_set and not result.failed:
        outcome = "failed" if require_tests else result.outcome
        return result.ending(outcome, result.stage, f"it cannot be published: {result.broken_set}")
    if result.outcome != "not tested" or result.manifest is None:
        return result
    family = config.families.get(result.cell.gfx, result.manifest.family)
    if not family.test:
        return result.ending("not tested", result.stage, f"tests are turned off for {result.cell.gfx}")
    if require_tests and family.must_be_tested:
        return result.ending("no report", "smoke", f"no verdict came from {family.runner} ({result.detail})")
    return result


def published_in(result: Result) -> list[str]:
    found = publications(result.folder, result.manifest) if result.manifest else ()
    return list(dict.fromkeys(each.channel + (" staging" if each.staging else "") for each in found))


def as_json(result: Result) -> dict[str, object]:
    cell, manifest = result.cell, result.manifest
    return {
        "cell": cell.name,
        "project": result.project.name,
        "outcome": result.outcome,
        "stage": result.stage,
        "seconds": result.seconds,
        "detail": result.detail,
        "log": result.log,
        "wheel": manifest.wheel.name if manifest and manifest.wheel and manifest.audited else None,
        "published": published_in(result),
        "python": cell.python,
        "torch": cell.torch,
        "gfx": cell.gfx,
    }


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
