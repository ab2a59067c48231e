"""What the launchers for setuptools and for CMake both do with a compiler call."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from . import cached, files, flags, system, traces

if TYPE_CHECKING:
    from .formats import CompiledFile, CompilerPlan

DEVICE_SUFFIXES = (".cu", ".hip")
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", *DEVICE_SUFFIXES)
_NO_OBJECT = frozenset(("-E", "-M", "-MM", "-fsyntax-only", "-###", "--version"))
# The compilers read more flags from these.
_FLAG_VARIABLES = ("HIPCC_COMPILE_FLAGS_APPEND", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CCC_OVERRIDE_OPTIONS")


def only_source(arguments: list[str]) -> str:
    """The file that the command compiles. It is empty unless there is exactly one."""
    sources = [word for word in arguments if word.endswith(_SOURCE_SUFFIXES) and not word.startswith("-")]
    return sources[0] if "-c" in arguments and len(sources) == 1 else ""


def flags_from_variables() -> list[str]:
    return [word for name in _FLAG_VARIABLES for word in os.environ.get(name, "").split()]


def drop_cpu_flags(scratch: str, arguments: list[str], allowed: list[str]) -> list[str]:
    """Drop the flags that ask for a newer CPU, from the variables too, and note them for the user."""
    arguments, dropped = flags.for_any_cpu(arguments, allowed)
    for name in _FLAG_VARIABLES:
        kept, found = flags.for_any_cpu(shlex.split(os.environ.get(name, "")), allowed)
        if found:
            os.environ[name] = shlex.join(kept)
            dropped += found
    if dropped:
        system.append_line(Path(scratch, files.DROPPED_FLAGS), " ".join(dropped))
    return arguments


def traced_environment(scratch: str) -> dict[str, str]:
    """The environment of a program whose reads go straight into the build's trace. The launcher's own do not."""
    return {**os.environ, **traces.environment(scratch)}


def compile_file(
    scratch: str,
    compiler: CompilerPlan,
    compilation: cached.Compilation,
    arguments: list[str],
    *,
    cache_flags: Sequence[str] = (),
    turn: Path | None = None,
) -> int:
    """Wait for the lock `turn`, get the object from the cache or the compiler, and add a line to the journal."""
    note = Path(scratch, files.RUNNING, str(os.getpid()))
    note.write_text("")
    os.environ.update(
        APEX_WHEELS_STEP=compilation.as_json(),
        APEX_WHEELS_COMPILER=compiler["program"],
        APEX_WHEELS_IDENTITY=compiler["identity"],
        APEX_WHEELS_NOTE=str(note),
        CCACHE_COMPILERTYPE=compiler["kind"],
    )
    command = [compiler["program"], *arguments]
    with system.locked(turn) if turn else contextlib.nullcontext():
        started = time.monotonic()
        if _writes_an_object(arguments):
            for_cache = [compiler["stand_in"], *arguments, *cache_flags]
            answer = cached.fetch(scratch, compiler["cache"], for_cache, compiler["identity"], os.environ)
        else:
            code, peak_kib = system.spawn(command, env=traced_environment(scratch))
            answer = cached.Answer(code, peak_kib, ["compiled"], {})
        note.unlink()
    traces.tell_build(scratch, traces.as_records(scratch, answer.seen))
    line = _journal_line(compilation, command, answer, started)
    system.append_line(Path(scratch, files.JOURNAL), json.dumps(line))
    return answer.code


def _writes_an_object(arguments: list[str]) -> bool:
    """A build script that only tries the compiler may ask for text, or for no output at all."""
    return flags.output_of(arguments) not in ("", "-", os.devnull) and _NO_OBJECT.isdisjoint(arguments)


def _journal_line(
    compilation: cached.Compilation, command: list[str], answer: cached.Answer, started: float
) -> CompiledFile:
    began = max([started, *map(float, answer.details("began:"))])  # a miss begins when it gets a job slot
    return {
        "source": compilation.source,
        "role": compilation.role,
        "outcome": answer.outcome,
        "code": answer.code,
        "peak_kib": answer.peak_kib,
        "seconds": round(time.monotonic() - began, 2),
        "precompiled": "precompiled" in answer.events,
        "passes": answer.details("pass:"),
        "whole": answer.details("whole:"),
        "directory": str(Path.cwd()),
        "command": command,
    }
