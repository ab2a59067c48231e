"""What a user types or pastes to install published wheels.

Our wheels, torch and ROCm are named by URL, so no index can put a namesake in their place. Everything else comes from
the user's default index.
"""

import functools
import itertools
import json
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from packaging.version import Version

from apex_wheels.publish.catalog import Entry, Origin
from apex_wheels.publish.pages import labels
from apex_wheels.publish.required_torch import PinnedFile, RequiredTorch
from apex_wheels.records.cell import branch_label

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
        assert self.entry.origin
        return self.entry.origin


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


def requirements_name(project: str, branch: str) -> str:
    """The file of an index that holds for every Python of one torch branch. `project` may be `ALL`."""
    return f"{project}-{branch_label(branch)}.txt"


def shared_names(entries: Iterable[Entry]) -> set[str]:
    """The requirements files that an index with these wheels has."""
    pairs = {(entry.project, entry.origin.branch) for entry in entries if entry.origin and shared_name(entry)}
    return {requirements_name(name, branch) for project, branch in pairs for name in (project, ALL)}


def shared_command(installer: Sequence[str], index_url: str, name: str) -> str:
    return shlex.join([*installer, "-r", index_url + quote(name)])


@dataclass(frozen=True)
class Lines:
    """For one wheel of ours."""

    entry: Entry
    index_url: str
    beside: Sequence[Entry] = ()  # the other wheels of its index
    is_installed: Callable[[PinnedFile], bool] = lambda _: False  # such a file is left out, and so not downloaded

    @property
    def origin(self) -> Origin:
        assert self.entry.origin
        return self.entry.origin

    @property
    def torch(self) -> RequiredTorch:
        return self.origin.torch

    @property
    def requirements(self) -> list[str]:
        wheel, *others = self._files
        return [self._requirement(file) for file in (wheel, *itertools.filterfalse(self.is_installed, others))]

    def steps(self, installer: Sequence[str]) -> list[list[str]]:
        """One command. Where torch's files are not known, another comes first, with torch's index as the only one."""
        torch, last = self.torch, [*installer, *self._options, *self.requirements]
        if not torch.unlocated:
            return [last]
        by_version = f"{torch.with_extras('torch')}=={torch.version}"
        wanted = self._requirement(self._torch_file) if self._torch_file else by_version
        # Older uv takes a pre-release only if it is named.
        return [[*installer, "--index-url", torch.index or "", wanted, *torch.prereleases], last]

    def command(self, installer: Sequence[str]) -> str:
        return " && ".join(map(shlex.join, self.steps(installer)))

    @property
    def note(self) -> str:
        return f"Run it where torch {self.torch.version} is already installed." if self.torch.preinstalled else ""

    @property
    def notes(self) -> list[str]:
        """All that someone who installs it should know."""
        limits = [f"Known limit: {limit}" for limit in self.origin.limits or ()]
        compiler = self.jit_command and f"This adds the compiler of its ROCm: {self.jit_command}"
        return list(filter(None, [*labels(self.entry), *limits, self.origin.jit_needs, compiler, self.note]))

    @property
    def jit_command(self) -> str | None:
        """Adds the compiler that belongs to this torch."""
        return shlex.join([*PIP, self._requirement(self.torch.compiler)]) if self.torch.compiler else None

    @property
    def requirements_txt(self) -> str | None:
        if self.torch.unlocated:
            return None
        return "\n".join([*filter(None, [shlex.join(self._options)]), *self.requirements])

    @property
    def pyproject(self) -> str | None:
        if self.torch.unlocated or self.torch.preinstalled:  # `uv sync` must be able to install torch itself
            return None
        listed = "".join(f"  {json.dumps(line)},\n" for line in self.requirements)
        header = '[project]\nname = "your-project"\nversion = "0"'  # uv refuses a table without these
        return f'{header}\nrequires-python = "=={self.origin.python}.*"\ndependencies = [\n{listed}]'

    @functools.cached_property
    def _files(self) -> list[PinnedFile]:
        """The wheel comes first."""
        if self.torch.files is not None:
            return [self.entry.file, *self.torch.files]
        own_torch = (other.file for other in self.beside if other != self.entry and other.is_torch_of(self.entry))
        return [self.entry.file, *itertools.islice(own_torch, 1)]

    @property
    def _torch_file(self) -> PinnedFile | None:
        return next((file for file in self._files if self.torch.is_met_by(file.project, file.version)), None)

    @property
    def _options(self) -> list[str]:
        """torch has no sdist, so after `--no-binary` only the installed one can satisfy the wheel."""
        installed_before = self.torch.preinstalled or (self.torch.unlocated and not self._torch_file)
        return ["--no-binary", "torch"] if installed_before else []

    def _requirement(self, file: PinnedFile) -> str:
        fragment = f"#sha256={file.sha256}" if file.sha256 else ""
        return f"{self.torch.with_extras(file.project)} @ {file.address(self.index_url)}{fragment}"


def shared_name(entry: Entry) -> str | None:
    """The requirements file, in the wheel's index, that holds for every Python of its project and torch branch."""
    if entry.origin and entry.origin.torch.files is not None:
        return f"{entry.project}-{branch_label(entry.origin.branch)}.txt"
    return None


def shared_requirements(project: str, newest: Sequence[Entry], index_url: str, revision: int) -> bytes:
    """`newest` has at most one wheel for each Python. On any other Python, the install fails and says why."""
    by_python = {entry.origin.python: entry for entry in newest if entry.origin}
    pythons = sorted(by_python, key=Version)
    lines = [f"# Written by apex-wheels, revision {revision}. It changes when a newer wheel is published."]
    for python in pythons:
        lines += [f'{line} ; python_version == "{python}"' for line in Lines(by_python[python], index_url).requirements]
    others = " and ".join(f'python_version != "{python}"' for python in pythons)
    lines.append(f"{project}==0+no.wheel.for.this.python" + (f" ; {others}" if others else ""))
    return "\n".join([*lines, ""]).encode()
