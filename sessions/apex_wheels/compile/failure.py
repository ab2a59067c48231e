"""The first file of a build that does not compile: stopping at it, and keeping its command."""

import itertools
import json
import re
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.compile.diagnostics import ERROR
from apex_wheels.compile.progress import declared_extensions, project_files
from apex_wheels.compile.standalone import files, flags
from apex_wheels.compile.standalone.formats import CompiledFile, LauncherPlan
from apex_wheels.system.redaction import redact
from apex_wheels.system.scripts import write_script
from apex_wheels.system.workspace import keep_scratch

_NINJA_FAILED = "FAILED: "
_QUIET_SECONDS = 0.2  # for the rest of the compiler's message to arrive


@dataclass
class FirstFailure:
    """Follows a build's output. Left alone, ninja would wait for every compiler that is at work."""

    scratch: Path
    declares_extensions: bool
    _last_line_at: float = 0  # stays 0 until a line tells of an error
    _found: bool = False

    def read_line(self, line: str) -> None:
        if self._last_line_at or line.startswith(_NINJA_FAILED) or ("error" in line and ERROR.match(line)):
            self._last_line_at = time.monotonic()

    def is_complete(self) -> bool:
        """Whether a file of the project has failed, and the compiler has had time to say why."""
        if self._last_line_at and not self._found and self._is_compiling() and failed_file(self.scratch):
            self._found = True
            self._last_line_at = time.monotonic()
        return self._found and time.monotonic() - self._last_line_at > _QUIET_SECONDS

    def _is_compiling(self) -> bool:
        return not self.declares_extensions or bool(declared_extensions(self.scratch))


def failed_file(scratch: Path) -> CompiledFile | None:
    return next((file for file in project_files(scratch) if file["code"]), None)


def lines_about(file: CompiledFile, lines: list[str]) -> list[str]:
    """The output from the file's failure on, without the errors of probes. Only ninja says where that begins."""
    output = flags.output_of(file["command"])
    starts = (at for at, line in enumerate(lines) if line.startswith(_NINJA_FAILED) and output in line)
    return lines[next(starts, 0) :]


def own_words(output: list[str]) -> list[str]:
    """What the compiler itself said, between ninja's two lines about it and ninja's next."""
    said = output[2:] if output and output[0].startswith(_NINJA_FAILED) else []
    return list(itertools.takewhile(lambda line: not re.match(r"ninja: |\[\d+/\d+\] ", line), said))


def keep_command(file: CompiledFile, scratch: Path, variables: Mapping[str, str]) -> Path:
    """A script that runs the command again. It lasts as long as the tree that it needs."""
    plan: LauncherPlan = json.loads((scratch / files.LAUNCHER_PLAN).read_bytes())
    hidden_flags = plan["compilers"][file["role"]]["hidden_flags"]
    settings = [f"{name}={value}" for name, value in variables.items()]
    command = shlex.join(map(redact, ["env", *settings, *file["command"], *hidden_flags]))
    script = scratch / "compile-again"
    write_script(script, f'#!/bin/sh\ncd {shlex.quote(file["directory"])} && exec {command} "$@"\n')
    for name in (files.JOURNAL, files.LAUNCHER_PLAN):  # a flag in them may hold a password
        (scratch / name).unlink()
    keep_scratch(scratch)
    return script
