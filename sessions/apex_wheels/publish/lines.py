"""What a user types or pastes to install published wheels.

Our wheels, torch and ROCm are named by URL, so no index can put a namesake in their place. Everything else comes from
the user's default index.
"""

import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from apex_wheels.publish.catalog import Entry, Origin
from apex_wheels.publish.pages import labels
from apex_wheels.publish.required_torch import PinnedFile, RequiredTorch

PIP, UV = ("pip", "install"), ("uv", "pip", "install")
ALL = "all"  # in place of a project's name
# torch has no sdist, so after this option only the installed one can satisfy a wheel.
ONLY_INSTALLED_TORCH = "--no-binary torch"


@dataclass(frozen=True, eq=False)
class Offer:
    """A wheel of ours in one index."""

    entry: Entry
    index_url: str
    staging: bool = False

    @property
    def origin(self) -> Origin:
        return self.entry.our_origin


@dataclass(frozen=True)
class InstallLines:
    """For wheels that are installed together, and so have one Python and one torch."""

    wheels: Sequence[Offer]
    is_installed: Callable[[PinnedFile], bool] = lambda _: False  # such a file of torch's is not downloaded again

    @property
    def torch(self) -> RequiredTorch:
        return self._torch_provider.origin.torch

    @property
    def needs_installed_torch(self) -> bool:
        """No address is known for its torch, and a namesake from the default index would not do."""
        return self.torch.preinstalled or self.torch.unlocated

    @property
    def requirements(self) -> list[str]:
        lines = {wheel.entry.project: self._requirement(wheel.entry.file, wheel) for wheel in self.wheels}
        for file in self.torch.files or ():
            if not self.is_installed(file):
                lines.setdefault(file.project, self._requirement(file, self._torch_provider))
            elif file.project != self.wheels[0].entry.project:
                lines.pop(file.project, None)
        return list(lines.values())

    def arguments(self, installer: Sequence[str]) -> list[str]:
        options = ONLY_INSTALLED_TORCH.split() if self.needs_installed_torch else []
        return [*installer, *options, *self.requirements]

    def command(self, installer: Sequence[str]) -> str:
        return shlex.join(self.arguments(installer))

    @property
    def note(self) -> str:
        return f"Run it where torch {self.torch.version} is already installed." if self.needs_installed_torch else ""

    @property
    def notes(self) -> list[str]:
        """All that someone who installs them should know."""
        notes = []
        for wheel in self.wheels:
            whose = f"{wheel.entry.project}: " if len(self.wheels) > 1 else ""
            notes += [whose + note for note in (*labels(wheel.entry), wheel.origin.jit_needs) if note]
        if self.jit_command:
            notes.append(f"This adds the compiler of its ROCm: {self.jit_command}")
        return [*notes, self.note] if self.note else notes

    @property
    def jit_command(self) -> str | None:
        """Adds the compiler of this torch. Unless `init` unpacks it now, the ranks of a job race to do so."""
        for wheel in self.wheels:
            if compiler := wheel.origin.torch.compiler:
                return f"{shlex.join([*PIP, self._requirement(compiler, wheel)])} && rocm-sdk init"
        return None

    @property
    def requirements_txt(self) -> str:
        options = [ONLY_INSTALLED_TORCH] if self.needs_installed_torch else []
        return "\n".join([*options, *self.requirements])

    @property
    def pyproject(self) -> str | None:
        if self.needs_installed_torch:  # `uv sync` must be able to install torch itself
            return None
        listed = "".join(f"  {json.dumps(line)},\n" for line in self.requirements)
        header = '[project]\nname = "your-project"\nversion = "0"'  # uv refuses a table without these
        return f'{header}\nrequires-python = "=={self.wheels[0].origin.python}.*"\ndependencies = [\n{listed}]'

    @property
    def _torch_provider(self) -> Offer:
        """One wheel names torch's files for all, as an installer refuses two addresses for one package."""

        def durability(wheel: Offer) -> tuple[int, int]:
            files = wheel.origin.torch.files or ()
            return sum(not file.is_upstream for file in files), len(files)

        return max(self.wheels, key=durability)

    def _requirement(self, file: PinnedFile, named_by: Offer) -> str:
        fragment = f"#sha256={file.sha256}" if file.sha256 else ""
        return f"{named_by.origin.torch.with_extras(file.project)} @ {file.address(named_by.index_url)}{fragment}"
