"""Runs one test file or folder with pytest, against the installed wheel."""

import importlib.util
import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .installed import Installed
from .report import Wrong

STRANGERS_EXIT_CODE, NO_PYTEST_EXIT_CODE = 9, 10  # pytest's own end at 5


class _Plugin:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        import pytest

        for item in items:
            path = Path(item.path).relative_to(Path.cwd())
            full_name = f"{path}::{item.nodeid.partition('::')[2]}"
            for pattern, reason in self._request["skips"].items():
                if fnmatchcase(full_name, pattern):
                    item.add_marker(pytest.mark.skip(reason=reason))

    def pytest_collection_finish(self) -> None:
        """Tests that draw random numbers must give the same verdict each time."""
        if torch := sys.modules.get("torch"):
            torch.manual_seed(0)


def run(request: dict[str, Any]) -> int:
    if importlib.util.find_spec("pytest") is None:
        return NO_PYTEST_EXIT_CODE
    import pytest

    os.chdir(request["tree"])
    path = Path(request["path"]).absolute()
    # Tests import their helpers from these folders. They come last, so that they cannot hide the wheel.
    sys.path += [str(path if path.is_dir() else path.parent), str(Path.cwd())]
    sys.argv = [request["path"]]
    exit_code = int(pytest.main([request["path"], *request["options"]], plugins=[_Plugin(request)]))
    try:
        Installed(Path(request["wheel"]), Path(request["jit_cache"]), request["jit_only"]).no_strangers(Path.cwd())
    except Wrong as finding:
        print(finding)
        return exit_code or STRANGERS_EXIT_CODE
    return exit_code


if __name__ == "__main__":
    sys.exit(run(json.loads(Path(sys.argv[1]).read_text())))
