"""JUnit XML: writing a smoke record for CI systems, and reading which of pytest's tests did not pass."""

import re
from collections import defaultdict
from pathlib import Path

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from apex_wheels.records.smoke import Check, CheckOutcome, SmokeRecord, check_digest

JUNIT_NAME = "smoke.xml"

_MOST_NAMED = 20  # of one test's skipped cases. More are only counted, as some tests skip thousands
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(record: SmokeRecord) -> bytes:
    suite = TestSuite(record.cell)
    facts = record.model_dump(include={"wheel", "wheel_sha256", "torch", "mode", "level"}, exclude_none=True)
    if record.gpu:
        facts |= {f"gpu_{key}": value for key, value in record.gpu.model_dump().items()}
    for key, value in facts.items():
        suite.add_property(key, legal_in_xml(value))
    cases = [_case(check) for check in record.checks]
    if record.outcome != "passed" and record.failure != "check failed":
        # An error, because CI systems show skipped and absent tests as green.
        cases.append(_error(record.failure or record.outcome, "smoke", record.reason))
    return _document(suite, cases)


def error_xml(group: str, name: str, message: str) -> bytes:
    """A report with one error, for a test file whose run left no report of its own."""
    return _document(TestSuite(group), [_error(name, group, message)])


def unpassed_tests(report: Path, file: str, outcome: CheckOutcome) -> tuple[str, ...]:
    """Digests of what failed, or of what a pass skipped. A pass that shares one with a failure does not lift it."""
    by_function: dict[str, list[TestCase]] = defaultdict(list)
    for suite in JUnitXml.fromfile(str(report)):
        for case in suite:
            by_function[_title(case).partition("[")[0]].append(case)
    describe = _failed if outcome == "failed" else _skipped
    titles = [title for function, cases in by_function.items() for title in describe(function, cases)]
    return tuple(sorted({check_digest(f"{file}: {title}") for title in titles}))


def _failed(function: str, cases: list[TestCase]) -> list[str]:
    """Every way in which `_skipped` could say that a case which failed here was left out."""
    failed = [_title(case) for case in cases if case.is_failure or case.is_error]
    if not failed:
        return []
    parts = function.partition("::")[0].split(".")
    modules = [f"::{'.'.join(parts[:length])}" for length in range(1, len(parts) + 1)]  # as pytest names a skipped one
    skipped_here = sum(case.is_skipped for case in cases)
    more_skipped = range(max(skipped_here, _MOST_NAMED) + 1, len(cases))
    return [function, *failed, *modules, *(f"{function} skips {count}" for count in more_skipped)]


def _skipped(function: str, cases: list[TestCase]) -> list[str]:
    skipped = [_title(case) for case in cases if case.is_skipped]
    if len(skipped) == len(cases):
        return [function]
    return skipped if len(skipped) <= _MOST_NAMED else [f"{function} skips {len(skipped)}"]


def _title(case: TestCase) -> str:
    return f"{case.classname or ''}::{case.name}"


def _document(suite: TestSuite, cases: list[TestCase]) -> bytes:
    suite.add_testcases(cases)
    document = JUnitXml()
    document.add_testsuite(suite)
    return bytes(document.tostring())  # type: ignore[no-untyped-call]


def _error(name: str, group: str, message: str) -> TestCase:
    case = TestCase(name, group)
    case.result = [Error(legal_in_xml(message))]
    return case


def _case(check: Check) -> TestCase:
    case = TestCase(legal_in_xml(check.name), legal_in_xml(check.group), check.seconds)
    detail = legal_in_xml(check.detail)
    if check.outcome == "passed":
        case.system_out = detail
    elif check.outcome in ("refused", "known fault"):
        case.result = [Skipped(f"{check.outcome.capitalize()}: {detail}")]
    elif not check.blocking:  # its own report shows the failures; this one shows the verdict
        case.result = [Skipped(f"Failed, but does not block publishing: {detail}")]
    else:
        case.result = [Failure(detail) if check.outcome == "failed" else Skipped(detail)]
    return case


def legal_in_xml(text: str) -> str:
    return _NOT_IN_XML.sub("?", text)
