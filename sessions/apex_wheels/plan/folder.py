"""Freezing a user's own folder, uncommitted edits included, without touching it."""

import functools
import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apex_wheels.plan.editor_files import EDITOR_FILES
from apex_wheels.plan.ignored_files import BUILD_OUTPUT, IgnoredFiles, sort_ignored
from apex_wheels.records.lock import Source
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.errors import UsageError
from apex_wheels.system.findings import first_of
from apex_wheels.system.git import NO_FILTERS, git, head_of, is_checkout, try_git
from apex_wheels.system.git_cache import GitCache, Repository, kept_ref, refuse_large
from apex_wheels.system.workspace import write_atomic

logger = logging.getLogger(__name__)
MAX_LINKED_FILES, MAX_LINKED_BYTES = 50_000, 2**31  # behind one link that leads out of the folder
_EXCLUDED = (*BUILD_OUTPUT, *(f"{name}\n!{name}/" for name in EDITOR_FILES))  # but no folder with an editor's name
_SETUPTOOLS_OUTPUT = tuple(f":(glob)build/{name}/**" for name in ("lib", "lib.*", "temp.*", "bdist.*"))
_LINK, _SUBMODULE = "120000", "160000"  # git's modes
_NAMES_SHOWN = 10


def read_file(path: Path) -> bytes | None:
    """A file that describes a project, such as setup.py. None if there is no such file."""
    if not path.is_file():
        return None
    refuse_large(path.stat().st_size, str(path))
    return path.read_bytes()


def enclosing_checkout(folder: Path) -> Path:
    """The root of the git checkout that the folder is a committed part of, or else the folder itself."""
    root = next(filter(is_checkout, (folder, *folder.parents)), folder)
    is_part = root != folder and try_git(root, "--literal-pathspecs", "ls-files", "--", folder).stdout
    return root if is_part else folder


def snapshot(folder: Path, cache: GitCache, recipe: Recipe | None = None) -> Source:
    """Store all that a build may need of the folder in the cache, under its git tree id, and name what stays out."""
    project = recipe.folder_in(folder) if recipe else folder
    if not any((project / name).is_file() for name in ("setup.py", "pyproject.toml")):
        raise UsageError(f"{project} holds no setup.py or pyproject.toml.", "Name the project's root folder.")
    if recipe and recipe.submodules:
        _require_committed_submodules(folder)
    repository = cache.whole(str(folder))
    return repository.use(lambda: _store(folder, repository, recipe))


def _store(folder: Path, repository: Repository, recipe: Recipe | None) -> Source:
    commit, branch = head_of(folder)
    if commit:
        repository.fetch(commit, "its checked-out commit")
    write_atomic(repository.path / "info" / "attributes", NO_FILTERS)
    reader = _Reader(repository.path, recipe)
    tree = reader.tree_of(folder, commit)
    dirty = commit is None or tree != git(repository.path, "rev-parse", f"{commit}^{{tree}}")
    if dirty:
        parents = ["-p", commit] if commit else []
        edits = git(repository.path, "commit-tree", tree, *parents, "-m", "Uncommitted edits")
        git(repository.path, "update-ref", kept_ref(tree), edits)
    _mention(f"{folder}: built with these files, although git ignores them", *reader.files.taken)
    _mention(f"{folder}: left out, as ignored, empty or built. `git add --force` takes one in", *reader.files.left_out)
    return Source(repo=str(folder), commit=commit, branch=branch, chosen_by="folder", dirty=dirty, tree=tree)


@functools.cache  # a watch takes a snapshot at each save
def _mention(what: str, *names: str) -> None:
    if names:
        logger.info("%s: %s", what, first_of(names, _NAMES_SHOWN))


