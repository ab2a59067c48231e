"""The packages that a wheel requires besides torch, in an environment that many builds share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from apex_wheels.plan.config import Config
from apex_wheels.plan.packages import only_from_torch_index
from apex_wheels.plan.torch_sources import Contents, TorchSource
from apex_wheels.plan.torch_sources.installing import pins_for
from apex_wheels.system.environments import shared_environment
from apex_wheels.system.interpreters import Interpreter, describe
from apex_wheels.system.versions import requirement_name
from apex_wheels.system.workspace import fingerprint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RequiredPackages:
    lines: Sequence[str]
    torch: TorchSource  # whose lock pins them
    base: Interpreter
    config: Config
    cache: Path

    @property
    def pins(self) -> dict[str, tuple[Requirement, list[str]]]:
        return pins_for(self.torch.packages, self.base.minor)

    @property
    def folder(self) -> Path:
        """Unless one of them comes from torch's index, the folder serves the next night's torch too."""
        pins = self.pins
        if not any(only_from_torch_index(requirement_name(line)) for line in self.lines):
            pins = {name: pin for name, pin in pins.items() if not only_from_torch_index(name)}
        return self.cache / "envs" / fingerprint(self.base.executable.resolve(), self.base.version, self.lines, pins)

    def install(self, log: Path) -> Sequence[Path]:
        """Returns the folders that hold them."""

        def fill(folder: Path) -> Path:
            logger.info("Installing the wheel's requirements: %s", ", ".join(self.lines))
            contents = Contents(self.lines, with_torch=False)
            return self.torch.install(self.config, self.cache, self.base, folder, contents, log)

        return describe(shared_environment(self.folder, fill)).site_packages
