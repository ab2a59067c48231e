"""Opening what the first release stored, where a default for each new field is not enough."""

import re
from pathlib import Path

from packaging.requirements import Requirement

from apex_wheels.records.facts import Fact
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.system.versions import applies_to, parse_requirement, without_marker

_NUMBERED_TEST = re.compile(r"(?P<wheel>[0-9a-f]{16})-(?P<number>\d+)-(passed|failed)-[0-9a-f]+\.json")


def numbered_tests(folder: Path, sha256: str) -> list[tuple[Fact, SmokeRecord]]:
    """One wheel's tests in a `verdicts/` folder that holds bare records, numbered in the order in which they ran."""
    names = filter(None, (_NUMBERED_TEST.fullmatch(path.name) for path in folder.glob("*.json")))
    numbered = sorted((int(name["number"]), folder / name[0]) for name in names if sha256.startswith(name["wheel"]))
    tests = []
    known: list[str] = []  # the tests that the later ones knew of
    for _, path in numbered:
        record = SmokeRecord.read(path)
        fact = Fact.of_test(record, after=known)
        tests.append((fact, record))
        # A `.lifted` file lies beside each failure that a later pass had seen.
        if record.outcome == "passed" or path.with_suffix(".lifted").exists():
            known.append(fact.id)
    return tests


def pin_without_marker(pin: Requirement, python: str) -> Requirement | None:
    """One lock held the pins of several Pythons, each with a marker. None if this pin is for another Python."""
    return parse_requirement(without_marker(pin)) if applies_to(pin, python) else None
