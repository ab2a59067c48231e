"""The facts that a result folder keeps. They belong to a wheel's digest, so they outlive builds.

`smoke.json` is the latest record. `verdicts/` has one file for each pass and failure, which never changes, so folders
from several machines can be copied over each other.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from apex_wheels.records import first_format
from apex_wheels.records.facts import Fact, judge, standing_failures
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest
from apex_wheels.records.smoke import SMOKE_NAME, SmokeRecord
from apex_wheels.system.errors import UsageError
from apex_wheels.system.model import Stored

VERDICTS_FOLDER = "verdicts"
_WHEEL_DIGITS = 16  # a file's name starts with this much of the wheel's SHA-256
_FILE_NAME = re.compile(r"[0-9a-f]{16}-(passed|failed)-[0-9a-f]+\.json")
_FAILURE_NAME = re.compile(r"[0-9a-f]{16}-(\d+-)?failed-[0-9a-f]+\.json")  # the first format has a number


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
        """Every pass and failure of the wheel whose digest starts so."""
        tests = self._kept(sha256)
        latest = self._latest_if_not_kept()
        if latest and latest.fact.sha256.startswith(sha256):
            tests.append(latest)
        return {test.fact: test.record for test in tests}

    def on(self, sha256: str) -> SmokeRecord | None:
        """The record of the failure that stands, or else of the last pass."""
        tests = self.tests_of(sha256)
        fact = judge(list(tests)).decided_by
        return tests[fact] if fact else None

    def failures(self) -> list[Fact]:
        """The failures that stand, of earlier wheels too: one may be published, and a later build may make it again."""
        wheels = {path.name[:_WHEEL_DIGITS] for path in self._files(_FAILURE_NAME)}
        latest = self._latest_if_not_kept()
        if latest and latest.fact.kind == "failed":
            wheels.add(latest.fact.sha256[:_WHEEL_DIGITS])
        return [fact for wheel in sorted(wheels) for fact in standing_failures(list(self.tests_of(wheel)))]

    def any_failure_stands(self) -> bool:
        return bool(self.failures())

    def save(self, record: SmokeRecord) -> None:
        """Make a record the latest one, and keep it for good if it is a pass or a failure."""
        self.keep_latest()
        if record.is_verdict:
            # A pass can lift only the failures that it knew of, and may have to follow a pass under a launcher.
            earlier = [fact.id for fact in self.tests_of(record.wheel_sha256) if fact.kind == "failed" or fact.launcher]
            fact = Fact.of_test(record, self._run_started(), earlier)
            self._keep(KeptTest(fact=fact, record=record))
        record.write(self.folder / SMOKE_NAME)

    def keep_latest(self) -> None:
        """Call this before `smoke.json` is removed."""
        if latest := self._latest_if_not_kept():
            self._keep(latest)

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
        if not self._is_kept(test):
            fact = test.fact
            test.write(self.folder / VERDICTS_FOLDER / f"{fact.sha256[:_WHEEL_DIGITS]}-{fact.kind}-{fact.id}.json")

    def _is_kept(self, test: KeptTest) -> bool:
        """The records are compared too, as `smoke.json` may repeat an earlier test that still decides the verdict."""
        return any(test.fact.id == kept.fact.id or test.record == kept.record for kept in self._kept(test.fact.sha256))

    def _kept(self, sha256: str) -> list[KeptTest]:
        """The tests of one wheel that `verdicts/` holds."""
        old = first_format.numbered_tests(self.folder / VERDICTS_FOLDER, sha256)
        paths = [path for path in self._files(_FILE_NAME) if sha256.startswith(path.name[:_WHEEL_DIGITS])]
        return [KeptTest(fact=fact, record=record) for fact, record in old] + [KeptTest.read(path) for path in paths]

    def _latest_if_not_kept(self) -> KeptTest | None:
        """A test that is only in `smoke.json`: the first release wrote it, or that one file was copied here."""
        try:
            record = self.latest()
        except UsageError:
            return None
        if record is None or not record.is_verdict:
            return None
        test = KeptTest(fact=Fact.of_test(record, self._run_started()), record=record)
        return None if self._is_kept(test) else test

    def _run_started(self) -> datetime | None:
        try:
            return Manifest.read(self.folder / MANIFEST_NAME).started
        except UsageError:
            return None

    def _files(self, name: re.Pattern[str]) -> list[Path]:
        return sorted(path for path in (self.folder / VERDICTS_FOLDER).glob("*.json") if name.fullmatch(path.name))
