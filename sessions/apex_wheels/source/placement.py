"""Whether a patch is at the place that it was written for.

git takes any place where a hunk's lines stand. Code often has twins, such as a forward and a backward function, so
after upstream has edited one of them, git would patch the other, or find the patch already merged in it.
"""

import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path

from apex_wheels.plan.hunks import Hunk, Lines, lines_of, places_like, places_of, read_hunks
from apex_wheels.records.lock import Patch
from apex_wheels.system.git import try_git

HISTORY_SETTING = "apex-wheels.history"  # in a tree's git config: a repository that has its commit with all before it
COMMIT_SETTING = "apex-wheels.commit"
_VERSIONS_SEARCHED = 200


def misplaced_hunks(tree: Path, patch: Patch) -> list[str]:
    """Of a patch that applies: the hunks that have moved, and may as well be meant for another place."""
    hunks = [hunk for hunk in read_hunks(patch.data) if hunk.old_path and hunk.before]
    files = {path: _lines(tree, f":{_in_tree(patch, path)}") for path in {str(hunk.old_path) for hunk in hunks}}
    doubtful, shifts = [], dict.fromkeys(files, 0)
    for hunk in hunks:
        path = str(hunk.old_path)
        places = places_of(hunk.before, files[path])
        if not places:  # it builds on an earlier commit of the same file of patches
            continue
        expected = hunk.old_start + shifts[path]  # hunks move together
        taken = min(places, key=lambda place: abs(place - hunk.old_start))
        if taken not in (hunk.old_start, expected):
            alike = sum(other.before == hunk.before and other.old_path == path for other in hunks)
            rivals = places_like(hunk.before, files[path], _spans(places, hunk.before))
            if len(places) > alike or any(abs(rival - expected) < abs(taken - expected) for rival in rivals):
                doubtful.append(hunk.title)
        shifts[path] = taken - hunk.old_start
    return doubtful


def unproven_hunks(tree: Path, patch: Patch, index: Mapping[str, str]) -> list[str]:
    """Of a patch whose result stands in git's `index`: the hunks for which that may be a twin's doing."""
    hunks = (hunk for hunk in read_hunks(patch.data) if hunk.old_path and hunk.new_path)
    return [hunk.title for hunk in hunks if not _is_merged(tree, _in_tree(patch, str(hunk.new_path)), hunk, index)]


def _is_merged(tree: Path, path: str, hunk: Hunk, index: Mapping[str, str]) -> bool:
    if hunk.new_blob and try_git(tree, "rev-parse", f":{path}", env=index).stdout.startswith(hunk.new_blob):
        return True
    lines = _lines(tree, f":{path}", index)
    places = places_of(hunk.after, lines)
    if not places or places_like(hunk.before, lines, _spans(places, hunk.after)):
        return False
    if hunk.new_start in places:
        return True
    # It has moved. Only history tells that from a twin whose counterpart has been rewritten or moved away.
    versions = _earlier_versions(tree, path)
    return bool(versions) and all(_count_places(hunk, version) <= len(places) for version in versions)


def _count_places(hunk: Hunk, lines: Lines) -> int:
    """With or without the change. At a file's edge, the lines of one are a part of the other's."""
    patched = _spans(places_of(hunk.after, lines), hunk.after)
    unpatched = _spans(places_of(hunk.before, lines), hunk.before)
    return len(patched) + sum(all(set(span).isdisjoint(other) for other in patched) for span in unpatched)


def _earlier_versions(tree: Path, path: str) -> list[Lines]:
    repository, commit = (try_git(tree, "config", name).stdout.strip() for name in (HISTORY_SETTING, COMMIT_SETTING))
    if not repository:
        return []
    listed = try_git(Path(repository), "rev-list", f"--max-count={_VERSIONS_SEARCHED}", commit, "--", path)
    commits = listed.stdout.split()
    return [_lines(Path(repository), f"{each}:{path}") for each in commits] if len(commits) > 1 else []


def _spans(places: Sequence[int], lines: Lines) -> list[range]:
    return [range(place, place + len(lines)) for place in places]


def _in_tree(patch: Patch, path: str) -> str:
    return posixpath.join(patch.submodule, path)


def _lines(repository: Path, name: str, env: Mapping[str, str] | None = None) -> Lines:
    return lines_of(try_git(repository, "cat-file", "blob", name, env=env).stdout.encode(errors="surrogateescape"))
