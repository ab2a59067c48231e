"""Which commit of each project a torch branch gets."""

import contextlib
import fnmatch
import importlib.metadata
import json
import logging
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import InvalidVersion, Version

from apex_wheels.plan.config import Config
from apex_wheels.plan.folder import read_file, snapshot
from apex_wheels.plan.pins import PIN_FILE, Pin, find_pin
from apex_wheels.plan.releases import released_source
from apex_wheels.plan.sdist import is_sdist, sdist_source
from apex_wheels.projects import DEFAULT_PROJECT, TORCH_PROJECT, project_named
from apex_wheels.records.lock import TOOL, Source
from apex_wheels.records.recipe import DEFAULT_REF, Recipe
from apex_wheels.records.settings import NIGHTLY
from apex_wheels.system.errors import ApexWheelsError, NotReady, StageFailed, UpstreamError, UsageError, redact
from apex_wheels.system.git import git, head_of, is_checkout, is_commit_id, try_git
from apex_wheels.system.git_cache import GitCache
from apex_wheels.system.memo import Memo
from apex_wheels.system.model import read_toml
from apex_wheels.system.workspace import PACKAGE
from apex_wheels.toolchains import Toolchain

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceChoice:
    """The user's say on where `project` comes from."""

    project: str = DEFAULT_PROJECT.name
    ref: str | None = None  # --repo-hashtag
    origin: str | None = None  # --gitrepo-origin, which is also in the configuration by now
    folder: Path | None = None  # --source-dir
    torch_folder: Path | None = None  # --torch-dir
    require_pin: bool = False  # --require-related-commit
    by_address: tuple[str, ...] = ()  # the projects whose origin --project gave
    unfound: Mapping[str, ApexWheelsError] = field(default_factory=dict)  # those whose files could not be read


