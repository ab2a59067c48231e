"""Whether a patch is at the place that it was written for.

git takes any place where a hunk's lines stand. Code often has lookalikes, such as a forward and a backward function.
After upstream has edited one of them, git would patch the other, or find the patch already merged in it.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from apex_wheels.plan.hunks import Hunk, Lines, lines_of, places_like, places_of, read_hunks
from apex_wheels.records.lock import Patch
from apex_wheels.system.git import try_git

HISTORY_SETTING = "apex-wheels.history"  # in a tree's git config: a repository that has its commit with all before it
COMMIT_SETTING = "apex-wheels.commit"
_VERSIONS_SEARCHED = 200


def misplaced_hunks(tree: Path, patch: Patch) -> list[str]:
    """The hunks that may as well be meant for another place, although git can apply the patch."""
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
        alike = sum(other.before == hunk.before and other.old_path == path for other in hunks)
        rivals = places_like(hunk.before, files[path], _spans(places, hunk.before))
        has_nearer_rival = any(abs(rival - expected) < abs(taken - expected) for rival in rivals)
        is_ambiguous = taken not in (hunk.old_start, expected) and (len(places) > alike or has_nearer_rival)
        if is_ambiguous or (alike == 1 and _is_a_lookalike(tree, _in_tree(patch, path), hunk, files[path], taken)):
            doubtful.append(hunk.title)
        shifts[path] = taken - hunk.old_start
    return doubtful


def unproven_hunks(tree: Path, patch: Patch, index: Mapping[str, str]) -> list[str]:
    """The hunks whose result stands in git's `index`, but perhaps only at a lookalike of their place."""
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
        return not _is_a_lookalike(tree, path, hunk, lines, hunk.new_start)
    # It has moved. Only history tells that from a lookalike whose counterpart has been rewritten or moved away.
    versions = _earlier_versions(tree, path)
    return bool(versions) and all(len(_all_places(hunk, version)) <= len(places) for version in versions)


def _is_a_lookalike(tree: Path, path: str, hunk: Hunk, lines: Lines, place: int) -> bool:
    """Whether `place` only looks like the hunk's own. A line number proves nothing, since code moves."""
    has_lookalikes = len(_all_places(hunk, lines)) > 1
    if original := _blob_patched(tree, hunk):
        originals = [original]
    elif has_lookalikes or places_like(hunk.before, lines, _spans([place], hunk.before)):
        if _lies_under_another_heading(hunk, lines, place):
            return True
        originals = _earlier_versions(tree, path)  # it may have been written for any in which it fits as it is
    else:
        return False
    for original in originals:
        fits = hunk.old_start in places_of(hunk.before, original)
        if not (fits and (has_lookalikes or len(_all_places(hunk, original)) > 1)):
            continue
        if _bearing(hunk, original, hunk.old_start, lines) != _bearing(hunk, lines, place, original):
            return True
    return False


def _bearing(hunk: Hunk, lines: Lines, place: int, other_version: Lines) -> tuple[bytes, int]:
    """The nearest line above that each version has just once, and how many of the hunk's places lie in between."""
    here, there = Counter(lines), Counter(other_version)
    marks = (at for at in reversed(range(place)) if here[lines[at]] == there[lines[at]] == 1)
    mark = next((at for at in marks if re.search(rb"\w", lines[at])), -1)
    return lines[mark] if mark >= 0 else b"", sum(mark < other < place for other in _all_places(hunk, lines))


def _lies_under_another_heading(hunk: Hunk, lines: Lines, place: int) -> bool:
    headed = [at for at, line in enumerate(lines) if hunk.heading and line.lstrip().startswith(hunk.heading)]

    def reaches_the_place(at: int) -> bool:
        next_heading = re.escape(lines[at].partition(hunk.heading)[0]) + rb"[A-Za-z_]"
        return at <= place and not any(re.match(next_heading, line) for line in lines[at + 1 : place])

    return bool(headed) and not any(map(reaches_the_place, headed))


def _blob_patched(tree: Path, hunk: Hunk) -> Lines:
    """The file that the patch was written for. Empty if that is not known."""
    if not hunk.old_blob:
        return []
    history = try_git(tree, "config", HISTORY_SETTING).stdout.strip()
    for repository in (tree, Path(history or tree)):
        lines = _lines(repository, str(hunk.old_blob))
        if any(lines):
            return lines
    return []


def _all_places(hunk: Hunk, lines: Lines) -> list[int]:
    """Where the hunk's lines stand, changed or not. At a file's edge both may match one place, which counts once."""
    patched = _spans(places_of(hunk.after, lines), hunk.after)
    unpatched = _spans(places_of(hunk.before, lines), hunk.before)
    apart = (span for span in unpatched if all(set(span).isdisjoint(other) for other in patched))
    return [span.start for span in (*patched, *apart)]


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
