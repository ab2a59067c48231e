"""Applying patch series, all or nothing."""

import email
import email.policy
import email.utils
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.records.lock import Patch
from apex_wheels.records.tree_state import AppliedPatch
from apex_wheels.source.placement import misplaced_hunks, unproven_hunks
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import git, try_git


@dataclass(frozen=True)
class Heading:
    subject: str
    body: str
    author: dict[str, str]  # as git's environment variables


def heading_of(patch: Patch) -> Heading:
    """The commit message of a `git format-patch` file. A plain diff is named after its file."""
    head = re.split(rb"^(?:---$|--- |diff )", patch.data, maxsplit=1, flags=re.MULTILINE)[0]
    text = re.sub(r"\r(?!\n)", " ", head.decode(errors="replace"))  # to the mail parser, a lone CR ends a header
    mail = email.message_from_string(text, policy=email.policy.default)
    subject = re.sub(r"^\[PATCH[^]]*\]\s*", "", str(mail["subject"] or "")) or Path(patch.name).stem
    name, address = email.utils.parseaddr(str(mail["from"] or ""))
    author = {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": address} if name and address else {}
    body = next((part.get_payload() for part in mail.walk() if not part.is_multipart()), "")  # `--attach` makes parts
    return Heading(subject, str(body).strip(), author)


def apply_patches(tree: Path, patches: Sequence[Patch], log: Path | None = None) -> tuple[AppliedPatch, ...]:
    """One commit for each patch. A conflict leaves the tree as it was."""
    start = git(tree, "rev-parse", "HEAD")
    one_of_each_series = {patch.series: patch for patch in patches}
    for patch in one_of_each_series.values():
        _check_is_for(tree, patch)
    for patch in patches:
        if not (tree / patch.submodule).is_dir():
            raise StageFailed(f"The tree has no submodule {patch.submodule}, for {patch.series}/{patch.name}.")
    commits: list[str | None] = []  # None stands for a patch that upstream has merged
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{number}.patch") for number in range(len(patches))]
        for file, patch in zip(files, patches, strict=True):
            file.write_bytes(patch.data)
        while len(commits) < len(patches):
            at = len(commits)
            patch, file = patches[at], files[at]
            fits = _fits(tree, patch, file, log)
            misplaced = misplaced_hunks(tree, patch) if fits else []
            if fits and not misplaced:
                git(tree, "apply", "--index", *_arguments(patch, file), log=log)
                commits.append(_commit(tree, patch))
                continue
            merged, unproven = _merged_run(tree, patches[at:], files[at:], Path(scratch, "index"))
            if not merged:
                conflict = _conflict(tree, patch, file, misplaced, unproven, log)
                git(tree, "reset", "--quiet", "--hard", start)
                git(tree, "clean", "-fdxq")
                raise conflict
            commits += [None] * merged
    return tuple(
        AppliedPatch(series=patch.series, name=patch.name, sha256=patch.sha256, commit=commit)
        for patch, commit in zip(patches, commits, strict=True)
    )


def _arguments(patch: Patch, file: Path) -> tuple[str, Path]:
    """The arguments for `git apply`. A submodule's patch names its files from that submodule's root."""
    return f"--directory={patch.submodule}", file


def _fits(tree: Path, patch: Patch, file: Path, log: Path | None) -> bool:
    """Whether git can apply the patch. If it cannot at first, `file` gets the line ends of the tree."""
    check = ("apply", "--index", "--check", *_arguments(patch, file))
    if try_git(tree, *check, log=log).ok:
        return True
    file.write_bytes(_with_the_trees_line_ends(tree, patch))
    return try_git(tree, *check, log=log).ok


def _check_is_for(tree: Path, patch: Patch) -> None:
    for name, blob in patch.only_for.items():
        if try_git(tree, "rev-parse", "--quiet", "--verify", f"HEAD:{name}").stdout.strip() != blob:
            raise StageFailed(
                f"The series {patch.series} is for another source tree: {name} is not the file that it names.",
                "Take it out of `series` in apex-wheels.toml.",
            )


def _with_the_trees_line_ends(tree: Path, patch: Patch) -> bytes:
    """An editor gives all lines of a patch one ending, and so loses the CRs that belong to a CRLF file's lines."""
    listed = git(tree, "-C", patch.submodule or ".", "ls-files", "--eol", "-z").split("\0")
    crlf_files = {os.fsencode(entry.partition("\t")[2]) for entry in listed if entry.startswith("i/crlf")}
    parts = re.split(rb"^(--- .*\n\+\+\+ .*\n)", patch.data, flags=re.MULTILINE)  # text, heading, hunks, heading...
    for index in range(1, len(parts), 2):
        if crlf_files.intersection(re.findall(rb"^[^/\n]*/([^\t\n]*)", parts[index], re.MULTILINE)):
            parts[index + 1] = re.sub(rb"(?m)^([ +-].*)(?<!\r)\n(?!\\)", rb"\1\r\n", parts[index + 1])
    return b"".join(parts)


def _commit(tree: Path, patch: Patch) -> str:
    heading = heading_of(patch)
    message = tree / ".git" / "PATCH_MESSAGE"  # an argument is limited in length, and by the locale
    message.write_text(f"{heading.subject}\n\n{heading.body}".replace("\0", ""), encoding="utf-8")
    author = {name: os.fsdecode(value.encode()) for name, value in heading.author.items()}
    git(tree, "commit", "--quiet", "--allow-empty", "--cleanup=whitespace", "--file", message, env=author)
    return git(tree, "rev-parse", "HEAD")


def _merged_run(tree: Path, patches: Sequence[Patch], files: Sequence[Path], index: Path) -> tuple[int, list[str]]:
    """How many of these patches, from the first, upstream is certain to have. One may build on the lines of another.

    If there are none because some hunks only seem to be merged, this also returns those hunks.
    """
    env = {"GIT_INDEX_FILE": str(index)}
    for count in range(1, len(files) + 1):
        git(tree, "read-tree", "HEAD", env=env)
        unproven = []
        for patch, file in reversed(list(zip(patches[:count], files, strict=False))):
            undo = ("apply", "--cached", "--reverse", *_arguments(patch, file))
            if not try_git(tree, *undo, "--check", env=env).ok:
                break
            unproven += unproven_hunks(tree, patch, env)
            git(tree, *undo, env=env)
        else:
            return (0, unproven) if unproven else (count, [])
    return 0, []


def _conflict(
    tree: Path, patch: Patch, file: Path, misplaced: list[str], unproven: list[str], log: Path | None
) -> StageFailed:
    places = [f"{hunk}: its lines have moved or changed, and it fits a similar place" for hunk in misplaced]
    places += [f"{hunk}: its result stands in the file, but perhaps at a similar place only" for hunk in unproven]
    hint = "No patch was applied. patches/README.md says how to refresh one."
    return StageFailed(
        f"The patch {patch.series}/{patch.name} conflicts:"
        + "".join(f"\n  {place}" for place in places or _rejected(tree, patch, file, log)),
        f"{hint} If you find that upstream has the change, delete the patch." if unproven else hint,
    )


def _rejected(tree: Path, patch: Patch, file: Path, log: Path | None) -> list[str]:
    said = try_git(tree, "apply", "--reject", *_arguments(patch, file), log=log).stderr
    places, current = [], ""
    for line in said.splitlines():
        if match := re.match(r"Applying patch (.*) with \d+ reject", line):
            current = match[1]
        elif match := re.match(r"Rejected hunk #(\d+)", line):
            places.append(f"{current}, hunk {match[1]}")
        elif line.startswith("error: ") and not line.startswith(("error: while searching", "error: patch failed")):
            places.append(line.removeprefix("error: "))
    return places


def describe_patches(applied: Sequence[AppliedPatch]) -> str:
    merged = [f"{patch.series}/{patch.name}" for patch in applied if patch.commit is None]
    summary = f"{len(applied) - len(merged)} patches applied"
    return f"{summary}; already merged upstream: {', '.join(merged)}" if merged else summary
