"""A pytest plugin for a project's own tests. Every test that does not run is in the report, as skipped.

PYTEST_DONT_REWRITE
"""

import json
import os
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(items: list[Any]) -> Iterator[None]:
    collected = list(items)
    yield
    selected = set(items)
    for item in collected:
        if item not in selected:
            item.add_marker(pytest.mark.skip(reason="it was deselected, as by the recipe's `skip`"))
            items.append(item)
    skips = json.loads(os.environ["APEX_WHEELS_SKIPS"])
    for item in items:
        path = os.path.relpath(item.path, Path.cwd())
        full_name = f"{path}::{item.nodeid.partition('::')[2]}"
        for pattern, reason in skips.items():
            if fnmatchcase(full_name, pattern):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish() -> None:
    """Tests that draw random numbers must give the same verdict each time."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
