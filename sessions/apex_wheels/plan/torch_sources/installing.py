"""Installing from a lock. AMD's own files are named by URL, so that no other index can stand in for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from apex_wheels.plan.config import Config
from apex_wheels.plan.general_packages import EXCLUDED, PINS, REQUIREMENTS, failure, on_either_index
from apex_wheels.plan.packages import (
    ALSO_ON_PYPI,
    Lacking,
    NoRequirements,
    TorchIndex,
    applying,
    best_file,
    only_from_torch_index,
    requirements_in,
)
from apex_wheels.plan.torch_sources.first_hashes import FirstHashes
from apex_wheels.records.first_format import pin_without_marker
from apex_wheels.records.lock import Packages
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest
from apex_wheels.system.archives import metadata_of_wheel
from apex_wheels.system.errors import NotReady, StageFailed
from apex_wheels.system.simple_index import IndexFile
from apex_wheels.system.uv import UvPip
from apex_wheels.system.versions import parse_requirement, requirement_name


def pins_for(packages: Packages, python: str) -> dict[str, tuple[Requirement, list[str]]]:
    """Each project's pin and hashes."""
    found = {}
    for pin in packages.pins:
        text, *hashes = pin.split(" --hash=")
        if wanted := pin_without_marker(parse_requirement(text), python):
            found[str(canonicalize_name(wanted.name))] = wanted, hashes
    return found


def versions_in(packages: Packages, python: str) -> dict[str, Version]:
    pins = pins_for(packages, python).items()
    return {name: Version(exact.version) for name, (wanted, _) in pins for exact in wanted.specifier}


def with_pins_of(wheels: Sequence[Path], packages: Packages, python: str) -> Packages:
    """A wheel's manifest also pins what only the built wheel turned out to require."""
    for path in filter(Path.is_file, (wheel.with_name(MANIFEST_NAME) for wheel in wheels)):
        for theirs in Manifest.read(path).lock.packages.values():
            packages = with_new_pins(packages, theirs.pins, python)
    return packages


def with_new_pins(packages: Packages, pins: Sequence[str], python: str) -> Packages:
    """Add the pins of those packages that are not pinned yet."""
    held = pins_for(packages, python)
    new = [pin for pin in pins if canonicalize_name(re.split(r"[= ;\[]", pin)[0]) not in held]
    return packages.changed(pins=tuple(sorted([*packages.pins, *new]))) if new else packages


class _LockedIndex(TorchIndex):
    """Only finds the locked files, and which of them an install needs. It never takes another version."""

    _decided_by_torch = ()

    def __init__(self, url: str, patience_seconds: int, cache: Path, packages: Packages, python: str) -> None:
        super().__init__(url, patience_seconds, cache)
        self._pins, self._versions = pins_for(packages, python), versions_in(packages, python)

    def _supplies(self, wanted: Requirement) -> bool:
        name = canonicalize_name(wanted.name)
        if name not in self._versions:
            return False
        if name in ALSO_ON_PYPI and not self._versions[name].local:
            return self._versions[name] in self.versions(name)
        return only_from_torch_index(name)

    def _find(self, wanted: Requirement, python: str) -> IndexFile:
        name = canonicalize_name(wanted.name)
        version, hashes = self._versions[name], self._pins[name][1]
        files = self.versions(name).get(version, [])
        # The index may have gained a file of that version which suits better than the locked one.
        locked = [each for each in files if f"sha256:{each.sha256}" in hashes]
        if file := best_file(locked, python) or best_file(files, python):
            return file
        raise Lacking(f"{name} {version} has no wheel for Python {python}" if files else f"{name} {version} is missing")

    def _requirements(self, name: str, file: IndexFile, python: str, extra: str) -> list[Requirement]:
        try:
            return super()._requirements(name, file, python, extra)
        except NoRequirements:
            # Only building the `rocm` sdist would tell. Each of its extras has its package's name.
            own = re.compile(f"{name}-sdk-{extra or 'core'}(-.+)?")
            return [wanted for pinned, (wanted, _) in self._pins.items() if own.fullmatch(pinned)]


