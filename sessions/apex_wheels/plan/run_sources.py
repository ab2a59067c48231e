"""The sources of a run's projects on each torch branch, and what their files say that they need."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from apex_wheels.plan import siblings
from apex_wheels.plan.addresses import name_at
from apex_wheels.plan.commits import Commits, SourceChoice
from apex_wheels.plan.config import Config
from apex_wheels.plan.hunks import patched, read_hunks
from apex_wheels.plan.metadata import ProjectFiles
from apex_wheels.plan.project_needs import BackendAnswer, ProjectNeeds, must_be_asked, needs_of
from apex_wheels.plan.series import patches_for, refuse_strays
from apex_wheels.plan.torch_sources import configured_source
from apex_wheels.projects import TORCH_PROJECT, project_named, torch_builder
from apex_wheels.projects.pytorch.triton import TRITON, find_triton_pin
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Source, Sources
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.system.memo import Memo
from apex_wheels.system.workspace import Workspace


class RunSources:
    def __init__(
        self, config: Config, workspace: Workspace, choice: SourceChoice, projects: Sequence[str], memo: Memo
    ) -> None:
        self._config = config
        self._workspace = workspace
        self._choice = choice
        self._projects = projects  # in the order in which they are built
        self._memo = memo
        self._names_asked_for: set[str] = set()
        # These go by key and project. Unlike the memo, they outlast a wait for an upstream.
        self._found: dict[tuple[str, str], Source] = {}
        self._answers: dict[tuple[str, str], BackendAnswer] = {}

    def key(self, cell: Cell) -> str:
        """The cell's key in `Lock.sources`. All cells of one torch branch and GPU vendor share their sources."""
        toolchain = self._config.families[cell.gfx].toolchain
        return cell.torch if toolchain.is_default else f"{cell.torch}+{toolchain.name}"

    def of(self, cell: Cell) -> tuple[Sources, dict[str, ApexWheelsError]]:
        """The sources, and the error of each project that has none. It raises an error that stops every project."""
        return self._memo(("sources", self.key(cell)), lambda: self._look_up(cell))

    def needs(self, cell: Cell, sources: Sources, project: str) -> ProjectNeeds:
        recipes = self._config.projects
        answer = self._answers.get((self.key(cell), project))

        def read() -> ProjectNeeds:
            files, patches = self._files(project, sources), sources.patches[project]
            of_the_run = [recipes[name] for name in self._projects]
            return needs_of(project, recipes[project], files, patches, answer or BackendAnswer(), of_the_run)

        return self._memo(("needs", self.key(cell), project, bool(answer)), read)

    def backend_must_be_asked(self, cell: Cell, sources: Sources, project: str) -> bool:
        if (self.key(cell), project) in self._answers:
            return False
        recipe = self._config.projects[project]
        return must_be_asked(project, recipe, self._files(project, sources), sources.patches[project])

    def note_answer(self, cell: Cell, project: str, answer: BackendAnswer) -> None:
        self._answers[self.key(cell), project] = answer
        self._memo.forget(("sources", self.key(cell)))  # the answer is a part of them

    def missing_siblings(self, cells: Sequence[Cell]) -> list[str]:
        """The team's projects that the sources found so far need and that the run lacks, as words for --project."""
        read_name = partial(name_at, config=self._config, workspace=self._workspace)
        # The default index's torchvision, say, suits its own torch. An installed one suits the installed torch.
        has_vendors_torch = any(self._config.families[cell.gfx].toolchain.has_own_torch for cell in cells)
        packaged = has_vendors_torch and configured_source(self._config).installs_pins
        return siblings.missing_from(self._projects, self._names_asked_for, self._config, read_name, packaged=packaged)

    def _look_up(self, cell: Cell) -> tuple[Sources, dict[str, ApexWheelsError]]:
        commits, key, home = self._commits(), self.key(cell), self._workspace.home
        toolchain = self._config.families[cell.gfx].toolchain
        builds_torch = torch_builder(self._projects) is not None
        if builds_torch and not toolchain.has_own_torch:
            raise UsageError(f"torch is built from source only for AMD GPUs, not for {cell.gfx}.")
        refuse_strays(home, self._config.series_in_use())
        found, patches, errors = {}, {}, {}
        for project in self._projects:
            is_torch = project_named(project).provides_torch
            try:
                source = self._found.get((key, project)) or commits.of(project, cell.torch, toolchain)
                patches[project] = patches_for(home, project, self._config.projects[project], cell.torch, source)
            except ApexWheelsError as error:
                if is_torch or len(self._projects) == 1:
                    raise
                errors[project] = error
                continue
            found[project] = self._found[key, project] = source
            if is_torch:
                commits = replace(commits, built_torch=source)
        torch = commits.pytorch(cell.torch, needed=False)
        sources = Sources(projects={TORCH_PROJECT.name: torch, **found}, patches=patches)
        sources = self._with_needs(sources, key, list(found))
        return (self._with_triton(sources) if builds_torch else sources), errors

    def _with_needs(self, sources: Sources, key: str, projects: Sequence[str]) -> Sources:
        """Add the siblings that each project needs, and what its build backend has asked for."""
        needs, backend_requires = {}, {}
        for project in projects:
            answer = self._answers.get((key, project), BackendAnswer())
            names = siblings.names_asked_for(project, self._config, self._files(project, sources), answer.to_run)
            self._names_asked_for |= names
            needs[project] = siblings.answering_to(names, self._projects, self._config.projects)
            if answer.to_build:
                backend_requires[project] = tuple(answer.to_build)
        return sources.changed(needs=needs, backend_requires=backend_requires)

    def _with_triton(self, sources: Sources) -> Sources:
        """Add the Triton that PyTorch's tree pins, if it pins one."""
        origin = self._config.projects[TORCH_PROJECT.name].triton_origin
        if not origin:
            return sources
        triton = find_triton_pin(partial(self._commits().read, sources.projects[TORCH_PROJECT.name]))
        if not triton:
            return sources
        pinned = Source(repo=origin, commit=triton.commit, chosen_by="pin")
        return sources.changed(projects={**sources.projects, TRITON: pinned}, triton_version=triton.version)

    def _files(self, project: str, sources: Sources) -> ProjectFiles:
        """The project's files as its patches leave them."""
        source, commits = sources.projects[project], self._commits()
        hunks = [hunk for patch in sources.patches[project] if not patch.submodule for hunk in read_hunks(patch.data)]
        files = ProjectFiles(lambda name: patched(commits.read(source, name), name, hunks), source.repo)
        return files.below(self._config.projects[project].subdirectory)

    def _commits(self) -> Commits:
        return Commits(self._config, self._config.git_cache(self._workspace.cache), self._choice, self._memo)
