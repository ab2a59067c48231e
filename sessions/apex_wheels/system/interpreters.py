"""Finding a Python: on PATH, through uv, and in pyenv."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name
from pydantic import ConfigDict

from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.model import Model
from apex_wheels.system.uv import uv_program
from apex_wheels.system.versions import RUNNING_PYTHON

_DESCRIBE = Path(__file__).with_name("standalone") / "describe.py"


class Torch(Model):
    """What its version.py says. A torch for another vendor's GPUs has another key there."""

    model_config = ConfigDict(extra="allow")

    folder: Path
    version: str
    hip: str | None = None
    rocm: str | None = None
    cuda: str | None = None
    git_version: str | None = None


class Interpreter(Model):
    executable: Path
    version: str
    standard: bool  # CPython with the GIL: the ABI that `cp312` means
    include: Path
    scripts: Path
    site_packages: tuple[Path, ...]
    packages: dict[str, str]
    torch: Torch | None

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def has_headers(self) -> bool:
        return (self.include / "Python.h").is_file()

    def installed(self, distribution: str) -> str | None:
        wanted = canonicalize_name(distribution)
        return next((version for name, version in self.packages.items() if canonicalize_name(name) == wanted), None)


def describe(executable: Path) -> Interpreter:
    result = process.run([executable, "-E", "-B", _DESCRIBE], timeout=60)
    return Interpreter.model_validate_json(result.stdout.splitlines()[-1])


def find_python(version: str, *, with_torch: bool = False) -> Interpreter:
    """A Python with headers is preferred. The system's often lacks them, and would hide one that has them."""
    without_headers = None
    for candidate in _candidates(version):
        try:
            found = describe(candidate)
        except StageFailed:  # such as pyenv's shim for a version that is not active
            continue
        if found.minor == version and found.standard and (found.torch or not with_torch):
            if with_torch or found.has_headers:
                return found
            without_headers = without_headers or found
    if without_headers:  # enough for a smoke test
        return without_headers
    if with_torch:
        raise StageFailed(
            f"No Python {version} with torch installed was found on PATH, through uv or in pyenv.",
            "Put that environment's bin folder on PATH, or leave out --installed.",
        )
    raise StageFailed(
        f"Python {version} was not found on PATH, through uv or in pyenv.",
        f"Get it with `uv python install {version}` or `pyenv install {version}`.",
    )


def _candidates(version: str) -> Iterator[Path]:
    """python-discovery would offer only one of the environments that share a Python, perhaps not torch's."""
    for folder in os.get_exec_path():
        if found := shutil.which(f"python{version}", path=folder):
            yield Path(found).absolute()
    if version == RUNNING_PYTHON:
        yield Path(sys.executable)
    through_uv = process.run([uv_program(), "python", "find", "--no-project", "--system", version], check=False)
    if through_uv.ok:
        yield Path(through_uv.stdout.strip())
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    installs = pyenv.glob(f"versions/{version}.*/bin/python{version}")
    yield from sorted(installs, key=lambda path: (len(str(path)), path), reverse=True)
