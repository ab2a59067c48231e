"""What became of a cell. This is the one reader of a result folder: builds, `status`, the gate and reports all ask it.

Only the contents of files count, never their times, so a copy of a folder says what the original does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from apex_wheels.projects import DEFAULT_PROJECT, Project, project_named
from apex_wheels.records.cell import Cell
from apex_wheels.records.facts import Fact, Verdict, judge
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest, StageName
from apex_wheels.records.needs import projects_needed
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.records.smoke_spec import SmokeSpec
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.system.archives import metadata_of_wheel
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
    passes: tuple[Fact, ...] = ()  # those that count today, and those under a launcher, which may lift a failure
    verdict: Verdict | None = None
    broken_set: str = ""  # why it no longer belongs with a wheel that it was built with, and needs

    @property
    def rejected_by_gpu(self) -> bool:
        return self.verdict is not None and self.verdict.outcome == "failed"

    @property
    def remedy(self) -> str:
        """What lifts the failure that stands. Empty if none does."""
        deciding = self.verdict and self.verdict.decided_by
        return deciding.remedy if deciding and self.rejected_by_gpu else ""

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
        heading = f"{self.stage} {ending}" if self.stage else ""
        return ": ".join(filter(None, (heading, self.detail)))

    @property
    def exists(self) -> bool:
        """Whether any run has left a manifest in the folder."""
        return (self.folder / MANIFEST_NAME).exists()

    @property
    def sha256(self) -> str:
        """The wheel's digest. Empty if there is no wheel."""
        return self.manifest.wheel.sha256 if self.wheel and self.manifest and self.manifest.wheel else ""

    @property
    def seconds(self) -> float:
        return round(sum(stage.seconds for stage in self.manifest.stages.values()), 1) if self.manifest else 0

    @property
    def log(self) -> Path | None:
        """The log of the stage that decided the outcome."""
        stages = self.manifest.stages if self.manifest else {}
        logs = [stage.log for name, stage in stages.items() if name == self.stage and stage.log]
        return self.folder / logs[0] if logs else None

    def ending(self, outcome: Outcome, stage: str, detail: str) -> "Result":
        """A copy with another outcome."""
        return replace(self, outcome=outcome, stage=stage, detail=detail)

    def failing(self, stage: str, detail: str, exit_code: int = 1) -> "Result":
        outcome: Outcome = "upstream" if exit_code == UpstreamError.exit_code else "failed"
        return replace(self.ending(outcome, stage, detail), exit_code=exit_code)

    def judged(self, checks: SmokeSpec) -> "Result":
        """A copy with the verdict on its `tests`, for a wheel that must pass these checks."""
        asked = checks.asked(self.project.checks)
        passes = sorted((fact for fact in self.tests if fact.kind == "passed"), key=lambda fact: fact.at)
        objections = {fact: self._objection_to(fact, asked) for fact in passes}
        verdict = judge(list(self.tests), counts=lambda fact: not objections[fact])
        useful_passes = tuple(fact for fact in passes if fact.launcher or not objections[fact])
        result = replace(self, verdict=verdict, passes=useful_passes)
        if verdict.decided_by:
            record = self.tests[verdict.decided_by]
            result = replace(result, smoke=record)
            if verdict.outcome == "failed":
                return result.failing("smoke", record.reason)
            return result.ending("passed", "smoke", f"on {verdict.decided_by.gpu}{verdict.reservations}")
        if passes:  # but none of them counts
            return replace(result, smoke=None).ending("not tested", "audit", objections[passes[-1]])
        return result

    def asked_for(self, checks: SmokeSpec) -> "Result":
        """Judge a pass again, since the settings may have gained a check after the wheel was tested."""
        return self.judged(checks) if self.outcome == "passed" else self

    def _objection_to(self, passed: Fact, asked: Mapping[str, str]) -> str:
        """Why a pass does not count. Empty if it ran all that is asked, on a real GPU of the wheel's family."""
        assert self.manifest
        record = self.tests[passed]
        if record.under:
            return f"it has passed only under `{record.under}`"
        if passed.chip not in self.manifest.family.reported_chips:
            return f"its smoke record names no GPU of {self.cell.gfx}"
        if unanswered := record.unanswered(asked):
            return f"its last pass did not run these checks as they are now: {', '.join(unanswered)}"
        return ""


