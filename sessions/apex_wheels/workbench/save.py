"""Writing a prepared tree's commits back to `patches/`."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apex_wheels.plan.addresses import find_projects
from apex_wheels.plan.config import Config, known
from apex_wheels.plan.matrix import Selection
from apex_wheels.plan.series import (
    SERIES_FILE,
    branch_series,
    mark_as_optional,
    own_patches,
    patch_files,
    patch_order,
    read_patches,
    series_folder,
    series_names,
)
from apex_wheels.plan.setup import Setup
from apex_wheels.records.cell import branch_label
from apex_wheels.records.lock import Patch
from apex_wheels.records.tree_state import AppliedPatch, TreeState
from apex_wheels.source.checkout import BRANCH
from apex_wheels.system.errors import UsageError
from apex_wheels.system.git import git, try_git
from apex_wheels.system.workspace import Workspace, exclusive, sha256_of, write_atomic
from apex_wheels.workbench.tree_commits import TreeCommit, format_patch, match_commits, state_to_save


@dataclass(frozen=True)
class Saved:
    backups: Path  # the folder with the earlier text of each patch that was replaced or deleted
    written: list[Path] = field(default_factory=list)
    deleted: list[Path] = field(default_factory=list)


def save_project(project: str, torch: Sequence[str], series: str) -> Saved:
    """Save the one prepared tree that these flags select. A refusal writes nothing."""
    setup = Setup.load()
    workspace = setup.workspace
    name, config = _project_and_settings(project, setup)
    branch = _prepared_branch(name, torch, config, workspace)
    recipe = config.projects[name]
    order = series_names(name, recipe, branch)
    new_series = known(series, order, "series") if series else branch_series(name, branch)
    tree = workspace.tree(name, branch_label(branch))
    with exclusive(workspace.root / "locks" / tree.name):
        files = read_patches(workspace.home, name, recipe, branch)
        state = state_to_save(tree)
        commits = match_commits(tree, state, files, new_series)
        _require_order(commits, order)
        saved = _write_patches(tree, workspace.home, state, commits, files)
    if new_series not in setup.config.series_in_use():  # Otherwise any other project's build would call it a stray.
        mark_as_optional(own_patches(workspace.home) / new_series)
    return saved


def _project_and_settings(project: str, setup: Setup) -> tuple[str, Config]:
    """Return the project's name, and settings that have a recipe for it."""
    # A project without a recipe is known by the tree that was prepared of it.
    prepared = {path.name.rpartition("-")[0]: path for path in sorted(setup.workspace.root.glob("src/[!.]*"))}
    named = find_projects(project, setup.config, setup.workspace, others=prepared)
    if len(named.names) > 1:
        raise UsageError("save-patches takes one project at a time.")
    name = named.names[0]
    has_recipe = name in setup.config.projects or name in named.by_address
    recipes = named.recipes if has_recipe else {name: {"distribution": name, "submodules": True}}
    return name, Setup.load({"projects": recipes}).config


def _prepared_branch(name: str, torch: Sequence[str], config: Config, workspace: Workspace) -> str:
    selected = Selection.parse(config, torch=torch).branches or config.torch
    branches = [branch for branch in selected if workspace.tree(name, branch_label(branch)).is_dir()]
    if not branches:
        raise UsageError(f"There is no prepared tree of {name} for that branch.", "Run `invoke patch` first.")
    if len(branches) > 1:
        raise UsageError(f"There are trees for {', '.join(branches)}.", "Name one with --torch.")
    return branches[0]


def _require_order(commits: Sequence[TreeCommit], order: Sequence[str]) -> None:
    positions = [order.index(commit.series) for commit in commits if commit.series in order]
    if positions != sorted(positions):
        raise UsageError(
            f"The commits are not in the order of their series ({', '.join(order)}).",
            "Reorder them with `git rebase -i`, or name another series with --series.",
        )


def _write_patches(
    tree: Path, home: Path, state: TreeState, commits: Sequence[TreeCommit], files: Sequence[Patch]
) -> Saved:
    """Write each commit's patch, delete the patches of dropped commits, and record the tree's new state."""
    saved = Saved(backups=tree / ".git" / "replaced-patches")
    records = []
    previous_names: dict[tuple[str, str], str] = {}
    for commit in commits:
        folder = commit.series, commit.submodule
        record = _save_commit(tree, home, commit, previous_names.get(folder, "0"), saved)
        records.append(record)
        previous_names[folder] = Path(record.name).name

    matched = {commit.applied for commit in commits}
    on_disk = {(file.series, file.name, file.sha256) for file in files}
    for patch in state.patches or ():
        if patch.commit is None:  # Upstream has merged it, so it never had a commit.
            records.append(patch)
        elif patch not in matched and (patch.series, patch.name, patch.sha256) in on_disk:
            path = _own_copy(home, patch.series) / patch.name
            _put_aside(path, saved.backups)
            saved.deleted.append(path)

    head = git(tree, "rev-parse", "HEAD")
    # If the commits are on a branch of the person's own, ours follows, unless it holds other work.
    try_git(tree, "update-ref", f"refs/heads/{BRANCH}", head, state.head)
    TreeState(upstream=state.upstream, head=head, patches=tuple(records)).write(TreeState.path(tree))
    return saved


def _save_commit(tree: Path, home: Path, commit: TreeCommit, previous_name: str, saved: Saved) -> AppliedPatch:
    """`previous_name` is the name of the patch that comes before this one in its folder."""
    file = commit.file
    unchanged = None if commit.is_changed else commit.applied
    keeps_name = _can_keep_name(commit, previous_name)
    if unchanged and (keeps_name or file is None):  # The user's edit or deletion of the file stands.
        return unchanged.changed(commit=commit.id)

    series = _own_copy(home, commit.series)
    folder = series / commit.submodule
    folder.mkdir(parents=True, exist_ok=True)
    slug, content = format_patch(tree, commit.id, commit.submodule)
    digest = hashlib.sha256(content).hexdigest()
    if unchanged and file:  # The commit has only moved, so the file only gets a new number.
        content, digest = (series / file.name).read_bytes(), unchanged.sha256
    path = series / file.name if file and keeps_name else folder / f"{_next_number(folder):04}-{slug}"
    if file:
        _put_aside(series / file.name, saved.backups)
    write_atomic(path, content)
    saved.written.append(path)
    return AppliedPatch(series=commit.series, name=str(path.relative_to(series)), sha256=digest, commit=commit.id)


def _can_keep_name(commit: TreeCommit, previous_name: str) -> bool:
    """Whether the commit's file lies in the right folder, and still sorts after the patch before it."""
    if commit.file is None or commit.file.submodule != commit.submodule:
        return False
    return patch_order(Path(commit.file.name).name) > patch_order(previous_name)


def _put_aside(path: Path, backups: Path) -> None:
    write_atomic(backups / f"{path.name}.{sha256_of(path)[:8]}", path.read_bytes())
    path.unlink()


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
