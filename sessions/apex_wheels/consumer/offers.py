"""Which published wheels fit a user's Python, torch and GPU, and why the others do not."""

import functools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.tags import platform_tags
from packaging.utils import parse_wheel_filename

from apex_wheels.publish.file_names import parse_version
from apex_wheels.publish.lines import InstallLines, Offer
from apex_wheels.publish.published import Published
from apex_wheels.publish.required_torch import PinnedFile
from apex_wheels.publish.sets import Stock, compromise
from apex_wheels.publish.torch_files import TorchFiles
from apex_wheels.records.settings import NIGHTLY
from apex_wheels.system.interpreters import Interpreter
from apex_wheels.system.uv import uv_program
from apex_wheels.system.versions import major_minor, torch_age


@dataclass(frozen=True)
class Choice:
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
class User:
    python: Interpreter
    chips: Sequence[str]  # of the GPUs that will do the work, where they are known
    families: Sequence[str]  # that serve those
    keeps_torch: bool = True  # a wheel for another torch does not fit
    takes_staged: bool = True

    @property
    def torch(self) -> str | None:
        return self.python.torch.version if self.python.torch else None

    @property
    def pip(self) -> list[str]:
        return [str(self.python.executable), "-m", "pip", "install"]

    @property
    def uv(self) -> list[str]:
        return ["uv" if shutil.which("uv") else uv_program(), "pip", "install", "--python", str(self.python.executable)]

    def all_projects(self, channel: Published) -> list[str]:
        """Those that are released for this GPU and lack no sibling. If there are none, those in staging."""

        def installable(with_staged: bool) -> set[str]:
            def counts(offer: Offer) -> bool:
                return with_staged or not offer.staging

            stocks = [Stock(channel.listed(family), usable=counts) for family in self.families]
            return {name for stock in stocks for branch in stock.branches for name in stock.projects(branch)}

        return sorted(installable(with_staged=False) or installable(with_staged=True))

    def choose(self, channels: Sequence[Published], projects: Sequence[str]) -> Choice | None:
        """Of two that are as good, the one from the earlier channel."""

        def merit(choice: Choice) -> tuple[object, ...]:
            return self._merit(choice.wheels), -channels.index(choice.channel), torch_age(parse_version(choice.torch))

        choices = [choice for channel in channels for choice in self._choices(channel, projects)]
        return max(choices, key=merit, default=None)

    def notes(self, choice: Choice) -> list[str]:
        """What was given up for this choice."""
        alone = (self.choose([choice.channel], [wheel.entry.project]) for wheel in choice.wheels)
        newest = [each.wheels[0] for each in alone if each and each.is_staged == choice.is_staged]
        replaces = self.torch and not self._has_torch_of(choice.wheels[0])
        notes = [
            f"It replaces torch {self.torch}." if replaces else "",
            "It is only in staging, as no released wheel fits." if choice.is_staged else "",
            compromise(choice.wheels, newest),
        ]
        return list(filter(None, notes))

    def lines(self, choice: Choice) -> InstallLines:
        """They leave out the files of torch and ROCm that are installed already."""

        def is_installed(file: PinnedFile) -> bool:
            present = self.python.installed(file.project)
            return present is not None and parse_version(present) == parse_version(file.version)

        return InstallLines([self._located(choice, wheel) for wheel in choice.wheels], is_installed)

    def nearest(self, channel: Published, project: str) -> list[tuple[Offer, list[str]]]:
        """The best wheel of each family, Python and torch branch, with why it does not fit. Fewest reasons first."""
        found = []
        for family in dict.fromkeys([*self.families, *channel.families()]):
            stock = Stock(channel.listed(family), usable=lambda _: True)
            best: dict[tuple[str, str], Offer] = {}
            own = [offer for offer in stock.offers if offer.entry.project == project]
            for offer in sorted(own, key=lambda offer: (len(self._misfits(offer)), offer.staging)):
                best.setdefault((offer.origin.python, offer.origin.branch), offer)
            other_gpu = [] if family in self.families else [f"it is for {family}, which does not cover this GPU"]
            for offer in best.values():
                lacking = [
                    f"it needs {need}, which is not offered for its torch" for need in stock.lacking(offer.entry)
                ]
                found.append((offer, [*other_gpu, *self._misfits(offer), *lacking]))
        found.sort(key=lambda pair: (self._merit([pair[0]]), pair[0].entry.precedence), reverse=True)
        return sorted(found, key=lambda pair: len(pair[1]))

    def _choices(self, channel: Published, projects: Sequence[str]) -> Iterator[Choice]:
        """For each torch branch: with and without staging, and with and without the installed torch."""
        users = [
            replace(self, keeps_torch=keeps_torch, takes_staged=takes_staged)
            for keeps_torch in {True, self.keeps_torch}
            for takes_staged in {False, self.takes_staged}
        ]
        for family in self.families:
            for user in users:
                stock = Stock(channel.listed(family), usable=user._fits)
                for branch in sorted(stock.branches):
                    if wheels := stock.newest_set(projects, branch, self.python.minor):
                        yield Choice(channel, family, wheels)

    def _fits(self, offer: Offer) -> bool:
        return not self._misfits(offer)

    def _misfits(self, offer: Offer) -> list[str]:
        python, origin, found = self.python, offer.origin, []
        if origin.python != python.minor:
            found.append(f"it is for Python {origin.python}, and this is {python.minor}")
        elif not python.standard:
            found.append("it is for standard CPython, and this Python is free-threaded or of another kind")
        platforms = _platforms_of(offer.entry.name)
        if platforms.isdisjoint(_own_platforms()):
            found.append(f"it is for {', '.join(sorted(platforms))}, which this system cannot run")
        if not self._has_torch_of(offer) and (origin.torch.preinstalled or (self.torch and self.keeps_torch)):
            found.append(f"it needs torch {origin.torch.version}, and {self.torch or 'no torch'} is installed")
        if offer.staging and not self.takes_staged:
            found.append("it is only in staging, and has not been released")
        return found

    def _has_torch_of(self, offer: Offer) -> bool:
        return self.torch is not None and offer.origin.torch.is_met_by("torch", self.torch)

    def _merit(self, wheels: Sequence[Offer]) -> tuple[bool, ...]:
        origin = wheels[0].origin
        return (
            not any(wheel.origin.jit_only for wheel in wheels),
            self._has_torch_of(wheels[0]),
            self.torch is not None and major_minor(origin.torch.version) == major_minor(self.torch),
            not any(wheel.staging for wheel in wheels),
            all(wheel.origin.verdict.outcome == "passed" for wheel in wheels),
            origin.branch != NIGHTLY,
        )

    def _located(self, choice: Choice, wheel: Offer) -> Offer:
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
