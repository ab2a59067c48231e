"""`apex-wheels install`."""

import logging
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.plan.config import Config, known
from apex_wheels.plan.setup import Setup
from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.records.channels import OPEN_CHANNEL
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed, UsageError, redact
from apex_wheels.system.workspace import typed_path

if TYPE_CHECKING:
    from apex_wheels.consumer.offers import User
    from apex_wheels.publish.published import Published

logger = logging.getLogger(__name__)

_NEAREST_SHOWN = 5


@command(
    from_="A channel's root: its URL, or a folder",
    project="The projects to install, with commas, or 'all'. Default: apex, or all of a channel that has no apex",
    gfx="The GPU family or chip, such as gfx94X-dcgpu or gfx942. Default: this machine's",
    dry="Print the command and install nothing",
)
def install(from_: str = "", gfx: Sequence[str] = (), dry: bool = False, json: bool = False, project: str = "") -> None:
    """Install the wheels that fit the active environment's Python, torch and GPU, and check them."""
    from apex_wheels.consumer.environment import find_user
    from apex_wheels.consumer.installation import examine_projects
    from apex_wheels.publish.published import Published
    from apex_wheels.system.interpreters import describe

    config = Setup.load().config
    channel = Published.at(_root_url(from_), config.environment.patience_seconds)
    takes_staged = channel.owner() == OPEN_CHANNEL
    user = replace(find_user(config, gfx, more_families=channel.families()), takes_staged=takes_staged)
    if not user.chips and not user.families:
        raise UsageError("No GPU was found on this machine.", "Name the one that will be used, as in --gfx gfx942.")
    projects = _projects(project, config, channel, user)
    choice = user.choose([channel], projects)
    if choice is None:
        raise _nothing_fits(user, channel, projects, json)

    lines = user.lines(choice)
    arguments = lines.arguments(user.pip if user.python.installed("pip") else user.uv)
    names, notes = [wheel.entry.name for wheel in choice.wheels], [*user.notes(choice), *lines.notes]
    for name in names:
        logger.info("%s %s into %s", "Would install" if dry else "Installing", name, user.python.executable)
    if len(names) > 1:
        logger.info("  All are for torch %s.", choice.torch)
    for note in notes:
        logger.info("  %s", note)
    findings = []
    if not dry:
        _run_installer(arguments)
        installed = [wheel.entry.project for wheel in choice.wheels]
        findings = examine_projects(describe(user.python.executable), user.chips, config, installed)
    if json:
        report = {"wheel": names[0], "wheels": names, "torch": choice.torch, "command": redact(shlex.join(arguments))}
        print_json(report | {"notes": notes, "checks": [asdict(each) for each in findings]})
    elif dry:
        say(shlex.join(arguments))
    else:
        for each in findings:
            say(f"{'ok   ' if each.ok else 'LACKS'} {each.subject}: {each.detail}")
    if lacking := [each.subject for each in findings if not each.ok]:
        doctor = [
            "apex-wheels",
            "doctor",
            "--interpreter",
            str(user.python.executable),
            "--project",
            ",".join(projects),
        ]
        raise StageFailed(
            f"The installer succeeded, but these checks failed: {', '.join(lacking)}.",
            f"`{shlex.join(doctor)}` says how to fix it.",
        )


def _root_url(text: str) -> str:
    text = text.strip()
    if re.match(r"(?i)(https?://[^/]|file:/)", text):
        parts = urlsplit(text)
        folder = re.sub(r"/[^/]*\.html$", "", parts.path).rstrip("/")  # people copy the front page's address
        return parts._replace(path=f"{folder}/", query="", fragment="").geturl()
    if text and typed_path(text).is_dir():
        return typed_path(text).resolve().as_uri() + "/"
    raise UsageError(
        f"--from {text[:200]!r} is neither a web address nor a folder." if text else "--from is missing.",
        "Give --from the address of a channel's front page, such as https://wheels.example.org/nightly/.",
    )


def _projects(text: str, config: Config, channel: "Published", user: "User") -> list[str]:
    """By the names that the channel has for them."""
    from apex_wheels.consumer.environment import distributions_named
    from apex_wheels.publish.lines import ALL

    names = distributions_named(text, config) if text else [DEFAULT_PROJECT.name]
    here = {offer.entry.project for family in user.families for offer in channel.listed(family)}
    if here.issuperset(names):
        return names
    anywhere = sorted({offer.entry.project for family in channel.families() for offer in channel.listed(family)})
    if not anywhere:
        raise StageFailed("The channel has no wheel at all.", "Check the address.")
    if ALL in names or not (text or DEFAULT_PROJECT.name in anywhere):
        everything = user.all_projects(channel) or anywhere
        names = list(dict.fromkeys([*everything, *(name for name in names if text and name != ALL)]))
        if left_out := [name for name in anywhere if name not in names]:
            logger.warning(
                "This leaves out %s, of which no released wheel is offered for this GPU.", ", ".join(left_out)
            )
    return [known(name, anywhere, "project") for name in names]


def _run_installer(arguments: Sequence[str]) -> None:
    from apex_wheels.system.uv import uv_environment

    result = process.run(
        arguments, env=uv_environment(), on_line=lambda line: logger.info("%s", line.rstrip()), check=False
    )
    if not result.ok:
        raise StageFailed(
            f"The installer exited with {result.returncode}; its own message is above.",
            "If a file of torch or ROCm is gone, tell whoever keeps the channel: `verify-index` shows them which.",
        )


def _nothing_fits(user: "User", channel: "Published", projects: Sequence[str], json: bool) -> StageFailed:
    from apex_wheels.publish.lines import PIP

    alone = {name: user.choose([channel], [name]) for name in projects}
    unfit = [name for name, choice in alone.items() if choice is None]
    nearest = [pair for name in unfit for pair in user.nearest(channel, name)[: max(_NEAREST_SHOWN // len(unfit), 1)]]
    if json:
        rows = [{"wheel": offer.entry.name, "index_url": redact(offer.index_url), "why": why} for offer, why in nearest]
        print_json({"wheel": None, "wheels": [], "torch": None, "command": None, "nearest": rows})
    if not unfit:
        listed = "".join(f"\n  {name}: torch {choice.torch}" for name, choice in alone.items() if choice)
        return StageFailed(
            f"No one torch has wheels of all these projects that fit each other. Their newest are for:{listed}",
            "Name fewer with --project, or ask whoever keeps the channel to build them in one run.",
        )
    torch = f"torch {user.torch}" if user.torch else "no torch yet"
    of_which = f" of {', '.join(unfit)}" if len(projects) > 1 else ""
    cause = (
        f"No wheel{of_which} fits Python {user.python.minor} with {torch} on {', '.join(user.chips or user.families)}."
    )
    listed = "".join(f"\n  {offer.entry.name}\n    {'; '.join(why)}" for offer, why in nearest)
    hints = ["Use an environment that fits, or build a wheel with `apex-wheels build`."]
    if rest := [name for name in projects if name not in unfit]:
        hints.append(f"To install only the others: --project {','.join(rest)}")
    willing = replace(user, keeps_torch=False)
    if other := willing.choose([channel], projects):
        hints.append(f"To replace your torch with {other.torch}:\n  {willing.lines(other).command(PIP)}")
    cause += f" The nearest are:{listed}" if nearest else " Those that it had were yanked, or failed their test."
    return StageFailed(cause, "\n".join(hints))