@dataclass(frozen=True)
class Installer:
    packages: Packages
    config: Config
    cache: Path
    interpreter: Path
    python: str  # its version, as in 3.12
    log: Path | None

    def install(self, requirements: Sequence[str], wheels: Sequence[Path] = ()) -> None:
        own = {canonicalize_name(wheel.name.partition("-")[0]) for wheel in wheels}
        needed = [each for wheel in wheels for each in requirements_in(metadata_of_wheel(wheel), str(wheel))]
        lines = applying([*map(parse_requirement, requirements), *needed], self.python, but=own)
        by_url = [wheel.as_uri() for wheel in wheels]
        excluded = list(map(str, own))
        if self._index_url:
            patience = self.config.environment.patience_seconds
            index = _LockedIndex(self._index_url, patience, self.cache, self.packages, self.python)
            try:
                needs = index.needs(lines, self.python)
            except Lacking as lack:
                raise NotReady(f"{index.url} lacks a part of the lock: {lack.cause}.", lack.hint) from None
            by_url += self._with_hashes(needs.files)
            lines, excluded = sorted(needs.general), [*excluded, *needs.files, "torch"]
        unlocked = [line for line in lines if requirement_name(line) not in self._pins]
        if unlocked:
            raise StageFailed(
                f"The lock does not hold {', '.join(unlocked)}, and nothing is installed that is not locked.",
                "Run `invoke build` with a new lock. If a sibling project provides it, build that too.",
            )
        if by_url:
            self._run({REQUIREMENTS: by_url}, "--no-deps")
        if lines:
            options = ["-c", PINS, *(["--excludes", EXCLUDED] if excluded else [])]
            # This also stops whatever a locked package brings in unlocked. A git URL has a commit in place of a hash.
            if all(hashes or only_from_torch_index(name) for name, (_, hashes) in self._pins.items()):
                options.append("--require-hashes")
            self._run({REQUIREMENTS: list(map(self._as_pinned, lines)), EXCLUDED: excluded}, *options)

    def _as_pinned(self, line: str) -> str:
        wanted = parse_requirement(line)
        pin, hashes = self._pins[canonicalize_name(wanted.name)]
        if not all(wanted.specifier.contains(exact.version, prereleases=True) for exact in pin.specifier):
            raise StageFailed(f"{line} is required, but the lock holds {pin}.", "Add it to the recipe's `requires`.")
        extras = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
        exact = f" @ {pin.url}" if pin.url else str(pin.specifier)
        return " --hash=".join([f"{pin.name}{extras}{exact}", *hashes])

    def _run(self, files: dict[str, Sequence[str]], *options: str) -> None:
        uv = self._uv(files)
        arguments = ("install", "--python", str(self.interpreter), "--compile-bytecode", "-r", REQUIREMENTS, *options)
        arguments += ("--build-constraints", PINS)  # for the tools that build an sdist, such as AMD's `rocm`
        result = on_either_index(uv, *arguments)
        if "Hash mismatch" in result.stderr:
            raise StageFailed(
                f"A file has changed since it was locked or first downloaded:\n{result.tail()}",
                f"If you trust the new file, lock again and delete {self._first_hashes.folder} if it is there.",
            )
        if not result.ok:
            raise failure(uv, "Cannot install the locked packages", result)

    def _with_hashes(self, files: dict[str, IndexFile]) -> list[str]:
        lines = {name: f"{name} @ {file.url}" for name, file in files.items()}
        known = self._first_hashes.recall({name: file.version for name, file in files.items()})
        hashes = {name: [f"sha256:{sha256}"] for name, sha256 in (known | self.packages.first_hashes).items()}
        hashes |= {name: locked for name, (_, locked) in self._pins.items() if locked}
        for name, sha256 in self._download([line for name, line in lines.items() if name not in hashes]):
            self._first_hashes.remember(name, files[name], sha256)
            hashes[name] = [f"sha256:{sha256}"]
        return [" --hash=".join([line, *hashes[name]]) for name, line in lines.items()]

    def _download(self, lines: Sequence[str]) -> list[tuple[str, str]]:
        """Download the files into uv's cache, where the install finds them. Returns their names and hashes."""
        if not lines:
            return []
        uv = self._uv({REQUIREMENTS: lines})
        options = ("--no-deps", "--generate-hashes", "--build-constraints", PINS, "--python", str(self.interpreter))
        result = on_either_index(uv, "compile", REQUIREMENTS, *options)
        if not result.ok:
            raise failure(uv, "Cannot download the locked packages", result)
        return re.findall(r"(?m)^(\S+) @ \S+ \\\s+--hash=sha256:(\w+)", result.stdout)

    def _uv(self, files: dict[str, Sequence[str]]) -> UvPip:
        """The `rocm` package is built on install, and would pick its family from this machine's GPU."""
        url = self._index_url
        family = re.search(r"gfx[^/]*", urlsplit(url).path) if url and not self.packages.multi_arch else None
        env = {"ROCM_SDK_TARGET_FAMILY": family[0]} if family else {}
        return UvPip({**files, PINS: self.packages.pins}, self.config.environment.patience_seconds, url, env, self.log)

    @cached_property
    def _index_url(self) -> str | None:
        return self.packages.index and self.config.with_credentials(self.packages.index)

    @cached_property
    def _pins(self) -> dict[str, tuple[Requirement, list[str]]]:
        return pins_for(self.packages, self.python)

    @property
    def _first_hashes(self) -> FirstHashes:
        return FirstHashes(self.cache, self.packages.index or "", self.python)
