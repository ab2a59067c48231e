"""A project's releases on the user's default index."""

from packaging.version import Version

from apex_wheels.plan.config import Config
from apex_wheels.plan.sdist import ON_INDEX, sdist_source
from apex_wheels.records.lock import Source
from apex_wheels.system.errors import NotReady, StageFailed, UsageError
from apex_wheels.system.git_cache import GitCache
from apex_wheels.system.simple_index import IndexFile, files_on_default_index

_VERSIONS_SHOWN = 5


class UnknownProject(UsageError):
    """The default index has no file of that name."""


def released_source(config: Config, cache: GitCache, name: str, version: str | None, sha256: str | None) -> Source:
    """The sdist of that version, or of the newest. It is downloaded, and checked against the index's hash."""
    if sha256 and not version:
        raise UsageError(f"The recipe of {name} has a `sha256`, but no `version` that it is the hash of.", "Add one.")
    sdists = _sdists_of(config, name, Version(version) if version else None)
    file = next((file for file in sdists if sha256 and file.sha256 == sha256), sdists[0])
    if sha256 and file.sha256 not in (None, sha256):
        raise StageFailed(
            f"The default index gives {file.filename} the SHA-256 {file.sha256}, but {sha256} is expected.",
            "If you trust this file, change `sha256` in the recipe.",
        )
    source = sdist_source(ON_INDEX + file.filename, sha256 or file.sha256, cache)
    return source.changed(chosen_by="pin" if version else "branch", version=str(file.version))


def _sdists_of(config: Config, name: str, version: Version | None) -> list[IndexFile]:
    files = files_on_default_index(name, config.environment.patience_seconds)
    if not files:
        raise UnknownProject(f"The default index has no project {name}.")
    # As for pip, only an exact version takes a yanked file, and a prerelease is the last resort.
    offered = {file.version for file in files if not file.yanked}
    wanted = version or max(offered, key=lambda each: (not each.is_prerelease, each), default=None)
    sdists = [file for file in files if not file.tags and file.version == wanted and (version or not file.yanked)]
    if sdists:
        return sorted(sdists, key=lambda file: (file.yanked, file.filename))
    usable = sorted({file.version for file in files if not file.tags and not file.yanked}, reverse=True)
    others = ", ".join(map(str, usable[:_VERSIONS_SHOWN]))
    hint = f"It has sdists of {others}. Name one, as in {name}=={usable[0]}." if usable else "Give its git URL instead."
    if version:
        raise UsageError(f"The default index has no sdist of {name} {version}.", hint)
    raise NotReady(f"The default index has no sdist of the newest {name}, which is {wanted or 'yanked'}.", hint)
