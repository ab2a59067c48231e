"""What the launcher has noted of a build, running or finished."""

import contextlib
import json
import os
import time
from pathlib import Path

from apex_wheels.compile.standalone import files, flags
from apex_wheels.compile.standalone.formats import BuildPlan, CompiledFile
from apex_wheels.system.findings import first_of

_NAMES_SHOWN = 3


def progress(scratch: Path) -> str:
    done = sum(file["code"] == 0 for file in compiled_files(scratch))
    total = read_plan(scratch).get("files")
    if total:
        return f"{done} of {total} files, {_activity(scratch)}"
    return f"{done} files, {_activity(scratch)}" if done else _activity(scratch)


def _activity(scratch: Path) -> str:
    names, waiting = _running(scratch)
    if names:
        return f"compiling {first_of(names, _NAMES_SHOWN)}"
    if waiting:
        return "waiting for a compiler slot, which other builds on this machine hold"
    return "running the project's build script"


def compiled_files(scratch: Path) -> list[CompiledFile]:
    lines = _text(scratch / files.JOURNAL).splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]  # the last may be half written


def project_files(scratch: Path) -> list[CompiledFile]:
    """The compiled files without the probes, on which a build script tries the compiler and may expect it to fail."""
    declared, temporary = declared_extensions(scratch), str(scratch / "tmp") + os.sep

    def is_probe(file: CompiledFile) -> bool:
        output = flags.output_of(file["command"])
        # Each extension's objects lie in a folder of its name.
        folders = {part.rpartition(".")[2] for part in output.split("/")[:-1]}
        if declared and declared.isdisjoint(folders):
            return True
        paths = (os.path.normpath(Path(file["directory"], name)) for name in (file["source"], output))
        return any(path.startswith(temporary) for path in paths)

    return [file for file in compiled_files(scratch) if not is_probe(file)]


def declared_extensions(scratch: Path) -> set[str]:
    """The names of the extensions. There are none until setuptools begins to compile them."""
    plan = read_plan(scratch)
    libraries = [*plan["gpu_libraries"], *plan["host_only"]] if "gpu_libraries" in plan else []
    return {Path(library).name.partition(".")[0] for library in libraries}


def unsplit_files(scratch: Path) -> str:
    """Which HIP files could not be split into passes, and why. Empty if there is none."""
    whole = [file for file in compiled_files(scratch) if file["whole"]]
    if not whole:
        return ""
    reasons = sorted({reason or "the steps that this compiler lists" for file in whole for reason in file["whole"]})
    return f"{len(whole)} HIP files share no pass with other GPU families, because of {', '.join(reasons)}"


def dropped_flags(scratch: Path) -> list[str]:
    return sorted(set(_text(scratch / files.DROPPED_FLAGS).split()))


def changed_flags(scratch: Path) -> list[str]:
    return sorted(set(_text(scratch / files.CHANGED_FLAGS).splitlines()))


def guessed_targets(scratch: Path) -> list[str]:
    return sorted(set(_text(scratch / files.GUESSED_TARGETS).split()))


def read_plan(scratch: Path) -> BuildPlan:
    plan: BuildPlan = json.loads(_text(scratch / files.BUILD_PLAN) or "{}")
    return plan


def _running(scratch: Path) -> tuple[list[str], bool]:
    """The files at work, the longest first, and whether another waits."""
    started: dict[str, float] = {}
    for note in scratch.glob(f"{files.RUNNING}/*"):
        with contextlib.suppress(FileNotFoundError):  # it has just ended
            started[note.read_text(encoding="utf-8")] = note.stat().st_mtime
    names = sorted(filter(None, started), key=started.__getitem__)
    return [f"{name} ({time.time() - started[name]:.0f} s)" for name in names], "" in started


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""
