"""The tables of `apex-wheels.toml`."""

import re
from typing import Annotated, Literal, Self

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from apex_wheels import toolchains
from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.system.model import Model, Name, RequirementLine, Url

NIGHTLY = "nightly"


def python_name(text: str) -> str:
    match = re.fullmatch(r"(?:python)?(3\.\d+)", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a Python version such as 3.12")
    return match[1]


def branch_name(text: str) -> str:
    """`release/2.9`, `release2.9` and `2.9` are one branch."""
    spelled = text.strip().lower()
    if spelled == NIGHTLY:
        return NIGHTLY
    match = re.fullmatch(r"(?:release[/-]?)?(\d+\.\d+)", spelled)
    if not match:
        raise ValueError(f"{text!r} is not a torch branch such as release/2.9 or nightly")
    return f"release/{match[1]}"


def _gpu_target(text: str) -> str:
    toolchains.toolchain_of(text.lower())  # raises for a target that no vendor has
    return text.lower()


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version such as 2.9.1+rocm7.10.0") from None


def _index_url(text: str) -> str:
    if not re.match(r"(https?|file)://", text):
        raise ValueError(f"{text!r} is not an http, https or file URL")
    return text


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _split_ops(value: object) -> object:
    """Ops come as a list, or as one string with commas."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    return tuple(name for item in items for name in item.replace(",", " ").split())


PythonName = Annotated[str, AfterValidator(python_name)]
BranchName = Annotated[str, AfterValidator(branch_name)]
VersionText = Annotated[str, AfterValidator(_version)]
OpNames = Annotated[tuple[Name, ...], BeforeValidator(_split_ops)]


class Matrix(Model):
    pythons: tuple[PythonName, ...] = Field(min_length=1)
    torch: tuple[BranchName, ...] = Field(min_length=1)
    families: tuple[str, ...] = Field(min_length=1)
    default_family: str
    # What a command builds when it names no project. Each is written as for --project.
    projects: Annotated[tuple[str, ...], BeforeValidator(_as_list), Field(min_length=1)] = (DEFAULT_PROJECT.name,)


class Index(Model):
    url: Annotated[Url, AfterValidator(_index_url)]  # with `{family}` in it for the per-family layout
    public: bool = False  # its address holds no secret, so a channel's pages and install lines may name it

    @property
    def per_family(self) -> bool:
        return "{family}" in self.url


class Branch(Model):
    # Names from [indexes], tried in order. One name needs no list.
    index: Annotated[tuple[str, ...], BeforeValidator(_as_list), Field(min_length=1)] = ("multi-arch",)
    version: VersionText | None = None  # an exact torch, instead of the newest
    rocm: VersionText | None = None  # an exact ROCm, where torch is built from source


class Exclusion(Model):
    """Excludes the cells that match every key it has."""

    reason: str = Field(min_length=1)
    enabled: bool = True
    python: tuple[PythonName, ...] = ()
    torch: tuple[BranchName, ...] = ()
    gfx: tuple[str, ...] = ()
    project: tuple[str, ...] = ()
    platform: tuple[str, ...] = ()
    index_url: Url | None = None  # only where torch would have to come from this index


class Family(Model):
    targets: Annotated[tuple[Annotated[str, AfterValidator(_gpu_target)], ...], Field(min_length=1)]
    indexed: bool = False
    runner: str | None = None
    test: bool = True

    @model_validator(mode="after")
    def _one_vendor(self) -> Self:
        if len(set(map(toolchains.toolchain_of, self.targets))) > 1:
            raise ValueError("a family cannot mix different vendors' targets")
        return self

    @property
    def toolchain(self) -> toolchains.Toolchain:
        return toolchains.toolchain_of(self.targets[0])

    @property
    def must_be_tested(self) -> bool:
        return bool(self.runner and self.test)

    @property
    def reported_chips(self) -> tuple[str, ...]:
        """What the GPUs of this family call themselves."""
        return tuple(dict.fromkeys(map(self.toolchain.reported_name, self.chips)))

    @property
    def chips(self) -> tuple[str, ...]:
        """The targets without features such as `:xnack+`."""
        return tuple(dict.fromkeys(target.partition(":")[0] for target in self.targets))


class Environment(Model):
    installed: bool = False  # use the torch and ROCm that are already there
    tools: tuple[RequirementLine, ...]
    wait_seconds: NonNegativeInt = 0  # for an upstream that is unreachable, or is publishing right now
    patience_seconds: PositiveInt = 60  # of silence, before an origin or an index counts as unreachable


class Build(Model):
    """Everything here shapes the wheel, so a lock holds it."""

    ops: OpNames = ("default",)  # or "all", or "jit", or names
    skip_ops: OpNames = ()
    debug_info: bool = False
    host_flags: tuple[str, ...] = ()
    device_flags: tuple[str, ...] = ()
    version_style: Literal["full", "therock"] = "full"
    revision: NonNegativeInt = 0
    # pinned: conda-forge's GCC for glibc 2.28, unless CXX is set. machine: CXX, or else the g++ on PATH.
    host_compiler: Literal["pinned", "machine"] = "pinned"
    platform_tag: Literal["manylinux", "linux"] = "manylinux"
    max_glibc: Annotated[str, Field(pattern=r"^\d+(\.\d+)+$")] | None = None
    max_glibcxx: Annotated[str, Field(pattern=r"^\d+(\.\d+)+$")] | None = None


class Compiler(Model):
    """How this machine compiles. Nothing here changes the wheel."""

    jobs: PositiveInt | None = None
    cache: Literal["auto", "ccache", "sccache", "none"] = "auto"
    remote_cache: Url | None = None
    # A mirror of conda-forge, for the pinned host compiler and ccache.
    conda_channel: Annotated[Url, AfterValidator(_index_url)] | None = None


class Cache(Model):
    """How long this machine keeps the environments and SDKs that it has installed, and precompiled headers."""

    keep_days: PositiveInt = 7  # since the last use
    max_gigabytes: PositiveFloat | None = None  # past this, the ones that were used longest ago go first


# One line of a batch script, so nothing in it can start another.
SlurmWord = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
SlurmFlag = Annotated[str, Field(pattern=r"^[a-z][a-z-]*$")]


class SlurmRequest(Model):
    """What one job asks of the cluster. A key that is left out takes the cluster's default."""

    partition: SlurmWord | None = None
    gres: SlurmWord | None = None  # a test takes gpu:1 unless this says otherwise
    cpus: PositiveInt | None = None
    memory: Annotated[str, Field(pattern=r"^\d+[KMGTkmgt]?$")] | None = None
    minutes: PositiveInt = 240
    options: dict[SlurmFlag, SlurmWord | Literal[True]] = Field(default_factory=dict)  # such as sbatch's account


class Slurm(Model):
    build: SlurmRequest = SlurmRequest()
    smoke: dict[str, SlurmRequest] = Field(default_factory=dict)  # by family
