"""The branches and tags of a git repository, and the commits that they name."""

import fnmatch
import re
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from apex_wheels.records.lock import Source
from apex_wheels.records.recipe import DEFAULT_REF
from apex_wheels.system.errors import UsageError
from apex_wheels.system.git import git, is_commit_id
from apex_wheels.system.git_cache import GitCache
from apex_wheels.system.memo import Memo

_TAGS = "refs/tags/"
_BEFORE_VERSION = re.compile(r"^.*?(?=(?<![A-Za-z\d.])v?\d+(\.|$))")  # such as the `release-` of release-v1.2


@dataclass(frozen=True)
class Remote:
    url: str
    cache: GitCache
    memo: Memo

    def find(self, ref: str, *, shallow: bool = False) -> Source | None:
        """A commit, a branch, a tag, or the newest tag of a pattern such as `v2.*`. None if there is no such thing."""
        if is_commit_id(ref):
            return Source(repo=self.url, commit=ref.lower())
        if is_pattern(ref):
            return self._newest_tag(ref)
        if commit := self._commit_named(ref):
            return Source(repo=self.url, commit=commit, branch=ref)
        if not is_commit_id(ref, shortest=7):
            return None
        if shallow:
            raise UsageError(
                f"{self.url} is fetched without history, so the short commit id {ref} is not enough.",
                "Give the full id.",
            )
        commit = self.memo(("find", self.url, ref), lambda: self.cache.whole(self.url).find(ref))
        return Source(repo=self.url, commit=commit)

    def default_branch(self) -> str:
        command = ("ls-remote", "--symref", "--", self.url, "HEAD")
        listed = self.memo(command, lambda: self.cache.ask(self.url, "the default branch", None, *command))
        if found := re.match(r"ref: refs/heads/(.*)\tHEAD", listed):
            return found[1]
        return "HEAD" if listed else DEFAULT_REF

    def tag_of_version(self, version: str) -> str:
        tags = self._tags(f"the tags (for {version})")
        by_commit = {commit: tag for tag, commit in tags.items() if version_in_tag(tag) == Version(version)}
        matching = list(by_commit.values())  # several tags of one commit are as good as one
        if len(matching) != 1:
            found = f"several tags ({', '.join(matching)})" if matching else "no tag"
            hint = "Name a tag or commit with --repo-hashtag."
            raise UsageError(f"{self.url} has {found} for version {version}.", hint)
        return matching[0]

    def with_nearest_tag(self, source: Source) -> Source:
        """Many projects ask git for their version. The lock fixes the answer, since tags come and go."""
        tags = self._tags("the tags")
        versions = _versions_of(tags)
        if not versions:
            return source
        # Of one commit's tags, the last counts: the one that was asked for, or else the highest.
        ranked = sorted(versions, key=lambda tag: (tag == source.branch, versions[tag]))
        by_commit = {tags[tag]: tag for tag in ranked}
        repository = self.cache.whole(self.url)
        repository.use(lambda: repository.fetch(str(source.commit), f"commit {source.commit}"))
        for commit in git(repository.path, "rev-list", "--date-order", str(source.commit)).split():
            if commit in by_commit:
                return source.changed(tag=by_commit[commit], tag_commit=commit)
        return source

    def _commit_named(self, ref: str) -> str | None:
        names = (f"refs/heads/{ref}", _TAGS + ref, ref, f"refs/{ref}")
        refs = self._refs(f"the branches (for {ref})")
        if refs.keys().isdisjoint(names) and (ref == "HEAD" or "/" in ref):  # such as pull/123/head
            refs = self.memo(("refs", self.url, ref), lambda: self.cache.list_refs(self.url, ref, ref))
        return next((refs[name] for name in names if name in refs), None)

    def _newest_tag(self, pattern: str) -> Source | None:
        """A prerelease is taken only where the pattern matches no release."""
        tags = self._tags(f"the branches (for {pattern})")
        versions = _versions_of(tags)
        matching = [tag for tag in versions if fnmatch.fnmatchcase(tag, pattern)]
        if not matching:
            return None
        newest = max(matching, key=lambda tag: (not versions[tag].is_prerelease, versions[tag], tag))
        return Source(repo=self.url, commit=tags[newest], branch=newest)

    def _tags(self, wanted: str) -> dict[str, str]:
        """The commit of each tag."""
        refs = self._refs(wanted)
        return {name.removeprefix(_TAGS): commit for name, commit in refs.items() if name.startswith(_TAGS)}

    def _refs(self, wanted: str) -> dict[str, str]:
        """`wanted` says what they are needed for, in the message of a failure."""
        return self.memo(("refs", self.url), lambda: self.cache.list_refs(self.url, wanted))


def is_pattern(ref: str) -> bool:
    """Git allows none of these characters in a name."""
    return not set("*?[").isdisjoint(ref)


def version_in_tag(tag: str) -> Version | None:
    try:
        return Version(_BEFORE_VERSION.sub("", tag, count=1))
    except InvalidVersion:
        return None


def _versions_of(tags: dict[str, str]) -> dict[str, Version]:
    """The version of each tag that names one."""
    versions = {tag: version_in_tag(tag) for tag in tags}
    return {tag: version for tag, version in versions.items() if version}
