"""The frozen inputs of a run. Every cell is built from a lock, whether or not the user keeps it."""

import base64
import hashlib
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, field_validator, model_validator

from apex_wheels.projects.pytorch.triton import TRITON, TritonPin
from apex_wheels.records.cell import Cell
from apex_wheels.records.recipe import Recipe, Sha256
from apex_wheels.records.settings import BranchName, Build, Family, PythonName
from apex_wheels.system.errors import ApexWheelsError, UsageError, error_for
from apex_wheels.system.model import Model, Name, RequirementLine, Stored, Url
from apex_wheels.system.workspace import fingerprint

TOOL = "apex-wheels"
FROM_SOURCE = "source"  # in place of a version: the run builds torch itself
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
CondaFile = Annotated[str, Field(pattern=r"^[\w-]+/\w[\w.+-]*\.(conda|tar\.bz2)$")]  # its path in the channel


class Source(Model):
    repo: Url
    commit: Commit | None  # None: not a git tree, or not needed and out of reach
    branch: str | None = None
    # pin: a row of related_commits. branch: the tip that the recipe names. user: --repo-hashtag or --gitrepo-origin.
    # folder: the user's own tree.
    chosen_by: Literal["pin", "branch", "user", "folder"] = "branch"
    dirty: bool = False  # has uncommitted edits
    tree: Commit | None = None  # of a folder: git's id for its content, edits included
    sha256: Sha256 | None = None  # of an sdist, whose files `commit` holds
    version: str | None = None  # what the default index calls that sdist
    tag: str | None = None  # the nearest one with a version in its name, at `commit` or before it
    tag_commit: Commit | None = None


class Patch(Model):
    series: Name
    name: str  # a submodule's patch lies under that submodule's path
    content: str  # base64, so that a replay needs no patches/ folder
    only_for: dict[str, str] = Field(default_factory=dict)  # path -> git blob id in the unpatched tree

    @field_validator("content")
    @classmethod
    def _is_base64(cls, content: str) -> str:
        base64.b64decode(content, validate=True)
        return content

    @property
    def submodule(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.content)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


class Problem(Model):
    """Why part of a lock could not be resolved."""

    cause: str
    hint: str = ""
    exit_code: int

    @classmethod
    def of(cls, error: ApexWheelsError) -> "Problem":
        return cls(cause=error.cause, hint=error.hint, exit_code=error.exit_code)

    def error(self) -> ApexWheelsError:
        return error_for(self.exit_code, self.cause, self.hint)


class Sources(Model):
    """The commits and patches of one torch branch, by project."""

    projects: dict[Name, Source] = Field(default_factory=dict)
    patches: dict[Name, tuple[Patch, ...]] = Field(default_factory=dict)
    backend_requires: dict[Name, tuple[RequirementLine, ...]] = Field(default_factory=dict)  # as each backend answered
    needs: dict[Name, tuple[Name, ...]] = Field(default_factory=dict)  # the siblings that each one's source asks for
    triton_version: str | None = None  # what PyTorch's tree asks for, where it is built from source
    problem: Problem | None = None

    @property
    def triton(self) -> TritonPin | None:
        return TritonPin(self.triton_version, str(self.projects[TRITON].commit)) if self.triton_version else None


class Packages(Model):
    """One torch with all that is installed beside it."""

    torch: str
    rocm: str | None = None
    triton: str | None = None  # the version that a torch built from source requires
    installed: bool = False  # was on the machine already, so there is no index and there are no pins
    index: Url | None = None  # None: the user's default index
    multi_arch: bool = False  # device code comes in `device-gfxNNN` extras
    tools: tuple[str, ...] = ()  # of every build environment; a recipe's `requires` adds to them
    pins: tuple[str, ...] = ()  # requirement lines with exact versions, and hashes where the index gives them
    # By project: the hash of each file that the index gives none for, as the build downloaded it.
    first_hashes: dict[str, str] = Field(default_factory=dict)
    links: dict[str, Url] = Field(default_factory=dict)  # of the files on `index`, by project, unless they are signed
    download_bytes: int | None = None  # about what comes from the index
    note: str = ""  # why this is not the newest version, or not from the first index

    @property
    def from_source(self) -> bool:
        return self.torch == FROM_SOURCE


