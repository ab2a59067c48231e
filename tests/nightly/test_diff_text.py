"""How `invoke diff` words a difference."""

from datetime import UTC, datetime

import pytest

from apex_wheels.nightly.diff import Comparison, Difference
from apex_wheels.nightly.diff_text import describe


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("a" * 40, "b" * 40 + " with edits 12ab", "aaaaaaaaaaaa -> bbbbbbbbbbbb with edits 12ab"),
        ("2.0.0.dev20260101", "2.0.0.dev20260102", "2.0.0.dev20260101 -> 2.0.0.dev20260102"),
    ],
)
def test_a_commit_is_abbreviated_and_a_version_is_not(old, new, shown):
    now = datetime.now(UTC)
    comparison = Comparison([Difference("commit", "ext", old, new)], [], now, now)
    _, line = describe(comparison, markdown=False)
    assert line == f"commit ext: {shown}"
