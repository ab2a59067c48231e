"""`manifest.json`: what went into one wheel, and how each stage ended."""

from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, ConfigDict, Field

from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock, Source
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.settings import BranchName, Family, PythonName
from apex_wheels.system.model import Model, Name, Stored, read_json

MANIFEST_NAME = "manifest.json"
TESTS_ARCHIVE = "tests.tar.gz"  # the recipe's `tests` paths, relative to the root of the tree

StageName = Literal["lock", "checkout", "patch", "environment", "hipify", "compile", "package", "audit", "smoke"]
Outcome = Literal["running", "passed", "failed", "interrupted", "not needed", "not tested"]


class Stage(Model):
    outcome: Outcome
    seconds: float = 0
    log: str | None = None  # relative to the manifest's folder
    detail: str = ""
    exit_code: int = 0


class PatchOutcome(Model):
    series: str
    name: str
    sha256: str
    outcome: Literal["applied", "already merged"]


class Versions(Model):
    """Each toolchain keeps its platform's version under its own name."""

    model_config = ConfigDict(extra="allow")

    python: str
    torch: str
    torch_commit: str | None = None  # what the torch wheel was built from; the branch may have moved on
    rocm: str | None = None
    hip: str | None = None
    cuda: str | None = None
    compiler: str
    host_compiler: str
    tools: dict[str, str] = Field(default_factory=dict)


class Ops(Model):
    # jit: op_builder/ and apex/<NAME>.so. classic: whatever setup.py builds; apex's are top-level <NAME>.so.
    style: Literal["classic", "jit"]
    prebuilt: tuple[str, ...]  # empty for a JIT-only wheel
    jit: tuple[str, ...] = ()  # compiled on first use
    host_only: tuple[str, ...] = ()  # prebuilt ops without kernels of their own, such as apex_C
    gpu_libraries: tuple[str, ...] = ()  # where the recipe names none: those that setup.py compiled kernels for


class CacheStats(Model):
    tool: str | None
    host_hits: int = 0
    host_misses: int = 0
    device_hits: int = 0
    device_misses: int = 0
    uncached: int = 0


class WheelFile(Model):
    name: Name
    version: str
    sha256: str
    size: int


class ProjectOutcome(Model):
    outcome: Literal["built", "failed", "left out"]
    version: str | None = None  # of the wheel that was built, or that is used in its place
    reason: str = ""


class Manifest(Stored):
    cell: Name
    project: Name
    python: PythonName
    torch: BranchName
    gfx: Name
    started: AwareDatetime
    sources: dict[str, Source]  # pytorch, the project, and this tool
    projects: dict[Name, ProjectOutcome] = Field(default_factory=dict)  # what became of each of those, but the tool
    patches: tuple[PatchOutcome, ...] = ()
    versions: Versions | None = None
    ops: Ops | None = None
    mends: dict[Name, str] = Field(default_factory=dict)  # the faults that the wheel corrects, a sentence each
    inputs: dict[str, str] = Field(default_factory=dict)  # all that decides the wheel's bytes
    stages: dict[StageName, Stage] = Field(default_factory=dict)
    cache: CacheStats | None = None
    wheel: WheelFile | None = None
    torch_wheel: WheelFile | None = None  # what it was built against, where the run built torch too
    lock: Lock  # this cell's part, enough to replay it

    @property
    def matrix_cell(self) -> Cell:
        return Cell(self.python, self.torch, self.gfx)

    @property
    def family(self) -> Family:
        return self.lock.families[self.gfx]

    @property
    def recipe(self) -> Recipe:
        return self.lock.recipes[self.project]

    @property
    def audited(self) -> bool:
        audit = self.stages.get("audit")
        return self.wheel is not None and audit is not None and audit.outcome == "passed"

    @property
    def jit_only(self) -> bool:
        return self.ops is not None and self.ops.style == "jit" and not self.ops.prebuilt


def read_lock(path: Path) -> Lock:
    """A lock file, or the lock inside a manifest."""
    document = read_json(path)
    if isinstance(document, dict) and "lock" in document:
        return Manifest.parse(document, str(path)).lock
    return Lock.parse(document, str(path))
