"""One project in one cell, as a lock describes it. This is what the stages are handed."""

from dataclasses import dataclass
from typing import Literal

from apex_wheels.plan.config import Config
from apex_wheels.plan.project_source import ProjectSource
from apex_wheels.plan.torch_sources import BuiltTorch, TorchSource, locked_source
from apex_wheels.projects import Project
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock, Packages, Patch, Problem, Source
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.result import ResultFolder
from apex_wheels.records.settings import Build, Family
from apex_wheels.system.workspace import Workspace
from apex_wheels.toolchains import Toolchain


@dataclass(frozen=True)
class Job:
    lock: Lock
    cell: Cell
    project: Project
    workspace: Workspace
    config: Config  # only for what belongs to this machine: credentials, jobs, the compiler cache
    built_torch: BuiltTorch | None = None  # what the project stands on, where the lock builds torch first

    @property
    def title(self) -> str:
        if len(self.lock.projects) > 1:
            return f"{self.project} {self.cell.name}"
        return self.project.qualify(self.cell.name)

    @property
    def recipe(self) -> Recipe:
        return self.lock.recipes[self.project.name]

    @property
    def family(self) -> Family:
        return self.lock.families[self.cell.gfx]

    @property
    def source(self) -> Source:
        sources = self.lock.sources_of(self.cell).projects
        if self.project.name not in sources and self.problem:
            raise self.problem.error()
        return sources[self.project.name]

    @property
    def project_source(self) -> ProjectSource:
        return ProjectSource(self.project, self.recipe, self.source, self.config.git_cache(self.workspace.cache))

    @property
    def problem(self) -> Problem | None:
        """Why this job could not be locked."""
        return self.lock.problem_of(self.cell, self.project.name)

    @property
    def patches(self) -> tuple[Patch, ...]:
        return self.lock.sources_of(self.cell).patches.get(self.project.name, ())

    @property
    def packages(self) -> Packages:
        return self.lock.packages_of(self.cell)

    @property
    def torch(self) -> TorchSource:
        return locked_source(self.packages, self.built_torch)

    @property
    def recorded_lock(self) -> Lock:
        """This cell's part, with the hashes of what was downloaded for it, for a replay or a runner to check."""
        lock = self.lock.only([self.cell])
        downloaded = {key: self.torch.as_downloaded(self.workspace.cache, self.cell.python) for key in lock.packages}
        return lock.changed(packages=downloaded)

    @property
    def toolchain(self) -> Toolchain:
        return self.family.toolchain

    @property
    def converter(self) -> Literal["torch", "script", "none"]:
        """What turns the tree's CUDA into HIP."""
        return self.recipe.hipify if self.toolchain.needs_hipify else "none"

    @property
    def cpu_flags(self) -> tuple[str, ...]:
        """Patterns of the flags for newer CPUs that the build may use."""
        return ("*",) if self.project.chooses_code_by_cpu else self.recipe.cpu_flags

    @property
    def result(self) -> ResultFolder:
        return self.result_of(self.project)

    def result_of(self, project: Project) -> ResultFolder:
        """The result folder of any project in this job's cell."""
        return ResultFolder.of(self.workspace, self.cell, project)

    @property
    def tools(self) -> tuple[str, ...]:
        asked_for = self.lock.sources_of(self.cell).backend_requires.get(self.project.name, ())
        return tuple(dict.fromkeys([*self.packages.tools, *self.recipe.requires, *asked_for]))

    @property
    def build(self) -> Build:
        """The choice of ops is for the first project that has ops. The others are built as their recipes say."""
        chooser = next((name for name in self.lock.projects if self.lock.recipes[name].ops), None)
        build = self.lock.build
        return build if self.project.name == chooser else build.changed(ops=Build().ops, skip_ops=())