@dataclass
class Commits:
    config: Config
    cache: GitCache
    choice: SourceChoice
    memo: Memo
    built_torch: Source | None = None  # where the run builds torch, its pins are those of that very tree

    def of(self, project: str, branch: str, toolchain: Toolchain) -> Source:
        if project in self.choice.unfound:
            raise self.choice.unfound[project]
        recipe = self.config.projects[project]
        choice = self.choice if project == self.choice.project else SourceChoice(project)
        vendor_origin = recipe.own_origin_for(toolchain)
        has_pin = recipe.pin == "related-commits"
        is_replaced = vendor_origin or choice.ref or choice.folder or recipe.version
        follows_pin = has_pin and branch != NIGHTLY and not is_replaced
        must_match_pin = choice.require_pin or (has_pin and self.choice.require_pin)
        pin = None
        if (follows_pin or must_match_pin) and not project_named(project).provides_torch:
            pin = self._pin(project, branch)
        origin = choice.origin or vendor_origin or _origin(recipe, branch)
        source = self._without_commits(recipe, choice, origin) or self._in_git(recipe, choice, origin, branch, pin)
        if project in self.choice.by_address and source.chosen_by != "folder":
            source = source.changed(chosen_by="user")
        if source.commit and not (source.sha256 or recipe.shallow or recipe.pairs_with_torch):
            source = self._with_tag(source)
        if pin and source.commit != pin.commit:
            raise StageFailed(
                f"{branch} pins {project} at {pin.commit}, but {source.commit} was asked for.",
                "Leave out --require-related-commit to build it anyway.",
            )
        return source

    def _without_commits(self, recipe: Recipe, choice: SourceChoice, origin: str) -> Source | None:
        """A folder or an sdist. None if the source is a git repository."""
        if choice.folder:
            return self._sdist(str(choice.folder)) if choice.folder.is_file() else self._folder(choice.folder, recipe)
        if origin and recipe.pin == "folder" and not (choice.origin or choice.ref):
            return self._folder(Path(recipe.origin), recipe)
        if origin and not (is_sdist(origin) or recipe.sha256):
            return None
        if choice.ref:
            raise UsageError(
                f"{origin or recipe.distribution} is an sdist, which has no commits.",
                "Leave out --repo-hashtag, or name a repository with --gitrepo-origin.",
            )
        if origin:
            return self._sdist(origin, recipe.sha256)
        release = (recipe.distribution, recipe.version, recipe.sha256)
        return self.memo(("release", *release), lambda: released_source(self.config, self.cache, *release))

    def _in_git(self, recipe: Recipe, choice: SourceChoice, origin: str, branch: str, pin: Pin | None) -> Source:
        if choice.ref:
            return self._tip(origin, choice.ref, recipe.shallow).changed(chosen_by="user")
        if pin:
            repo = choice.origin or self._pinned_origin(choice.project, pin)
            return Source(repo=repo, commit=pin.commit, branch=pin.branch, chosen_by="pin")
        ref = branch if recipe.pin == "torch-branch" and branch != NIGHTLY else recipe.ref
        if recipe.version:
            ref = tag_of_version(origin, recipe.version, self.cache, self.memo)
        elif ref == DEFAULT_REF and not find_ref(origin, ref, self.cache, self.memo):
            ref = self.memo(("default branch", origin), lambda: default_branch(origin, self.cache))
        source = self._tip(origin, ref, recipe.shallow)
        return source.changed(chosen_by="user") if choice.origin else source

    def pytorch(self, branch: str, needed: bool = True) -> Source:
        """The tip of the torch branch. Where it is only for the record, an unreachable origin stops nothing."""
        if self.built_torch:
            return self.built_torch
        if folder := self.choice.torch_folder:
            commit, name = head_of(folder)
            dirty = commit is None or bool(git(folder, "--no-optional-locks", "status", "--porcelain", "--", PIN_FILE))
            return Source(repo=str(folder), commit=commit, branch=name, chosen_by="folder", dirty=dirty)
        recipe = self.config.projects[TORCH_PROJECT.name]
        origin, ref = _origin(recipe, branch), recipe.ref if branch == NIGHTLY else branch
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

    def _folder(self, folder: Path, recipe: Recipe) -> Source:
        below = Path(recipe.subdirectory or "").parts
        if below and folder.parts[-len(below) :] == below and not folder.joinpath(*below).is_dir():
            folder = folder.parents[len(below) - 1]  # the project's own folder was named, and not the tree's root
        return self.memo(("folder", folder, recipe.subdirectory), lambda: snapshot(folder, self.cache, recipe))

    def _with_tag(self, source: Source) -> Source:
        """Many projects ask git for their version. The lock fixes the answer, since tags come and go."""
        commit, repository = str(source.commit), self.cache.whole(source.repo)
        refs = self.memo(("refs", source.repo), lambda: self.cache.list_refs(source.repo, "the tags"))
        tags = {name.removeprefix("refs/tags/"): at for name, at in refs.items() if name.startswith("refs/tags/")}
        versions = {tag: version for tag in tags if (version := version_in_tag(tag))}
        if not versions:
            return source
        # Of one commit's tags, the last counts: the one that was asked for, or else the highest.
        by_commit = {tags[tag]: tag for tag in sorted(versions, key=lambda tag: (tag == source.branch, versions[tag]))}
        repository.use(lambda: repository.fetch(commit, f"commit {commit}"))
        history = git(repository.path, "rev-list", "--date-order", commit).split()
        tagged = next((each for each in history if each in by_commit), None)
        return source.changed(tag=by_commit[tagged], tag_commit=tagged) if tagged else source

    def _sdist(self, address: str, sha256: str | None = None) -> Source:
        return self.memo(("sdist", address, sha256), lambda: sdist_source(address, sha256, self.cache))

    def _pin(self, project: str, branch: str) -> Pin:
        pytorch = self.pytorch(branch)
        where = pytorch.repo if pytorch.chosen_by == "folder" else f"{pytorch.repo} {branch}"
        return find_pin(self.read(pytorch, PIN_FILE), project, where)

    def _pinned_origin(self, project: str, pin: Pin) -> str:
        """The row's own origin, unless the user configured one, such as a mirror."""
        configured = self.config.projects[project].origin
        return pin.origin if configured == default_origin(project) else configured

    def _tip(self, origin: str, ref: str, shallow: bool = False) -> Source:
        if source := find_ref(origin, ref, self.cache, self.memo, shallow=shallow):
            return source
        if ref == self.choice.ref:
            raise UsageError(f"{origin} has no branch or tag {ref!r}.", "Check --repo-hashtag and --gitrepo-origin.")
        hint = "Check `origin` and `ref` under [projects.<name>] in apex-wheels.toml."
        raise NotReady(f"{origin} has no {'release tag like' if _is_pattern(ref) else 'branch'} {ref}.", hint)


