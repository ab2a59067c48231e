"""A project as it lies in a user's environment. Files are read; nothing of it is imported."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import Interpreter
from apex_wheels.system.versions import applies_to

REINSTALL = "Get a wheel that fits, with the command below."


@dataclass(frozen=True)
class InstalledProject:
    python: Interpreter
    name: str  # of the distribution

    @functools.cached_property
    def distribution(self) -> importlib.metadata.Distribution:
        for found in importlib.metadata.distributions(name=self.name, path=list(map(str, self.python.site_packages))):
            return found
        raise StageFailed(f"{self.python.executable} has no {self.name}.", REINSTALL)

    @functools.cached_property
    def files(self) -> dict[str, Path]:
        return {str(file): Path(str(self.distribution.locate_file(file))) for file in self.distribution.files or ()}

    @property
    def libraries(self) -> dict[str, Path]:
        return {name: path for name, path in self.files.items() if name.endswith(".so")}

    @property
    def modules(self) -> set[str]:
        """The top-level names that it can be imported by."""
        names = (name.partition("/")[0].partition(".")[0] for name in self.files if name.endswith((".py", ".so")))
        return set(filter(str.isidentifier, names))

    @property
    def requirements(self) -> list[Requirement]:
        found = []
        for line in self.distribution.requires or ():
            with contextlib.suppress(InvalidRequirement):
                found.append(Requirement(line))
        return found

    @property
    def torch_requirement(self) -> Requirement | None:
        """Its exact pin, if it has one beside the project's own range."""
        named = [each for each in self.requirements if each.name.lower() == "torch"]
        for requirement in named:
            if any(clause.operator == "==" for clause in requirement.specifier):
                return requirement
        return named[0] if named else None

    def check_identity(self) -> str:
        """Its version. Raises if another package has taken its name."""
        return self.distribution.version

    def torch_release(self) -> str | None:
        """The torch that it was built for, such as 2.9, where its requirements do not say."""
        return None

    def absent_ops(self, needed: Sequence[str]) -> list[str]:
        built = {path.name.partition(".")[0] for path in self.libraries.values() if path.exists()}
        return [op for op in needed if op not in built]

    def check_ops(self, needed: Sequence[str]) -> str:
        """How these ops will load. Raises if one will not."""
        if absent := self.absent_ops(needed):
            raise StageFailed(f"This {self.name} was built without {', '.join(absent)}.", REINSTALL)
        return f"{', '.join(needed)} prebuilt"

    def lacking_for(self, extra: str) -> list[str]:
        """What one of its extras brings, directly or not, and this environment lacks. pip may only have warned."""
        lacking = []
        python = self.python.version
        pending = [
            each for each in self.requirements if applies_to(each, python, extra) and not applies_to(each, python)
        ]
        seen = {self.name}
        for wanted in pending:  # the list grows as the loop runs
            if wanted.name in seen:
                continue
            seen.add(wanted.name)
            version = self.python.installed(wanted.name)
            if version and wanted.specifier.contains(version, prereleases=True):
                further = InstalledProject(self.python, wanted.name).requirements
                pending += [each for each in further if applies_to(each, python)]
            else:
                lacking.append(f"{wanted.name}{wanted.specifier}")
        return lacking
