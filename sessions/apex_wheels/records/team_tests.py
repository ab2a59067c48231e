"""A team's own tests lie beside its settings. Reading them into the recipe lets them travel wherever the lock does."""

import base64
from pathlib import Path
from typing import Any

from apex_wheels.system.errors import UsageError

MAX_BYTES = 4 * 2**20  # for one entry of `test_files`; every lock and manifest holds a copy


def read_team_tests(settings: dict[str, Any], folder: Path) -> None:
    """Fill in `contents` for each test that lies in `folder`. The settings have not been validated yet."""
    for recipe in _table(settings, "projects").values():
        for name, options in _table(_table(recipe, "smoke"), "test_files").items():
            if isinstance(options, dict) and options.get("beside_settings") and options.get("enabled", True):
                options["contents"] = _contents(name.strip(), folder)


def _table(parent: Any, key: str) -> dict[str, Any]:
    child = parent.get(key) if isinstance(parent, dict) else None
    return child if isinstance(child, dict) else {}


def _contents(name: str, folder: Path) -> dict[str, str]:
    """A file or a whole folder, with each conftest.py that pytest would load for it."""
    relative = Path(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts:
        raise UsageError(f"The test {name!r} is not a path inside {folder}.", "Move it beside the settings file.")
    if not (folder / relative).exists():
        raise UsageError(f"`test_files` names {name}, which is not in {folder}.", "Correct its path.")
    conftests = [folder / parent / "conftest.py" for parent in relative.parents]
    files = [*_files_in(folder / relative), *filter(Path.is_file, conftests)]
    if sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise UsageError(f"The test {name} is larger than the limit of {MAX_BYTES:,} bytes.", "Make its data in code.")
    return {str(file.relative_to(folder)): base64.b64encode(file.read_bytes()).decode() for file in sorted(files)}


def _files_in(path: Path) -> list[Path]:
    """Links are followed. Hidden files and Python's caches stay behind."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    children = [child for child in path.iterdir() if not child.name.startswith(".") and child.name != "__pycache__"]
    return [file for child in children for file in _files_in(child)]
