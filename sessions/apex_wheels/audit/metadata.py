"""Agreement of the file name, dist-info, tags and RECORD."""

import csv
import io
import itertools
import math
import re
from dataclasses import dataclass, replace
from email.message import Message
from email.parser import HeaderParser

from packaging.requirements import InvalidRequirement, Requirement
from packaging.tags import Tag
from packaging.utils import canonicalize_name, canonicalize_version, parse_wheel_filename

from apex_wheels.audit.archive import Archive
from apex_wheels.system.findings import Findings, listing
from apex_wheels.system.versions import applies_to

_DIST_INFO = re.compile(r"([^/]+\.dist-info)/")
_STRONG_HASHES = ("sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s")
_MAX_TAGS_IN_A_LINE = 32
_EXTENSION_ABI = re.compile(r"\.cpython-(\d+[a-z]*)-[^./]+\.so$")


@dataclass(frozen=True)
class WheelIdentity:
    name: str = ""
    version: str = ""
    tags: frozenset[Tag] = frozenset()
    build: str = ""
    requires: tuple[str, ...] = ()  # the normalised names of what is installed with it on Linux, without extras

    @property
    def platforms(self) -> tuple[str, ...]:
        return tuple(sorted({tag.platform for tag in self.tags}))


def check_metadata(archive: Archive, requires_torch: str | None, findings: Findings) -> WheelIdentity:
    problems = findings.problems
    identity = _from_file_name(archive.path.name, problems)
    problems += _extension_problems(archive, identity)
    folders = {match[1] for match in map(_DIST_INFO.match, archive.members) if match}
    if len(folders) != 1:
        problems.append(f"A wheel has exactly one .dist-info folder; this has {listing(folders)}.")
        return identity
    (folder,) = folders
    absent = [name for name in ("METADATA", "WHEEL", "RECORD") if f"{folder}/{name}" not in archive.members]
    if absent:
        problems.append(f"{folder} lacks {listing(absent)}.")
        return identity
    metadata = _headers(archive, f"{folder}/METADATA")
    wheel = _headers(archive, f"{folder}/WHEEL")
    if identity.name:
        problems += _identity_problems(identity, folder, metadata, wheel)
    problems += _record_problems(archive, folder)
    requirements = _requirements(_values(metadata, "Requires-Dist"), problems)
    if requires_torch is not None:
        problems += _torch_problems(requirements, requires_torch)
    return replace(identity, requires=tuple(canonicalize_name(each.name) for each in requirements if _applies(each)))


def _from_file_name(file_name: str, problems: list[str]) -> WheelIdentity:
    try:
        name, version, build, tags = parse_wheel_filename(file_name)
    except ValueError as error:
        problems.append(f"pip would refuse this file name: {error}.")
        return WheelIdentity()
    return WheelIdentity(name, str(version), tags, "".join(map(str, build)))


def _headers(archive: Archive, name: str) -> Message:
    archive.budget.check_parsable(archive.members[name].size, name)
    return HeaderParser().parsestr(archive.text(name))


def _values(headers: Message, key: str) -> list[str]:
    return [str(value).strip() for value in headers.get_all(key, [])]


def _value(headers: Message, key: str) -> str:
    return next(iter(_values(headers, key)), "")


def _same_version(one: str, other: str) -> bool:
    return max(len(one), len(other)) < 1000 and canonicalize_version(one) == canonicalize_version(other)


def _identity_problems(identity: WheelIdentity, folder: str, metadata: Message, wheel: Message) -> list[str]:
    problems = []
    folder_name, _, folder_version = folder.removesuffix(".dist-info").rpartition("-")
    for place, name, version in (
        ("its .dist-info folder", folder_name, folder_version),
        ("METADATA", _value(metadata, "Name"), _value(metadata, "Version")),
    ):
        if canonicalize_name(name) != identity.name or not _same_version(version, identity.version):
            problems.append(
                f"The file name says {identity.name} {identity.version}, but {place} says {name} {version}."
            )
    named = {str(tag) for tag in identity.tags}
    declared = _expanded_tags(_values(wheel, "Tag"))
    if declared != named:
        problems.append(f"The file name has the tags {listing(named)}, but WHEEL has {listing(declared)}.")
    build = _value(wheel, "Build")
    if build != identity.build:
        problems.append(f"The file name has the build tag {identity.build!r}, but WHEEL has {build!r}.")
    format_version = _value(wheel, "Wheel-Version")
    if not format_version.startswith("1."):
        problems.append(f"WHEEL has Wheel-Version {format_version!r}; installers read version 1.")
    return problems


