"""Who may publish to each channel, and from which sources.

This guards against accidents. Only the bucket's own permissions keep out someone who means harm.
"""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass

from apex_wheels.projects import project_named
from apex_wheels.publish.destination import Destination
from apex_wheels.records.channels import Channel
from apex_wheels.records.lock import TOOL
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import Refused

_TRIGGERS = {"schedule": "schedule", "workflow_dispatch": "manual", "manual": "manual"}


@dataclass(frozen=True)
class PipelineRun:
    repository: str
    ref: str
    event: str

    @classmethod
    def detect(cls, environment: Mapping[str, str]) -> "PipelineRun | None":
        services = {
            "GITHUB_ACTIONS": ("GITHUB_REPOSITORY", "GITHUB_REF", "GITHUB_EVENT_NAME"),
            "TF_BUILD": ("BUILD_REPOSITORY_NAME", "BUILD_SOURCEBRANCH", "BUILD_REASON"),  # Azure Pipelines
        }
        for flag, names in services.items():
            if environment.get(flag, "").lower() == "true":
                return cls(*(environment.get(name, "") for name in names))
        return None

    def objection(self, channel: Channel) -> str | None:
        if self.repository.lower() != (channel.repository or "").lower():
            return f"it runs in {self.repository!r}, not in {channel.repository!r}"
        if self.ref.startswith("refs/tags/") and "tag" in channel.triggers:
            tag = self.ref.removeprefix("refs/tags/")
            return None if fnmatch.fnmatchcase(tag, channel.tags) else f"the tag {tag!r} is not like {channel.tags!r}"
        if _TRIGGERS.get(self.event.lower()) not in channel.triggers:
            return f"it was started by {self.event!r} on {self.ref!r}, not by: {', '.join(channel.triggers)}"
        branch = f"refs/heads/{channel.branch.removeprefix('refs/heads/')}"
        return None if self.ref == branch else f"it runs on {self.ref!r}, not on {branch!r}"


def require_trusted(destination: Destination, environment: Mapping[str, str]) -> None:
    """Raises unless this run may publish there, and what it publishes will still be there afterwards."""
    if destination.protected:
        _require_publisher(destination, environment)
    name, run = destination.channel, PipelineRun.detect(environment)
    hint = f"Set channels.{name}.root to a bucket, or to a folder that outlives the run."
    if destination.protected and not destination.has_root:
        raise Refused(f"The {name} channel has no root, so its wheels would stay in this machine's work folder.", hint)
    # Any job may try --dev in its own folder. A nightly that does so is green, and has published nothing.
    if run and destination.in_checkout and (destination.protected or _TRIGGERS.get(run.event.lower()) == "schedule"):
        raise Refused(f"{destination.root} lies in this job's own folder, which is gone after the job.", hint)


def _require_publisher(destination: Destination, environment: Mapping[str, str]) -> None:
    name, channel = destination.channel, destination.settings
    hint = (
        f"Experiments go to --dev. To publish from cron, GitLab or Jenkins, list the variables that its runs have "
        f"under [channels.{name}.scheduler]."
    )
    objections: list[str | None] = []
    if channel.repository:
        run = PipelineRun.detect(environment)
        objections.append(run.objection(channel) if run else "it is in neither GitHub Actions nor Azure Pipelines")
    if channel.scheduler:
        objections.append(_scheduler_objection(channel.scheduler, environment))
    if not objections:
        raise Refused(
            f"Only the trusted pipeline publishes to {name}, and channels.{name}.repository is not set.", hint
        )
    if all(objections):
        reasons = ", and ".join(filter(None, objections))
        raise Refused(f"This run is not the trusted pipeline of {name}: {reasons}.", hint)


def _scheduler_objection(wanted: Mapping[str, str], environment: Mapping[str, str]) -> str | None:
    """Shows no value, since a variable may hold a secret."""
    for variable, pattern in wanted.items():
        value = environment.get(variable, "").strip()
        if not value:
            return f"the scheduler's variable {variable} is not set"
        if not fnmatch.fnmatchcase(value, pattern):
            return f"the scheduler's variable {variable} has another value than the settings allow"
    return None


def source_objection(manifest: Manifest) -> str | None:
    """Why nobody could rebuild this wheel from the upstreams alone."""
    if manifest.project not in manifest.sources:
        return f"its manifest names no source for {manifest.project}"
    unrelated = {name for name in manifest.lock.projects if not project_named(name).provides_torch} - {manifest.project}
    for name, source in {TOOL: manifest.lock.tool, **manifest.sources}.items():
        if name in unrelated:
            continue
        if source.dirty:
            return f"{name} had uncommitted edits"
        if name == TOOL:  # installed from a wheel it has no commit, and its version pins it
            continue
        if source.chosen_by in ("user", "folder"):
            how = "a local folder" if source.chosen_by == "folder" else "a commit or origin given by hand"
            return f"{name} is unpinned: it came from {how}"
        if source.commit is None and name in manifest.lock.projects:
            return f"{name} is unpinned: it has no commit"
    return None
