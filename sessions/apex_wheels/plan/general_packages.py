"""Everything that is not AMD's own: numpy, setuptools and the like. uv chooses and installs these."""

import logging
import re
import sys
from collections.abc import Collection
from pathlib import Path

from apex_wheels.system import dead_hosts, process
from apex_wheels.system.errors import NotReady, UpstreamError
from apex_wheels.system.simple_index import INDEX_HINT
from apex_wheels.system.uv import UvPip, settings_that_choose

logger = logging.getLogger(__name__)
# AMD's indexes hold copies of these, in a few versions and mostly without hashes. Any other name that a torch index
# knows may be a private package, for which a stranger on the default index must not stand in.
COPIED_BY_AMD = frozenset(
    "cmake filelock fsspec jinja2 markupsafe matplotlib mpmath networkx numpy packaging pandas pillow requests "  # noqa: SIM905
    "setuptools sympy tqdm typing-extensions wheel".split()
)
REQUIREMENTS, EXCLUDED, PINS = "requirements.txt", "excluded.txt", "pins.txt"
_DEFAULT_INDEX = "the default index"
_HASH = re.compile(r" --hash=sha256:(\w+)")


def pin_all(uv: UvPip, python: str) -> tuple[str, ...]:
    """Exact versions of uv's REQUIREMENTS and all that they need, with the hashes of the files for this Python."""
    command = ["compile", REQUIREMENTS, "--no-header", "--python", sys.executable, "--python-version", python]
    command += ["--excludes", EXCLUDED] if uv.files[EXCLUDED] else []
    command += ["--constraints", PINS] if PINS in uv.files else []
    run = on_both_indexes if uv.index else _on_default_index
    result = run(uv, *command, "--generate-hashes", "--no-annotate")
    if not result.ok:
        raise failure(uv, f"Cannot lock the packages for Python {python}", result)
    lines = result.stdout.replace("\\\n", " ").splitlines()
    pins = [" ".join(line.split()) for line in lines if line.strip() and not line.startswith(("#", "-"))]
    if any(pin.count("--hash") > 4 for pin in pins):  # numpy has 70 files, and only this format says which suit
        listed = run(uv, *command, "--format", "pylock.toml", "--offline")  # uv has just cached the index's pages
        suited = set(re.findall(r"[0-9a-f]{64}", listed.stdout))
        pins = [_with_hashes_in(pin, suited) for pin in pins]
    return tuple(pins)


def on_either_index(uv: UvPip, *arguments: str | Path) -> process.Finished:
    """Try the default index alone, and then both."""
    if default_index_answers() or not uv.index:
        result = _on_default_index(uv, *arguments)
        # A file that is named by its URL is the same whichever index is searched.
        if result.ok or not uv.index or ("--no-deps" in arguments and "Hash mismatch" in result.stderr):
            return result
    return on_both_indexes(uv, *arguments)


def on_both_indexes(uv: UvPip, *arguments: str | Path) -> process.Finished:
    """A name that the torch index knows is sought on the default index only when no version of the first will do."""
    result = uv.run(*arguments, search_index=True)
    if "No solution found" in result.stderr:
        return uv.run(*arguments, "--index-strategy", "unsafe-first-match", search_index=True)
    return result


def default_index_answers() -> bool:
    return not dead_hosts.is_silent(_DEFAULT_INDEX)


def _on_default_index(uv: UvPip, *arguments: str | Path) -> process.Finished:
    result = uv.run(*arguments)
    if "error sending request" in result.stderr:
        dead_hosts.note(_DEFAULT_INDEX, answered=False)
    return result


def failure(uv: UvPip, what: str, result: process.Finished) -> UpstreamError:
    indexes = f"{uv.index} and {_DEFAULT_INDEX}" if uv.index else _DEFAULT_INDEX
    cause = f"{what} from {indexes}:\n{result.tail()}"
    choosing = settings_that_choose()
    settings = f" These settings of uv are in effect: {', '.join(choosing)}." if choosing else ""
    if "No solution found" in result.stderr:
        return NotReady(cause, f"Check `tools` and each project's `requires` in apex-wheels.toml.{settings}")
    return UpstreamError(cause, INDEX_HINT + settings)


def mention_uv_settings() -> None:
    if found := settings_that_choose():
        logger.warning("uv's settings affect the lock, except for torch, Triton and ROCm: %s", ", ".join(found))


def _with_hashes_in(pin: str, wanted: Collection[str]) -> str:
    narrowed = _HASH.sub(lambda found: found[0] if found[1] in wanted else "", pin)
    return narrowed if _HASH.search(narrowed) else pin
