"""Which published wheels fit a user's Python, torch and GPU, and why the others do not."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.tags import platform_tags
from packaging.utils import parse_wheel_filename

from apex_wheels.consumer.environment import UserEnvironment
from apex_wheels.publish.file_names import parse_version
from apex_wheels.publish.lines import InstallLines, Offer
from apex_wheels.publish.published import Published
from apex_wheels.publish.required_torch import PinnedFile
from apex_wheels.publish.sets import Stock, compromise
from apex_wheels.publish.torch_files import TorchFiles
from apex_wheels.records.settings import NIGHTLY
from apex_wheels.system.versions import major_minor, torch_age


@dataclass(frozen=True)
class ChosenWheels:
    """The wheels of the projects that were asked for, then those of their siblings. All are for one torch."""

    channel: Published
    family: str
    wheels: Sequence[Offer]

    @property
    def is_staged(self) -> bool:
        return any(wheel.staging for wheel in self.wheels)

    @property
    def torch(self) -> str:
        return self.wheels[0].origin.torch.version


@dataclass(frozen=True)
class WheelChooser:
    environment: UserEnvironment
    keeps_torch: bool = True  # a wheel for another torch does not fit
    takes_staged: bool = True

    def all_projects(self, channel: Published) -> list[str]:
        """Return the projects that are released for this GPU and lack no sibling, or else those in staging."""

        def installable(with_staged: bool) -> set[str]:
            def counts(offer: Offer) -> bool:
                return with_staged or not offer.staging

            names: set[str] = set()
            for family in self.environment.families:
                stock = Stock(channel.listed(family), usable=counts)
                for branch in stock.branches:
                    names.update(stock.projects(branch))
            return names

        return sorted(installable(with_staged=False) or installable(with_staged=True))

    def choose(self, channels: Sequence[Published], projects: Sequence[str]) -> ChosenWheels | None:
        """Return the best set of wheels. Between equals, the earlier channel wins."""

        def merit(choice: ChosenWheels) -> tuple[object, ...]:
            return self._merit(choice.wheels), -channels.index(choice.channel), torch_age(parse_version(choice.torch))

        choices = [choice for channel in channels for choice in self._choices(channel, projects)]
        return max(choices, key=merit, default=None)

    def notes(self, choice: ChosenWheels) -> list[str]:
        """What was given up for this choice."""
        alone = (self.choose([choice.channel], [wheel.entry.project]) for wheel in choice.wheels)
        newest = [each.wheels[0] for each in alone if each and each.is_staged == choice.is_staged]
        replaces = self.environment.torch and not self._has_torch_of(choice.wheels[0])
        notes = [
            f"It replaces torch {self.environment.torch}." if replaces else "",
            "It is only in staging, as no released wheel fits." if choice.is_staged else "",
            compromise(choice.wheels, newest),
        ]
        return list(filter(None, notes))

    def lines(self, choice: ChosenWheels) -> InstallLines:
        """The lines leave out the files of torch and ROCm that are installed already."""

        def is_installed(file: PinnedFile) -> bool:
            present = self.environment.python.installed(file.project)
            return present is not None and parse_version(present) == parse_version(file.version)

        return InstallLines([self._located(choice, wheel) for wheel in choice.wheels], is_installed)

    def nearest(self, channel: Published, project: str) -> list[tuple[Offer, list[str]]]:
        """The best wheel of each family, Python and torch branch, with why it does not fit. Fewest reasons first."""
        found = []
        for family in dict.fromkeys([*self.environment.families, *channel.families()]):
            stock = Stock(channel.listed(family), usable=lambda _: True)
            best: dict[tuple[str, str], Offer] = {}
            own = [offer for offer in stock.offers if offer.entry.project == project]
            for offer in sorted(own, key=lambda offer: (len(self._misfits(offer)), offer.staging)):
                best.setdefault((offer.origin.python, offer.origin.branch), offer)
            covers_gpu = family in self.environment.families
            other_gpu = [] if covers_gpu else [f"it is for {family}, which does not cover this GPU"]
            for offer in best.values():
                lacking = [
                    f"it needs {need}, which is not offered for its torch" for need in stock.lacking(offer.entry)
                ]
                found.append((offer, [*other_gpu, *self._misfits(offer), *lacking]))
        found.sort(key=lambda pair: (self._merit([pair[0]]), pair[0].entry.precedence), reverse=True)
        return sorted(found, key=lambda pair: len(pair[1]))

    def _choices(self, channel: Published, projects: Sequence[str]) -> Iterator[ChosenWheels]:
        """Yield each branch's newest set, with and without staging, and with and without the installed torch."""
        variants = [
            replace(self, keeps_torch=keeps_torch, takes_staged=takes_staged)
            for keeps_torch in {True, self.keeps_torch}
            for takes_staged in {False, self.takes_staged}
        ]
        for family in self.environment.families:
            for variant in variants:
                stock = Stock(channel.listed(family), usable=variant._fits)
                for branch in sorted(stock.branches):
                    if wheels := stock.newest_set(projects, branch, self.environment.python.minor):
                        yield ChosenWheels(channel, family, wheels)

    def _fits(self, offer: Offer) -> bool:
        return not self._misfits(offer)

    def _misfits(self, offer: Offer) -> list[str]:
        python, torch, origin = self.environment.python, self.environment.torch, offer.origin
        found = []
        if origin.python != python.minor:
            found.append(f"it is for Python {origin.python}, and this is {python.minor}")
        elif not python.standard:
            found.append("it is for standard CPython, and this Python is free-threaded or of another kind")
        platforms = _platforms_of(offer.entry.name)
        if platforms.isdisjoint(_own_platforms()):
            found.append(f"it is for {', '.join(sorted(platforms))}, which this system cannot run")
        must_have_torch = origin.torch.preinstalled or (torch and self.keeps_torch)
        if must_have_torch and not self._has_torch_of(offer):
            found.append(f"it needs torch {origin.torch.version}, and {torch or 'no torch'} is installed")
        if offer.staging and not self.takes_staged:
            found.append("it is only in staging, and has not been released")
        return found

    def _has_torch_of(self, offer: Offer) -> bool:
        return self.environment.torch is not None and offer.origin.torch.is_met_by(self.environment.torch)

    def _merit(self, wheels: Sequence[Offer]) -> tuple[bool, ...]:
        """The criteria for choosing, with the most important first."""
        origin, torch = wheels[0].origin, self.environment.torch
        return (
            self._has_torch_of(wheels[0]),
            torch is not None and major_minor(origin.torch.version) == major_minor(torch),
            not any(wheel.staging for wheel in wheels),
            all(wheel.origin.verdict.outcome == "passed" for wheel in wheels),
            not any(wheel.origin.jit_only for wheel in wheels),
            origin.branch != NIGHTLY,
        )

    def _located(self, choice: ChosenWheels, wheel: Offer) -> Offer:
        """The first release's catalogs do not say where torch's files lie. The manifest leads to them."""
        if not wheel.origin.torch.unlocated or self._has_torch_of(wheel):
            return wheel
        manifest = choice.channel.manifest(wheel.entry, choice.family, wheel.staging)
        return replace(wheel, entry=wheel.entry.with_torch(TorchFiles().locate(manifest))) if manifest else wheel


@functools.cache
def _platforms_of(wheel: str) -> frozenset[str]:
    return frozenset(tag.platform for tag in parse_wheel_filename(wheel)[3])


@functools.cache
def _own_platforms() -> frozenset[str]:
    return frozenset({"any", *platform_tags()})
