"""Which files of a torch index a cell needs. This reads pages and metadata, and downloads no wheel."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging import tags
from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from apex_wheels.records.settings import NIGHTLY
from apex_wheels.system.errors import NotReady
from apex_wheels.system.memo import Memo
from apex_wheels.system.simple_index import BadFile, IndexFile, SimpleIndex
from apex_wheels.system.versions import applies_to, major_minor, parse_requirement, torch_age, without_marker

_FROM_TORCH_INDEX = re.compile(r"torch|(pytorch-)?triton(-rocm)?|rocm|rocm-.*|amd-torch.*")
# Their makers publish these on the default index too, which serves if a torch index has no version of them at all.
ALSO_ON_PYPI = ("triton", "rocm-bootstrap")
# A project that wants another version of one of these is left out, and the cell keeps its torch.
PINNED_BY_TORCH = ("triton",)


def only_from_torch_index(name: str) -> bool:
    """Another index may have a package of this name and version, but it is not the one that AMD built."""
    return bool(_FROM_TORCH_INDEX.fullmatch(canonicalize_name(name)))


def best_file(files: Iterable[IndexFile], python: str) -> IndexFile | None:
    """The file that an installer on this machine would take for that Python. An sdist is the last resort."""
    ranks = _tag_ranks(python)
    suited = [file for file in files if not file.tags or not ranks.keys().isdisjoint(file.tags)]

    def rank(file: IndexFile) -> tuple[bool, int]:
        return file.yanked, min((ranks[tag] for tag in file.tags if tag in ranks), default=len(ranks))

    return min(suited, key=rank, default=None)


class Lacking(NotReady):
    """The index cannot supply a whole set."""

    def __init__(self, cause: str, chip: str | None = None) -> None:
        super().__init__(cause, "Choose another version, or lock again.")
        self.chip = chip  # the GPU whose code is missing, if that is the trouble


class NoRequirements(Lacking):
    """An sdist's metadata has no requirements, though it surely has some."""


@dataclass
class IndexNeeds:
    """All that some requirements lead to."""

    files: dict[str, IndexFile] = field(default_factory=dict)  # of the torch index, by project
    general: set[str] = field(default_factory=set)  # requirements that any index may meet
    size: int = 0  # of the files, roughly: each is taken to be as large for one Python as for another


