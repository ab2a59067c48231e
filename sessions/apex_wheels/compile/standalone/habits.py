"""The habits of projects that were written for CUDA, or for another machine, put right in each compiler call."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from . import files, nvcc_flags, system

# With these, the linker adds code that changes the floating-point mode of the whole process when the library loads.
_SETS_FLOAT_MODE = re.compile(r"-ffast-math|-Ofast|-funsafe-math-optimizations|-mdaz-ftz|-mpc(32|64|80)")
_NAMES_TARGETS = ("--offload-arch=", "--amdgpu-target=", "--cuda-gpu-arch=")
_CHIP = re.compile(r"gfx(?:9[0-9a-f]{2}|1[0-9a-f]{3})(?![0-9a-f]|\w*=0$)")  # -DFOR_GFX950=0 names no target
_UNLINKED_GPU_CODE = re.compile(rb"__CLANG_OFFLOAD_BUNDLE__hip|\.llvm\.offloading")  # the names of its sections


def adapt(scratch: str, role: str, arguments: list[str]) -> list[str]:
    """The command, put right. Each change is noted for the user."""
    folder = Path(scratch)
    cell = json.loads((folder / files.CELL).read_bytes())
    # A compiler that calls `gcc` itself must not come back to the launcher.
    os.environ["PATH"] = os.environ.get("PATH", "").removeprefix(f"{folder / files.STAND_INS}{os.pathsep}")
    changes: list[str] = []
    if "-shared" in arguments:
        changes = [f"{word} was dropped when linking" for word in arguments if _SETS_FLOAT_MODE.fullmatch(word)]
        arguments = [word for word in arguments if not _SETS_FLOAT_MODE.fullmatch(word)]
    if cell["hip"]:
        arguments, replaced = nvcc_flags.without_toolkit(arguments)
        changes += replaced
    if cell["hip"] and role == "device":
        arguments, translated = nvcc_flags.translate(arguments)
        changes += translated
        _stop_at_a_guess(folder, cell, arguments)
    if cell["hip"] and role in ("host", "c") and "-shared" in arguments:
        arguments = _with_gpu_code_linked(folder, cell, arguments)
    for change in changes:
        system.append_line(folder / files.CHANGED_FLAGS, change)
    return arguments


def uncovered(chips: list[str], named: list[str]) -> list[str]:
    """The chips that a project did not think of when it named these. Each CDNA chip differs; RDNA comes in series."""

    def series(chip: str) -> str:
        return chip if chip.startswith("gfx9") else chip[:-1]

    return [chip for chip in chips if series(chip) not in map(series, named)]


def _stop_at_a_guess(folder: Path, cell: dict[str, Any], arguments: list[str]) -> None:
    """The launcher swaps a project's targets for the cell's, but not the macros and files that it chose for them."""
    is_probe = any(word.startswith(f"{folder}/tmp/") for word in arguments)
    if cell["targets_may_be_swapped"] or is_probe:
        return
    for kind in (_NAMES_TARGETS, "-D"):
        named = [chip for word in arguments if word.startswith(kind) for chip in _CHIP.findall(word.lower())]
        if named and uncovered(cell["chips"], named):
            system.append_line(folder / files.GUESSED_TARGETS, " ".join(named))
            sys.exit(f"The project compiles for {', '.join(named)}, and the cell is for {', '.join(cell['chips'])}.")


def _with_gpu_code_linked(folder: Path, cell: dict[str, Any], arguments: list[str]) -> list[str]:
    """With -fgpu-rdc, objects hold GPU code that only hipcc can link. It joins them into one that g++ can take."""
    objects = [word for word in arguments if word.endswith(".o") and Path(word).is_file()]
    unlinked = [name for name in objects if _UNLINKED_GPU_CODE.search(Path(name).read_bytes())]
    if not unlinked:
        return arguments
    joined = str(folder / "tmp" / f"{os.getpid()}.o")
    targets = [f"--offload-arch={target}" for target in cell["targets"]]
    partial_link = [nvcc_flags.RELOCATABLE, "--hip-link", "-r", "-no-hip-rt", "-nostdlib"]
    code, _ = system.spawn([str(folder / "sdk" / "bin" / "hipcc"), *partial_link, *targets, *unlinked, "-o", joined])
    if code:
        sys.exit(code)
    return [joined if word == unlinked[0] else word for word in arguments if word not in unlinked[1:]]
