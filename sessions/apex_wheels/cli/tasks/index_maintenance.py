"""`invoke yank`, `prune` and `verify-index`."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.cli.tasks.publish import CHANNEL_HELP, chosen_destination
from apex_wheels.plan.config import known
from apex_wheels.plan.matrix import split_commas, whole_number
from apex_wheels.plan.setup import Setup
from apex_wheels.system.errors import Refused, StageFailed, UsageError

if TYPE_CHECKING:
    from apex_wheels.publish.destination import Destination
    from apex_wheels.publish.index import Index
    from apex_wheels.publish.store import Store

_HELP = CHANNEL_HELP | {"staging": "Act only on the staging indexes, and not on the released ones"}
_CONFIRM = "Confirm a change to any channel but dev"
_MAX_DAYS = 36500


@command(
    **_HELP,
    wheel="A wheel's file name, or PROJECT==VERSION for all its files",
    reason="The reason, which installers show to their users",
    undo="Make the wheel installable again",
    yes=_CONFIRM,
)
def yank(
    wheel: str,
    dev: bool = False,
    nightly: bool = False,
    release: bool = False,
    channel: str = "",
    to: str | None = None,
    staging: bool = False,
    gfx: Sequence[str] = (),
    reason: str = "",
    undo: bool = False,
    yes: bool = False,
    dry: bool = False,
) -> None:
    """Hide a published wheel from installers that do not ask for its exact version."""
    from apex_wheels.publish.front_page import write_front_page
    from apex_wheels.publish.writing import claim
    from apex_wheels.publish.yank import Target, plan_yank, public_reason

    destination = chosen_destination(Setup.load(), dev, nightly, release, channel, to)
    target, why = Target.parse(wheel), None if undo else public_reason(reason)
    _require_confirmed(destination, yes or dry)
    verb = ("Would restore" if undo else "Would yank") if dry else ("Restored" if undo else "Yanked")
    with destination.open() as store:
        plans = plan_yank(_indexes(store, staging, gfx), target)
        if not dry:
            claim(destination, store)
            for plan in plans:
                plan.record(why)
            for plan in plans:
                plan.show(why)
            write_front_page(destination, store)
    for key in (key for plan in plans for key in plan.keys):
        say(f"{verb} {key}")


@command(
    **_HELP,
    project="Delete only these projects' wheels, with commas between them",
    older_than="Delete wheels that are older than this many days",
    yes="Delete. Without it, only the plan is shown",
)
def prune(
    dev: bool = False,
    nightly: bool = False,
    release: bool = False,
    channel: str = "",
    to: str | None = None,
    staging: bool = False,
    gfx: Sequence[str] = (),
    project: str = "",
    older_than: str = "",
    yes: bool = False,
    dry: bool = False,
) -> None:
    """Delete old wheels, and the copies of torch that only they need. Keeps the last good wheel of each cell."""
    from apex_wheels.publish.front_page import write_front_page
    from apex_wheels.publish.prune import delete_copies, plan_prune, unneeded_copies
    from apex_wheels.publish.writing import claim

    setup = Setup.load()
    destination = chosen_destination(setup, dev, nightly, release, channel, to)
    if not older_than:
        raise UsageError("Say how old a wheel must be before it is deleted.", "For example: --older-than 30 (days).")
    days = min(whole_number(older_than, "--older-than"), _MAX_DAYS)
    with destination.open() as store:
        indexes = _indexes(store, staging, gfx)
        projects = _distributions(setup, indexes, project) if project else ()
        plans = plan_prune(indexes, datetime.now(UTC) - timedelta(days=days), projects)
        for plan in plans:
            for entry in plan.doomed:
                say(f"delete {plan.index.folder}{entry.name} (published {entry.uploaded:%Y-%m-%d})")
            for name in plan.leftovers:
                say(f"delete {plan.index.folder}{name} (left by an interrupted prune)")
            for name, why in plan.spared.items():
                say(f"spare  {plan.index.folder}{name}: {why}")
        busy = [plan for plan in plans if plan.doomed or plan.leftovers]
        copies = unneeded_copies(store, plans, unlisted=False)
        for key in copies:
            say(f"delete {key} (no wheel that stays needs it)")
        if not busy and not copies:
            say("Nothing to delete.")
        elif dry or not yes:
            size = sum(entry.size or 0 for plan in busy for entry in plan.doomed) + sum(copies.values())
            say(f"Nothing was deleted. With --yes, this frees {size / 1e6:,.1f} MB.")
        else:
            claim(destination, store)
            unlisted = [plan.unlist() for plan in busy]
            write_front_page(destination, store)
            delete_copies(store, plans, copies)
            for plan, gone in zip(busy, unlisted, strict=True):
                plan.delete(gone)
            say(f"Wheels deleted: {sum(map(len, unlisted))}.")


@command(name="verify-index", **_HELP, repair="Fix the problems that can be fixed. No file is deleted", yes=_CONFIRM)
def verify_index(
    dev: bool = False,
    nightly: bool = False,
    release: bool = False,
    channel: str = "",
    to: str | None = None,
    staging: bool = False,
    gfx: Sequence[str] = (),
    repair: bool = False,
    yes: bool = False,
    dry: bool = False,
    json: bool = False,
) -> None:
    """Check that a channel's pages match its files, that each wheel still installs, and that no secret is public."""
    from apex_wheels.publish import inspection
    from apex_wheels.publish.repair import repair_root

    setup = Setup.load()
    destination = chosen_destination(setup, dev, nightly, release, channel, to)
    repair = repair and not dry
    _require_confirmed(destination, yes or not repair)
    with destination.open() as store:
        indexes = _indexes(store, staging, gfx)
        inspections = [inspection.inspect(destination, index, setup.config) for index in indexes]
        suspects = {text for each in inspections for text in each.suspects}
        front = inspection.inspect_front_page(destination, store, suspects)
        findings = [finding for each in inspections for finding in each.findings] + front
        if repair and (front or any(each.has_work for each in inspections)):
            repair_root(destination, store, inspections)
    left = [finding for finding in findings if not (repair and finding.repairable)]
    checked = sum(each.checked for each in inspections)
    if json:
        problems = [dataclasses.asdict(each) | {"repaired": repair and each.repairable} for each in findings]
        print_json({"ok": not left, "checked": checked, "problems": problems})
    else:
        for each in findings:
            lead = "to do by hand" if not each.repairable else "repaired" if repair else "--repair will"
            say(f"{each.kind}: {each.key} ({lead}: {each.remedy})")
        say(f"Indexes: {len(indexes)}. Files checked: {checked}. Problems left: {len(left)}.")
    if left:
        hint = "Run it again with --repair." if any(each.repairable for each in left) else ""
        raise StageFailed(f"The index at {destination.root} has problems.", hint)


