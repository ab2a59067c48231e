"""What a wheel asks of the machine that it lands on: libraries, search paths, symbol versions, and a true tag."""

import platform
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from importlib.metadata import Distribution
from pathlib import Path

from packaging.utils import canonicalize_name

from apex_wheels.audit.binaries import Binary
from apex_wheels.audit.metadata import WheelIdentity
from apex_wheels.audit.policy import Manylinux, manylinux_policies, provider_of, vendor_of
from apex_wheels.audit.report import Expectation
from apex_wheels.binary.budget import Budget
from apex_wheels.binary.elf import is_host_library
from apex_wheels.binary.window import Malformed
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.findings import listing
from apex_wheels.system.versions import requirement_name
from apex_wheels.toolchains import TOOLCHAINS, Toolchain

_OLDEST_EARNED = "2.17"
_SYMBOL_VERSION = re.compile(r"([A-Z]+)_(\d{1,9}(?:\.\d{1,9})*)", re.ASCII)
_LINUX_TAG = re.compile(r"(linux|manylinux1|manylinux2010|manylinux2014|(?:many|musl)linux_(\d{1,4})_(\d{1,4}))_(.+)")
_ORIGIN = re.compile(r"\$(?:ORIGIN|\{ORIGIN\})(?=/|$)")
_PREFIX_DEPTH = 3  # lib/python3.N/site-packages: a search path may climb to the environment's root, and no further


def earned_platform_tag(unpacked_wheel: Path) -> str:
    """The oldest manylinux tag that the libraries under a folder fit, else `linux_<machine>`."""
    binaries, budget = [], Budget()
    for path in sorted(unpacked_wheel.rglob("*")):
        if path.is_file() and is_host_library(path):
            try:
                binaries.append(Binary.from_file(str(path.relative_to(unpacked_wheel)), path, budget))
            except Malformed as error:
                raise StageFailed(f"Cannot read {path}: {error}.", "Build it again.") from None
    return WheelNeeds(binaries).earned_tag()


class WheelNeeds:
    """What the libraries of one wheel need from outside it."""

    def __init__(self, binaries: Sequence[Binary]) -> None:
        self.binaries = binaries
        self.bundled = {name for binary in binaries for name in (binary.name, binary.linkage.soname)}
        self.machines = sorted({binary.machine for binary in binaries})
        self.machine = self.machines[0] if self.machines else platform.machine()
        self.policies = [policy for policy in manylinux_policies() if self.machine in policy.versions]
        self.floors = self.floors_of(binaries)
        needed = sorted({name for binary in binaries for name in binary.linkage.needed})
        self.suppliers = {name: self._supplier(name) for name in needed}

    def floors_of(self, binaries: Iterable[Binary]) -> dict[str, str]:
        """The newest version asked of each family of system symbols, such as {"GLIBC": "2.34"}."""
        floors: dict[str, str] = {}
        for name in self._system_versions(binaries):
            match = _SYMBOL_VERSION.fullmatch(self._numbered(name))
            if match:
                family, version = match.groups()
                floors[family] = max(floors.get(family, "0"), version, key=_numbers)
        return floors

    def earned_tag(self) -> str:
        if len(self.machines) < 2 and self.policies:
            # The wheel's own glibc comes last, so that one which is newer than every policy still gets a tag.
            candidates = [*(policy.glibc for policy in self.policies), self.floors.get("GLIBC", "0")]
            for glibc in candidates:
                if _numbers(glibc) >= _numbers(_OLDEST_EARNED) and not self.beyond(glibc):
                    major, minor = _numbers(glibc)[:2]
                    return f"manylinux_{major}_{minor}_{self.machine}"
        return f"linux_{self.machine}"

    def beyond(self, glibc: str) -> list[str]:
        """What the wheel needs and a manylinux system with this glibc need not have."""
        excess = [name for name, supplier in self.suppliers.items() if supplier == "unknown"]
        if _exceeds(self.floors.get("GLIBC", "0"), glibc):
            excess.append(f"GLIBC_{self.floors['GLIBC']}")
        older = [policy for policy in self.policies if not _exceeds(policy.glibc, glibc)]
        if older:
            excess += self._outside(older[-1])
        return excess

    def _outside(self, policy: Manylinux) -> list[str]:
        """The symbol versions and system libraries that the wheel needs and the policy does not promise."""
        newest = self.policies[-1]
        versions = {f"{family}_{floor}" for family, floor in self.floors.items() if family != "GLIBC"}
        versions |= {name for name in self._system_versions(self.binaries) if not _SYMBOL_VERSION.fullmatch(name)}
        versions -= policy.versions[self.machine]
        known_families = {name.partition("_")[0] for name in newest.versions[self.machine]}
        libraries = [name for name in newest.libraries - policy.libraries if self.suppliers.get(name) == "system"]
        return [name for name in versions if name.partition("_")[0] in known_families] + libraries

    def _numbered(self, version: str) -> str:
        """For a feature such as GLIBC_ABI_DT_RELR, the first glibc that has it. Any other name stays as it is."""
        if version.startswith("GLIBC_ABI_"):
            for policy in self.policies:
                if version in policy.versions[self.machine]:
                    return f"GLIBC_{policy.glibc}"
        return version

    def _system_versions(self, binaries: Iterable[Binary]) -> set[str]:
        pairs = {pair for binary in binaries for pair in binary.linkage.versions}
        return {name for library, name in pairs if self._supplier(library) == "system"}

    def _supplier(self, soname: str) -> str:
        if soname in self.bundled:
            return "wheel"
        provider = provider_of(soname)
        if not provider:
            return "unknown"
        vendor = vendor_of(soname)
        return vendor.name if vendor and provider.kind == "runtime" else provider.kind


