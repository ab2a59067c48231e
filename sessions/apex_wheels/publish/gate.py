"""Which results may be published, judged by their folders alone. `admission` adds what the index knows."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from apex_wheels.plan.config import Config
from apex_wheels.plan.matrix import Selection
from apex_wheels.plan.todays_checks import todays_checks
from apex_wheels.projects import DEFAULT_PROJECT, project_named
from apex_wheels.publish import leaks
from apex_wheels.publish.addresses import may_be_named
from apex_wheels.publish.catalog import Entry, read_metadata
from apex_wheels.publish.required_torch import RequiredTorch
from apex_wheels.publish.store import MAX_FILE_BYTES, LocalFile
from apex_wheels.publish.trust import source_objection
from apex_wheels.records.facts import NOT_RUN, Fact
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.needs import projects_needed
from apex_wheels.records.result import Result, read_results
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.system.errors import ApexWheelsError, Refused, UsageError
from apex_wheels.system.workspace import Workspace


@dataclass(frozen=True)
class Policy:
    """How one `publish` goes about its work."""

    config: Config
    staging: bool = False
    allow_untested: bool = False
    pinned_only: bool = False
    copy_torch: bool = False
    replay: bool = False  # the command was given a lock


@dataclass(frozen=True)
class Refusal:
    cell: str
    project: str
    reason: str

    def __str__(self) -> str:
        project = "" if project_named(self.project).is_default else f" ({self.project})"
        return f"{self.cell}{project}: {self.reason}"


@dataclass(frozen=True)
class Candidate:
    folder: Path
    manifest: Manifest
    smoke: SmokeRecord | None  # bound to this wheel
    passes: tuple[Fact, ...]
    excuse: str  # tells visitors why no GPU has passed it
    metadata: bytes
    entry: Entry

    @property
    def wheel(self) -> LocalFile:
        return LocalFile(self.folder / self.entry.name, self.entry.our_sha256)

    def with_torch(self, torch: RequiredTorch) -> "Candidate":
        return replace(self, entry=self.entry.with_torch(torch))

    def refused(self, reason: str) -> Refusal:
        return Refusal(self.manifest.cell, self.manifest.project, reason)


@dataclass(frozen=True)
class Judged:
    candidates: list[Candidate]
    refusals: list[Refusal]
    failures: dict[str, list[Fact]]  # by family: those that stand, also of wheels that were built there earlier


def judge(workspace: Workspace, selection: Selection, policy: Policy, lock: Lock | None) -> Judged:
    """With a lock, each of its cells must be there. Without one, what was never built here is not missed."""
    found = read_results(workspace, lock, selection.includes, only_attempted=True)
    results = [result for result in found if lock or result.exists]
    refusals = [] if lock else _unmatched(results, selection)
    candidates: dict[tuple[str, str], Candidate] = {}  # by family and file name
    for result in results:
        judged = _judge_result(result, policy)
        if isinstance(judged, Refusal):
            refusals.append(judged)
            continue
        first = candidates.setdefault((judged.manifest.gfx, judged.entry.name), judged).entry
        is_same_wheel = first.cell == judged.entry.cell and first.sha256 == judged.entry.sha256
        if not is_same_wheel:
            refusals.append(judged.refused(name_is_taken(first.name)))
    waiting = held_back(list(candidates.values()), refusals)
    admitted = [candidate for candidate in candidates.values() if candidate.entry.name not in waiting]
    return Judged(admitted, [*refusals, *waiting.values()], _failures_by_family(results))


def _failures_by_family(results: Sequence[Result]) -> dict[str, list[Fact]]:
    failures: dict[str, list[Fact]] = defaultdict(list)
    for result in results:
        with contextlib.suppress(UsageError):  # a damaged record has refused its wheel already
            for failure in Verdicts(result.folder).failures():
                failures[result.cell.gfx].append(failure)
    return dict(failures)


def name_is_taken(name: str) -> str:
    return (
        f"the name {name} is taken by another wheel. Published files never change. "
        "Raise build.revision to give a rebuild a new name."
    )


def held_back(candidates: Sequence[Candidate], refusals: Sequence[Refusal]) -> dict[str, Refusal]:
    """By the wheel's name: those that need a refused project of their run, directly or through another."""
    if not refusals:
        return {}
    refused = {(refusal.cell, refusal.project) for refusal in refusals}
    waiting: dict[str, Refusal] = {}
    for candidate in candidates:
        needed = projects_needed(candidate.manifest, candidate.metadata)
        if missing := [name for name in needed if (candidate.manifest.cell, name) in refused]:
            waiting[candidate.entry.name] = candidate.refused(f"it needs {', '.join(missing)}, which was refused")
    others = [candidate for candidate in candidates if candidate.entry.name not in waiting]
    return waiting | held_back(others, list(waiting.values()))


