"""A program that starts the probe: a sanitizer, or an emulator."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.system import process
from apex_wheels.system.errors import UsageError
from apex_wheels.system.redaction import hide_secret_variables

# compute-sanitizer and valgrind exit with 0 after they have found errors, unless they are told otherwise.
_ERROR_SUMMARY = re.compile(r"^=+[\d=]* (ERROR SUMMARY: [1-9].*|RACECHECK SUMMARY: .*\([1-9]\d* errors?,.*)", re.M)


@dataclass(frozen=True)
class Launcher:
    text: str  # as the user gave it
    command: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Launcher":
        """Split as a shell would, with nothing expanded. The probe runs elsewhere, so files get full paths."""
        example = 'Give a program and its options, as in --under "compute-sanitizer --tool memcheck".'
        try:
            name, *arguments = shlex.split(text) or [""]
        except ValueError as error:
            raise UsageError(f"--under cannot be split into words: {error}.", example) from None
        if (program := shutil.which(name)) is None:
            raise UsageError(f"--under names {name!r}, which is not a program on this machine's PATH.", example)
        hide_secret_variables(dict(word.partition("=")[::2] for word in arguments))
        words = (str(Path(word).absolute()) if os.path.isfile(word) else word for word in (program, *arguments))  # noqa: PTH113
        return cls(text.strip(), tuple(words))

    def variables(self, path: str) -> dict[str, str]:
        """The launcher may be a script that needs the user's programs. Inside torch's pool, it could see no overrun."""
        no_pool = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTORCH_NO_HIP_MEMORY_CACHING": "1"}
        return {"PATH": os.pathsep.join([path, *os.get_exec_path()]), **no_pool}

    def complaint(self, result: process.Result, finished: bool) -> str | None:
        """A sanitizer's finding can abort the test. An exit code is the launcher's own only if the test finished."""
        if summary := _ERROR_SUMMARY.search(f"{result.stdout}\n{result.stderr}"):
            return f"`{self.text}` reported {summary[1].strip()}"
        return f"`{self.text}` ended with exit code {result.returncode}" if result.returncode and finished else None