@dataclass(frozen=True)
class ResultFolder:
    """The folder below `dist/` for one project in one cell."""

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
            return self._after_build(replace(result, manifest=manifest), manifest)
        problem = plan.problem_of(self.cell, self.project.name) if plan else None
        if problem:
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

    def _after_build(self, result: Result, manifest: Manifest) -> Result:
        """Follow the run as far as it got: through the lock, the audit and the test."""
        never_started = None if manifest.stages else manifest.projects.get(manifest.project)
        if never_started:
            return result.failing("lock", f"{never_started.outcome}: {never_started.reason}")
        if not manifest.audited or manifest.wheel is None:
            last_stage: StageName = next(reversed(manifest.stages), "lock")
            return self._stopped_at(last_stage, result, manifest)
        wheel = self.path / manifest.wheel.name
        if not wheel.is_file():
            return result.failing("audit", f"{wheel} is missing")
        if sha256_of(wheel) != manifest.wheel.sha256:
            return result.failing("audit", f"{wheel} was changed: its SHA-256 is not the one that was audited")
        result = replace(result, wheel=wheel)
        try:
            return self._after_test(result, manifest)
        except UsageError as error:
            return result.failing("smoke", error.cause)

    def _after_test(self, result: Result, manifest: Manifest) -> Result:
        verdicts = Verdicts(self.path)
        result = _as_untested(result, manifest, verdicts.latest())
        # A failure of these bytes counts wherever it happened. A pass must be of this very wheel and cell.
        all_tests = verdicts.tests_of(result.sha256).items()
        tests = {fact: record for fact, record in all_tests if fact.kind == "failed" or _is_about(record, manifest)}
        result = replace(result, tests=tests).judged(manifest.recipe.smoke)
        stage = manifest.stages.get("smoke")
        if not result.rejected_by_gpu and stage and stage.outcome in ("failed", "interrupted", "running"):
            return self._stopped_at("smoke", result, manifest)  # such as a wheel that did not even install
        return result

    def _stopped_at(self, name: StageName, result: Result, manifest: Manifest) -> Result:
        """The result of a run that got no further than this stage."""
        stage = manifest.stages.get(name)
        if stage and stage.outcome == "failed":
            return result.failing(name, stage.detail, stage.exit_code or 1)
        if stage and stage.outcome == "interrupted":
            return result.ending("interrupted", name, "it was told to stop")
        if self._busy:
            return result.ending("running", name, "")
        return result.ending("interrupted", name, "it never finished: it was killed, or its machine was lost")


def _as_untested(result: Result, manifest: Manifest, latest: SmokeRecord | None) -> Result:
    """The result of an audited wheel until a pass or a failure is found. `smoke.json` may say why there is none."""
    if latest and not _is_about(latest, manifest):
        return result.ending("not tested", "audit", "its smoke record is of another wheel")
    if latest and latest.outcome != "passed":
        return replace(result, smoke=latest).ending("not tested", "audit", latest.reason or "no GPU ran it")
    return result.ending("not tested", "audit", "it has no smoke record")


def _is_about(record: SmokeRecord, manifest: Manifest) -> bool:
    wheel = manifest.wheel
    assert wheel is not None
    return (record.wheel_sha256, record.wheel, record.cell) == (wheel.sha256, wheel.name, manifest.cell)


def _belongs_to(manifest: Manifest, plan: Lock, replayed: bool) -> bool:
    """Whether the manifest was written for this plan, and not by an earlier run."""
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
    plan = replayed
    if plan is None and workspace.last_lock.exists():
        plan = Lock.read(workspace.last_lock)
    planned = planned_folders(workspace, plan) if plan else []
    if only_attempted and plan and not replayed and workspace.unbuilt_mark.exists():
        planned = [folder for folder in planned if _is_outdated(folder, plan)]
    plans = {(folder.cell, folder.project): plan for folder in planned}
    others = [] if replayed else result_folders(workspace)
    results = [
        folder.read(plans.get((folder.cell, folder.project)), replayed=bool(replayed))
        for folder in dict.fromkeys([*planned, *others])
        if wanted(folder.cell, folder.project)
    ]
    results = _with_failures_shared(results)
    return [replace(result, broken_set=_why_set_is_broken(result, results)) for result in results]


def _with_failures_shared(results: list[Result]) -> list[Result]:
    """A folder that was copied before its wheel failed holds the same bytes, so the failure counts there too."""
    rejected = {(result.cell, result.sha256): result for result in results if result.rejected_by_gpu}
    shared = []
    for result in results:
        same_bytes = rejected.get((result.cell, result.sha256))
        if same_bytes and result.manifest:
            result = replace(result, tests=result.tests | same_bytes.tests).judged(result.manifest.recipe.smoke)
        shared.append(result)
    return shared


def _is_outdated(folder: ResultFolder, plan: Lock) -> bool:
    """Whether the plan has failed for this folder, or asks for another wheel than the one there."""
    name = folder.project.name

    def inputs(lock: Lock) -> object:
        sources = lock.sources_of(folder.cell)
        source = sources.projects.get(name)
        packages = lock.packages_if_locked(folder.cell)
        settings = fingerprint(lock.recipes[name].model_dump(exclude={"smoke"}), lock.build.model_dump())
        return (
            source and (source.commit, source.tree),
            sources.patches.get(name),
            packages and (packages.torch, packages.rocm),
            lock.families[folder.cell.gfx].targets,
            settings,
        )

    if plan.problem_of(folder.cell, name):
        return True
    manifest = folder.manifest()
    return manifest is not None and inputs(manifest.lock) != inputs(plan)


def _why_set_is_broken(result: Result, results: list[Result]) -> str:
    """A wheel was tested beside the wheels of its run that it needs, and says nothing of any others."""
    manifest = result.manifest
    if manifest is None or result.wheel is None or len(manifest.lock.projects) == 1:
        return ""
    names = projects_needed(manifest, metadata_of_wheel(result.wheel))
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
    dist = workspace.dist
    folders = []
    for path in sorted([*dist.glob(f"*/{MANIFEST_NAME}"), *dist.glob(f"*/*/{MANIFEST_NAME}")]):
        # The path names the cell and the project only for a manifest that cannot be read.
        cell, *subfolder, _ = path.relative_to(dist).parts
        project = project_named(subfolder[0]) if subfolder else DEFAULT_PROJECT
        folder = ResultFolder(workspace, Cell.named(cell), project, path.parent)
        if manifest := folder.manifest():
            folder = replace(folder, cell=manifest.matrix_cell, project=project_named(manifest.project))
        folders.append(folder)
    return folders
