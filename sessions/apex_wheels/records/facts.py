"""What is known of a wheel is a list of facts that only grows. `judge` is the one rule that makes a verdict of it.

A result folder and an index keep the same facts, so lists from several machines can be joined in any order.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime

from apex_wheels.records.public import public_smoke
from apex_wheels.records.smoke import Check, SmokeRecord, check_digest
from apex_wheels.system.model import Model
from apex_wheels.system.workspace import fingerprint

Removal = Literal["pruned", "lost", "damaged"]
Kind = Literal["passed", "failed", "published", "yanked", "restored", Removal]

MAX_REASON = 500
NOT_RUN = "no GPU has run it yet"


class Fact(Model):
    """Every field is fit to be published."""

    id: str
    kind: Kind
    wheel: str
    sha256: str
    at: AwareDatetime
    reason: str = ""

    # Of a pass or a failure:
    gpu: str | None = None
    arch: str | None = None
    deep: bool = False
    launcher: str | None = None  # a digest of the command under which it passed, or which found the fault
    parts: tuple[str, ...] = ()  # of the test: those that ran in a pass, or those that failed
    unpassed: tuple[str, ...] = ()  # a short digest of each single check that a pass skipped, or that failed
    known_faults: tuple[str, ...] = ()
    only_loaded: tuple[str, ...] = ()
    too_large: int = 0
    beside: tuple[str, ...] = ()
    after: tuple[str, ...] = ()  # the ids of the facts that its folder already held
    run_started: AwareDatetime | None = None  # when the `build` began whose result was tested

    # Of the others:
    staging: bool | None = None  # which of the family's two indexes it is about
    number: int = 0  # its place in the family's log
    stays_behind: bool = False  # published without replacing what users get, as a replay is

    @classmethod
    def of_test(cls, record: SmokeRecord, run_started: datetime | None = None, after: Iterable[str] = ()) -> "Fact":
        public = public_smoke(record)
        passed = record.outcome == "passed"
        # A launcher that never started the test, or only slowed it down, has not shown a fault that needs it.
        found_fault = record.failure == "launcher failed" or (record.checks and record.failure != "timed out")
        launcher = record.under if passed or found_fault else None
        return cls(
            id=fingerprint(record.wheel_sha256, record.outcome, record.finished.timestamp(), record.level),
            kind="passed" if passed else "failed",
            wheel=record.wheel,
            sha256=record.wheel_sha256,
            at=record.finished,
            reason=public.reason.removeprefix("failed ")[:MAX_REASON],
            gpu=public.gpu.name if public.gpu else None,
            arch=public.gpu.arch if public.gpu else None,
            deep=record.level == "deep" if passed else record.failed_deep,
            launcher=launcher and launcher_digest(launcher),
            parts=_parts(record),
            unpassed=_unpassed(public),
            known_faults=public.known_faults,
            only_loaded=public.only_loaded,
            too_large=public.too_large,
            beside=public.beside,
            after=tuple(after),
            run_started=min(run_started, record.finished) if run_started and passed else None,
        )

    @classmethod
    def of_index(cls, kind: Kind, wheel: str, sha256: str, staging: bool, number: int, reason: str = "") -> "Fact":
        name = fingerprint(kind, wheel, sha256, staging, number)
        now = datetime.now(UTC)
        return cls(
            id=name, kind=kind, wheel=wheel, sha256=sha256, at=now, reason=reason, staging=staging, number=number
        )

    def placed(self, staging: bool) -> "Fact":
        """The same fact, about that index."""
        if self.is_test:
            return self
        return Fact.of_index(self.kind, self.wheel, self.sha256, staging, self.number, self.reason).changed(at=self.at)

    @property
    def is_test(self) -> bool:
        return self.kind in ("passed", "failed")

    @property
    def chip(self) -> str | None:
        return self.arch and self.arch.partition(":")[0]

    def follows(self, other: "Fact") -> bool:
        """Whether this test is known to have come later. For two tests of one build, clocks prove nothing."""
        return other.id in self.after or (self.run_started is not None and self.run_started > other.at)

    def answers(self, failure: "Fact") -> bool:
        """Whether this pass came later, and repeated what failed: on that chip, as deep and under that launcher."""
        return (
            self.follows(failure)
            and failure.chip in (None, self.chip)
            and self.deep >= failure.deep
            and self.launcher == failure.launcher
            and set(self.parts) >= set(failure.parts)
            and set(self.unpassed).isdisjoint(failure.unpassed)
        )

    @property
    def remedy(self) -> str:
        """What lifts this failure."""
        command = "`invoke smoke --deep`" if self.deep else "`invoke smoke`"
        where = f" on {self.chip}" if self.chip else ""
        checks = f" that runs {', '.join(self.parts)}" if self.parts else ""
        checks += " and skips nothing that failed" if self.unpassed else ""
        launcher = ", first with the same --under command and then without it" if self.launcher else ""
        mistake = " If a check was itself wrong, correct it under the same name, or raise build.revision."
        return f"Only a later pass of {command}{where}{checks} clears that{launcher}.{mistake if self.unpassed else ''}"


class Verdict(Model):
    outcome: Literal["passed", "failed", "not tested"]
    reason: str = ""  # why it has not passed
    tested_on: str | None = None
    known_faults: tuple[str, ...] = ()
    only_loaded: tuple[str, ...] = ()  # the ops whose results nothing checked
    too_large: int = 0  # how many checks no test had the GPU memory for
    beside: tuple[str, ...] = ()  # the siblings' wheels with which it has passed
    decided_by: Fact | None = None  # the failure that stands, or the pass

    # In the index that was asked about:
    yanked: str | None = None  # the reason, which may be empty
    removed: Removal | None = None
    turn: int = 0  # of two wheels for one torch, users get the one with the higher turn

    @property
    def is_plain_pass(self) -> bool:
        return self.outcome == "passed" and not self.reservations

    @property
    def reservations(self) -> str:
        """What must be said wherever the wheel is called tested."""
        count = len(self.known_faults)
        faults = f", with {count} known fault{'s' * (count > 1)}" if count else ""
        loaded = f"; only loaded: {', '.join(self.only_loaded)}" if self.only_loaded else ""
        skipped = f"; checks that did not fit in its memory: {self.too_large}" if self.too_large else ""
        return faults + loaded + skipped

    @property
    def label(self) -> str:
        if self.outcome == "passed":
            return f"Tested on {self.tested_on}{self.reservations}"
        return f"Failed its test: {self.reason}" if self.outcome == "failed" else f"Untested: {self.reason}"


def judge(
    facts: Sequence[Fact], staging: bool | None = None, counts: Callable[[Fact], bool] = lambda _: True
) -> Verdict:
    """The verdict on one wheel's bytes, in a result folder or, with `staging`, in one index.

    `counts` says whether a pass ran all that is asked today.
    """
    verdict = Verdict(outcome="not tested", reason=NOT_RUN)
    for fact in sorted(facts, key=lambda fact: fact.number):
        if not fact.is_test and fact.staging == staging:
            verdict = _with_index_fact(verdict, fact)
    if failures := standing_failures(facts):
        worst = max(failures, key=lambda failure: (failure.deep, failure.at))
        return verdict.changed(outcome="failed", reason=worst.reason, decided_by=worst)
    # A launcher may be an emulator, so a pass under one says nothing of a real GPU.
    passes = [fact for fact in facts if fact.kind == "passed" and fact.gpu and not fact.launcher and counts(fact)]
    if not passes:
        return verdict
    last = max(passes, key=lambda fact: fact.at)
    return verdict.changed(
        outcome="passed",
        reason="",
        tested_on=f"{last.gpu} ({last.arch})" if last.arch else last.gpu,
        # The bytes are the same, so a fault that one test found is there, even if another did not look for it.
        known_faults=tuple(dict.fromkeys(fault for fact in passes for fault in fact.known_faults)),
        only_loaded=tuple(op for op in last.only_loaded if all(op in fact.only_loaded for fact in passes)),
        too_large=min(fact.too_large for fact in passes),
        beside=tuple(sorted({wheel for fact in passes for wheel in fact.beside})),
        decided_by=last,
    )


def is_withheld(facts: Sequence[Fact]) -> bool:
    """Whether a wheel that users cannot see yet must stay out: it has failed, or either index has yanked it."""
    verdicts = [judge(facts, staging) for staging in (False, True)]
    return any(verdict.outcome == "failed" or verdict.yanked is not None for verdict in verdicts)


def standing_failures(facts: Sequence[Fact]) -> list[Fact]:
    """The failures of one wheel that no pass has lifted."""
    passes = [fact for fact in facts if fact.kind == "passed"]

    def is_lifted(failure: Fact) -> bool:
        answers = [fact for fact in passes if fact.answers(failure)]
        if not failure.launcher:
            return bool(answers)
        # A failure under a launcher needs a pass under that launcher, and then one without it.
        plain_passes = [fact for fact in passes if not fact.launcher]
        return any(plain.follows(answer) for plain in plain_passes for answer in answers)

    return [fact for fact in facts if fact.kind == "failed" and not is_lifted(fact)]


def launcher_digest(command: str) -> str:
    """The values of variables are left out: one may be a secret, and a new licence key makes no other launcher."""
    words = (re.sub(r"^(\w+=).*", r"\1", word) for word in command.split())
    return fingerprint(*words)


def _with_index_fact(verdict: Verdict, fact: Fact) -> Verdict:
    match fact.kind:
        case "published":
            turn = -1 if fact.stays_behind else fact.number
            return verdict.changed(removed=None, turn=turn, reason=fact.reason or NOT_RUN)
        case "yanked":
            return verdict.changed(yanked=fact.reason)
        case "restored":
            return verdict.changed(yanked=None)
    return verdict.changed(removed=fact.kind)


def _parts(record: SmokeRecord) -> tuple[str, ...]:
    """A part is something that the recipe asks for by name, or else a group of checks, whose names may vary."""
    asked = record.asked or {}

    def part_of(check: Check) -> str:
        return check.title if check.title in asked else check.group

    if record.outcome == "passed":
        ran = [check for check in record.checks if check.outcome != "skipped"]
        excused = [check.title for check in ran if not check.blocking]  # if one failed, the pass has a known fault
        parts = [*asked, *map(part_of, ran), *excused]
    else:
        failed = [part_of(check) for check in record.checks if check.outcome == "failed" and check.blocking]
        parts = failed or list(asked)  # after a crash, nobody knows which part was to blame
    return tuple(sorted(set(parts)))


def _unpassed(record: SmokeRecord) -> tuple[str, ...]:
    """The checks that failed, or that a pass skipped, as it may with one GPU or with little free memory."""
    if record.outcome == "passed":
        titles = [check.title for check in record.checks if check.outcome == "skipped"]
        files = [check for check in record.checks if check.outcome == "passed"]
    else:
        titles = list(record.failed_checks)
        files = [check for check in record.checks if check.title in titles]
    tests = [digest for check in files for digest in check.unpassed]
    return tuple(sorted({*map(check_digest, titles), *tests}))
