"""A smoke record as JUnit XML, for CI systems."""

import re

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from apex_wheels.records.smoke import Check, SmokeRecord

JUNIT_NAME = "smoke.xml"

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
