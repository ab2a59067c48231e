"""`doctor --interpreter`: what the channels say of the wheels that are installed, and of those that would fit."""

import contextlib
import itertools
import logging
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from apex_wheels.consumer.diagnosis import Advice, Checkup, Diagnosis
from apex_wheels.consumer.environment import UserEnvironment, distributions_named, find_environment
from apex_wheels.consumer.installation import AREA, examine_projects
from apex_wheels.consumer.offers import WheelChooser
from apex_wheels.plan.config import Config
from apex_wheels.plan.setup import Setup
from apex_wheels.plan.this_machine import machine_family
from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.projects.installed import REINSTALL
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.file_names import parse_version
from apex_wheels.publish.lines import ALL
from apex_wheels.publish.pages import labels
from apex_wheels.publish.published import Published
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.system.redaction import redact

logger = logging.getLogger(__name__)


def examine_interpreter(interpreter: str, project: str, gfx: Sequence[str], channel: str, to: str | None) -> Checkup:
    """Examine what is installed in a Python, and find the command that installs what fits it."""
    setup = Setup.load()
    config = setup.config
    environment = find_environment(config, gfx, interpreter)
    if not environment.families:
        environment = replace(environment, families=[machine_family(config)])
    chooser = WheelChooser(environment, keeps_torch=False)
    destinations = _destinations(setup, channel, to)
    projects = distributions_named(project or DEFAULT_PROJECT.name, config)
    with _readable_channels(destinations, environment.families) as channels:
        if ALL in projects:
            projects = next(filter(None, map(chooser.all_projects, channels)), [])
        if not projects:
            raise UsageError("No channel has a project for this GPU.", "Name the projects, or the channel with --to.")
        checks = examine_projects(environment, config, projects)
        checks += _verdicts_on_installed(environment, channels, projects)
        return Checkup(checks, required_areas=[AREA], advice=_advise(chooser, config, channels, projects))


def _destinations(setup: Setup, channel: str, to: str | None) -> list[Destination]:
    names = [channel or "dev"] if channel or to else ["release", "nightly", "dev"]
    return [Destination.choose(setup.config, setup.workspace, name, to) for name in names]


@contextlib.contextmanager
def _readable_channels(destinations: Sequence[Destination], families: Sequence[str]) -> Iterator[list[Published]]:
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


def _verdicts_on_installed(
    environment: UserEnvironment, channels: Sequence[Published], projects: Sequence[str]
) -> Iterator[Diagnosis]:
    """A wheel may have failed a test, or been yanked, since it was installed."""
    python = environment.python
    listed = []
    for channel, family in itertools.product(channels, environment.families):
        listed += [offer for offer in channel.listed(family) if offer.origin.python == python.minor]
    for project in projects:
        version = python.installed(project)
        own = [offer for offer in listed if offer.entry.project == project]
        copies = [offer for offer in own if version and str(parse_version(offer.entry.version)) == version]
        if copies:
            worst = min(copies, key=lambda offer: offer.entry.is_offered)
            ok = worst.entry.is_offered
            detail = "; ".join(labels(worst.entry)) or worst.origin.verdict.label
            yield Diagnosis(AREA, f"verdict on {project}", ok, detail, "" if ok else REINSTALL)


def _advise(chooser: WheelChooser, config: Config, channels: Sequence[Published], projects: Sequence[str]) -> Advice:
    environment = chooser.environment
    chosen = chooser.choose(channels, projects)
    if chosen is None:
        return _advise_building(environment, config, projects)
    lines = chooser.lines(chosen)
    note = " ".join([*chooser.notes(chosen), *lines.notes])
    return Advice(redact(lines.command(environment.pip)), redact(lines.command(environment.uv)), note)


def _advise_building(environment: UserEnvironment, config: Config, projects: Sequence[str]) -> Advice:
    python, family = environment.python, environment.families[0]
    words = ["apex-wheels", "build"]
    if list(projects) != [DEFAULT_PROJECT.name]:
        words += ["--project", ",".join(projects)]
    command = shlex.join([*words, "--python", python.minor, "--gfx", family])
    if python.torch and family in config.families and config.families[family].toolchain.version_in(python.torch):
        command = f'PATH={shlex.quote(str(python.scripts))}:"$PATH" {command} --installed'
    return Advice(command, note=f"No channel has what fits Python {python.minor} and {family}; this builds it.")