class TorchIndex(SimpleIndex):
    _decided_by_torch: tuple[str, ...] = PINNED_BY_TORCH

    def __init__(self, url: str, patience_seconds: int, cache: Path | None = None) -> None:
        super().__init__(url, patience_seconds, cache)
        self._known = Memo()

    def versions(self, project: str) -> dict[Version, list[IndexFile]]:
        """The files of each version, with the newest version first."""

        def group() -> dict[Version, list[IndexFile]]:
            found = defaultdict(list)
            for file in self.files(project):
                found[file.version].append(file)
            return {version: found[version] for version in sorted(found, key=torch_age, reverse=True)}

        return self._known(("versions", project), group)

    def needs(self, requirements: Sequence[str], python: str) -> IndexNeeds:
        """AMD's packages require each other's exact versions, so there is nothing to solve, only links to follow."""
        needs = IndexNeeds()
        seen = set()
        pending = [parse_requirement(line) for line in reversed(requirements)]
        while pending:
            wanted = pending.pop()
            name = canonicalize_name(wanted.name)
            if not self._supplies(wanted):
                needs.general.add(str(wanted))
                continue
            if name not in needs.files:
                needs.files[name] = self._find(wanted, python)
                needs.size += self._requirements_and_size(name, needs.files[name])[1]
            file = needs.files[name]
            if name not in self._decided_by_torch and not wanted.specifier.contains(file.version, prereleases=True):
                raise Lacking(f"{wanted} is required together with {name} {file.version}")
            for extra in sorted({"", *wanted.extras}):
                if (name, extra) not in seen:
                    seen.add((name, extra))
                    pending += self._requirements(name, file, python, extra)
        return needs

    def _supplies(self, wanted: Requirement) -> bool:
        name = canonicalize_name(wanted.name)
        if name in ALSO_ON_PYPI and "+" not in str(wanted.specifier) and not self.files(name):
            return False
        return only_from_torch_index(name) and not wanted.url

    def _find(self, wanted: Requirement, python: str) -> IndexFile:
        name = canonicalize_name(wanted.name)
        offered = self.versions(name)
        exact_pins = [each.version for each in wanted.specifier if each.operator == "==" and "*" not in each.version]
        exact = Version(exact_pins[0]) if exact_pins else None
        if exact and exact in offered:
            versions = [exact]
        else:
            versions = [version for version in offered if wanted.specifier.contains(version, prereleases=True)]
        for version in versions:
            file = best_file(offered[version], python)
            if file and (exact or not file.yanked):
                return file
        what = f"{name} {exact or wanted.specifier}".strip()
        cause = f"{what} has no wheel for Python {python}" if versions else f"{what} is missing"
        raise Lacking(cause, name.partition("amd-torch-device-")[2] or None)

    def _requirements_and_size(self, name: str, file: IndexFile) -> tuple[list[Requirement], int]:
        """As uv does, this takes one wheel of a version to speak for the others."""

        def read() -> tuple[list[Requirement], int]:
            try:
                requirements, size = requirements_in(self.metadata(file), file.url), self.facts(file).size
            except BadFile as error:
                raise Lacking(error.cause) from None
            return requirements, size or 0

        return self._known(("metadata", name, file.version), read)

    def _requirements(self, name: str, file: IndexFile, python: str, extra: str) -> list[Requirement]:
        def select() -> list[Requirement]:
            listed = self._requirements_and_size(name, file)[0]
            if not (file.tags or listed):
                raise NoRequirements(f"{file.filename} does not say what it requires")
            markers = " ".join(str(each.marker) for each in listed)
            # A torch without any such extra holds the code of every GPU itself.
            if extra.startswith("device-") and '"device-' in markers and f'"{extra}"' not in markers:
                chip = extra.removeprefix("device-")
                raise Lacking(f"{name} {file.version} has no code for {chip}", chip)
            return [parse_requirement(line) for line in applying(listed, python, extra)]

        return self._known(("requirements", name, file.version, python, extra), select)


def requirements_in(metadata: bytes, origin: str) -> list[Requirement]:
    try:
        return [parse_requirement(line) for line in parse_email(metadata)[0].get("requires_dist", [])]
    except InvalidRequirement as error:
        raise NotReady(f"{origin} has a requirement that pip cannot read:\n{error}") from None


def applying(requirements: Iterable[Requirement], python: str, extra: str = "", but: Collection[str] = ()) -> list[str]:
    """The requirements that hold for this Python, as lines without markers. `but` names projects to leave out."""
    wanted = (each for each in requirements if canonicalize_name(each.name) not in but)
    return [without_marker(each) for each in wanted if applies_to(each, python, extra)]


def in_branch(version: Version, branch: str) -> bool:
    return version.is_prerelease if branch == NIGHTLY else version.release[:2] == major_minor(branch)


def torch_requirement(version: str, device_chips: Iterable[str] = ()) -> str:
    extras = ",".join(f"device-{chip}" for chip in device_chips)
    return f"torch[{extras}]=={version}" if extras else f"torch=={version}"


def rocm_requirement(version: str, device_chips: Sequence[str], *, devel: bool = False) -> str:
    extras = ["libraries", *(["devel"] if devel else []), *(f"device-{chip}" for chip in device_chips)]
    return f"rocm[{','.join(extras)}]=={version}"


def pinned_version(pins: Iterable[str], name: str) -> str | None:
    return next((pin.split()[0].partition("==")[2] for pin in pins if pin.startswith(f"{name}==")), None)


@functools.cache
def _tag_ranks(python: str) -> dict[tags.Tag, int]:
    version, abi = major_minor(python), f"cp{python.replace('.', '')}"
    ordered = [*tags.cpython_tags(version, [abi]), *tags.compatible_tags(version, abi)]
    return {tag: rank for rank, tag in enumerate(ordered)}