@dataclass(frozen=True)
class _GitIndex:
    """A git index of our own, on a folder that may have one of its own."""

    repository: Path
    folder: Path
    file: Path

    def git(self, *arguments: str | Path) -> str:
        env = {"GIT_DIR": self.repository, "GIT_WORK_TREE": self.folder, "GIT_INDEX_FILE": self.file}
        return git(self.folder, *arguments, env={name: str(path) for name, path in env.items()})

    def for_each(self, names: Sequence[str], *command: str) -> None:
        """Run a git command on these files, which may be more than a command line holds."""
        if names:
            listing = self.file.with_name("names")
            listing.write_bytes(b"\0".join(map(os.fsencode, names)))
            self.git("--literal-pathspecs", *command, f"--pathspec-from-file={listing}", "--pathspec-file-nul")

    def take(self, names: Sequence[str]) -> None:
        """Add these files even if they are ignored. `git add` would pass over the files of an inner repository."""
        for start in range(0, len(names), 500):
            self.git("update-index", "--add", "--", *names[start : start + 500])

    def untracked(self, *options: str) -> list[str]:
        return self.git("ls-files", "--others", "--exclude-standard", "-z", *options).split("\0")[:-1]

    def of_mode(self, mode: str) -> list[str]:
        entries = self.git("ls-files", "--stage", "-z").split("\0")
        return [entry.partition("\t")[2] for entry in entries if entry.startswith(mode)]


@dataclass
class _Reader:
    """Reads a folder into a repository, and with it the repositories inside it and what its links lead out to."""

    repository: Path
    recipe: Recipe | None
    files: IgnoredFiles = field(default_factory=IgnoredFiles)

    def tree_of(self, folder: Path, commit: str | None = None, prefix: str = "", around: Sequence[Path] = ()) -> str:
        """`prefix` is its path in the snapshot, and `around` are the folders through which it was reached."""
        with tempfile.TemporaryDirectory() as scratch:
            index = _GitIndex(self.repository, folder, Path(scratch, "index"))
            excluded = "\n".join([*_EXCLUDED, ""]).encode()
            write_atomic(self.repository / "info" / "exclude", excluded + _own_excludes(folder))
            index.git("read-tree", commit or "--empty")
            as_committed = _as_committed(index) if commit else []
            inner = self._inner_repositories(index, prefix)
            index.git("add", "--all", "--", ".", *(f":(exclude,literal){name}" for name in inner))
            self._add_ignored(index, prefix, inner)
            index.for_each(as_committed, "reset", "--quiet", str(commit))
            index.git("rm", "-rfq", "--cached", "--ignore-unmatch", "--", *_SETUPTOOLS_OUTPUT)  # if committed
            outward = [name for name in index.of_mode(_LINK) if _leads_out(folder, name)]
            for name in (*inner, *outward):
                self._add_content(index, name, prefix, (*around, folder))
            empty = [name for name in index.untracked("--directory") if _is_empty_folder(folder / name)]
            self.files.left_out += [prefix + name for name in empty]
            return index.git("write-tree")

    def _inner_repositories(self, index: _GitIndex, prefix: str) -> list[str]:
        """git would keep only the commit id of each. That is enough for the submodules that a build fetches."""
        found = [name.rstrip("/") for name in index.untracked() if name.endswith("/")]
        for name in index.of_mode(_SUBMODULE):
            if self.recipe and self.recipe.submodules and _is_declared(index.folder, name):
                continue
            if any((index.folder / name).glob("*")):
                found.append(name)
            else:
                self.files.left_out.append(prefix + name)
        return found

    def _add_ignored(self, index: _GitIndex, prefix: str, inner: Sequence[str]) -> None:
        index.take(_staged_only(index))
        entries = [name for name in index.untracked("--ignored", "--directory") if name.rstrip("/") not in inner]
        # A CMake build of torch leaves thousands of generated sources in its package.
        may_take = not (self.recipe and self.recipe.builder == "cmake")
        ignored = sort_ignored(index.folder, entries, may_take=may_take)
        index.take(ignored.taken)
        self.files.taken += [prefix + name for name in ignored.taken]
        self.files.left_out += [prefix + name for name in ignored.left_out]

    def _add_content(self, index: _GitIndex, name: str, prefix: str, around: Sequence[Path]) -> None:
        path = index.folder / name
        target = path.resolve()
        if path.is_symlink():
            _check_link(path, target, around)
        index.git("update-index", "--force-remove", "--", name)
        if target.is_dir():
            index.git("read-tree", f"--prefix={name}/", self.tree_of(target, None, f"{prefix}{name}/", around))
        else:
            mode = "100755" if target.stat().st_mode & 0o100 else "100644"
            blob = index.git("hash-object", "-w", "--no-filters", "--", target)
            index.git("update-index", "--add", "--cacheinfo", mode, blob, name)