def wheel_toolchain(identity: WheelIdentity, binaries: Sequence[Binary]) -> Toolchain | None:
    """The vendor in the wheel's name or version, or else the only one whose code it holds."""
    title = f"{identity.name} {identity.version}"
    for toolchain in TOOLCHAINS:
        if toolchain.name in title and toolchain.name not in toolchain.code.borrowed_names:
            return toolchain
    found = {toolchain for binary in binaries for toolchain in binary.toolchains}
    return found.pop() if len(found) == 1 else None


def library_problems(
    binary: Binary, needs: WheelNeeds, toolchain: Toolchain | None, from_host: Sequence[str] = ()
) -> list[str]:
    """A library that `from_host` allows still costs the wheel its manylinux tag."""
    if not binary.has_sections:
        return [f"{binary.path} has no section table, so neither its GPU code nor its needs can be read."]
    problems = []
    needed = binary.linkage.needed
    allowed = {name for name in needed for pattern in from_host if fnmatchcase(name, pattern)}
    unknown = [name for name in needed if needs.suppliers[name] == "unknown" and name not in allowed]
    if unknown:
        problems.append(
            f"{binary.path} needs {listing(unknown)}, which neither the wheel, torch, "
            "the GPU runtime nor every Linux supplies."
        )
    own_toolchains = {toolchain} if toolchain else binary.toolchains
    for own in own_toolchains:
        foreign = [name for name in needed if vendor_of(name) not in (None, own)]  # even if the wheel has a copy
        if foreign:
            problems.append(f"{binary.path} is for {own.title} but needs the other vendor's {listing(foreign)}.")
    if binary.executable_stack:
        problems.append(
            f"{binary.path} asks for an executable stack, so glibc 2.41 and later refuse to load it. "
            "Link it with `-z noexecstack`."
        )
    leaks = [path or "(the current folder)" for path in binary.linkage.search_paths if _leaks(binary.path, path)]
    if leaks:
        problems.append(f"{binary.path} searches paths of the machine that built it: {listing(leaks)}.")
    return problems


def other_vendor_of(package: str, toolchain: Toolchain) -> str | None:
    """The vendor whose GPUs alone a Python package serves, if it is not this toolchain's."""
    others = (other for other in TOOLCHAINS if other != toolchain)
    return next((other.vendor for other in others if re.fullmatch(other.code.packages, package)), None)


