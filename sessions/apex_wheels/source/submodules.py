"""Submodules, laid into the tree as ordinary files.

One repository then holds everything, so patches, hipify, edits and `save-patches` treat a submodule like any folder.
"""

import posixpath
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.records.lock import Source
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import git, is_checkout, try_git
from apex_wheels.system.git_cache import GitCache

SUBJECT = "Submodules, at upstream's commits"
_FETCHES_AT_ONCE = 8
_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Submodule:
    path: str  # from the root of the tree
    url: str
    commit: str


def lay_in_submodules(source: Source, cache: GitCache, tree: Path, log: Path | None) -> None:
    """Add them in one commit, whose message lists them. Each is fetched without history, into the cache."""
    one_at_a_time = threading.Lock()

    def fetch(module: Submodule) -> None:
        own = Path(source.repo, module.path)
        repository = cache.shallow(str(own) if source.chosen_by == "folder" and is_checkout(own) else module.url)

        def copy() -> None:
            repository.fetch(module.commit, f"the submodule {module.path} at {module.commit}", log)
            with one_at_a_time:
                repository.copy_into(tree, module.commit, log)

        repository.use(copy)

    done: list[Submodule] = []
    level = _declared(tree, Submodule("", source.repo, "HEAD"))
    while level:
        with ThreadPoolExecutor(_FETCHES_AT_ONCE) as pool:
            list(pool.map(fetch, level))
        for module in level:
            git(tree, "update-index", "--force-remove", "--", module.path)
            git(tree, "read-tree", f"--prefix={module.path}/", "-u", module.commit, log=log)
        done += level
        level = [inner for module in level for inner in _declared(tree, module)]
    if done:
        listing = "".join(f"{module.commit} {module.path}\n" for module in done)
        git(tree, "commit", "--quiet", "--message", SUBJECT, "--message", listing, log=log)


def submodule_paths(tree: Path, commit: str) -> list[str]:
    """Those that `commit` laid in, if it is that kind of commit."""
    subject, *lines = git(tree, "show", "--no-patch", "--format=%s%n%b", commit).split("\n")
    return [line.partition(" ")[2] for line in lines if line] if subject == SUBJECT else []


def _declared(tree: Path, parent: Submodule) -> list[Submodule]:
    commits = {}
    for entry in git(tree, "ls-tree", "-r", "-z", parent.commit).split("\0"):
        about, _, path = entry.partition("\t")
        if about.startswith(_SUBMODULE_MODE):
            commits[path] = about.split()[2]
    if not commits:
        return []
    listed = try_git(tree, "config", "--null", "--list", "--blob", f"{parent.commit}:.gitmodules").stdout
    settings, names = {}, {}
    for entry in listed.split("\0"):
        key, _, value = entry.partition("\n")
        settings[key] = value
    for key, value in settings.items():
        if key.endswith(".path"):
            names[posixpath.normpath(value)] = key.removesuffix(".path")
    found = []
    for path, commit in commits.items():
        place, url = posixpath.join(parent.path, path), settings.get(f"{names.get(path)}.url")
        if not url:
            raise StageFailed(
                f".gitmodules gives no address for the submodule {place}.",
                "Ask the project's maintainers to correct it.",
            )
        if settings.get(f"{names[path]}.update") != "none":
            found.append(Submodule(place, address_of(url, parent.url), commit))
    return found


def address_of(url: str, parent: str) -> str:
    """A submodule's address, which may be relative to its parent's."""
    if not url.startswith(("./", "../")):
        if _is_local(url) and not _is_local(parent):  # git refuses this too: it would pack this machine's files
            raise StageFailed(f"{parent} names a folder of this machine as a submodule: {url}")
        return url
    host = re.match(r"\w+://[^/]*|[^/]*:|", parent)
    assert host is not None
    return host[0] + posixpath.normpath(f"{parent[host.end() :]}/{url}")


def _is_local(url: str) -> bool:
    return url.startswith("file:") or not re.match(r"[^/]*:", url)
