"""Every planned cell's result, as `invoke status` shows it."""

from collections.abc import Iterable

from apex_wheels.plan.config import Config
from apex_wheels.plan.todays_checks import todays_checks
from apex_wheels.records.receipt import publications
from apex_wheels.records.result import Result


def held_to_settings(result: Result, config: Config, *, require_tests: bool) -> Result:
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
    outcomes = [result.outcome for result in results]
    return ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes))
