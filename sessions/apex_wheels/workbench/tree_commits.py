"""The commits of a prepared tree, each matched with the patch that it came from. Nothing here changes a file."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.plan.hunks import read_hunks
from apex_wheels.records.lock import Patch
from apex_wheels.records.tree_state import AppliedPatch, TreeState
from apex_wheels.source.checkout import BRANCH
from apex_wheels.source.hipify import HIPIFY_SUBJECT, is_as_generated
from apex_wheels.source.patch import heading_of
from apex_wheels.source.prepared import uncommitted_in
from apex_wheels.source.submodules import submodule_paths
from apex_wheels.system.errors import Refused, UsageError
from apex_wheels.system.git import git, try_git

_UNFINISHED = ("rebase-apply", "sequencer", "CHERRY_PICK_HEAD")
_FORMAT = (
    *("--zero-commit", "--no-signature", "--no-stat", "--no-numbered", "--no-cover-letter", "--no-thread", "--no-base"),
    *("--no-signoff", "--no-notes", "--binary", "--unified=3", "--src-prefix=a/", "--dst-prefix=b/", "--suffix=.patch"),
    *("--subject-prefix=PATCH", "--no-attach", "--no-from"),
)


@dataclass(frozen=True)
class TreeCommit:
    id: str
    series: str
    submodule: str
    applied: AppliedPatch | None  # the record of the patch that made this commit
    file: Patch | None  # that patch as it is on the disk now
    is_changed: bool  # The commit is new, or was edited after its patch was applied.


def state_to_save(tree: Path) -> TreeState:
    state = TreeState.of(tree)
    if state is None:
        raise UsageError(f"There is no prepared tree at {tree}.", "Run `invoke patch` first.")
    # The patches that are still to come would look dropped, and be deleted.
    is_unfinished = any((tree / ".git" / name).exists() for name in _UNFINISHED)
    if is_unfinished or not git(tree, "branch", "--show-current"):
        raise Refused(
            f"{tree} is on no branch, or in the middle of `git rebase`, `git am` or `git cherry-pick`.",
            f"Finish that, or run `git switch {BRANCH}` there.",
        )
    if uncommitted_in(tree):
        raise Refused(f"{tree} has uncommitted changes.", "Commit them there first: each commit becomes a patch.")
    return state


def match_commits(tree: Path, state: TreeState, files: Sequence[Patch], new_series: str) -> list[TreeCommit]:
    """A commit belongs to the patch with its subject. One that has no patch joins `new_series`.

    Either the commit or the file may have changed since the tree was patched. If both have, this refuses.
    """
    unmatched = {patch: _subject(tree, patch.commit) for patch in state.patches or () if patch.commit}
    files_by_name = {(file.series, file.name): file for file in files}
    applied_names = {(patch.series, patch.name) for patch in unmatched}
    unapplied_files = [file for name, file in files_by_name.items() if name not in applied_names]
    submodules = submodule_paths(tree, state.upstream)
    commits = []
    for commit, subject in _own_commits(tree, state.upstream):
        candidates = [patch for patch in unmatched if unmatched[patch] == subject]
        applied, is_changed = _best_match(tree, commit, candidates)
        if applied:
            del unmatched[applied]
            file = files_by_name.get((applied.series, applied.name))
            if file and is_changed and file.sha256 != applied.sha256:
                raise _both_changed(subject, file)
        else:
            file = _take_by_subject(unapplied_files, subject)
            # An unpatched tree is exempt: after a conflict, the user applies the patches to it by hand.
            if file and state.patches is not None and not _has_same_hunks(tree, commit, file):
                raise _both_changed(subject, file)
        if applied and not is_changed:
            submodule = applied.name.rpartition("/")[0]
        else:
            submodule = _submodule_of(tree, commit, submodules)
        patch = file or applied
        commits.append(TreeCommit(commit, patch.series if patch else new_series, submodule, applied, file, is_changed))
    return commits


def _best_match(tree: Path, commit: str, candidates: Sequence[AppliedPatch]) -> tuple[AppliedPatch | None, bool]:
    """Return the patch that the commit came from, and whether the commit differs from it."""
    for patch in candidates:
        if _content(tree, str(patch.commit)) == _content(tree, commit):
            return patch, False
    return (candidates[0] if candidates else None), True


def _take_by_subject(files: list[Patch], subject: str) -> Patch | None:
    for file in files:
        if heading_of(file).subject == subject:
            files.remove(file)
            return file
    return None


def _both_changed(subject: str, file: Patch) -> Refused:
    return Refused(
        f"The commit {subject!r} and the patch {file.series}/{file.name} have each changed since the tree was "
        "patched, so saving would lose one of the changes.",
        "Bring the file's change into the commit, move the file away, and save again.",
    )


def _subject(tree: Path, commit: str) -> str:
    """The subject is empty if git no longer has the commit."""
    return try_git(tree, "show", "--no-patch", "--format=%s", commit).stdout.removesuffix("\n")


def _content(tree: Path, commit: str) -> str:
    """Return the author, the message and the diff, without the line numbers and file ids that other commits move."""
    shown = git(tree, "diff-tree", "--patch", "--binary", "--format=%an %ae%n%B", commit)
    return re.sub(r"(?m)^(index |@@ ).*", "", shown)


def _has_same_hunks(tree: Path, commit: str, file: Patch) -> bool:
    def hunks(patch: bytes) -> list[object]:
        return [(hunk.new_path, hunk.before, hunk.after) for hunk in read_hunks(patch)]

    _, formatted = format_patch(tree, commit, file.submodule)
    return hunks(formatted) == hunks(file.data)


def _own_commits(tree: Path, upstream: str) -> list[tuple[str, str]]:
    """Return the id and subject of each commit on top of upstream, oldest first. hipify's commit is left out."""
    span = f"{upstream}..HEAD"
    is_on_upstream = try_git(tree, "merge-base", "--is-ancestor", upstream, "HEAD").ok
    if not is_on_upstream or git(tree, "rev-list", "--merges", span):
        raise UsageError(f"{tree} is not a straight line of commits on {upstream[:12]}.", "Rebase it onto that.")
    entries = git(tree, "log", "--reverse", "-z", "--format=%H %s", span).split("\0")
    commits = []
    generated: set[str] = set()
    for entry in filter(None, entries):
        commit, _, subject = entry.partition(" ")
        touched = _touched_files(tree, commit)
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


def _touched_files(tree: Path, commit: str) -> set[str]:
    names = git(tree, "diff-tree", "--no-commit-id", "--name-only", "-r", "-z", commit).split("\0")
    return set(filter(None, names))


def _submodule_of(tree: Path, commit: str, submodules: Sequence[str]) -> str:
    """Return the innermost submodule that a commit changes, or "" for the main tree."""
    owners = set()
    for name in _touched_files(tree, commit):
        enclosing = [path for path in submodules if name.startswith(f"{path}/")]
        owners.add(max(enclosing, key=len, default=""))
    if len(owners) > 1:
        where = " and ".join(sorted(owner or "the main tree" for owner in owners))
        raise Refused(f"The commit {commit[:12]} changes {where}.", "Split it: a patch is for one repository.")
    return owners.pop()


def format_patch(tree: Path, commit: str, submodule: str) -> tuple[str, bytes]:
    """Return the patch's file name without its number, and its content."""
    relative = [f"--relative={submodule}/"] if submodule else []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(git(tree, "format-patch", *_FORMAT, *relative, "--output-directory", scratch, "-1", commit))
        return path.name.partition("-")[2], path.read_bytes()
