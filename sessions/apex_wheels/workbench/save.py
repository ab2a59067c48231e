"""Writing a prepared tree's commits back to `patches/`."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.plan.hunks import read_hunks
from apex_wheels.plan.series import SERIES_FILE, own_patches, patch_files, patch_order, series_folder
from apex_wheels.records.lock import Patch
from apex_wheels.records.tree_state import AppliedPatch, TreeState
from apex_wheels.source.checkout import BRANCH
from apex_wheels.source.hipify import HIPIFY_SUBJECT, is_as_generated
from apex_wheels.source.patch import heading_of
from apex_wheels.source.prepared import uncommitted_in
from apex_wheels.source.submodules import submodule_paths
from apex_wheels.system.errors import Refused, UsageError
from apex_wheels.system.git import git, try_git
from apex_wheels.system.workspace import sha256_of, write_atomic

_UNFINISHED = ("rebase-apply", "sequencer", "CHERRY_PICK_HEAD")
_FORMAT = (
    *("--zero-commit", "--no-signature", "--no-stat", "--no-numbered", "--no-cover-letter", "--no-thread", "--no-base"),
    *("--no-signoff", "--no-notes", "--binary", "--unified=3", "--src-prefix=a/", "--dst-prefix=b/", "--suffix=.patch"),
    *("--subject-prefix=PATCH", "--no-attach", "--no-from"),
)


@dataclass(frozen=True)
class Saved:
    written: list[Path]
    deleted: list[Path]
    backups: Path  # has the earlier text of each


@dataclass(frozen=True)
class _Commit:
    """One of the tree's commits, and the patch that it belongs to."""

    id: str
    series: str
    submodule: str
    applied: AppliedPatch | None  # what the tree got it from
    file: Patch | None  # as that is on the disk now
    must_be_written: bool


def save_patches(tree: Path, home: Path, current: Sequence[Patch], order: Sequence[str], new_series: str) -> Saved:
    """A commit goes back to the patch with its subject, and a new one joins `new_series`. A refusal writes nothing."""
    state = _state_to_save(tree)
    commits = _match(tree, state, current, new_series)
    positions = [order.index(commit.series) for commit in commits if commit.series in order]
    if positions != sorted(positions):
        raise UsageError(
            f"The commits are not in the order of their series ({', '.join(order)}).",
            "Reorder them with `git rebase -i`, or name another series with --series.",
        )
    result = Saved([], [], tree / ".git" / "replaced-patches")
    held: list[AppliedPatch] = []
    last_names: dict[tuple[str, str], str] = {}
    for commit in commits:
        place = commit.series, commit.submodule
        held.append(_save(tree, home, commit, last_names.get(place, "0"), result))
        last_names[place] = Path(held[-1].name).name
    unchanged = {(patch.series, patch.name, patch.sha256) for patch in current}
    for patch in state.patches or ():
        if any(commit.applied == patch for commit in commits):
            continue
        if patch.commit is None:
            held.append(patch)
        elif (patch.series, patch.name, patch.sha256) in unchanged:  # its commit was dropped
            result.deleted.append(_own_copy(home, patch.series) / patch.name)
            _put_aside(result.deleted[-1], result.backups)
    head = git(tree, "rev-parse", "HEAD")
    # If the commits are on a branch of the person's own, ours follows, unless it holds other work.
    try_git(tree, "update-ref", f"refs/heads/{BRANCH}", head, state.head)
    TreeState(upstream=state.upstream, head=head, patches=tuple(held)).write(TreeState.path(tree))
    return result


def _state_to_save(tree: Path) -> TreeState:
    state = TreeState.of(tree)
    if state is None:
        raise UsageError(f"There is no prepared tree at {tree}.", "Run `invoke patch` first.")
    # The patches that are still to come would look dropped, and be deleted.
    if not git(tree, "branch", "--show-current") or any((tree / ".git" / name).exists() for name in _UNFINISHED):
        raise Refused(
            f"{tree} is on no branch, or in the middle of `git rebase`, `git am` or `git cherry-pick`.",
            f"Finish that, or run `git switch {BRANCH}` there.",
        )
    if uncommitted_in(tree):
        raise Refused(f"{tree} has uncommitted changes.", "Commit them there first: each commit becomes a patch.")
    return state


def _match(tree: Path, state: TreeState, current: Sequence[Patch], new_series: str) -> list[_Commit]:
    """Either side may have changed since the tree was patched: the commit, or the file. If both have, it is refused."""
    applied = {patch: _subject(tree, patch.commit) for patch in state.patches or () if patch.commit}
    files = {(patch.series, patch.name): patch for patch in current}
    others = [file for key, file in files.items() if key not in {(each.series, each.name) for each in applied}]
    submodules = submodule_paths(tree, state.upstream)
    found = []
    for commit, subject in _own_commits(tree, state):
        alike = [patch for patch in applied if applied[patch] == subject]
        same = [patch for patch in alike if _change(tree, str(patch.commit)) == _change(tree, commit)]
        before = next(iter(same or alike), None)
        if before:
            del applied[before]
            file = files.get((before.series, before.name))
            file_changed = file is not None and file.sha256 != before.sha256
        else:
            file = next((file for file in others if heading_of(file).subject == subject), None)
            others = [each for each in others if each is not file]
            # After a conflict, the person has applied the patches to plain upstream by hand.
            file_changed = file is not None and state.patches is not None and not _says_the_same(tree, commit, file)
        if file and file_changed and not same:
            raise Refused(
                f"The commit {subject!r} and the patch {file.series}/{file.name} have each changed since the tree was "
                "patched, so saving would lose one of the changes.",
                "Bring the file's change into the commit, move the file away, and save again.",
            )
        source = file or before
        submodule = before.name.rpartition("/")[0] if before and same else _submodule_of(tree, commit, submodules)
        found.append(_Commit(commit, source.series if source else new_series, submodule, before, file, not same))
    return found