def find_ref(origin: str, ref: str, cache: GitCache, memo: Memo, *, shallow: bool = False) -> Source | None:
    """A commit, a branch, a tag, or the newest tag of a pattern such as `v2.*`."""
    if is_commit_id(ref):
        return Source(repo=origin, commit=ref.lower())
    refs = memo(("refs", origin), lambda: cache.list_refs(origin, f"the branches (for {ref})"))
    if _is_pattern(ref):
        tag = _newest_tag([name.removeprefix("refs/tags/") for name in refs if name.startswith("refs/tags/")], ref)
        return Source(repo=origin, commit=refs[f"refs/tags/{tag}"], branch=tag) if tag else None
    names = (f"refs/heads/{ref}", f"refs/tags/{ref}", ref, f"refs/{ref}")
    if refs.keys().isdisjoint(names) and (ref == "HEAD" or "/" in ref):  # such as pull/123/head
        refs = memo(("refs", origin, ref), lambda: cache.list_refs(origin, ref, ref))
    for name in names:
        if name in refs:
            return Source(repo=origin, commit=refs[name], branch=ref)
    if not is_commit_id(ref, shortest=7):
        return None
    if shallow:
        raise UsageError(
            f"{origin} is fetched without history, so the short commit id {ref} is not enough.", "Give the full id."
        )
    return Source(repo=origin, commit=memo(("find", origin, ref), lambda: cache.whole(origin).find(ref)))


def tag_of_version(origin: str, version: str, cache: GitCache, memo: Memo) -> str:
    refs = memo(("refs", origin), lambda: cache.list_refs(origin, f"the tags (for {version})"))
    tags = [name.removeprefix("refs/tags/") for name in refs if name.startswith("refs/tags/")]
    matching = {refs[f"refs/tags/{tag}"]: tag for tag in tags if version_in_tag(tag) == Version(version)}
    if len(matching) != 1:
        found = f"several tags ({', '.join(matching.values())})" if matching else "no tag"
        raise UsageError(f"{origin} has {found} for version {version}.", "Name a tag or commit with --repo-hashtag.")
    return next(iter(matching.values()))


def default_branch(origin: str, cache: GitCache) -> str:
    listed = cache.ask(origin, "the default branch", None, "ls-remote", "--symref", "--", origin, "HEAD")
    found = re.match(r"ref: refs/heads/(.*)\tHEAD", listed)
    return found[1] if found else "HEAD" if listed else DEFAULT_REF


def version_in_tag(tag: str) -> Version | None:
    with contextlib.suppress(InvalidVersion):
        return Version(re.sub(r"^.*?(?=(?<![A-Za-z\d.])v?\d+(\.|$))", "", tag, count=1))
    return None


def _is_pattern(ref: str) -> bool:
    """Git allows none of these in a name."""
    return not set("*?[").isdisjoint(ref)


def _newest_tag(tags: list[str], pattern: str) -> str | None:
    """By version. A prerelease is taken only where the pattern matches no release."""
    ranked = [
        (not version.is_prerelease, version, tag)
        for tag in tags
        if fnmatch.fnmatchcase(tag, pattern) and (version := version_in_tag(tag))
    ]
    return max(ranked)[2] if ranked else None


def _origin(recipe: Recipe, branch: str) -> str:
    return (recipe.nightly_origin if branch == NIGHTLY else None) or recipe.origin


def default_origin(project: str) -> str | None:
    file = project_named(project).recipe_file
    return str(read_toml(file)["projects"][project].get("origin", "")) if file.exists() else None


def this_tool() -> tuple[Source, str]:
    """Where this copy of apex-wheels came from, and its version."""
    checkout = PACKAGE.parents[1]
    if PACKAGE.parent.name == "sessions" and (checkout / "pyproject.toml").is_file():
        version = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
        if not is_checkout(checkout):
            return Source(repo=TOOL, commit=None), version
        commit, branch = head_of(checkout)
        origin = try_git(checkout, "config", "remote.origin.url").stdout.strip()
        # Only what goes into the tool counts: a CI job unpacks its artifacts in the same folder.
        edits = git(checkout, "--no-optional-locks", "status", "--porcelain", "--", "sessions", "patches")
        return Source(repo=redact(origin) or TOOL, commit=commit, branch=branch, dirty=bool(edits)), version
    distribution = importlib.metadata.distribution(TOOL)
    installed_from = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := installed_from.get("vcs_info"):
        source = Source(repo=installed_from["url"], commit=vcs["commit_id"], branch=vcs.get("requested_revision"))
        return source, distribution.version
    return Source(repo=TOOL, commit=None), distribution.version
