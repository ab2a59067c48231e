"""A torch from an index: AMD's for its own GPUs, and the user's default index for others."""

import contextlib
import logging
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from packaging.version import Version

from apex_wheels.plan import general_packages, packages
from apex_wheels.plan.config import Config
from apex_wheels.plan.general_packages import COPIED_BY_AMD, EXCLUDED, REQUIREMENTS
from apex_wheels.plan.packages import Lacking, TorchIndex, applying, best_file
from apex_wheels.plan.torch_sources.base import Contents, LockRequest, ReadyMade
from apex_wheels.plan.torch_sources.choice import Demand, IndexChoice, choose
from apex_wheels.plan.torch_sources.first_hashes import FirstHashes
from apex_wheels.plan.torch_sources.installing import Installer, pins_for, versions_in, with_pins_of
from apex_wheels.projects.pytorch.triton import TRITON, WITHOUT_TRITON, TritonPin
from apex_wheels.records.lock import FROM_SOURCE, Packages
from apex_wheels.records.settings import NIGHTLY
from apex_wheels.system import process
from apex_wheels.system.environments import create_environment, shared_environment
from apex_wheels.system.errors import NotReady, StageFailed, UpstreamError, UsageError
from apex_wheels.system.interpreters import Interpreter
from apex_wheels.system.redaction import redact
from apex_wheels.system.uv import UvPip
from apex_wheels.system.versions import (
    RUNNING_PYTHON,
    major_minor,
    parse_requirement,
    parse_version,
    requirement_name,
    rocm_of,
)
from apex_wheels.system.workspace import fingerprint
from apex_wheels.toolchains.rocm import pip_sdk_root

logger = logging.getLogger(__name__)


class FromIndex(ReadyMade):
    @staticmethod
    def lock(request: LockRequest) -> Packages:
        cell = request.cell
        exact = request.config.torch[cell.torch].version
        if not request.config.families[cell.gfx].toolchain.has_own_torch:
            return _from_default_index(request, exact)
        others = _besides_torch(request)

        def requirements(index: TorchIndex, torch: Version, chips: Sequence[str]) -> list[str]:
            return [packages.torch_requirement(str(torch), chips), "rocm[libraries,devel]", *others]

        def admits(torch: Version) -> bool:
            return packages.in_branch(torch, cell.torch) and rocm_of(torch) is not None

        title = f"torch {exact}" if exact else f"ROCm torch for {cell.torch}"
        version = Version(exact) if exact else None
        prefers_release = cell.torch != NIGHTLY and not exact
        choice = choose(request, Demand(title, "torch", version, admits, requirements, prefers_release))
        return _locked(request, choice, str(choice.version))

    @staticmethod
    def lock_without_torch(request: LockRequest) -> Packages:
        others = _besides_torch(request)
        named = request.config.torch[request.cell.torch].rocm
        exact = parse_version(named, "The `rocm` setting") if named else None

        def requirements(index: TorchIndex, rocm: Version, chips: Sequence[str]) -> list[str]:
            triton = [_triton(request.triton, index, rocm, request.cell.python)] if request.triton else []
            return [packages.rocm_requirement(str(rocm), chips, devel=True), *triton, *others]

        demand = Demand(f"ROCm {exact or 'SDK'}", "rocm-sdk-core", exact, lambda rocm: True, requirements)
        try:
            locked = _locked(request, choose(request, demand), FROM_SOURCE)
        except NotReady as error:
            raise with_triton_hint(error) from None
        return locked.changed(triton=packages.pinned_version(locked.pins, TRITON) if request.triton else None)

    def extras(self, chips: Sequence[str]) -> tuple[str, ...]:
        return tuple(f"device-{chip}" for chip in chips if self.packages.multi_arch)

    def environment_key(self, base: Interpreter, tools: Sequence[str]) -> object:
        return tools, self._build_pins(base.minor)

    def install(
        self, config: Config, cache: Path, base: Interpreter, folder: Path, contents: Contents, log: Path | None
    ) -> Path:
        python = create_environment(base.executable.resolve(), folder, log)
        chips = contents.chips if self.packages.multi_arch else ()
        needs_torch = contents.with_torch and not self.packages.from_source
        torch = [packages.torch_requirement(self.packages.torch, chips)] if needs_torch else []
        locked = with_pins_of(contents.wheels, self.packages, base.minor)
        installer = Installer(locked, config, cache, python, base.minor, log)
        installer.install([*torch, *contents.requirements], contents.wheels)
        return python

    def sdk_home(self, config: Config, cache: Path, log: Path | None) -> Path | None:
        """The SDK holds no Python extension, so every Python shares one copy."""

        def fill(folder: Path) -> Path:
            logger.info("Installing ROCm %s", self.packages.rocm)
            python = create_environment(Path(sys.executable).resolve(), folder, log)
            sdk = packages.rocm_requirement(str(self.packages.rocm), (), devel=True)
            Installer(self.packages, config, cache, python, RUNNING_PYTHON, log).install([sdk])
            process.run([python, "-I", "-m", "rocm_sdk", "init"], log=log)
            return pip_sdk_root(python, log)

        if self.packages.rocm is None:
            return None
        key = fingerprint([pin for pin in self._build_pins(RUNNING_PYTHON) if pin.startswith("rocm")])
        return shared_environment(cache / "sdks" / key, fill)

    def as_downloaded(self, cache: Path, python: str) -> Packages:
        if self.packages.index is None:
            return self.packages
        found = FirstHashes(cache, self.packages.index, python).recall(versions_in(self.packages, python))
        return self.packages.changed(first_hashes=found | self.packages.first_hashes)

    def _build_pins(self, python: str) -> list[str]:
        """The pins that can reach a build environment, so that unrelated ones do not make a second copy of it.

        Without a hash, only the index tells two files apart: each family's index has its own build of one version.
        """
        return [
            " ".join([str(wanted), *(hashes or [redact(self.location)])])
            for name, (wanted, hashes) in pins_for(self.packages, python).items()
            if "-device-" not in name
        ]


