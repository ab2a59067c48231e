"""The flags that name a channel, for every task that changes one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from apex_wheels.plan.setup import Setup
from apex_wheels.system.errors import UsageError

if TYPE_CHECKING:
    from apex_wheels.publish.destination import Destination

CHANNEL_HELP: dict[str, Any] = {
    "dev": "The channel for experiments",
    "nightly": "The nightly channel",
    "release": "The release channel",
    "channel": "A channel by its name, such as one that your settings add",
    "to": "The channel's root, a folder or s3://bucket/prefix, instead of the configured one",
}


@dataclass(frozen=True)
class ChannelFlags:
    dev: bool = False
    nightly: bool = False
    release: bool = False
    channel: str = ""
    to: str | None = None

    def destination(self, setup: Setup) -> "Destination":
        from apex_wheels.publish.destination import Destination

        switches = {"dev": self.dev, "nightly": self.nightly, "release": self.release}
        named = [name for name, given in switches.items() if given]
        if self.channel:
            named.append(self.channel)
        if len(named) != 1:
            hint = "Experiments go to --dev."
            raise UsageError("Name one channel: --dev, --nightly, --release or --channel NAME.", hint)
        return Destination.choose(setup.config, setup.workspace, named[0], self.to)
