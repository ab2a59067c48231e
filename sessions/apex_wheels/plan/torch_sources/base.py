"""What a source of torch must be able to do: lock a cell's packages, and install them."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.plan.config import Config
from apex_wheels.projects.pytorch.triton import TritonPin
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Packages
from apex_wheels.system.errors import NotReady
from apex_wheels.system.interpreters import Interpreter, find_python
from apex_wheels.system.memo import Memo


class BeingPublished(NotReady):
    """The newest set is not whole yet, and files are still arriving."""


@dataclass(frozen=True)
class LockRequest:
    config: Config
    cache: Path
    memo: Memo  # shared by the run, so that each upstream is asked once
    cell: Cell
    may_wait: bool  # the run would rather wait for a set that is being published than take an older one
    for_recipes: Callable[[], Sequence[str]]  # what the projects need to be built, run and tested
    siblings: Sequence[str]  # the distributions that the run builds, which no index may supply
    builds_torch: bool
    triton: TritonPin | None  # what the torch that we build will require

    @property
    def tools(self) -> tuple[str, ...]:
        return self.config.environment.tools


@dataclass(frozen=True)
class Contents:
    """What an environment gets besides torch."""

    requirements: Sequence[str] = ()
    wheels: Sequence[Path] = ()
    chips: Sequence[str] = ()  # the GPUs that torch must run on; a build needs none
    with_torch: bool = True  # False: it will see the torch of another environment


@dataclass(frozen=True)
class BuiltTorch:
    wheel: Path
    version: str
    sha256: str


class TorchSource(abc.ABC):
    """One cell's torch, as its lock describes it."""

    preinstalled = False  # no index is known to have it, so a user must have it already
    installs_pins = True  # False: all other packages are taken as they are on the machine

    def __init__(self, packages: Packages) -> None:
        self.packages = packages

    @property
    def version(self) -> str | None:
        """The version of the torch that projects are built against. None while torch itself is being built."""
        return self.packages.torch

    @property
    def identity(self) -> str:
        """Changes whenever a wheel must be built again."""
        return self.packages.torch

    @property
    def location(self) -> str:
        """Where the packages come from, for people."""
        return self.packages.index or "default"

    def wheel_requirements(self, chips: Sequence[str]) -> list[str]:
        """What binds a wheel to the things that it was built with."""
        return [f"torch=={self.version}"]

    def extras(self, chips: Sequence[str]) -> tuple[str, ...]:
        """The extras of torch that hold these chips' code."""
        return ()

    def as_downloaded(self, cache: Path, python: str) -> Packages:
        """The locked packages, with the hashes that this machine took of files whose index gives none."""
        return self.packages

    @staticmethod
    def find_python(version: str) -> Interpreter:
        """The interpreter that environments are made from."""
        return find_python(version)

    def environment_key(self, base: Interpreter, tools: Sequence[str]) -> object:
        """All that decides what a build environment holds. None: `base` can build as it is."""
        return None

    @abc.abstractmethod
    def install(
        self, config: Config, cache: Path, base: Interpreter, folder: Path, contents: Contents, log: Path | None
    ) -> Path:
        """Make an environment in `folder`, with torch and the contents. Returns its interpreter."""

    def sdk_home(self, config: Config, cache: Path, log: Path | None) -> Path | None:
        """The GPU SDK that comes with this torch. None: the machine's own is used."""
        return None


class ReadyMade(TorchSource):
    """A source that has torch already. Where the run builds torch, it supplies the rest.

    Each source but the last of `READY_MADE` says in which settings and in which locks it applies.
    """

    covers_matrix = True  # it has a torch for every cell, and not just one

    @staticmethod
    def is_chosen_by(config: Config) -> bool:
        return True

    @staticmethod
    def is_locked_in(packages: Packages) -> bool:
        return True

    @staticmethod
    def default_branch(config: Config, python: str) -> str | None:
        """The torch branch that is meant when none is named, if this source decides that."""
        return None

    @staticmethod
    @abc.abstractmethod
    def lock(request: LockRequest) -> Packages: ...

    @staticmethod
    @abc.abstractmethod
    def lock_without_torch(request: LockRequest) -> Packages:
        """What a build of torch needs."""
