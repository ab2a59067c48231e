"""Running git: with no need of an identity, and only ever on the repository that is named."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from apex_wheels.system import process

# For copying between our own repositories, whatever the user allows for remote ones.
LOCAL = {"GIT_ALLOW_PROTOCOL": "file"}

# For info/attributes. A filter, such as that of Git LFS, would swap a file's content on its way in or out.
NO_FILTERS = b"* -filter\n"

# The user's remotes, credentials and proxies apply. What would change a tree or a commit does not.
_SETTINGS = (
    "core.autocrlf=false",
    "core.eol=lf",
    "core.hooksPath=/dev/null",
    "core.attributesFile=/dev/null",
    "core.fsmonitor=false",
    "core.quotePath=false",
    "color.ui=false",
    "commit.gpgSign=false",
    "log.showSignature=false",
    "apply.whitespace=nowarn",
    "apply.ignoreWhitespace=no",
    "safe.bareRepository=all",
    "gc.auto=0",
    "maintenance.auto=false",
)
# A fixed author and date give the same commit ids on every machine.
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "apex-wheels"), ("EMAIL", "apex-wheels@invalid"), ("DATE", "2000-01-01T00:00:00Z"))
}
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


def try_git(
    folder: Path | None,
    *arguments: str | Path,
    env: Mapping[str, str] | None = None,
    log: Path | None = None,
    idle_timeout: float | None = None,
    terminal: bool = False,
    check: bool = False,
) -> process.Finished:
    inherited = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    settings = {"LC_ALL": "C", **_IDENTITY} | ({} if terminal else {"GIT_TERMINAL_PROMPT": "0"})
    # From a damaged repository git would climb to one around it, which may be the user's own.
    if folder and is_checkout(folder):
        settings["GIT_CEILING_DIRECTORIES"] = str(folder.resolve().parent)
    elif folder:
        settings["GIT_DIR"] = str(folder.resolve())
    # Our settings follow the user's in the environment, where they stay out of logs and messages.
    count = int(inherited.get("GIT_CONFIG_COUNT") or 0)
    for number, setting in enumerate(_SETTINGS, count):
        settings[f"GIT_CONFIG_KEY_{number}"], settings[f"GIT_CONFIG_VALUE_{number}"] = setting.split("=")
    settings["GIT_CONFIG_COUNT"] = str(count + len(_SETTINGS))
    environment = {**inherited, **settings, **(env or {})}
    return process.run(
        ["git", *arguments],
        cwd=folder,
        env=environment,
        log=log,
        idle_timeout=idle_timeout,
        terminal=terminal,
        check=check,
    )


def git(
    folder: Path | None, *arguments: str | Path, env: Mapping[str, str] | None = None, log: Path | None = None
) -> str:
    return try_git(folder, *arguments, env=env, log=log, check=True).stdout.rstrip("\n")


def is_checkout(folder: Path) -> bool:
    return (folder / ".git").exists()


def head_of(folder: Path) -> tuple[str | None, str | None]:
    """The commit and branch of a checkout; nothing for a plain folder."""
    if not is_checkout(folder):
        return None, None
    commit = try_git(folder, "rev-parse", "--quiet", "--verify", "HEAD").stdout.strip()
    return commit or None, git(folder, "branch", "--show-current") or None


def remove_stale_locks(git_folder: Path) -> None:
    """Git leaves these when it is killed. Only call this while no other git can be at work there."""
    for stale in (*git_folder.glob("*.lock"), *git_folder.glob("refs/**/*.lock")):
        stale.unlink(missing_ok=True)


def is_commit_id(text: str, shortest: int = 40) -> bool:
    return re.fullmatch(f"[0-9a-fA-F]{{{shortest},40}}", text) is not None
