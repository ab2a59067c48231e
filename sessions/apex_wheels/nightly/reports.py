"""Statuses as a grid, as Markdown and as JUnit XML."""

import re
from collections.abc import Sequence

from junitparser import Failure, JUnitXml, Skipped, TestCase, TestSuite

from apex_wheels.nightly.status import published_in, tally
from apex_wheels.records.result import Result
from apex_wheels.smoke.junit import legal_in_xml
from apex_wheels.system.redaction import redact

_SIGNS = {"passed": "✅", "not tested": "⚪", "running": "⏳"}
_MAX_DETAIL = 300
_MAX_DETAIL_ROWS = 500  # GitHub drops a summary that is larger than 1 MiB

Table = tuple[list[str], list[list[str]]]


def grid(statuses: Sequence[Result], *, signs: bool = False) -> Table:
    """A row for each branch and family, and a column for each Python."""
    pythons = sorted({status.cell.python for status in statuses}, key=lambda python: (len(python), python))
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for status in statuses:
        cell = status.cell
        branch = cell.torch if status.project.is_default else f"{cell.torch} ({status.project})"
        sign = f"{_SIGNS.get(status.outcome, '❌')} " if signs else ""
        where = f": {status.stage}" if status.stage and (status.failed or status.outcome == "running") else ""
        rows.setdefault((branch, cell.gfx), {})[cell.python] = f"{sign}{_outcome(status)}{where}"
    lines = []
    for (branch, family), outcomes in rows.items():
        lines.append([branch, family, *(outcomes.get(python, "") for python in pythons)])
    return ["torch", "Family", *pythons], lines


def details(statuses: Sequence[Result]) -> Table:
    """A row for each cell, failures first."""
    rows = [
        [
            status.title,
            status.stage,
            _outcome(status),
            _duration(status.seconds) if status.stage else "",
            ", ".join(published_in(status)),
            str(status.log or ""),
            _short(status.detail),
        ]
        for status in sorted(statuses, key=lambda status: not status.failed)
    ]
    return ["Cell", "Stage", "Outcome", "Time", "Published", "Log", "Detail"], rows


def markdown(statuses: Sequence[Result]) -> str:
    headers, rows = details(statuses)
    left_out = [f"{len(rows) - _MAX_DETAIL_ROWS} more rows are left out."] if len(rows) > _MAX_DETAIL_ROWS else []
    tables = map(_markdown_table, (grid(statuses, signs=True), (headers, rows[:_MAX_DETAIL_ROWS])))
    return "\n\n".join([f"## Wheels: {tally(statuses)}", *tables, *left_out]) + "\n"


def as_text(text: str) -> str:
    """One line that Markdown shows as it is: no link, image, tag or table border comes of it."""
    return re.sub(r"[\\`*_\[\]<>|~&$!#@]|:(?=/)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))


def junit(statuses: Sequence[Result]) -> bytes:
    """One test case for each planned cell, so that the ones without a smoke.xml are counted too."""
    suite = TestSuite("cells")
    for status in statuses:
        case = TestCase(legal_in_xml(status.cell.name), legal_in_xml(status.project.name), status.seconds)
        message = ": ".join(filter(None, (status.outcome, status.stage, status.detail)))
        message = legal_in_xml(redact(message))
        if status.outcome != "passed":
            case.result = [Failure(message) if status.failed else Skipped(message)]
        suite.add_testcase(case)
    document = JUnitXml()
    document.add_testsuite(suite)
    return bytes(document.tostring())  # type: ignore[no-untyped-call]


def _outcome(status: Result) -> str:
    """Return the outcome. A pass also names what qualifies it."""
    parts: list[str] = [status.outcome]
    if status.outcome == "passed" and status.smoke:
        if status.smoke.known_faults:
            parts.append("with known faults")
        if status.smoke.only_loaded:
            parts.append(f"only loaded: {', '.join(status.smoke.only_loaded)}")
        if status.smoke.too_large:
            parts.append("large checks not run")
    return ", ".join(parts)


def _markdown_table(table: Table) -> str:
    headers, rows = table
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(as_text, line))} |" for line in lines)


def _short(detail: str) -> str:
    line = " ".join(redact(detail).split())
    return line if len(line) <= _MAX_DETAIL else f"{line[:_MAX_DETAIL]}..."


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
