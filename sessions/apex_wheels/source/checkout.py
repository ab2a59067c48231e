"""A fresh git tree at the locked commit."""

import logging
from datetime import UTC, datetime
from pathlib import Path

from packaging.version import Version

from apex_wheels.plan.project_source import ProjectSource
from apex_wheels.plan.sdist import import_sdist
from apex_wheels.plan.version import History
from apex_wheels.records.settings import NIGHTLY
from apex_wheels.source.placement import COMMIT_SETTING, HISTORY_SETTING
from apex_wheels.source.submodules import lay_in_submodules
from apex_wheels.source.tree_version import stated_version
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import NO_FILTERS, git
from apex_wheels.system.versions import major_minor
from apex_wheels.system.workspace import write_atomic
from apex_wheels.toolchains import Toolchain

logger = logging.getLogger(__name__)
BRANCH = "apex-wheels"
UPSTREAM = "refs/upstream"
_NO_HISTORY = History(None, 0, datetime(2000, 1, 1, tzinfo=UTC))


def check_out(locked: ProjectSource, tree: Path, log: Path | None = None, *, with_history: bool = False) -> History:
    repository, source = locked.repository, locked.source
    git(None, "init", "--quiet", "--template=", tree, log=log)
    git(tree, "config", "core.symlinks", "true")  # with the user's `false`, apex/csrc would be a text file
    write_atomic(tree / ".git" / "info" / "attributes", NO_FILTERS)
    if source.commit:
        git(tree, "config", HISTORY_SETTING, repository.path)
        git(tree, "config", COMMIT_SETTING, source.commit)
    tag = source.tag
    with_history = bool(tag) or (with_history and not locked.recipe.shallow)
    history = repository.use(lambda: _fetch_into(tree, locked, log, with_history))
    git(tree, "checkout", "--quiet", "-B", BRANCH, "FETCH_HEAD", log=log)
    git(tree, "update-ref", UPSTREAM, "HEAD")
    if tag:
        tagged = str(source.tag_commit)
        git(tree, "-c", "tag.gpgSign=false", "tag", "--annotate", "--message", tag, "--", tag, tagged)
    if locked.recipe.submodules:
        lay_in_submodules(source, locked.cache, tree, log)
    return history


def _fetch_into(tree: Path, locked: ProjectSource, log: Path | None, with_history: bool) -> History:
    repository, source = locked.repository, locked.source
    if source.sha256:
        import_sdist(repository, source.sha256)
    elif source.commit:
        repository.fetch(source.commit, f"{locked.project} commit {source.commit}", log)
    if source.dirty and not repository.holds(str(source.tree)):
        raise StageFailed(
            f"This lock was made from uncommitted edits in {source.repo}, and this machine's cache does not hold them.",
            "Build that folder again with --source-dir.",
        )
    repository.copy_into(tree, str(source.tree if source.dirty else source.commit), log, with_history=with_history)
    if not source.commit:
        return _NO_HISTORY
    committed = int(git(repository.path, "show", "--no-patch", "--format=%ct", source.commit))
    commits = 0 if locked.recipe.shallow else int(git(repository.path, "rev-list", "--count", source.commit))
    return History(source.commit, commits, datetime.fromtimestamp(committed, UTC))


def base_version(locked: ProjectSource, tree: Path, branch: str, toolchain: Toolchain) -> Version:
    """The tree's own version, once it is known to suit the torch branch."""
    recipe, source = locked.recipe, locked.source
    version, file = stated_version(locked.project.name, recipe, recipe.folder_in(tree), source)
    if recipe.pairs_with_torch and branch != NIGHTLY and toolchain.has_own_torch:
        paired = recipe.pairs_with_torch.replace("{minor}", str(major_minor(branch)[1]))
        if version.release[:2] != major_minor(paired):
            mismatch = f"{branch} pairs with {locked.project} {paired}, but {file} says {version}."
            # Upstream may move a pin before it raises the version. A later version is another release's commit.
            if source.chosen_by == "pin" and version.release[:2] > major_minor(paired):
                raise StageFailed(mismatch, "The pin is wrong. Choose a commit yourself with --repo-hashtag.")
            logger.warning("%s The commit is built anyway, as version %s.", mismatch, version)
    return version
