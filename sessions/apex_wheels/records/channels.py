"""Settings of the publishing channels."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from apex_wheels.system.model import Model, Name, Url

BUILT_IN_CHANNELS = ("dev", "nightly", "release")
Trigger = Literal["schedule", "tag", "manual"]
OPEN_CHANNEL = "dev"  # the only one that anybody may publish to


class Channel(Model):
    root: Url | None = None  # a folder or s3://bucket/prefix
    url: Annotated[Url, Field(pattern=r"^https?://[^\s?#]+$")] | None = None  # where users reach `root`
    timeout_seconds: PositiveInt = 30  # of silence, in one request
    keep_torch: bool | None = None  # copy the torch that its wheels need. None: in every channel but dev

    # The trusted pipeline, on GitHub Actions or Azure Pipelines.
    repository: str | None = None
    branch: str = "main"
    tags: str = "v*"
    triggers: tuple[Trigger, ...] = ()

    # Any other trusted scheduler: the variables that its runs have, each with a shell-style pattern for its value.
    scheduler: dict[Name, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)


def _each_has_a_publisher(channels: dict[str, Channel]) -> dict[str, Channel]:
    """Otherwise a misspelled name would quietly make a new channel."""
    for name, channel in channels.items():
        if name not in BUILT_IN_CHANNELS and not (channel.scheduler or (channel.repository and channel.triggers)):
            raise ValueError(
                f"{name} is not one of {', '.join(BUILT_IN_CHANNELS)}. A channel of your own must say who may "
                "publish to it, with `scheduler`, or with `repository` and `triggers`"
            )
    return channels


Channels = Annotated[dict[Name, Channel], AfterValidator(_each_has_a_publisher)]
