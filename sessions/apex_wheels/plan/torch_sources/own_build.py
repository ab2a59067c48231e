"""A torch that this run builds from source."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from apex_wheels.plan.config import Config
from apex_wheels.plan.packages import rocm_requirement
from apex_wheels.plan.torch_sources.base import BuiltTorch, Contents, ReadyMade, TorchSource
from apex_wheels.projects.pytorch.triton import TRITON
from apex_wheels.records.lock import Packages
from apex_wheels.system.interpreters import Interpreter


class OwnBuild(TorchSource):
    """`supplier` gives all but torch. `built` is None for the job that builds torch, and its wheel for the others."""

    def __init__(self, supplier: ReadyMade, built: BuiltTorch | None) -> None:
        super().__init__(supplier.packages)
        self.installs_pins = supplier.installs_pins
        self.built = built
        self._supplier = supplier

    @property
    def version(self) -> str | None:
        return self.built.version if self.built else None

    @property
    def identity(self) -> str:
        return f"{self.built.version} {self.built.sha256}" if self.built else "its own"

    @property
    def location(self) -> str:
        return self._supplier.location

    def wheel_requirements(self, chips: Sequence[str]) -> list[str]:
        if self.built:
            return super().wheel_requirements(chips)
        packages = self.packages
        requirements = []
        if packages.rocm:
            requirements.append(rocm_requirement(packages.rocm, chips if packages.multi_arch else ()))
        if packages.triton:
            requirements.append(f"{TRITON}=={packages.triton}")
        return requirements

    def environment_key(self, base: Interpreter, tools: Sequence[str]) -> object:
        rest = self._supplier.environment_key(base, tools)
        return (rest or base.site_packages, self.built.sha256) if self.built else rest

    def install(
        self, config: Config, cache: Path, base: Interpreter, folder: Path, contents: Contents, log: Path | None
    ) -> Path:
        if self.built and contents.with_torch:
            contents = replace(contents, wheels=[self.built.wheel, *contents.wheels])
        return self._supplier.install(config, cache, base, folder, contents, log)

    def as_downloaded(self, cache: Path, python: str) -> Packages:
        return self._supplier.as_downloaded(cache, python)

    def sdk_home(self, config: Config, cache: Path, log: Path | None) -> Path | None:
        return self._supplier.sdk_home(config, cache, log)
