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
class ProbeLauncher:
    text: str  # as the user gave it
    command: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "ProbeLauncher":
        """Split as a shell would, with nothing expanded. The probe runs elsewhere, so files get full paths."""
        example = 'Give a program and its options, as in --under "compute-sanitizer --tool memcheck".'
        try:
            name, *arguments = shlex.split(text) or [""]
        except ValueError as error:
            raise UsageError(f"--under cannot be split into words: {error}.", example) from None
        program = shutil.which(name)
        if program is None:
            raise UsageError(f"--under names {name!r}, which is not a program on this machine's PATH.", example)
        assignments = (word.partition("=") for word in arguments)
        hide_secret_variables({variable: value for variable, _, value in assignments})
        return cls(text.strip(), tuple(map(_absolute_if_file, (program, *arguments))))

    def variables(self, path: str) -> dict[str, str]:
        """Adds the user's PATH, which a script may need, and turns off torch's memory pool, which hides overruns."""
        no_pool = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTORCH_NO_HIP_MEMORY_CACHING": "1"}
        return {"PATH": os.pathsep.join([path, *os.get_exec_path()]), **no_pool}

    def complaint(self, result: process.Finished, finished: bool) -> str | None:
        """A sanitizer's finding can abort the test. An exit code is the launcher's own only if the test finished."""
        if summary := _ERROR_SUMMARY.search(f"{result.stdout}\n{result.stderr}"):
            return f"`{self.text}` reported {summary[1].strip()}"
        return f"`{self.text}` ended with exit code {result.returncode}" if result.returncode and finished else None


def _absolute_if_file(word: str) -> str:
    # Path.is_file raises an error for a word that is too long to be a file name.
    return str(Path(word).absolute()) if os.path.isfile(word) else word  # noqa: PTH113
