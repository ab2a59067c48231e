"""Choosing the wheels of a channel that fit the active environment, installing them and checking them."""

import logging
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from apex_wheels.consumer.diagnosis import Diagnosis
from apex_wheels.consumer.environment import UserEnvironment, distributions_named, find_environment
from apex_wheels.consumer.installation import examine_projects
from apex_wheels.consumer.offers import ChosenWheels, WheelChooser
from apex_wheels.plan.config import Config, known
from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.publish.lines import ALL, PIP, Offer
from apex_wheels.publish.published import Published
from apex_wheels.records.channels import OPEN_CHANNEL
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.interpreters import describe
from apex_wheels.system.uv import uv_environment
from apex_wheels.system.workspace import typed_path

logger = logging.getLogger(__name__)
_NEAREST_SHOWN = 5


class NothingFits(StageFailed):
    def __init__(self, cause: str, hint: str, nearest: Sequence[tuple[Offer, list[str]]] = ()) -> None:
        super().__init__(cause, hint)
        self.nearest = nearest  # each with the reasons why it does not fit


@dataclass(frozen=True)
class InstallPlan:
    environment: UserEnvironment
    projects: Sequence[str]  # those that were asked for, without their siblings
    chosen: ChosenWheels
    command: list[str]
    notes: list[str]

    @property
    def wheel_names(self) -> list[str]:
        return [wheel.entry.name for wheel in self.chosen.wheels]

    def run(self, config: Config) -> list[Diagnosis]:
        """Run the installer, and return the checks of what it installed."""
        result = process.run(
            self.command, env=uv_environment(), on_line=lambda line: logger.info("%s", line.rstrip()), check=False
        )
        if not result.ok:
            raise StageFailed(
                f"The installer exited with {result.returncode}; its own message is above.",
                "If a file of torch or ROCm is gone, tell whoever keeps the channel: `verify-index` shows them which.",
            )
        afterwards = replace(self.environment, python=describe(self.environment.python.executable))
        return examine_projects(afterwards, config, [wheel.entry.project for wheel in self.chosen.wheels])

    def require_ok(self, checks: Sequence[Diagnosis]) -> None:
        if failed := [check.subject for check in checks if not check.ok]:
            python, projects = str(self.environment.python.executable), ",".join(self.projects)
            doctor = shlex.join(["apex-wheels", "doctor", "--interpreter", python, "--project", projects])
            raise StageFailed(
                f"The installer succeeded, but these checks failed: {', '.join(failed)}.",
                f"`{doctor}` says how to fix it.",
            )


def plan_install(config: Config, root: str, gfx: Sequence[str], project: str) -> InstallPlan:
    channel = Published.at(_root_url(root), config.environment.patience_seconds)
    takes_staged = channel.owner() == OPEN_CHANNEL
    environment = find_environment(config, gfx, more_families=channel.families())
    if not environment.chips and not environment.families:
        raise UsageError("No GPU was found on this machine.", "Name the one that will be used, as in --gfx gfx942.")
    chooser = WheelChooser(environment, takes_staged=takes_staged)
    projects = _projects(project, config, channel, chooser)
    chosen = chooser.choose([channel], projects)
    if chosen is None:
        raise _why_nothing_fits(chooser, channel, projects)
    lines = chooser.lines(chosen)
    installer = environment.pip if environment.python.installed("pip") else environment.uv
    notes = [*chooser.notes(chosen), *lines.notes]
    return InstallPlan(environment, projects, chosen, lines.arguments(installer), notes)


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


def _projects(text: str, config: Config, channel: Published, chooser: WheelChooser) -> list[str]:
    """Return the projects that --project means, by the names that the channel has for them."""
    named = distributions_named(text, config) if text else []
    names = named or [DEFAULT_PROJECT.name]
    if _projects_in(channel, chooser.environment.families).issuperset(names):
        return names
    anywhere = sorted(_projects_in(channel, channel.families()))
    if not anywhere:
        raise StageFailed("The channel has no wheel at all.", "Check the address.")
    if ALL in named or (not named and DEFAULT_PROJECT.name not in anywhere):
        everything = chooser.all_projects(channel) or anywhere
        names = list(dict.fromkeys([*everything, *(name for name in named if name != ALL)]))
        if left_out := ", ".join(name for name in anywhere if name not in names):
            logger.warning("This leaves out %s, of which no released wheel is offered for this GPU.", left_out)
    return [known(name, anywhere, "project") for name in names]


def _projects_in(channel: Published, families: Sequence[str]) -> set[str]:
    return {offer.entry.project for family in families for offer in channel.listed(family)}


def _why_nothing_fits(chooser: WheelChooser, channel: Published, projects: Sequence[str]) -> NothingFits:
    alone = {name: chooser.choose([channel], [name]) for name in projects}
    unfit = [name for name, chosen in alone.items() if chosen is None]
    if not unfit:
        listed = "".join(f"\n  {name}: torch {chosen.torch}" for name, chosen in alone.items() if chosen)
        return NothingFits(
            f"No one torch has wheels of all these projects that fit each other. Their newest are for:{listed}",
            "Name fewer with --project, or ask whoever keeps the channel to build them in one run.",
        )

    environment = chooser.environment
    torch = f"torch {environment.torch}" if environment.torch else "no torch yet"
    gpus = ", ".join(environment.chips or environment.families)
    of_which = f" of {', '.join(unfit)}" if len(projects) > 1 else ""
    cause = f"No wheel{of_which} fits Python {environment.python.minor} with {torch} on {gpus}."
    shown_for_each = max(_NEAREST_SHOWN // len(unfit), 1)
    nearest = [pair for name in unfit for pair in chooser.nearest(channel, name)[:shown_for_each]]
    listed = "".join(f"\n  {offer.entry.name}\n    {'; '.join(why)}" for offer, why in nearest)
    cause += f" The nearest are:{listed}" if nearest else " Those that it had were yanked, or failed their test."

    hints = ["Use an environment that fits, or build a wheel with `apex-wheels build`."]
    if rest := [name for name in projects if name not in unfit]:
        hints.append(f"To install only the others: --project {','.join(rest)}")
    with_any_torch = replace(chooser, keeps_torch=False)
    if other := with_any_torch.choose([channel], projects):
        hints.append(f"To replace your torch with {other.torch}:\n  {with_any_torch.lines(other).command(PIP)}")
    return NothingFits(cause, "\n".join(hints), nearest)
