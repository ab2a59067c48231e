"""`invoke yank`, `prune` and `verify-index`."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from apex_wheels.cli.channel_flags import CHANNEL_HELP, ChannelFlags
from apex_wheels.cli.common import command, print_json, say
from apex_wheels.plan.matrix import whole_number
from apex_wheels.plan.setup import Setup
from apex_wheels.system.errors import StageFailed, UsageError

if TYPE_CHECKING:
    from apex_wheels.publish.prune import PrunePlan
    from apex_wheels.publish.verification import Verification

_HELP = CHANNEL_HELP | {"staging": "Act only on the staging indexes, and not on the released ones"}
_CONFIRM = "Confirm a change to any channel but dev"


@command(
    **_HELP,
    wheel="A wheel's file name, or PROJECT==VERSION for all its files",
    reason="The reason, which installers show to their users",
    undo="Make the wheel installable again",
    yes=_CONFIRM,
)
def yank(
    wheel: str,
    channel_flags: ChannelFlags,
    staging: bool = False,
    gfx: Sequence[str] = (),
    reason: str = "",
    undo: bool = False,
    yes: bool = False,
    dry: bool = False,
) -> None:
    """Hide a published wheel from installers that do not ask for its exact version."""
    from apex_wheels.publish.yank import yank_wheels

    destination = channel_flags.destination(Setup.load())
    keys = yank_wheels(destination, wheel, None if undo else reason, staging_only=staging, gfx=gfx, yes=yes, dry=dry)
    done, planned = ("Restored", "Would restore") if undo else ("Yanked", "Would yank")
    for key in keys:
        say(f"{planned if dry else done} {key}")


@command(
    **_HELP,
    project="Delete only these projects' wheels, with commas between them",
    older_than="Delete wheels that are older than this many days",
    yes="Delete. Without it, only the plan is shown",
)
def prune(
    channel_flags: ChannelFlags,
    staging: bool = False,
    gfx: Sequence[str] = (),
    project: str = "",
    older_than: str = "",
    yes: bool = False,
    dry: bool = False,
) -> None:
    """Delete old wheels, and the copies of torch that only they need. Keeps the last good wheel of each cell."""
    from apex_wheels.publish.prune import plan_prune

    setup = Setup.load()
    destination = channel_flags.destination(setup)
    if not older_than:
        raise UsageError("Say how old a wheel must be before it is deleted.", "For example: --older-than 30 (days).")
    days = whole_number(older_than, "--older-than")
    with destination.open() as store:
        plan = plan_prune(store, setup.config, days, staging_only=staging, gfx=gfx, project=project)
        _show_prune(plan)
        if plan.is_empty:
            say("Nothing to delete.")
        elif dry or not yes:
            say(f"Nothing was deleted. With --yes, this frees {plan.size / 1e6:,.1f} MB.")
        else:
            deleted = plan.carry_out(destination)
            say(f"Wheels deleted: {deleted}.")


def _show_prune(plan: "PrunePlan") -> None:
    for part in plan.parts:
        folder = part.index.folder
        for entry in part.expired:
            say(f"delete {folder}{entry.name} (published {entry.uploaded:%Y-%m-%d})")
        for name in part.leftovers:
            say(f"delete {folder}{name} (left by an interrupted prune)")
        for name, why in part.spared.items():
            say(f"spare  {folder}{name}: {why}")
    for key in plan.copies:
        say(f"delete {key} (no wheel that stays needs it)")


@command(name="verify-index", **_HELP, repair="Fix the problems that can be fixed. No file is deleted", yes=_CONFIRM)
def verify_index(
    channel_flags: ChannelFlags,
    staging: bool = False,
    gfx: Sequence[str] = (),
    repair: bool = False,
    yes: bool = False,
    dry: bool = False,
    json: bool = False,
) -> None:
    """Check that a channel's pages match its files, that each wheel still installs, and that no secret is public."""
    from apex_wheels.publish.verification import verify_root

    setup = Setup.load()
    destination = channel_flags.destination(setup)
    result = verify_root(destination, setup.config, staging_only=staging, gfx=gfx, repair=repair and not dry, yes=yes)
    if json:
        problems = [dataclasses.asdict(each) | {"repaired": result.has_repaired(each)} for each in result.problems]
        print_json({"ok": not result.left, "checked": result.checked, "problems": problems})
    else:
        _show_verification(result)
    if result.left:
        hint = "Run it again with --repair." if any(problem.repairable for problem in result.left) else ""
        raise StageFailed(f"The index at {destination.root} has problems.", hint)


def _show_verification(result: "Verification") -> None:
    for problem in result.problems:
        if result.has_repaired(problem):
            lead = "repaired"
        else:
            lead = "--repair will" if problem.repairable else "to do by hand"
        say(f"{problem.kind}: {problem.key} ({lead}: {problem.remedy})")
    say(f"Indexes: {result.indexes}. Files checked: {result.checked}. Problems left: {len(result.left)}.")
