"""A pytest plugin for a project's own tests. What the recipe skips is skipped in the report, and not left out of it.

PYTEST_DONT_REWRITE
"""

import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

SKIPS = "APEX_WHEELS_SKIPS"
NAMED_IN_SKIP = "the recipe's `skip` names it"


def pytest_collection_modifyitems(items: list[Any]) -> None:
    import pytest

    skips = json.loads(os.environ[SKIPS])
    for item in items:
        path = Path(item.path).relative_to(Path.cwd())
        full_name = f"{path}::{item.nodeid.partition('::')[2]}"
        reasons = [reason for pattern, reason in skips["patterns"].items() if fnmatchcase(full_name, pattern)]
        names = f"{full_name} {' '.join(marker.name for marker in item.iter_markers())}".lower()
        reasons += [NAMED_IN_SKIP for word in skips["words"] if word.lower() in names]
        if reasons:
            item.add_marker(pytest.mark.skip(reason=reasons[0]))


def pytest_collection_finish() -> None:
    """Tests that draw random numbers must give the same verdict each time."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
