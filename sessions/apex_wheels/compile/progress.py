"""What the launcher has noted of a build, running or finished."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from apex_wheels.compile.standalone.launcher import DROPPED, JOURNAL, RUNNING

PLAN = "plan.json"
_NAMES_SHOWN = 3


def progress(scratch: Path) -> str:
    done, total = sum(file["code"] == 0 for file in compiled_files(scratch)), read_plan(scratch).get("files")
    count = f"{done} of {total} files" if total else f"{done} files" if done else ""
    names, waiting = _running(scratch)
    more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
    if names:
        doing = f"compiling {', '.join(names[:_NAMES_SHOWN])}{more}"
    elif waiting:
        doing = "waiting for a compiler slot, which other builds on this machine hold"
    else:
        doing = "running the project's build script"
    return ", ".join(filter(None, (count, doing)))


def compiled_files(scratch: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _text(scratch / JOURNAL).splitlines(keepends=True) if line.endswith("\n")]


def project_files(scratch: Path) -> list[dict[str, Any]]:
    """Without the probes, on which a build script tries the compiler and may expect it to fail."""
    declared, temporary = declared_extensions(scratch), str(scratch / "tmp") + os.sep

    def is_probe(file: dict[str, Any]) -> bool:
        paths = (os.path.normpath(Path(file["directory"], name)) for name in (file["source"], object_of(file)))
        # Each extension's objects lie in a folder of its name.
        stray = declared and declared.isdisjoint(part.rpartition(".")[2] for part in object_of(file).split("/")[:-1])
        return bool(stray) or any(path.startswith(temporary) for path in paths)

    return [file for file in compiled_files(scratch) if not is_probe(file)]


def declared_extensions(scratch: Path) -> set[str]:
    """Empty until setuptools begins to compile them."""
    plan = read_plan(scratch)
    libraries = [*plan["gpu_libraries"], *plan["host_only"]] if "gpu_libraries" in plan else []
    return {Path(library).name.partition(".")[0] for library in libraries}


def object_of(file: dict[str, Any]) -> str:
    command: list[str] = file["command"]
    return command[command.index("-o") + 1] if "-o" in command[:-1] else ""


def unsplit_files(scratch: Path) -> str:
    """Which HIP files could not be split into passes, and why. Empty if there is none."""
    whole = [file for file in compiled_files(scratch) if file["whole"]]
    reasons = sorted({reason or "the steps that this compiler lists" for file in whole for reason in file["whole"]})
    if not whole:
        return ""
    return f"{len(whole)} HIP files share no pass with other GPU families, because of {', '.join(reasons)}"


def dropped_flags(scratch: Path) -> list[str]:
    return sorted(set(_text(scratch / DROPPED).split()))


def read_plan(scratch: Path) -> dict[str, Any]:
    plan: dict[str, Any] = json.loads(_text(scratch / PLAN) or "{}")
    return plan


def _running(scratch: Path) -> tuple[list[str], bool]:
    """The files at work, the longest first, and whether another waits."""
    started: dict[str, float] = {}
    for note in scratch.glob(f"{RUNNING}/*"):
        with contextlib.suppress(FileNotFoundError):  # it has just ended
            started[note.read_text(encoding="utf-8")] = note.stat().st_mtime
    names = sorted(filter(None, started), key=started.__getitem__)
    return [f"{name} ({time.time() - started[name]:.0f} s)" for name in names], "" in started


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""