def _subject(tree: Path, commit: str) -> str:
    """Empty if git no longer has the commit."""
    return try_git(tree, "show", "--no-patch", "--format=%s", commit).stdout.removesuffix("\n")


def _change(tree: Path, commit: str) -> str:
    """All that a commit's patch says, apart from what other commits move: line numbers and the ids of whole files."""
    shown = git(tree, "diff-tree", "--patch", "--binary", "--format=%an %ae%n%B", commit)
    return re.sub(r"(?m)^(index |@@ ).*", "", shown)


def _says_the_same(tree: Path, commit: str, file: Patch) -> bool:
    hunks = [read_hunks(data) for data in (_format(tree, commit, file.submodule)[1], file.data)]
    ours, theirs = ([(hunk.new_path, hunk.before, hunk.after) for hunk in each] for each in hunks)
    return ours == theirs


def _save(tree: Path, home: Path, commit: _Commit, last_name: str, result: Saved) -> AppliedPatch:
    """`last_name` is that of the patch before it in its folder."""
    file, applied = commit.file, commit.applied
    in_order = file and patch_order(Path(file.name).name) > patch_order(last_name)
    in_place = file and in_order and file.submodule == commit.submodule
    if applied and not commit.must_be_written and (in_place or not file):  # what the disk says stands, even a deletion
        return applied.changed(commit=commit.id)
    series = _own_copy(home, commit.series)
    folder = series / commit.submodule
    folder.mkdir(parents=True, exist_ok=True)
    slug, content = _format(tree, commit.id, commit.submodule)
    digest = hashlib.sha256(content).hexdigest()
    if applied and file and not commit.must_be_written:  # only its number changes
        content, digest = (series / file.name).read_bytes(), applied.sha256
    path = series / file.name if file and in_place else folder / f"{_next_number(folder):04}-{slug}"
    if file:
        _put_aside(series / file.name, result.backups)
    write_atomic(path, content)
    result.written.append(path)
    return AppliedPatch(series=commit.series, name=str(path.relative_to(series)), sha256=digest, commit=commit.id)


def _put_aside(path: Path, backups: Path) -> None:
    write_atomic(backups / f"{path.name}.{sha256_of(path)[:8]}", path.read_bytes())
    path.unlink()


def _own_commits(tree: Path, state: TreeState) -> list[tuple[str, str]]:
    """Commits on top of upstream, oldest first, without the generated one."""
    span = f"{state.upstream}..HEAD"
    if not try_git(tree, "merge-base", "--is-ancestor", state.upstream, "HEAD").ok or git(
        tree, "rev-list", "--merges", span
    ):
        raise UsageError(f"{tree} is not a straight line of commits on {state.upstream[:12]}.", "Rebase it onto that.")
    commits, generated = [], set()
    for entry in filter(None, git(tree, "log", "--reverse", "-z", "--format=%H %s", span).split("\0")):
        commit, _, subject = entry.partition(" ")
        touched = set(git(tree, "diff-tree", "--no-commit-id", "--name-only", "-r", commit).splitlines())
        if subject == HIPIFY_SUBJECT:
            if not is_as_generated(tree, commit):
                raise Refused(
                    f"Edits were amended into hipify's commit {commit[:12]}, which is never saved.",
                    "Give them a commit of their own: `git reset --soft HEAD@{1}` undoes the last amend.",
                )
            generated |= touched
        elif touched & generated:
            raise Refused(
                f"The commit {subject!r} changes {min(touched & generated)}, which hipify would overwrite.",
                "Make that change in the original file. If hipify edits that in place, put the commit before hipify's.",
            )
        elif touched:
            commits.append((commit, subject))
    return commits


def _submodule_of(tree: Path, commit: str, submodules: Sequence[str]) -> str:
    """The innermost submodule that a commit changes; empty for the main tree."""
    touched = git(tree, "diff-tree", "--no-commit-id", "--name-only", "-r", "-z", commit).strip("\0").split("\0")
    owners = {
        max((path for path in submodules if name.startswith(f"{path}/")), key=len, default="") for name in touched
    }
    if len(owners) > 1:
        where = " and ".join(sorted(owner or "the main tree" for owner in owners))
        raise Refused(f"The commit {commit[:12]} changes {where}.", "Split it: a patch is for one repository.")
    return owners.pop()


def _format(tree: Path, commit: str, submodule: str) -> tuple[str, bytes]:
    relative = [f"--relative={submodule}/"] if submodule else []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(git(tree, "format-patch", *_FORMAT, *relative, "--output-directory", scratch, "-1", commit))
        return path.name.partition("-")[2], path.read_bytes()


def _own_copy(home: Path, series: str) -> Path:
    """The user's folder for a series. It hides a packaged one, so it starts as a copy of that."""
    folder = own_patches(home) / series
    if not folder.is_dir() and (packaged := series_folder(home, series)):
        shutil.copytree(packaged, folder)
        (folder / SERIES_FILE).touch()  # the mark of a folder that is meant to take its place
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _next_number(folder: Path) -> int:
    numbers = (patch_order(path.name)[0] for path in patch_files(folder))
    return max((number for number in numbers if isinstance(number, int)), default=0) + 1
