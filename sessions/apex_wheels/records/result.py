"""What became of a cell. This is the one reader of a result folder: builds, `status`, the gate and reports all ask it.

Only the contents of files count, never their times, so a copy of a folder says what the original does.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from apex_wheels.projects import DEFAULT_PROJECT, Project, project_named
from apex_wheels.records.cell import Cell
from apex_wheels.records.facts import Fact, Verdict, judge
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest
from apex_wheels.records.needs import metadata_in, projects_needed
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.records.smoke_spec import SmokeSpec
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.system.errors import UpstreamError, UsageError
from apex_wheels.system.workspace import Workspace, fingerprint, sha256_of

Outcome = Literal["passed", "not tested", "running", "failed", "upstream", "interrupted", "no report"]


@dataclass(frozen=True)
class Result:
    """One project in one cell. Only a wheel that `passed` or is `not tested` may be published."""

    cell: Cell
    project: Project
    folder: Path
    outcome: Outcome = "no report"
    stage: str = ""  # the one that decided the outcome
    detail: str = ""
    exit_code: int = 1  # of that stage, if it failed
    manifest: Manifest | None = None  # None: this run left none that can be read
    wheel: Path | None = None  # audited, and still the same bytes
    smoke: SmokeRecord | None = None  # the record of that wheel that decided the outcome
    tests: dict[Fact, SmokeRecord] = field(default_factory=dict)  # all passes and failures of that wheel
    passes: tuple[Fact, ...] = ()  # those that count, and those under a launcher
    verdict: Verdict | None = None
    broken_set: str = ""  # why it no longer belongs with a wheel that it was built with, and needs

    @property
    def rejected_by_gpu(self) -> bool:
        return self.verdict is not None and self.verdict.outcome == "failed"

    @property
    def remedy(self) -> str:
        """What lifts the failure that stands. Empty if none does."""
        failure = self.verdict.decided_by if self.verdict and self.rejected_by_gpu else None
        return failure.remedy if failure else ""

    @property
    def title(self) -> str:
        return self.project.qualify(self.cell.name)

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "upstream", "interrupted", "no report")

    @property
    def summary(self) -> str:
        """Such as "compile failed: ..."."""
        ending = {"running": "is still running", "interrupted": "was interrupted"}.get(self.outcome, "failed")
        return ": ".join(filter(None, (self.stage and f"{self.stage} {ending}", self.detail)))

    @property
    def exists(self) -> bool:
        """Whether any run has left a manifest in the folder."""
        return (self.folder / MANIFEST_NAME).exists()

    @property
    def sha256(self) -> str:
        """Of the wheel; empty if there is none."""
        return self.manifest.wheel.sha256 if self.wheel and self.manifest and self.manifest.wheel else ""

    @property
    def seconds(self) -> float:
        return round(sum(stage.seconds for stage in self.manifest.stages.values()), 1) if self.manifest else 0

    @property
    def log(self) -> Path | None:
        logs = {str(name): stage.log for name, stage in self.manifest.stages.items()} if self.manifest else {}
        return self.folder / log if (log := logs.get(self.stage)) else None

    def ending(self, outcome: Outcome, stage: str, detail: str) -> "Result":
        return replace(self, outcome=outcome, stage=stage, detail=detail)

    def failing(self, stage: str, detail: str, exit_code: int = 1) -> "Result":
        outcome: Outcome = "upstream" if exit_code == UpstreamError.exit_code else "failed"
        return replace(self.ending(outcome, stage, detail), exit_code=exit_code)

    def judged(self, checks: SmokeSpec) -> "Result":
        """With the verdict on its `tests`. A pass counts if it ran these checks, on a GPU of the wheel's family."""
        assert self.manifest
        asked, chips = checks.asked(self.project.checks), self.manifest.family.reported_chips

        def why_void(fact: Fact) -> str:
            record = self.tests[fact]
            if record.under:
                return f"it has passed only under `{record.under}`"
            if fact.chip not in chips:
                return f"its smoke record names no GPU of {self.cell.gfx}"
            unanswered = record.unanswered(asked)
            return (
                f"its last pass did not run these checks as they are now: {', '.join(unanswered)}" if unanswered else ""
            )

        verdict = judge(list(self.tests), counts=lambda fact: not why_void(fact))
        passes = sorted((fact for fact in self.tests if fact.kind == "passed"), key=lambda fact: fact.at)
        result = replace(
            self, verdict=verdict, passes=tuple(each for each in passes if each.launcher or not why_void(each))
        )
        if verdict.decided_by is None and passes:
            return replace(result, smoke=None).ending("not tested", "audit", why_void(passes[-1]))
        if verdict.decided_by is None:
            return result
        result = replace(result, smoke=self.tests[verdict.decided_by])
        if verdict.outcome == "failed":
            return result.failing("smoke", self.tests[verdict.decided_by].reason)
        return result.ending("passed", "smoke", f"on {verdict.decided_by.gpu}{verdict.reservations}")

    def asked_for(self, checks: SmokeSpec) -> "Result":
        """The settings may have gained a check since the wheel was built and tested."""
        return self.judged(checks) if self.outcome == "passed" else self


