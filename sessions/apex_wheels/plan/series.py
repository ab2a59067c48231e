"""Which patches a project gets on a branch, read from `patches/`."""

import base64
import codecs
import difflib
import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import Field, ValidationError

from apex_wheels.plan.editor_files import EDITOR_FILES
from apex_wheels.plan.hunks import read_hunks
from apex_wheels.records.cell import branch_label
from apex_wheels.records.lock import Patch, Source
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.tree_state import TreeState
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.model import Model, list_mistakes, read_toml
from apex_wheels.system.workspace import PACKAGE

MAX_PATCH_BYTES = 8 * 2**20
SERIES_FILE = "series.toml"
_NO_PATCHES = (*EDITOR_FILES, ".*", "*.orig", "*.rej", "*.bak", "*.md", "*.rst", "*:Zone.Identifier")
_START_OF_DIFF = re.compile(rb"^(diff --git |--- .*\n\+\+\+ .*\n@@ )", re.MULTILINE)
# The old and new names of a file that is added by a patch which git did not write.
_ADDED_BY_PLAIN_DIFF = re.compile(
    rb"^(?!index |new file mode ).*\n--- (.*)\n\+\+\+ ([^\t\n]*).*\n@@ -0,0 ", re.MULTILINE
)


class SeriesSettings(Model):
    only_for: dict[str, str] = Field(default_factory=dict)  # path -> git blob id in the unpatched tree
    limits: dict[str, str] = Field(default_factory=dict)
    optional: bool = False  # it is no mistake that no recipe of the settings takes it


def own_patches(home: Path) -> Path:
    return home / "patches"


def branch_series(project: str, branch: str) -> str:
    return f"{project}-{branch_label(branch)}"


def series_names(project: str, recipe: Recipe, branch: str) -> list[str]:
    return list(dict.fromkeys([*recipe.series, project, branch_series(project, branch)]))


def _packaged_patches() -> Path:
    return PACKAGE / "patches" if (PACKAGE / "patches").is_dir() else PACKAGE.parents[1] / "patches"


def series_folder(home: Path, series: str) -> Path | None:
    """The user's own series takes the place of a packaged one of the same name."""
    return next((root / series for root in (own_patches(home), _packaged_patches()) if (root / series).is_dir()), None)


def patches_for(home: Path, project: str, recipe: Recipe, branch: str, source: Source) -> tuple[Patch, ...]:
    """The patches that the source still lacks. A tree from `invoke patch` has some as commits already."""
    patches = read_patches(home, project, recipe, branch)
    state = TreeState.of(Path(source.repo)) if source.chosen_by == "folder" else None
    if state is None or state.patches is None:
        return patches
    current, held = {patch.sha256 for patch in patches}, {patch.sha256 for patch in state.patches}
    if outdated := [f"{patch.series}/{patch.name}" for patch in state.patches if patch.sha256 not in current]:
        raise StageFailed(
            f"{source.repo} holds patches that have changed since, or are not for {branch}: {', '.join(outdated)}.",
            "Run `invoke patch` to bring it up to date, after `invoke save-patches` if it has commits of yours.",
        )
    begun = {patch.series for patch in state.patches}  # these have changed the files that `only_for` names
    newer = (patch for patch in patches if patch.sha256 not in held)
    return tuple(patch.changed(only_for={}) if patch.series in begun else patch for patch in newer)


def read_patches(home: Path, project: str, recipe: Recipe, branch: str) -> tuple[Patch, ...]:
    patches: list[Patch] = []
    for series in series_names(project, recipe, branch):
        if folder := series_folder(home, series):
            only_for = {name: blob.strip().lower() for name, blob in read_series_file(folder).only_for.items()}
            places = _folders_in(folder) if recipe.submodules else [folder]
            files = [path for place in places for path in patch_files(place)]
            if unread := sorted(set(_all_patches_in(folder)) - set(files)):
                hint = f"Only the *.patch and *.diff files directly in {folder} are. Rename it, or move it."
                raise UsageError(f"{unread[0]} would never be applied.", hint)
            _refuse_hiding(folder, _packaged_patches() / series)
            for path in files:
                name = path.relative_to(folder).as_posix()
                content = base64.b64encode(_read_patch(path)).decode()
                patches.append(Patch(series=series, name=name, content=content, only_for=only_for))
        elif series in recipe.series:
            raise UsageError(f"There is no patch series {series!r} in {own_patches(home)} or in apex-wheels.")
    return tuple(patches)


def _refuse_hiding(own: Path, packaged: Path) -> None:
    """A folder that has nothing in common with the packaged one was made to add patches, not to take those away."""
    names = {path.name for path in patch_files(packaged)} if packaged.is_dir() else set()
    if names and names.isdisjoint(path.name for path in patch_files(own)) and not (own / SERIES_FILE).exists():
        raise UsageError(
            f"{own} takes the place of {packaged}, whose patches would then not be applied.",
            f"Copy those into it. If they are not wanted, put an empty {SERIES_FILE} there.",
        )