def _unmatched(results: Sequence[Result], selection: Selection) -> list[Refusal]:
    """What was asked for by name, and has no result."""
    asked = {
        "python": (selection.pythons, {result.cell.python for result in results}),
        "torch": (selection.branches, {result.cell.torch for result in results}),
        "gfx": (selection.families, {result.cell.gfx for result in results}),
        "project": (selection.projects, {result.project.name for result in results}),
    }
    return [
        Refusal(f"--{flag} {value}", DEFAULT_PROJECT.name, "no result matches")
        for flag, (values, found) in asked.items()
        for value in values or ()
        if found and value not in found
    ]


def _judge_result(result: Result, policy: Policy) -> Candidate | Refusal:
    cell, project, manifest = result.cell.name, result.project.name, result.manifest
    if manifest:
        result = result.asked_for(todays_checks(policy.config, manifest))
    if result.rejected_by_gpu:
        return Refusal(cell, project, f"its smoke test failed: {result.detail.rstrip('.')}. {result.remedy}")
    if result.outcome not in ("passed", "not tested") or manifest is None or result.wheel is None:
        return Refusal(cell, project, result.summary)
    if result.broken_set:
        return Refusal(cell, project, result.broken_set)
    try:
        if result.wheel.stat().st_size > MAX_FILE_BYTES:
            raise Refused(f"{result.wheel.name} is larger than the limit of 5 GiB")
        objection = source_objection(manifest) if policy.pinned_only else None
        if objection:
            raise Refused(objection)
        excuse = "" if result.outcome == "passed" else _excuse(manifest, result.detail, policy)
        metadata = read_metadata(result.wheel, result.wheel.name)
        if leaks.is_in_metadata(metadata, lambda url: may_be_named(url, policy.config)):
            raise Refused(
                "its METADATA holds a password or token, or a requirement's address that may hide one. "
                "Take that out of the project or of `add_requirements`, and build again. "
                "If the address holds no secret, list its server under `indexes` with `public = true`."
            )
        entry = Entry.of(manifest, metadata, result.smoke)
    except ApexWheelsError as error:
        return Refusal(cell, project, error.cause)
    return Candidate(result.folder, manifest, result.smoke, result.passes, excuse, metadata, entry)


def _excuse(manifest: Manifest, why_untested: str, policy: Policy) -> str:
    """What visitors read of a wheel that no GPU passed. Raises if it may not be published."""
    if not manifest.recipe.has_checks:
        if policy.staging:
            return "its recipe has no checks"
        raise Refused(
            "not tested: its recipe has no checks, so it can only be published with --staging. "
            f"Declare some under [projects.{manifest.project}.smoke], and build again."
        )
    family = policy.config.families.get(manifest.gfx, manifest.family)
    if family.must_be_tested:
        if policy.staging:
            return NOT_RUN
        if policy.allow_untested:
            way = f"--allow-untested is not for {manifest.gfx}, which has a runner"
        else:
            way = "Run `invoke smoke` on its GPU, or publish with --staging"
        raise Refused(f"not tested: {why_untested.rstrip('.')}. {way}.")
    excuse = f"{manifest.gfx} has no GPU runner" if family.test else f"tests are turned off for {manifest.gfx}"
    if policy.staging or policy.allow_untested:
        return excuse
    raise Refused(f"not tested: {excuse}. --allow-untested publishes it, marked as untested.")
