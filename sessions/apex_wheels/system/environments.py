"""New Python environments, and the environments, SDKs and compilers that many builds share in the cache."""

import contextlib
import fcntl
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from apex_wheels.system import process
from apex_wheels.system.uv import uv_program
from apex_wheels.system.workspace import exclusive, if_free, write_atomic

logger = logging.getLogger(__name__)

# Written last, so an environment without it was interrupted. It lists the files, and its time is that of the last use.
READY = "ready"
_in_use: dict[Path, IO[str]] = {}


def create_environment(base: Path, folder: Path, log: Path | None) -> Path:
    """Make an empty environment, and return its interpreter."""
    process.run([uv_program(), "venv", "--quiet", "--no-project", "--python", base, folder], log=log)
    return folder / "bin" / "python"


def put_behind(folder: Path, python: str, name: str, site_packages: Iterable[Path]) -> None:
    """Let the environment in `folder`, of a Python such as 3.12, see those packages after its own."""
    lines = "".join(f"import site; site.addsitedir({str(path)!r})\n" for path in site_packages)
    (folder / "lib" / f"python{python}" / "site-packages" / f"{name}.pth").write_text(lines, encoding="utf-8")


def shared_environment(folder: Path, fill: Callable[[Path], Path], vital: str = "") -> Path:
    """Have `fill` make the environment, unless it is there and whole. Returns the path in it that `fill` returned.

    With `vital`, only the files whose names start with that pattern must stay as they are.
    """
    with exclusive(folder):
        if folder not in _in_use:
            _in_use[folder] = _users_lock(folder)
            fcntl.flock(_in_use[folder], fcntl.LOCK_SH)
        entry = _entry_if_whole(folder)
        if entry is None:
            if (folder / READY).exists():
                logger.warning("The cached environment %s is damaged, so it is made again", folder)
            shutil.rmtree(folder, ignore_errors=True)
            entry = str(fill(folder).relative_to(folder))
            sizes = {name: size for name, size in _sizes(folder).items() if re.match(vital, name)}
            write_atomic(folder / READY, json.dumps({"entry": entry, "sizes": sizes}).encode())
        (folder / READY).touch()
    return folder / entry


def stop_using_environments() -> None:
    """Until this is called, or the process ends, nobody removes the environments that it has asked for."""
    while _in_use:
        _in_use.popitem()[1].close()


def last_use(folder: Path) -> float:
    return (folder / READY if (folder / READY).exists() else folder).stat().st_mtime


@contextlib.contextmanager
def if_unused(folder: Path) -> Iterator[bool]:
    """Keep others from an environment, if nobody is making or using it."""
    with if_free(folder) as free, _users_lock(folder) as users:
        try:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            free = False
        yield free


def remove_if_unused(folder: Path) -> bool:
    with if_unused(folder) as free:
        if free:
            (folder / READY).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
        return free


def _users_lock(folder: Path) -> IO[str]:
    return folder.with_name(f"{folder.name}.users").open("a+")


def _entry_if_whole(folder: Path) -> str | None:
    try:
        ready = json.loads((folder / READY).read_bytes())
        whole = all(os.lstat(f"{folder}/{name}").st_size == size for name, size in ready["sizes"].items())
        python = folder / "bin" / "python"  # a link, whose target may have been uninstalled
        return str(ready["entry"]) if whole and (python.exists() or not python.is_symlink()) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _sizes(folder: Path) -> dict[str, int]:
    """The size of each file but the compiled modules, which Python may write again at any time."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if not name.endswith(".pyc"))
    return {str(path.relative_to(folder)): path.lstat().st_size for path in paths}