def _require_confirmed(destination: "Destination", confirmed: bool) -> None:
    if destination.protected and not confirmed:
        raise Refused(
            f"This changes the {destination.channel} channel.", "Use --dry to see what would change, then add --yes."
        )


def _distributions(setup: Setup, indexes: "Sequence[Index]", text: str) -> set[str]:
    """A project answers to its recipe's name too. One that was built from a path has no recipe here."""
    names = {name: name for index in indexes for name in index.catalog().projects}
    for name, recipe in setup.config.projects.items():
        both = map(canonicalize_name, (name, recipe.distribution))
        names |= dict.fromkeys(both, canonicalize_name(recipe.distribution))
    return {names[known(canonicalize_name(word.strip()), names, "project")] for word in text.split(",")}


def _indexes(store: "Store", staging: bool, gfx: Sequence[str]) -> "list[Index]":
    """Families are those of the store, which may have one that the configuration no longer does."""
    from apex_wheels.publish.index import indexes_in

    found = indexes_in(store, (True,) if staging else (False, True))
    if not found:
        raise UsageError(f"There is no {'staging ' * staging}index at {store.location}.", "Check the channel and --to.")
    words = split_commas(gfx)
    if not gfx or "all" in map(str.lower, words):
        return found
    families = {known(word, [index.family for index in found], "published family") for word in words or [""]}
    return [index for index in found if index.family in families]