def pin_general(request: LockRequest, lines: Sequence[str], choice: IndexChoice | None = None) -> tuple[str, ...]:
    """Cells that need the same general packages share one answer, unless their torch index has a say in it."""
    python, patience = request.cell.python, request.config.environment.patience_seconds
    supplied = []  # these come from the torch index or from the run, so uv must leave them out
    if choice:
        supplied += [name for name in ("rocm", *packages.ALSO_ON_PYPI) if name in choice.needs.files]
        supplied.append("torch")
    supplied += request.siblings

    def pin(index: str | None) -> tuple[str, ...]:
        uv = UvPip({REQUIREMENTS: lines, EXCLUDED: supplied}, patience, index)
        look_up = partial(general_packages.pin_all, uv, python)
        return request.memo(("general", index, python, *lines, *supplied), look_up)

    request.memo("uv's settings", general_packages.mention_uv_settings)
    if choice is None:
        return pin(None)
    names = {requirement_name(line) for line in lines}
    if general_packages.default_index_answers() and not any(map(choice.index.files, sorted(names - COPIED_BY_AMD))):
        with contextlib.suppress(UpstreamError):
            return pin(None)
    return pin(choice.login_url)


def with_triton_hint(error: NotReady) -> NotReady:
    return type(error)(error.cause, WITHOUT_TRITON) if TRITON in error.cause.lower() else error


def _besides_torch(request: LockRequest) -> list[str]:
    lines = (*request.tools, *request.for_recipes())
    return applying(map(parse_requirement, lines), request.cell.python, but=["torch"])


def _locked(request: LockRequest, choice: IndexChoice, torch: str) -> Packages:
    files, general = choice.needs.files, choice.needs.general
    pins = pin_general(request, sorted(general), choice) if general else ()
    named = {parse_requirement(line).name for line in general}
    paired = {recipe.distribution for recipe in request.config.projects.values() if recipe.pin == "related-commits"}
    for name in (re.split(r"[= ]", pin)[0] for pin in pins):
        if name in paired - named:
            raise UsageError(
                f"Another package requires {name}, and the default index's is not for this torch.",
                f'Add "{name}" to the project\'s `needs`, so that it is built too.',
            )
        if packages.only_from_torch_index(name) and name not in (*named, *packages.ALSO_ON_PYPI):
            raise UsageError(
                f"Another package requires {name}, which may come only from {choice.index.url}.",
                "Leave that package out of `requires` and `tools`.",
            )
    own = [
        f"{name}=={file.version}" + (f" --hash=sha256:{file.sha256}" if file.sha256 else "")
        for name, file in files.items()
    ]
    links = {name: file.url for name, file in files.items()}
    return Packages(
        torch=torch,
        rocm=str(files["rocm"].version),
        index=choice.login_url,
        multi_arch=choice.multi_arch,
        tools=request.tools,
        pins=tuple(sorted([*own, *pins])),
        links={} if any("?" in link for link in links.values()) else links,
        download_bytes=choice.needs.size,
        note=choice.note,
    )


def _from_default_index(request: LockRequest, exact: str | None) -> Packages:
    branch = request.cell.torch
    if branch == NIGHTLY:
        raise StageFailed("The default index has no nightly torch.", "Install one, and use --installed.")
    wanted = exact or "{}.{}.*".format(*major_minor(branch))
    pins = pin_general(request, [f"torch=={wanted}", *_besides_torch(request)])
    return Packages(torch=packages.pinned_version(pins, "torch") or wanted, tools=request.tools, pins=pins)


def _triton(pin: TritonPin, index: TorchIndex, rocm: Version, python: str) -> str:
    """AMD's build for this ROCm if there is one, else its newest."""
    offered = index.versions(TRITON)
    if not offered:
        return f"{TRITON}=={pin.version}"
    suited = [version for version, files in offered.items() if pin.allows(version) and best_file(files, python)]
    if suited:
        return f"{TRITON}=={max(suited, key=lambda version: rocm_of(version) == rocm)}"
    raise Lacking(f"PyTorch pins Triton {pin.version} at {pin.commit}, and the index has no such build")
