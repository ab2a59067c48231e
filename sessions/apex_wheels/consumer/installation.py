"""What is wrong with the wheel in a user's interpreter. Neither it nor torch is imported."""

import filecmp
import functools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from apex_wheels.audit.binaries import Binary
from apex_wheels.binary.budget import Budget
from apex_wheels.binary.elf import Elf
from apex_wheels.binary.window import Malformed, Window
from apex_wheels.consumer.diagnosis import Diagnosis, examine
from apex_wheels.consumer.environment import UserEnvironment
from apex_wheels.plan.config import Config
from apex_wheels.projects import project_named
from apex_wheels.projects.installed import REINSTALL, InstalledProject
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import Interpreter
from apex_wheels.system.redaction import redact
from apex_wheels.system.versions import major_minor
from apex_wheels.system.workspace import PACKAGE
from apex_wheels.toolchains import TOOLCHAINS, Toolchain, toolchain_of

AREA = "installation"
_OF_ONE_WHEEL = ("GPU code", "ops")
_CXX_LIBRARY = "libstdc++.so.6"
_LOOKUPS = PACKAGE / "system" / "standalone" / "lookups.py"


@dataclass(frozen=True)
class Installation:
    python: Interpreter
    chips: Sequence[str]  # of the GPUs that will do the work
    needed_ops: Sequence[str]
    torch_index: str  # where its torch came from, as far as that is known
    distribution: str

    def checks(self) -> Iterator[Diagnosis]:
        name = self._wheel.name
        yield examine(AREA, "torch", self._torch)
        identity = examine(AREA, name, self._wheel.check_identity)
        yield identity
        surroundings = {"import path": self._shadows}
        if identity.ok:
            if self.python.torch:
                yield examine(AREA, f"{name} and torch", self._pairing)
            yield examine(AREA, "GPU code", self._gpu_code)
            if self.needed_ops:
                yield examine(AREA, "ops", lambda: self._wheel.check_ops(self.needed_ops))
            surroundings["C++ library"] = self._cxx_library
        if self._toolchain:
            surroundings |= {"GPU runtime": self._foreign_runtime, "device packages": self._device_packages}
        # These are shown only where they have something to say.
        examined = (examine(AREA, subject, check) for subject, check in surroundings.items())
        yield from (diagnosis for diagnosis in examined if diagnosis.detail)
        for toolchain in TOOLCHAINS:
            if advice := toolchain.gpu_order_advice():
                yield Diagnosis(AREA, "choice of GPU", True, *advice)

    @functools.cached_property
    def _wheel(self) -> InstalledProject:
        return project_named(self.distribution).installed_in(self.python)

    @property
    def _toolchain(self) -> Toolchain | None:
        """The one that torch was built for."""
        torch = self.python.torch
        return next((toolchain for toolchain in TOOLCHAINS if torch and toolchain.version_in(torch)), None)

    @functools.cached_property
    def _binaries(self) -> list[Binary]:
        return [_read(name, path) for name, path in self._wheel.libraries.items()]

    @functools.cached_property
    def _lookups(self) -> Any:
        modules = self._wheel.modules if self.python.installed(self._wheel.name) else ()
        command: process.Command = [self.python.executable, "-B", _LOOKUPS, *sorted(modules)]
        return json.loads(process.run(command, timeout=60).stdout.splitlines()[-1])

    def _torch(self) -> str:
        torch, own = self.python.torch, self._toolchain
        if torch is None:
            raise StageFailed(f"{self.python.executable} has no torch.", REINSTALL)
        kind = f"{own.torch_attribute.upper()} {own.version_in(torch)}" if own else "the CPU only"
        if own is None or (self.chips and own not in map(toolchain_of, self.chips)):
            has = f", and this machine has {', '.join(self.chips)}" if self.chips else ""
            raise StageFailed(f"torch {torch.version} is built for {kind}{has}.", REINSTALL)
        return f"{torch.version}, for {kind}"

    def _pairing(self) -> str:
        assert self.python.torch
        present, required, name = self.python.torch.version, self._wheel.torch_requirement, self._wheel.name
        if required and required.specifier:
            wanted = str(required.specifier).removeprefix("==")
            fits = required.specifier.contains(present, prereleases=True)
        elif release := self._wheel.torch_release():
            wanted = release
            fits = major_minor(release) == major_minor(present)
        else:
            return f"not checked: this {name} does not say which torch it was built for"
        if not fits:
            raise StageFailed(f"This {name} was built for torch {wanted}, but torch {present} is installed.", REINSTALL)
        return f"built for torch {wanted}"

    def _gpu_code(self) -> str:
        complete = {each.path: each.targets - each.partial_targets for each in self._binaries}
        targets = {path: found for path, found in complete.items() if found}
        if not targets:
            return "none is prebuilt"
        held = ", ".join(sorted(set().union(*targets.values())))
        for chip in self.chips:
            if lacking := [path for path, found in targets.items() if not _any_runs_on(found, chip)]:
                cause = f"There is no code for {chip} in {', '.join(lacking[:5])}. The wheel holds {held}."
                raise StageFailed(cause, REINSTALL)
        return held if self.chips else f"{held}; not compared, as no GPU was found"

    def _shadows(self) -> str:
        own = {path.resolve() for path in self._wheel.files.values()} if self._lookups["modules"] else set()
        for module, origin in self._lookups["modules"].items():
            path = Path(origin)
            if path.resolve() not in own:
                place = path.parent if path.stem == "__init__" else path
                raise StageFailed(
                    f"{place} hides the installed wheel: in this folder, `import {module}` loads it instead.",
                    "Start Python in another folder, rename that one, or take its parent out of PYTHONPATH.",
                )
        folder = Path(self._wheel.name).absolute()
        if folder.is_dir() and not (folder / "__init__.py").exists():
            return f"{folder} hides no installed wheel, but where none is installed, Python takes it for the package"
        return ""

    def _cxx_library(self) -> str:
        """conda keeps a copy beside Python, and any of its packages may load that one first."""
        needed = {name for each in self._binaries for file, name in each.linkage.versions if file == _CXX_LIBRARY}
        places = (self._lookups["cxx_library"], self.python.scripts.with_name("lib") / _CXX_LIBRARY)
        copies = [Path(place) for place in places if place and Path(place).is_file()]
        for copy in copies:
            content = copy.read_bytes()
            if lacking := sorted(name for name in needed if f"\0{name}\0".encode() not in content):
                raise StageFailed(
                    f"{copy} is too old for this wheel, which needs {', '.join(lacking)} from it.",
                    "Update it (in conda: `conda install -c conda-forge libstdcxx-ng`), take its folder out of "
                    "LD_LIBRARY_PATH, or install a wheel whose name ends in manylinux_2_28.",
                )
        return ""

    def _foreign_runtime(self) -> str:
        assert self._toolchain and self.python.torch
        own = self._toolchain.own_runtime(self.python.torch)
        if not own:
            return ""  # This torch uses the machine's runtime.
        pattern = f"{own.name.partition('.')[0]}.so*"
        for variable in ("LD_PRELOAD", "LD_LIBRARY_PATH"):
            first = _first_library(variable, pattern)
            if first and not filecmp.cmp(first, own, shallow=False):
                raise StageFailed(
                    f"{variable} leads to {first}, but torch brings its own {own}. "
                    f"Mixing the libraries of two {self._toolchain.title} installations crashes or finds no GPU.",
                    f"Take that entry out of {variable}. `module load` or a shell profile may have put it there.",
                )
        return ""

    def _device_packages(self) -> str:
        """One torch for all GPUs keeps each chip's kernels in packages of their own, behind an extra."""
        assert self._toolchain and self.python.torch
        torch, version = InstalledProject(self.python, "torch"), self.python.torch.version
        offered = torch.distribution.metadata.get_all("Provides-Extra") or []
        extras = [self._toolchain.device_extra(chip) for chip in self.chips]
        has_device_extras = any(extra.startswith(self._toolchain.device_extra("")) for extra in offered)
        if not has_device_extras or not any(extras):
            return ""
        if unknown := [extra for extra in extras if extra not in offered]:
            raise StageFailed(f"torch {version} has no {unknown[0]} extra, and so no kernels for that GPU.", REINSTALL)
        if lacking := [line for extra in extras for line in torch.lacking_for(extra)]:
            words = ["-m", "pip", "install", "--index-url", self.torch_index, f"torch[{','.join(extras)}]=={version}"]
            raise StageFailed(
                f"torch is installed without its kernels for {', '.join(self.chips)}: it lacks {', '.join(lacking)}.",
                f"Add them from the index that torch came from: {shlex.join([str(self.python.executable), *words])}",
            )
        return f"installed for {', '.join(self.chips)}"