def _expanded_tags(lines: list[str]) -> set[str]:
    """Some tools write the file name's dotted form into WHEEL, and installers accept it."""
    tags = set()
    for line in lines:
        parts = [part.split(".") for part in line.lower().split("-")]
        if len(parts) == 3 and math.prod(map(len, parts)) <= _MAX_TAGS_IN_A_LINE:
            tags |= {"-".join(tag) for tag in itertools.product(*parts)}
        else:
            tags.add(line)
    return tags


def _extension_problems(archive: Archive, identity: WheelIdentity) -> list[str]:
    abis = {tag.abi for tag in identity.tags}
    foreign = []
    for name in archive.members:
        abi = _EXTENSION_ABI.search(name)
        if abi and f"cp{abi[1]}" not in abis:
            foreign.append(name)
    if abis and foreign:
        return [f"The wheel's ABI tag is {listing(abis)}, but these are built for another: {listing(foreign)}."]
    return []


def _record_problems(archive: Archive, folder: str) -> list[str]:
    record = f"{folder}/RECORD"
    listed: set[str] = set()
    absent, unhashed, changed = [], [], []
    try:
        for row in filter(None, csv.reader(io.StringIO(archive.text(record), newline=""))):
            if len(row) != 3 or row[0] in listed:
                return [f"RECORD has a repeated or malformed row: {listing([','.join(row)])}."]
            name, digest, size = row
            listed.add(name)
            algorithm = digest.partition("=")[0]
            if name == record or name.endswith("/"):
                continue
            if name not in archive.members:
                absent.append(name)
            elif algorithm not in _STRONG_HASHES:
                unhashed.append(name)
            elif digest.rstrip("=") != archive.digest(name, algorithm) or (size and size != str(archive.sizes[name])):
                changed.append(name)
            if len(absent) > len(archive.members) + 1000:  # a crafted RECORD could have millions of rows
                break
    except csv.Error as error:
        return [f"RECORD cannot be read: {error}."]
    faults = {
        "lists files that the wheel lacks": absent,
        "has no SHA-256 or stronger hash for": unhashed,
        "has another hash or size for": changed,
        "does not list": archive.members.keys() - listed - {record, f"{record}.jws", f"{record}.p7s"},
    }
    return [f"RECORD {fault}: {listing(names)}." for fault, names in faults.items() if names]


def _requirements(lines: list[str], problems: list[str]) -> list[Requirement]:
    requirements, invalid = [], []
    for line in lines:
        try:
            requirements.append(Requirement(line))
        except (InvalidRequirement, RecursionError):
            invalid.append(line)
    if invalid:
        problems.append(f"pip cannot read these lines of Requires-Dist: {listing(invalid)}.")
    return requirements


def _applies(requirement: Requirement) -> bool:
    """Whether some Python would install it without extras. A marker that cannot be evaluated counts as true."""
    try:
        return any(applies_to(requirement, f"3.{minor}.0") for minor in range(9, 20))
    except (ValueError, KeyError, RecursionError):
        return True


def _torch_problems(requirements: list[Requirement], torch: str) -> list[str]:
    named = [entry for entry in requirements if canonicalize_name(entry.name) == "torch"]
    clauses = [clause for entry in named if entry.marker is None for clause in entry.specifier]
    pinned = any(clause.operator in ("==", "===") and _same_version(clause.version, torch) for clause in clauses)
    if pinned and all(clause.contains(torch, prereleases=True) for clause in clauses):
        return []
    return [f"Requires-Dist must pin torch=={torch}; it has {listing(map(str, named))}."]