def refuse_strays(home: Path, in_use: Collection[str]) -> None:
    """Every patch must belong to a series that some project takes, or that says that it waits to be asked for."""
    root = own_patches(home)
    for path in _all_patches_in(root):
        series, *below = path.relative_to(root).parts
        folder = root / series if below else root
        if series in in_use or _is_optional(folder):
            continue
        spelled = "-".join(path.parent.relative_to(root).parts).lower()
        (closest,) = difflib.get_close_matches(spelled or "apex", in_use, n=1, cutoff=0)
        raise UsageError(
            f"{path} would never be applied: no project takes a series of that name.",
            f"Move it to its project's series, such as {root / closest}, or name its folder in a recipe's `series`. "
            f"If it is for other builds or another tool, put `optional = true` in {folder / SERIES_FILE}.",
        )


def mark_as_optional(folder: Path) -> None:
    if folder.is_dir() and not (folder / SERIES_FILE).exists():
        (folder / SERIES_FILE).write_text("optional = true  # its project has no recipe in the settings\n")


def _is_optional(folder: Path) -> bool:
    """A series for one source tree is optional too, unless its name seems meant for a branch."""
    settings = read_series_file(folder)
    return settings.optional or bool(settings.only_for and not re.search(r"\d\.\d|nightly", folder.name))


def _folders_in(root: Path) -> list[Path]:
    """The root and the folders below it, through links too. Hidden ones are left out."""
    found, seen = [], set()
    for folder, names, _ in os.walk(root, followlinks=True):
        is_new = Path(folder).resolve() not in seen
        seen.add(Path(folder).resolve())
        names[:] = sorted(name for name in names if is_new and not name.startswith("."))
        found.append(Path(folder))
    return found


def _all_patches_in(root: Path) -> list[Path]:
    """Patches of any name, such as a browser's `x.patch.txt` or a mail program's `x.eml`, but no backups."""

    def is_patch(path: Path) -> bool:
        if path.is_dir() or any(fnmatchcase(path.name, pattern) for pattern in _NO_PATCHES):
            return False
        if re.search(r"\.(patch|diff)(\.|$)", path.name, re.IGNORECASE):
            return True
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(_START_OF_DIFF.search(file.read(2**16)))

    return [path for folder in _folders_in(root) for path in sorted(folder.iterdir()) if is_patch(path)]


def patch_files(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if path.suffix.lower() in (".patch", ".diff") and path.is_file())
    return sorted((path for path in found if not path.name.startswith(".")), key=lambda path: patch_order(path.name))


def patch_order(name: str) -> tuple[float, str]:
    """By leading number, so that 10-x follows 9-x."""
    number = re.match(r"\d+", name)
    return (int(number[0]) if number else float("inf"), name)


def _read_patch(path: Path) -> bytes:
    """Undo what an editor did to the file, and refuse a patch that git would apply wrongly."""
    if path.stat().st_size > MAX_PATCH_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_PATCH_BYTES:,} bytes.", "Split the patch.")
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    # Git never ends a hunk header with CR, not even for a CRLF source file, so an editor did.
    if re.search(rb"^@@ .*\r$", data, re.MULTILINE):
        data = data.replace(b"\r\n", b"\n")
    if not re.search(rb"^(diff --git |\+\+\+ )", data, re.MULTILINE):
        raise UsageError(f"{path} holds no diff.", "Write it with `invoke save-patches`, or save it as UTF-8.")
    # Git would cut the first folder off each name, and might then create or change the wrong file.
    if re.search(rb"^diff --git (.+) \1$", data, re.MULTILINE):
        raise UsageError(
            f"{path} names its files without a/ and b/, as git does with diff.noprefix.",
            "Write it again with `--src-prefix=a/ --dst-prefix=b/`, or with `invoke save-patches`.",
        )
    for old, new in _ADDED_BY_PLAIN_DIFF.findall(b"\n" + data):
        folder, slash, _ = new.partition(b"/")
        if slash and folder != b"b" and old.startswith((b"/dev/null", folder + slash)):
            name = new.decode(errors="replace")
            raise UsageError(
                f"{path} adds {name}, and git would drop the first folder of that name.",
                f"In its `+++` line, put b/ before the path from the tree's root, as in b/{name}.",
            )
    data = data.lstrip(b"\r\n").removesuffix(b"\n") + b"\n"
    if overfull := [hunk for hunk in read_hunks(data) if hunk.has_more_lines]:
        raise UsageError(
            f"In {path}, {overfull[0].title} has more lines than its @@ line counts, and git would drop them.",
            "Correct the counts, or write the patch with `invoke save-patches`.",
        )
    return data


def read_series_file(folder: Path) -> SeriesSettings:
    path = folder / SERIES_FILE
    try:
        return SeriesSettings.model_validate(read_toml(path) if path.exists() else {})
    except ValidationError as error:
        raise UsageError(f"{path} is not valid:\n{list_mistakes(error)}", "patches/README.md describes it.") from None