@dataclass(frozen=True)
class ResultFolder:
    workspace: Workspace
    cell: Cell
    project: Project
    path: Path

    @classmethod
    def of(cls, workspace: Workspace, cell: Cell, project: Project) -> "ResultFolder":
        return cls(workspace, cell, project, project.folder_in(workspace.dist / cell.name))

    def manifest(self) -> Manifest | None:
        """None if there is none that can be read."""
        try:
            return Manifest.read(self.path / MANIFEST_NAME)
        except UsageError:
            return None

    def read(self, plan: Lock | None = None, *, replayed: bool = False) -> Result:
        """With a plan, what an earlier run left here does not count."""
        result = Result(self.cell, self.project, self.path)
        try:
            manifest = Manifest.read(self.path / MANIFEST_NAME) if result.exists else None
        except UsageError as error:
            return result.failing("", error.cause)
        if manifest and (plan is None or _belongs_to(manifest, plan, replayed)):
            return self._judge_build(replace(result, manifest=manifest), manifest)
        if plan and (problem := plan.problem_of(self.cell, self.project.name)):
            return result.failing("lock", problem.cause, problem.exit_code)
        if self._busy:
            return result.ending("running", "", "it is being built")
        if manifest:
            when = f"{manifest.lock.created:%Y-%m-%d %H:%M} UTC"
            advice = "Run `invoke build`, which reuses the wheel if nothing changed"
            return result.ending("no report", "", f"its result comes from another run, that of {when}. {advice}")
        return result.ending("no report", "", "planned, but it has no result")

    @property
    def _busy(self) -> bool:
        return self.workspace.cell_is_busy(self.project.qualify(self.cell.name))

    def _judge_build(self, result: Result, manifest: Manifest) -> Result:
        if not manifest.stages and (own := manifest.projects.get(manifest.project)):
            return result.failing("lock", f"{own.outcome}: {own.reason}")
        if not manifest.audited or manifest.wheel is None:
            return self._stopped(result, manifest, next(reversed(manifest.stages), "lock"))
        wheel = self.path / manifest.wheel.name
        if not wheel.is_file():
            return result.failing("audit", f"{wheel} is missing")
        if sha256_of(wheel) != manifest.wheel.sha256:
            return result.failing("audit", f"{wheel} was changed: its SHA-256 is not the one that was audited")
        result = replace(result, wheel=wheel)
        try:
            return self._judge_test(result, manifest)
        except UsageError as error:
            return result.failing("smoke", error.cause)

    def _judge_test(self, result: Result, manifest: Manifest) -> Result:
        verdicts = Verdicts(self.path)
        latest, untested = verdicts.latest(), "it has no smoke record"
        if latest and not _is_about(latest, manifest):
            latest, untested = None, "its smoke record is of another wheel"
        tests = verdicts.tests_of(result.sha256)
        tests = {fact: record for fact, record in tests.items() if fact.kind == "failed" or _is_about(record, manifest)}
        if latest and latest.outcome != "passed":
            result, untested = replace(result, smoke=latest), latest.reason or "no GPU ran it"
        result = replace(result, tests=tests).ending("not tested", "audit", untested).judged(manifest.recipe.smoke)
        stage = manifest.stages.get("smoke")
        if not result.rejected_by_gpu and stage and stage.outcome in ("failed", "interrupted", "running"):
            return self._stopped(result, manifest, "smoke")  # such as a wheel that did not even install
        return result

    def _stopped(self, result: Result, manifest: Manifest, name: str) -> Result:
        """The result of a run that got no further than this stage."""
        stage = next((stage for key, stage in manifest.stages.items() if key == name), None)
        if stage and stage.outcome == "failed":
            return result.failing(name, stage.detail, stage.exit_code or 1)
        if stage and stage.outcome == "interrupted":
            return result.ending("interrupted", name, "it was told to stop")
        if self._busy:
            return result.ending("running", name, "")
        return result.ending("interrupted", name, "it never finished: it was killed, or its machine was lost")


def _is_about(record: SmokeRecord, manifest: Manifest) -> bool:
    wheel = manifest.wheel
    assert wheel is not None
    return (record.wheel_sha256, record.wheel, record.cell) == (wheel.sha256, wheel.name, manifest.cell)


