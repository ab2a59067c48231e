"""`apex-wheels install`."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.plan.setup import Setup
from apex_wheels.system.redaction import redact

if TYPE_CHECKING:
    from apex_wheels.consumer.install import InstallPlan, NothingFits

logger = logging.getLogger(__name__)


@command(
    from_="A channel's root: its URL, or a folder",
    project="The projects to install, with commas, or 'all'. Default: apex, or all of a channel that has no apex",
    gfx="The GPU family or chip, such as gfx94X-dcgpu or gfx942. Default: this machine's",
    dry="Print the command and install nothing",
)
def install(from_: str = "", gfx: Sequence[str] = (), dry: bool = False, json: bool = False, project: str = "") -> None:
    """Install the wheels that fit the active environment's Python, torch and GPU, and check them."""
    from apex_wheels.consumer.install import NothingFits, plan_install

    config = Setup.load().config
    try:
        plan = plan_install(config, from_, gfx, project)
    except NothingFits as error:
        if json:
            print_json(_failure_as_json(error))
        raise
    _announce(plan, "Would install" if dry else "Installing")
    checks = [] if dry else plan.run(config)
    if json:
        print_json(_plan_as_json(plan) | {"checks": [asdict(check) for check in checks]})
    elif dry:
        say(shlex.join(plan.command))
    else:
        for check in checks:
            say(f"{check.mark} {check.subject}: {check.detail}")
    plan.require_ok(checks)


def _announce(plan: "InstallPlan", verb: str) -> None:
    for name in plan.wheel_names:
        logger.info("%s %s into %s", verb, name, plan.environment.python.executable)
    if len(plan.wheel_names) > 1:
        logger.info("  All are for torch %s.", plan.chosen.torch)
    for note in plan.notes:
        logger.info("  %s", note)


def _plan_as_json(plan: "InstallPlan") -> dict[str, object]:
    return {
        "wheel": plan.wheel_names[0],
        "wheels": plan.wheel_names,
        "torch": plan.chosen.torch,
        "command": redact(shlex.join(plan.command)),
        "notes": plan.notes,
    }


def _failure_as_json(error: "NothingFits") -> dict[str, object]:
    rows = [
        {"wheel": offer.entry.name, "index_url": redact(offer.index_url), "why": why} for offer, why in error.nearest
    ]
    return {"wheel": None, "wheels": [], "torch": None, "command": None, "nearest": rows}