class LockedCell(Model):
    python: PythonName
    torch: BranchName
    gfx: Name
    sources: str  # a key of Lock.sources
    packages: str | None = None  # a key of Lock.packages
    problem: Problem | None = None
    problems: dict[Name, Problem] = Field(default_factory=dict)  # of single projects, which stop no other
    left_out: dict[Name, str] = Field(default_factory=dict)  # projects that are not for this cell, with the reason

    @property
    def cell(self) -> Cell:
        return Cell(self.python, self.torch, self.gfx)


class Lock(Stored):
    created: AwareDatetime
    tool: Source
    tool_version: str
    projects: Annotated[tuple[Name, ...], Field(min_length=1)]  # what is built, in order
    recipes: dict[Name, Recipe]
    build: Build
    families: dict[Name, Family]
    sources: dict[str, Sources]
    packages: dict[str, Packages]
    cells: dict[Name, LockedCell]
    # The files of the pinned host compiler, with their SHA-256. Empty: each machine uses its own compiler.
    host_compiler: dict[CondaFile, Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _holds_what_it_names(self) -> Self:
        """People trim a lock by hand to replay a part of it."""
        entries = self.cells.values()
        named = {
            "recipes": set(self.projects),
            "families": {entry.gfx for entry in entries},
            "sources": {entry.sources for entry in entries},
            "packages": {entry.packages for entry in entries if entry.packages},
            "cells": {entry.cell.name for entry in entries},
        }
        for table, keys in named.items():
            if missing := keys - set(getattr(self, table)):
                raise ValueError(f"{table} lacks {', '.join(sorted(missing))}")
        return self

    def entry(self, cell: Cell) -> LockedCell:
        if cell.name not in self.cells:
            raise UsageError(f"The lock has no cell {cell.name}.", f"It has: {', '.join(self.cells)}.")
        return self.cells[cell.name]

    def problem_of(self, cell: Cell, project: str = "") -> Problem | None:
        """What stops that project, or with none named, what stops the whole cell."""
        entry = self.entry(cell)
        return entry.problems.get(project) or self.sources_of(cell).problem or entry.problem

    def left_out(self, cell: Cell, project: str) -> str | None:
        return self.entry(cell).left_out.get(project)

    def projects_of(self, cell: Cell) -> tuple[str, ...]:
        """The projects that the cell is to build, each after the ones that it needs."""
        needs = self.sources_of(cell).needs
        order: list[str] = []

        def add(project: str, waiting: tuple[str, ...]) -> None:
            if project in self.projects and project not in (*order, *waiting):
                for needed in needs.get(project, ()):
                    add(needed, (*waiting, project))
                order.append(project)

        for project in self.projects:
            add(project, ())
        return tuple(project for project in order if not self.left_out(cell, project))

    def sources_of(self, cell: Cell) -> Sources:
        return self.sources[self.entry(cell).sources]

    def packages_if_locked(self, cell: Cell) -> Packages | None:
        return self.packages.get(self.entry(cell).packages or "")

    def packages_of(self, cell: Cell) -> Packages:
        packages = self.packages_if_locked(cell)
        if packages is None:
            problem = self.problem_of(cell)
            raise problem.error() if problem else UsageError(f"The lock has no packages for {cell.name}.")
        return packages

    def agrees_with(self, other: "Lock", cell: Cell) -> bool:
        """Whether wheels built from the two locks belong together."""

        def inputs(lock: Lock) -> object:
            sources = lock.sources_of(cell)
            commits = {name: (source.commit, source.tree) for name, source in sources.projects.items()}
            packages = lock.packages_if_locked(cell)
            versions = packages and (packages.torch, packages.rocm, packages.triton)
            return commits, sources.patches, fingerprint(lock.build.model_dump()), versions

        return cell.name in other.cells and inputs(self) == inputs(other)

    def only(self, cells: Iterable[Cell]) -> "Lock":
        """The part of this lock that these cells use."""
        entries = {cell.name: self.entry(cell) for cell in cells}
        return self.changed(
            cells=entries,
            families={entry.gfx: self.families[entry.gfx] for entry in entries.values()},
            sources={entry.sources: self.sources[entry.sources] for entry in entries.values()},
            packages={entry.packages: self.packages[entry.packages] for entry in entries.values() if entry.packages},
        )