def _is_empty_folder(path: Path) -> bool:
    """git cannot store an empty folder."""
    return path.is_dir() and not any(path.iterdir())


def _is_declared(folder: Path, submodule: str) -> bool:
    return os.fsencode(submodule) in (read_file(folder / ".gitmodules") or b"")


def _own_excludes(folder: Path) -> bytes:
    if not is_checkout(folder):
        return b""
    path = folder / try_git(folder, "rev-parse", "--git-path", "info/exclude").stdout.strip()
    return path.read_bytes() if path.is_file() else b""


def _staged_only(index: _GitIndex) -> list[str]:
    """Ignored files that the folder's own repository tracks, as after `git add --force`."""
    if not is_checkout(index.folder):
        return []
    tracked = set(try_git(index.folder, "--no-optional-locks", "ls-files", "-z").stdout.split("\0"))
    ours = set(index.git("ls-files", "-z").split("\0"))
    links = index.of_mode(_LINK) if tracked - ours else []
    missing = (name for name in sorted(tracked - ours) if not any(map(Path(name).is_relative_to, links)))
    return [name for name in missing if (index.folder / name).is_file()]


def _as_committed(index: _GitIndex) -> list[str]:
    """The paths at which the disk differs from the commit although nobody made an edit."""
    folder = index.folder
    # ROCm/apex's setup.py turns the link `apex/csrc` into a copy of `csrc`, which later edits never reach.
    copies = [name for name in index.of_mode(_LINK) if (folder / name).is_dir() and not (folder / name).is_symlink()]
    _mention(f"{folder}: a build has left folders in place of these links, and the links are used", *copies)
    entries = git(folder, "--no-optional-locks", "ls-files", "-t", "-z").split("\0")
    sparse = [entry[2:] for entry in entries if entry.startswith("S ") and not os.path.lexists(folder / entry[2:])]
    return [*copies, *sparse]


def _leads_out(folder: Path, name: str) -> bool:
    """Such a link would lead nowhere, or back to the user's own files, from a build's copy of the folder."""
    link = folder / name
    if not (link.is_symlink() and link.exists() and (link.is_file() or link.is_dir())):
        return False
    spelled = os.path.normpath(Path(name).parent / link.readlink())
    return spelled.partition("/")[0] in ("", "..")


def _check_link(link: Path, target: Path, around: Sequence[Path]) -> None:
    hint = "Remove the link, or have git ignore it."
    if any(folder.is_relative_to(target) for folder in around):
        raise UsageError(f"The link {link} leads to {target}, which holds the link itself.", hint)
    files = (Path(folder, name) for folder, _, names in os.walk(target) for name in names)
    size = 0
    for count, file in enumerate(files if target.is_dir() else [target], 1):
        size += file.lstat().st_size
        if count > MAX_LINKED_FILES or size > MAX_LINKED_BYTES:
            limit = f"{MAX_LINKED_FILES:,} files and {MAX_LINKED_BYTES >> 30} GiB"
            raise UsageError(f"The link {link} leads to {target}, which is over the limit of {limit}.", hint)


def _require_committed_submodules(folder: Path) -> None:
    """A snapshot records only each submodule's commit, so an edit inside one would be left out unnoticed."""
    if not is_checkout(folder):
        return
    status = git(folder, "--no-optional-locks", "status", "--porcelain=2", "--ignore-submodules=none")
    for line in status.splitlines():
        if line.startswith("1 "):  # a changed path
            _, _, state, *_, name = line.split(" ", 8)
            has_edits = state.startswith("S") and state[2:] != ".."  # a submodule with changed or untracked files
            if has_edits and _is_declared(folder, name):
                raise UsageError(f"The submodule {folder / name} has uncommitted changes.", "Commit them there.")
