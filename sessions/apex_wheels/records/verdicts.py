"""The facts that a result folder keeps. They belong to a wheel's digest, so they outlive builds.

`smoke.json` is the latest record. `verdicts/` has one file for each pass and failure, which never changes, so folders
from several machines can be copied over each other.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from apex_wheels.records.facts import Fact, judge, standing_failures
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest
from apex_wheels.records.smoke import SMOKE_NAME, SmokeRecord
from apex_wheels.system.errors import UsageError
from apex_wheels.system.model import Stored

VERDICTS_FOLDER = "verdicts"
_FILE_NAME = re.compile(r"(?P<wheel>[0-9a-f]{16})-(?P<old_number>\d+-)?(?P<outcome>passed|failed)-[0-9a-f]+\.json")


class KeptTest(Stored):
    fact: Fact
    record: SmokeRecord


@dataclass(frozen=True)
class Verdicts:
    folder: Path  # of the result

    def latest(self) -> SmokeRecord | None:
        """`smoke.json`, which may be of another wheel."""
        path = self.folder / SMOKE_NAME
        return SmokeRecord.read(path) if path.exists() else None

    def tests_of(self, sha256: str) -> dict[Fact, SmokeRecord]:
        tests = self._kept(sha256)
        loose = self._not_kept()
        if loose and loose.fact.sha256.startswith(sha256):
            tests.append(loose)
        return {test.fact: test.record for test in tests}

    def on(self, sha256: str) -> SmokeRecord | None:
        """The record of the failure that stands, or else of the last pass."""
        tests = self.tests_of(sha256)
        fact = judge(list(tests)).decided_by
        return tests[fact] if fact else None

    def failures(self) -> list[Fact]:
        """Those that stand, of earlier wheels too: one may be published, and a later build may make it again."""
        wheels = {name["wheel"] for name in self._files() if name["outcome"] == "failed"}
        loose = self._not_kept()
        if loose and loose.fact.kind == "failed":
            wheels.add(loose.fact.sha256[:16])
        return [fact for wheel in sorted(wheels) for fact in standing_failures(list(self.tests_of(wheel)))]

    def any_failure_stands(self) -> bool:
        return bool(self.failures())

    def save(self, record: SmokeRecord) -> None:
        """Make a record the latest one."""
        self.keep_latest()
        if record.is_verdict:
            earlier = [fact.id for fact in self.tests_of(record.wheel_sha256) if fact.kind == "failed" or fact.launcher]
            self._keep(KeptTest(fact=Fact.of_test(record, self._run_started(), earlier), record=record))
        record.write(self.folder / SMOKE_NAME)

    def keep_latest(self) -> None:
        """Call this before `smoke.json` is removed."""
        if loose := self._not_kept():
            self._keep(loose)

    def learn(self, failures: Iterable[Fact], cell: str) -> None:
        """Keep failures that an index knows of, so that the next pass here is known to come after them."""
        for fact in failures:
            record = SmokeRecord(
                outcome="failed",
                failure="launcher failed" if fact.launcher else "check failed",
                reason=f"{fact.reason}, as the channel records",
                cell=cell,
                wheel=fact.wheel,
                wheel_sha256=fact.sha256,
                level="deep" if fact.deep else "usual",
                finished=fact.at,
            )
            self._keep(KeptTest(fact=fact, record=record))

    def _keep(self, test: KeptTest) -> None:
        if not self._holds(test):
            fact = test.fact
            test.write(self.folder / VERDICTS_FOLDER / f"{fact.sha256[:16]}-{fact.kind}-{fact.id}.json")

    def _holds(self, test: KeptTest) -> bool:
        """`smoke.json` repeats the record that stands, and that is no new test."""
        return any(test.fact.id == kept.fact.id or test.record == kept.record for kept in self._kept(test.fact.sha256))

    def _not_kept(self) -> KeptTest | None:
        """A test that only `smoke.json` tells of: the first release wrote it, or that one file was copied here."""
        try:
            record = self.latest()
        except UsageError:
            return None
        if record is None or not record.is_verdict:
            return None
        loose = KeptTest(fact=Fact.of_test(record, self._run_started()), record=record)
        return None if self._holds(loose) else loose

    def _run_started(self) -> datetime | None:
        try:
            return Manifest.read(self.folder / MANIFEST_NAME).started
        except UsageError:
            return None

    def _files(self) -> list[re.Match[str]]:
        names = sorted(path.name for path in (self.folder / VERDICTS_FOLDER).glob("*.json"))
        return list(filter(None, map(_FILE_NAME.fullmatch, names)))

    def _kept(self, sha256: str) -> list[KeptTest]:
        names = [name for name in self._files() if sha256.startswith(name["wheel"])]
        folder = self.folder / VERDICTS_FOLDER
        numbered = sorted((int(name["old_number"][:-1]), folder / name[0]) for name in names if name["old_number"])
        current = [KeptTest.read(folder / name[0]) for name in names if not name["old_number"]]
        return [*_of_first_format([path for _, path in numbered]), *current]


def _of_first_format(paths: list[Path]) -> list[KeptTest]:
    """Bare records in the order of their numbers. A note lay beside each failure that a later pass had seen."""
    tests: list[KeptTest] = []
    seen: list[str] = []
    for path in paths:
        record = SmokeRecord.read(path)
        tests.append(KeptTest(fact=Fact.of_test(record, after=seen), record=record))
        if record.outcome == "passed" or path.with_suffix(".lifted").exists():
            seen.append(tests[-1].fact.id)
    return tests
