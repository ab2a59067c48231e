"""Runs one test file or folder with pytest, against the installed wheel."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from .installed import Installed
from .report import Wrong

STRANGERS_EXIT_CODE, NO_PYTEST_EXIT_CODE = 9, 10  # pytest's own end at 5


def run(request: dict[str, Any]) -> int:
    if importlib.util.find_spec("pytest") is None:
        return NO_PYTEST_EXIT_CODE
    import pytest

    os.chdir(request["tree"])
    path = Path(request["path"]).absolute()
    # Tests import their helpers from these folders. They come last, so that they cannot hide the wheel.
    sys.path += [str(path if path.is_dir() else path.parent), str(Path.cwd())]
    sys.argv = [request["path"]]
    # The plugin is given by name, and its settings in a variable, so that pytest-xdist's workers get both too.
    os.environ["APEX_WHEELS_SKIPS"] = json.dumps(request["skips"])
    exit_code = int(pytest.main([request["path"], "-p", f"{__package__}.plugin", *request["options"]]))
    try:
        Installed(Path(request["wheel"]), Path(request["jit_cache"]), request["jit_only"]).no_strangers(Path.cwd())
    except Wrong as finding:
        print(finding)
        return exit_code or STRANGERS_EXIT_CODE
    return exit_code


if __name__ == "__main__":
    sys.exit(run(json.loads(Path(sys.argv[1]).read_text())))
