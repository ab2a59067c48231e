"""The environment that `install` and `doctor --interpreter` speak of: its Python, its GPUs and the projects meant."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name

from apex_wheels.plan.config import Config, known
from apex_wheels.plan.matrix import split_commas
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.interpreters import Interpreter, describe
from apex_wheels.system.uv import uv_program
from apex_wheels.system.workspace import typed_path
from apex_wheels.toolchains import working_chips


@dataclass(frozen=True)
class UserEnvironment:
    python: Interpreter
    chips: Sequence[str]  # of the GPUs that will do the work, where they are known
    families: Sequence[str]  # that serve those chips, with the best first

    @property
    def torch(self) -> str | None:
        return self.python.torch.version if self.python.torch else None

    @property
    def pip(self) -> list[str]:
        return [str(self.python.executable), "-m", "pip", "install"]

    @property
    def uv(self) -> list[str]:
        return ["uv" if shutil.which("uv") else uv_program(), "pip", "install", "--python", str(self.python.executable)]


def find_environment(
    config: Config, gfx: Sequence[str], interpreter: str = "", more_families: Sequence[str] = ()
) -> UserEnvironment:
    """Describe the named interpreter, or the active one. `more_families` are a channel's, whose chips are unknown."""
    words = split_commas(gfx or os.environ.get("APEX_WHEELS_GFX", "").split())
    named = [known(word, [*more_families, *config.families], "GPU family") for word in words]
    chips = list(dict.fromkeys(_chips_of(named, config) if named else working_chips()))
    covering = sorted(
        config.families_for(chips), key=lambda name: (name not in named, not config.families[name].indexed)
    )
    executable = _named_python(interpreter) if interpreter else _active_python()
    try:
        python = describe(executable)
    except (StageFailed, ValueError, IndexError) as error:
        raise UsageError(f"{executable} is not a working Python 3.10 or newer:\n{error}") from None
    return UserEnvironment(python, chips, covering if chips else named)


def _chips_of(families: Sequence[str], config: Config) -> Iterator[str]:
    for name in families:
        if name in config.families:
            yield from config.families[name].chips


def distributions_named(text: str, config: Config) -> list[str]:
    """The value of --project, in an index's spelling. A recipe's name stands for its distribution."""
    aliases = {canonicalize_name(name): recipe.distribution for name, recipe in config.projects.items()}
    try:
        names = [canonicalize_name(word, validate=True) for word in split_commas([text]) or [text]]
    except InvalidName:
        raise UsageError(f"--project takes the names of projects here, with commas, not {text[:80]!r}.") from None
    return list(dict.fromkeys(canonicalize_name(aliases.get(name, name)) for name in names))


def _named_python(text: str) -> Path:
    path = typed_path(text)
    if found := shutil.which(path / "bin" / "python" if path.is_dir() else path):
        return Path(found).absolute()
    raise UsageError(f"--interpreter {text}: there is no such program.", "Name a Python, or its environment.")


def _active_python() -> Path:
    """Find the user's Python, which is seldom the one that runs this tool."""
    if prefix := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX"):
        place = str(Path(prefix, "bin"))
        folders = [place]
    else:
        place = "any folder on PATH"
        # uvx puts the throw-away environment of this tool, which lies in uv's cache, at the head of PATH.
        folders = [folder for folder in os.get_exec_path() if not re.search(r"/archive-v\d+/", folder)]
    for folder in folders:
        if found := shutil.which("python", path=folder) or shutil.which("python3", path=folder):
            return Path(found).absolute()
    raise UsageError(f"There is no Python in {place}.", "Activate the environment that the wheels are for.")