def package_problems(required: Sequence[str], toolchain: Toolchain) -> list[str]:
    foreign = defaultdict(list)
    for name in required:
        if vendor := other_vendor_of(name, toolchain):
            foreign[vendor].append(name)
    return [
        f"The wheel is for {toolchain.title}, but requires {vendor}'s {listing(names)}. If the project "
        "works without, name each in the recipe's `drop_requirements`."
        for vendor, names in foreign.items()
    ]


def indirect_package_problem(
    required: Iterable[str], installed: Iterable[Distribution], toolchain: Toolchain
) -> str | None:
    """Find a requirement that leads to another vendor's libraries, among the `installed` packages.

    A package without libraries only holds bindings, which do no harm.
    """
    by_name = {str(canonicalize_name(each.name)): each for each in installed}
    for direct in required:
        reached = [direct]
        for name in reached:  # the list grows as the loop runs
            if name not in by_name:
                continue
            has_libraries = any(".so" in file.suffixes for file in by_name[name].files or ())
            vendor = other_vendor_of(name, toolchain)
            if vendor and has_libraries:
                return (
                    f"The wheel is for {toolchain.title}, but requires {vendor}'s {name}, through {direct}. If the "
                    f"project works without, name {direct} in the recipe's `drop_requirements`."
                )
            needed = {requirement_name(line) for line in by_name[name].requires or ()}
            reached += sorted(needed - set(reached))
    return None


def tag_problem(tag: str, needs: WheelNeeds) -> str | None:
    false_tag = f"The platform tag {tag} is false"
    match = _LINUX_TAG.fullmatch(tag)
    if not match:
        if needs.binaries:
            return f"{false_tag}: the wheel holds Linux libraries."
        return None if tag == "any" else f"The wheel is for {tag}, and only Linux binaries can be audited."
    kind, major, minor, machine = match.groups()
    if other_machines := set(needs.machines) - {machine}:
        return f"{false_tag}: the wheel holds libraries for {listing(other_machines)}."
    if kind.startswith("musl") and "GLIBC" in needs.floors:
        return f"{false_tag}: the wheel needs glibc."
    if kind.startswith("many"):
        aliases = {alias: policy.glibc for policy in manylinux_policies() for alias in policy.aliases}
        if excess := needs.beyond(aliases.get(kind, f"{major}.{minor}")):
            return f"{false_tag}: the wheel needs {listing(excess)}, which means {needs.earned_tag()}."
    return None


def floor_problems(needs: WheelNeeds, expect: Expectation) -> list[str]:
    problems = []
    for family, ceiling in (("GLIBC", expect.max_glibc), ("GLIBCXX", expect.max_glibcxx)):
        if _exceeds(needs.floors.get(family, "0"), ceiling):
            culprits = [
                one.path for one in needs.binaries if _exceeds(needs.floors_of([one]).get(family, "0"), ceiling)
            ]
            problems.append(
                f"The wheel needs {family}_{needs.floors[family]}, past max_{family.lower()} = {ceiling}, "
                f"in {listing(culprits)}. Build on an older system, or raise the setting."
            )
    return problems


def _leaks(library: str, search_path: str) -> bool:
    """Whether the search path leads out of the environment that the wheel is installed in."""
    origin = _ORIGIN.match(search_path)
    if not origin:
        return True
    reached = posixpath.normpath(f"./{posixpath.dirname(library)}/{search_path[origin.end() :]}")
    return reached.split("/").count("..") > _PREFIX_DEPTH


def _numbers(version: str) -> tuple[int, ...]:
    """A key for comparing versions, in which 2.28 equals 2.28.0."""
    return (*map(int, version.split(".")), 0, 0, 0)[:4]


def _exceeds(version: str, ceiling: str | None) -> bool:
    return ceiling is not None and _numbers(version) > _numbers(ceiling)
