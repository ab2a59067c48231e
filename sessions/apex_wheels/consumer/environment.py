"""The environment that `install` and `doctor --interpreter` speak of: its Python, its GPUs and the projects meant."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name

from apex_wheels.consumer.offers import User
from apex_wheels.plan.config import Config, known
from apex_wheels.plan.matrix import split_commas
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.interpreters import describe
from apex_wheels.system.workspace import typed_path
from apex_wheels.toolchains import working_chips


def find_user(config: Config, gfx: Sequence[str], interpreter: str = "", more_families: Sequence[str] = ()) -> User:
    """Without `interpreter`, the active environment. A family that only a channel has comes with no chips."""
    words = split_commas(gfx or os.environ.get("APEX_WHEELS_GFX", "").split())
    named = [known(word, [*more_families, *config.families], "GPU family") for word in words]
    named_chips = [chip for name in named if name in config.families for chip in config.families[name].chips]
    chips = list(dict.fromkeys(named_chips if named else working_chips()))
    covering = sorted(
        config.families_for(chips), key=lambda name: (name not in named, not config.families[name].indexed)
    )
    executable = _named_python(interpreter) if interpreter else _active_python()
    try:
        python = describe(executable)
    except (StageFailed, ValueError, IndexError) as error:
        raise UsageError(f"{executable} is not a working Python 3.10 or newer:\n{error}") from None
    return User(python, chips, covering if chips else named)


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
    """The user's, which is seldom the one that runs this tool."""
    named = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    active = [str(Path(prefix, "bin")) for prefix in named if prefix][:1]
    # uvx puts the throw-away environment of this tool, which lies in uv's cache, at the head of PATH.
    on_path = [folder for folder in os.get_exec_path() if not re.search(r"/archive-v\d+/", folder)]
    for folder in active or on_path:
        if found := shutil.which("python", path=folder) or shutil.which("python3", path=folder):
            return Path(found).absolute()
    raise UsageError(
        f"There is no Python in {active[0] if active else 'any folder on PATH'}.",
        "Activate the environment that the wheels are for.",
    )