def examine_projects(environment: UserEnvironment, config: Config, projects: Sequence[str]) -> list[Diagnosis]:
    """`projects` are distributions. What they have in common is said once."""
    ops = {canonicalize_name(recipe.distribution): recipe.ops for recipe in reversed(config.projects.values())}
    torch_index = _index_of_torch(environment.python, config)
    checks = []
    for name in projects:
        needed_ops = ops.get(canonicalize_name(name), ())
        for check in Installation(environment.python, environment.chips, needed_ops, torch_index, name).checks():
            needs_name = len(projects) > 1 and check.subject in _OF_ONE_WHEEL
            checks.append(replace(check, subject=f"{check.subject} of {name}") if needs_name else check)
    return list(dict.fromkeys(checks))


def _index_of_torch(python: Interpreter, config: Config) -> str:
    """An installed torch does not record its index. This is the likeliest of those that have device packages."""
    branch = "release/{}.{}".format(*major_minor(python.torch.version)) if python.torch else ""
    indexes = [*(config.indexes_of(branch) if branch in config.torch else []), *config.indexes.values()]
    return next((redact(index.url) for index in indexes if not index.per_family), "TORCH_INDEX")


def _any_runs_on(targets: Iterable[str], chip: str) -> bool:
    toolchain = toolchain_of(chip)
    return any(toolchain.runs_on(target, chip) for target in targets)


def _first_library(variable: str, pattern: str) -> Path | None:
    """Find the first such library in a variable that lists files or folders."""
    entries = re.split("[:;]", os.environ.get(variable, ""))
    for place in map(Path, filter(None, entries)):
        for path in (place, *sorted(place.glob(pattern))):
            if path.match(pattern) and path.is_file():
                return path
    return None


def _read(name: str, library: Path) -> Binary:
    try:
        with library.open("rb") as stream:
            return Binary.read(name, Elf(Window.whole(stream)), Budget(), symbols=False)
    except Malformed as error:
        raise StageFailed(f"{library} is damaged: {error}.", REINSTALL) from None
