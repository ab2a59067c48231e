"""Freezing a user's own folder, uncommitted edits included, without touching it."""

import logging
import tempfile
from pathlib import Path

from apex_wheels.plan.editor_files import EDITOR_FILES
from apex_wheels.records.lock import Source
from apex_wheels.system.errors import UsageError
from apex_wheels.system.git import git, head_of, is_checkout
from apex_wheels.system.git_cache import GitCache, Repository, kept_ref, refuse_large
from apex_wheels.system.workspace import write_atomic

logger = logging.getLogger(__name__)
# What building in place leaves behind. setuptools would take it for up to date, or pack it as it is.
_BUILD_OUTPUT = b"/build/\n/dist/\n*.egg-info/\n__pycache__/\n*.o\n*.so\n"
_EDITOR_FILES = "".join(f"{name}\n!{name}/\n" for name in EDITOR_FILES).encode()  # but no folder of such a name
_SETUPTOOLS_OUTPUT = tuple(f":(glob)build/{name}/**" for name in ("lib", "lib.*", "temp.*", "bdist.*"))


def read_file(path: Path) -> bytes | None:
    """A file that describes a project, such as setup.py. None if there is no such file."""
    if not path.is_file():
        return None
    refuse_large(path.stat().st_size, str(path))
    return path.read_bytes()


def snapshot(folder: Path, cache: GitCache) -> Source:
    """Store the folder in the cache, under its git tree id, without ignored files, build output or editors' files."""
    if not any((folder / name).is_file() for name in ("setup.py", "pyproject.toml")):
        raise UsageError(f"{folder} holds no setup.py or pyproject.toml.", "Name the project's root folder.")
    repository = cache.whole(str(folder))
    return repository.use(lambda: _store(folder, repository))


def _store(folder: Path, repository: Repository) -> Source:
    commit, branch = head_of(folder)
    if commit:
        repository.fetch(commit, "its checked-out commit")
    with tempfile.TemporaryDirectory() as scratch:
        env = {"GIT_DIR": str(repository.path), "GIT_WORK_TREE": str(folder), "GIT_INDEX_FILE": f"{scratch}/index"}
        if commit:
            git(folder, "read-tree", commit, env=env)
        write_atomic(repository.path / "info" / "exclude", _BUILD_OUTPUT + _EDITOR_FILES + _own_excludes(folder))
        replaced = _links_replaced_by_copies(folder, env)
        git(folder, "add", "--all", env=env)
        for link in replaced:
            logger.warning("%s is a folder in place of a link, as a build leaves it; the link is used", folder / link)
            git(folder, "--literal-pathspecs", "reset", "--quiet", str(commit), "--", link, env=env)
        git(folder, "rm", "-rfq", "--cached", "--ignore-unmatch", "--", *_SETUPTOOLS_OUTPUT, env=env)  # if committed
        for link in _links(folder, env):
            if (folder / link).exists() and not (folder / link).resolve().is_relative_to(folder.resolve()):
                logger.warning("%s leads out of the folder. To build a change behind it, add --force", folder / link)
        tree = git(folder, "write-tree", env=env)
        dirty = commit is None or tree != git(repository.path, "rev-parse", f"{commit}^{{tree}}")
        if dirty:
            parents = ["-p", commit] if commit else []
            edits = git(repository.path, "commit-tree", tree, *parents, "-m", "Uncommitted edits")
            git(repository.path, "update-ref", kept_ref(tree), edits)
    return Source(repo=str(folder), commit=commit, branch=branch, chosen_by="folder", dirty=dirty, tree=tree)


def _own_excludes(folder: Path) -> bytes:
    if not is_checkout(folder):
        return b""
    path = folder / git(folder, "rev-parse", "--git-path", "info/exclude")
    return path.read_bytes() if path.is_file() else b""


def _links_replaced_by_copies(folder: Path, env: dict[str, str]) -> list[str]:
    """ROCm/apex's setup.py turns `apex/csrc` into a copy of `csrc`, which later edits never reach."""
    return [link for link in _links(folder, env) if (folder / link).is_dir() and not (folder / link).is_symlink()]


def _links(folder: Path, env: dict[str, str]) -> list[str]:
    entries = git(folder, "ls-files", "--stage", "-z", env=env).split("\0")
    return [entry.partition("\t")[2] for entry in entries if entry.startswith("120000 ")]


def require_committed_submodules(folder: Path) -> None:
    """A snapshot records only each submodule's commit, so an edit inside one would be left out unnoticed."""
    if is_checkout(folder):
        status = git(folder, "--no-optional-locks", "status", "--porcelain=2", "--ignore-submodules=none")
        for fields in (line.split(" ", 8) for line in status.splitlines() if line.startswith("1 ")):
            if fields[2].startswith("S") and fields[2][2:] != "..":
                raise UsageError(f"The submodule {folder / fields[8]} has uncommitted changes.", "Commit them there.")
