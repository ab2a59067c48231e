"""Which commit of each project a torch branch gets."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from apex_wheels.plan.config import Config
from apex_wheels.plan.folder import read_file, snapshot
from apex_wheels.plan.pins import PIN_FILE, Pin, find_pin
from apex_wheels.plan.releases import released_source
from apex_wheels.plan.remote import Remote, is_pattern
from apex_wheels.plan.sdist import is_sdist, sdist_source
from apex_wheels.projects import DEFAULT_PROJECT, TORCH_PROJECT, project_named
from apex_wheels.records.lock import Source
from apex_wheels.records.recipe import DEFAULT_REF, Recipe
from apex_wheels.records.settings import NIGHTLY
from apex_wheels.system.errors import ApexWheelsError, NotReady, StageFailed, UpstreamError, UsageError
from apex_wheels.system.git import git, head_of
from apex_wheels.system.git_cache import GitCache
from apex_wheels.system.memo import Memo
from apex_wheels.toolchains import Toolchain

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceChoice:
    """What the command line says of where `project` comes from."""

    project: str = DEFAULT_PROJECT.name
    ref: str | None = None  # --repo-hashtag
    origin: str | None = None  # --gitrepo-origin, which is also in the configuration by now
    folder: Path | None = None  # --source-dir
    torch_folder: Path | None = None  # --torch-dir
    require_pin: bool = False  # --require-related-commit
    by_address: tuple[str, ...] = ()  # the projects whose origin --project gave
    unfound: Mapping[str, ApexWheelsError] = field(default_factory=dict)  # those whose files could not be read


@dataclass(frozen=True)
class Commits:
    config: Config
    cache: GitCache
    choice: SourceChoice
    memo: Memo
    built_torch: Source | None = None  # where the run builds torch, its pins are those of that very tree

    def of(self, project: str, branch: str, toolchain: Toolchain) -> Source:
        """The source of a project on a torch branch: a folder, an sdist, or a commit of a git repository."""
        if project in self.choice.unfound:
            raise self.choice.unfound[project]
        recipe = self.config.projects[project]
        choice = self.choice if project == self.choice.project else SourceChoice(project)
        vendor_origin = recipe.own_origin_for(toolchain)
        origin = choice.origin or vendor_origin or _origin(recipe, branch)
        pin = self._pin(project, branch) if self._needs_pin(recipe, choice, branch, vendor_origin) else None

        if choice.folder:
            source = self._sdist(str(choice.folder)) if choice.folder.is_file() else self._folder(choice.folder, recipe)
        elif origin and recipe.pin == "folder" and not (choice.origin or choice.ref):
            source = self._folder(Path(recipe.origin), recipe)
        elif not origin or is_sdist(origin) or recipe.sha256:
            source = self._sdist_of_recipe(recipe, choice, origin)
        else:
            source = self._in_git(recipe, choice, origin, branch, pin)

        if project in self.choice.by_address and source.chosen_by != "folder":
            source = source.changed(chosen_by="user")
        if source.commit and not (source.sha256 or recipe.shallow or recipe.pairs_with_torch):
            source = self._remote(source.repo).with_nearest_tag(source)
        if pin and source.commit != pin.commit:
            raise StageFailed(
                f"{branch} pins {project} at {pin.commit}, but {source.commit} was asked for.",
                "Leave out --require-related-commit to build it anyway.",
            )
        return source

    def pytorch(self, branch: str, needed: bool = True) -> Source:
        """The tip of the torch branch. Where it is only for the record, an unreachable origin stops nothing."""
        if self.built_torch:
            return self.built_torch
        if folder := self.choice.torch_folder:
            commit, name = head_of(folder)
            dirty = commit is None or bool(git(folder, "--no-optional-locks", "status", "--porcelain", "--", PIN_FILE))
            return Source(repo=str(folder), commit=commit, branch=name, chosen_by="folder", dirty=dirty)
        recipe = self.config.projects[TORCH_PROJECT.name]
        origin = _origin(recipe, branch)
        ref = recipe.ref if branch == NIGHTLY else branch
        try:
            return self._tip(origin, ref)
        except UpstreamError:
            if needed:
                raise
            logger.warning("%s of %s cannot be reached, so its commit is not recorded", ref, origin)
            return Source(repo=origin, commit=None, branch=ref)

    def read(self, source: Source, name: str) -> bytes | None:
        """One file of a tree, without a checkout. None if there is no such file."""
        if source.chosen_by == "folder":
            return read_file(Path(source.repo, name))
        commit = source.commit
        assert commit is not None
        repository = self.cache.whole(source.repo) if source.sha256 else self.cache.single_files(source.repo)
        wanted = f"commit {commit}" + (f" of {source.branch}" if source.branch else "")
        return self.memo(("file", commit, name), lambda: repository.read(commit, name, wanted))

    def _needs_pin(self, recipe: Recipe, choice: SourceChoice, branch: str, vendor_origin: str | None) -> bool:
        """Whether the project must be at the commit that the torch branch names in `related_commits`."""
        if project_named(choice.project).provides_torch:
            return False
        if recipe.pin != "related-commits":
            return choice.require_pin
        is_replaced = vendor_origin or choice.ref or choice.folder or recipe.version
        return self.choice.require_pin or (branch != NIGHTLY and not is_replaced)

    def _pin(self, project: str, branch: str) -> Pin:
        pytorch = self.pytorch(branch)
        where = pytorch.repo if pytorch.chosen_by == "folder" else f"{pytorch.repo} {branch}"
        return find_pin(self.read(pytorch, PIN_FILE), project, where)

    def _folder(self, folder: Path, recipe: Recipe) -> Source:
        below = Path(recipe.subdirectory or "").parts
        if below and folder.parts[-len(below) :] == below and not folder.joinpath(*below).is_dir():
            folder = folder.parents[len(below) - 1]  # the project's own folder was named, and not the tree's root
        return self.memo(("folder", folder, recipe.subdirectory), lambda: snapshot(folder, self.cache, recipe))

    def _sdist_of_recipe(self, recipe: Recipe, choice: SourceChoice, origin: str) -> Source:
        """The file at `origin`. Without an origin, it is a release on the default index."""
        if choice.ref:
            raise UsageError(
                f"{origin or recipe.distribution} is an sdist, which has no commits.",
                "Leave out --repo-hashtag, or name a repository with --gitrepo-origin.",
            )
        if origin:
            return self._sdist(origin, recipe.sha256)
        release = (recipe.distribution, recipe.version, recipe.sha256)
        return self.memo(("release", *release), lambda: released_source(self.config, self.cache, *release))

    def _sdist(self, address: str, sha256: str | None = None) -> Source:
        return self.memo(("sdist", address, sha256), lambda: sdist_source(address, sha256, self.cache))

    def _in_git(self, recipe: Recipe, choice: SourceChoice, origin: str, branch: str, pin: Pin | None) -> Source:
        """The commit that the user names, or else the pinned one, or else the one that the recipe names."""
        if choice.ref:
            return self._tip(origin, choice.ref, recipe.shallow).changed(chosen_by="user")
        if pin:
            # The pin names an origin too. One that the user has set, such as a mirror, comes first.
            is_packaged = recipe.origin == project_named(choice.project).recipe_table().get("origin")
            repo = choice.origin or (pin.origin if is_packaged else recipe.origin)
            return Source(repo=repo, commit=pin.commit, branch=pin.branch, chosen_by="pin")
        source = self._tip(origin, self._ref_of_recipe(recipe, origin, branch), recipe.shallow)
        return source.changed(chosen_by="user") if choice.origin else source

    def _ref_of_recipe(self, recipe: Recipe, origin: str, branch: str) -> str:
        remote = self._remote(origin)
        if recipe.version:
            return remote.tag_of_version(recipe.version)
        if recipe.pin == "torch-branch" and branch != NIGHTLY:
            return branch
        if recipe.ref == DEFAULT_REF and not remote.find(DEFAULT_REF):
            return remote.default_branch()
        return recipe.ref

    def _tip(self, origin: str, ref: str, shallow: bool = False) -> Source:
        if source := self._remote(origin).find(ref, shallow=shallow):
            return source
        if ref == self.choice.ref:
            raise UsageError(f"{origin} has no branch or tag {ref!r}.", "Check --repo-hashtag and --gitrepo-origin.")
        hint = "Check `origin` and `ref` under [projects.<name>] in apex-wheels.toml."
        raise NotReady(f"{origin} has no {'release tag like' if is_pattern(ref) else 'branch'} {ref}.", hint)

    def _remote(self, url: str) -> Remote:
        return Remote(url, self.cache, self.memo)


def _origin(recipe: Recipe, branch: str) -> str:
    return recipe.nightly_origin if branch == NIGHTLY and recipe.nightly_origin else recipe.origin
