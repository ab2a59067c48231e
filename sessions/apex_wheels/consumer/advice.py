"""What the channels say about a user's environment: of the wheels that are installed, and of those that would fit."""

import contextlib
import logging
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from apex_wheels.consumer.doctor import Finding
from apex_wheels.consumer.installation import AREA
from apex_wheels.consumer.offers import User
from apex_wheels.plan.config import Config
from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.projects.installed import REINSTALL
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.file_names import parse_version
from apex_wheels.publish.pages import labels
from apex_wheels.publish.published import Published
from apex_wheels.system.errors import ApexWheelsError, redact

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Advice:
    command: str
    uv: str | None = None
    note: str = ""


@contextlib.contextmanager
def readable_channels(destinations: Sequence[Destination], families: Sequence[str]) -> Iterator[list[Published]]:
    channels = []
    with contextlib.ExitStack() as stack:
        for destination in destinations:
            try:
                channel = stack.enter_context(Published.open(destination))
                for family in families:
                    channel.listed(family)
                channels.append(channel)
            except ApexWheelsError as error:
                logger.warning("The %s channel was not searched: %s", destination.channel, error.cause)
        yield channels


def verdicts_on_installed(user: User, channels: Sequence[Published], projects: Sequence[str]) -> Iterator[Finding]:
    """A wheel may have failed a test, or been yanked, since it was installed."""
    listed = [offer for channel in channels for family in user.families for offer in channel.listed(family)]
    for project in projects:
        version = user.python.installed(project)
        own = (offer for offer in listed if offer.entry.project == project and offer.origin.python == user.python.minor)
        copies = [offer for offer in own if version and str(parse_version(offer.entry.version)) == version]
        if copies:
            worst = min(copies, key=lambda offer: offer.entry.is_offered)
            sound = worst.entry.is_offered
            said = "; ".join(labels(worst.entry)) or worst.origin.verdict.label
            yield Finding(AREA, f"verdict on {project}", sound, said, "" if sound else REINSTALL)


def advise(user: User, config: Config, channels: Sequence[Published], projects: Sequence[str]) -> Advice:
    """Wheels for the very torch that is installed come first, then those for its branch, then the newest."""
    choice = user.choose(channels, projects)
    if choice is None:
        return _build(user, config, projects)
    lines = user.lines(choice)
    note = " ".join([*user.notes(choice), *lines.notes])
    return Advice(redact(lines.command(user.pip)), redact(lines.command(user.uv)), note)


def _build(user: User, config: Config, projects: Sequence[str]) -> Advice:
    python, family = user.python, user.families[0]
    which = [] if list(projects) == [DEFAULT_PROJECT.name] else ["--project", ",".join(projects)]
    build = ["apex-wheels", "build", *which, "--python", python.minor, "--gfx", family]
    usable = python.torch and family in config.families and config.families[family].toolchain.version_in(python.torch)
    path = f'PATH={shlex.quote(str(python.scripts))}:"$PATH" ' if usable else ""
    return Advice(
        path + shlex.join([*build, "--installed"] if usable else build),
        note=f"No channel has what fits Python {python.minor} and {family}; this builds it.",
    )
