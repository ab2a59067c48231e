"""Why the last wheel cannot be reused. Asking changes nothing."""

from apex_wheels.compile import outside
from apex_wheels.plan import inputs
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.result import Result

_PATHS_SHOWN = 3


def reason_in_the_lock(job: Job, previous: Result) -> str | None:
    if previous.manifest is None:
        return "it was not built here before"
    if previous.wheel is None:
        return "its wheel is missing or was changed" if previous.manifest.audited else "its last build did not finish"
    if previous.manifest.recipe.tests != job.recipe.tests:
        return "other tests are to travel with it"
    return _as_reason(inputs.changes(previous.manifest.inputs, inputs.planned_inputs(job)))


def reason_on_this_machine(job: Job, tools: Tools, previous: Manifest) -> str | None:
    changed = inputs.changes(previous.inputs, inputs.machine_inputs(job, tools))
    return _as_reason(changed or outside.changes(job.result.path)[:_PATHS_SHOWN])


def _as_reason(changed: list[str]) -> str | None:
    return f"these changed: {', '.join(changed)}" if changed else None