def _belongs_to(manifest: Manifest, plan: Lock, replayed: bool) -> bool:
    if replayed:
        return manifest.lock.created >= plan.created and plan.agrees_with(manifest.lock, manifest.matrix_cell)
    return max(manifest.lock.created, manifest.started) >= plan.created  # an older lock may have been replayed since


def read_results(
    workspace: Workspace,
    replayed: Lock | None = None,
    wanted: Callable[[Cell, Project], bool] = lambda *_: True,
    *,
    only_attempted: bool = False,
) -> list[Result]:
    """Exactly the cells of a replayed lock. Without one, those last planned here, and all others with a result.

    With `only_attempted`, a plan counts for a cell only once it has failed, differs from what was built, or its
    build has been started.
    """
    plan = replayed or (Lock.read(workspace.last_lock) if workspace.last_lock.exists() else None)
    planned = planned_folders(workspace, plan) if plan else []
    if only_attempted and plan and not replayed and workspace.unbuilt_mark.exists():
        planned = [folder for folder in planned if _is_outdated(folder, plan)]
    in_plan = {(folder.cell, folder.project) for folder in planned}
    results = [
        folder.read(plan if (folder.cell, folder.project) in in_plan else None, replayed=bool(replayed))
        for folder in dict.fromkeys([*planned, *([] if replayed else result_folders(workspace))])
        if wanted(folder.cell, folder.project)
    ]
    # A copy of a folder, made before its test, holds the same bytes.
    rejected = {(each.cell, each.sha256): each for each in results if each.rejected_by_gpu}
    results = [_sharing(each, rejected.get((each.cell, each.sha256))) for each in results]
    return [replace(each, broken_set=_why_set_is_broken(each, results)) for each in results]


def _sharing(result: Result, rejected: Result | None) -> Result:
    if rejected is None or result.manifest is None:
        return result
    return replace(result, tests=result.tests | rejected.tests).judged(result.manifest.recipe.smoke)


def _is_outdated(folder: ResultFolder, plan: Lock) -> bool:
    """Whether the plan has failed for this folder, or asks for another wheel than the one there."""
    name = folder.project.name

    def inputs(lock: Lock) -> object:
        sources = lock.sources_of(folder.cell)
        source = sources.projects.get(name)
        packages = lock.packages.get(lock.entry(folder.cell).packages or "")
        settings = fingerprint(lock.recipes[name].model_dump(exclude={"smoke"}), lock.build.model_dump())
        return (
            source and (source.commit, source.tree),
            sources.patches.get(name),
            packages and (packages.torch, packages.rocm),
            lock.families[folder.cell.gfx].targets,
            settings,
        )

    manifest = folder.manifest()
    return bool(plan.problem_of(folder.cell, name) or (manifest and inputs(manifest.lock) != inputs(plan)))


def _why_set_is_broken(result: Result, results: list[Result]) -> str:
    """A wheel was tested beside the wheels of its run that it needs, and says nothing of any others."""
    manifest = result.manifest
    if manifest is None or result.wheel is None or len(manifest.lock.projects) == 1:
        return ""
    names = projects_needed(manifest, metadata_in(result.wheel))
    needed = [each for each in results if each.cell == result.cell and each.project.name in names]
    for other in needed:
        if other.manifest is None or other.wheel is None:
            continue
        if other.project.provides_torch and manifest.torch_wheel:
            if manifest.torch_wheel.sha256 != other.sha256:
                return f"{result.project} was built against another torch wheel than the one that is there now"
        elif not manifest.lock.agrees_with(other.manifest.lock, result.cell):
            return f"it needs {other.project}, and the two come from different runs"
    return ""


def planned_folders(workspace: Workspace, lock: Lock) -> list[ResultFolder]:
    cells = (entry.cell for entry in lock.cells.values())
    return [ResultFolder.of(workspace, cell, project_named(name)) for cell in cells for name in lock.projects_of(cell)]


def result_folders(workspace: Workspace) -> list[ResultFolder]:
    """Every folder that holds a manifest."""
    dist, folders = workspace.dist, []
    for path in sorted([*dist.glob(f"*/{MANIFEST_NAME}"), *dist.glob(f"*/*/{MANIFEST_NAME}")]):
        cell, *inner, _ = path.relative_to(dist).parts
        folder = ResultFolder(workspace, Cell.named(cell), project_named(*inner or [DEFAULT_PROJECT.name]), path.parent)
        if manifest := folder.manifest():
            folder = replace(folder, cell=manifest.matrix_cell, project=project_named(manifest.project))
        folders.append(folder)
    return folders
