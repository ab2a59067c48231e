"""Which root a command means, and that it belongs to the channel that the user named."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from apex_wheels.plan.config import Config, known
from apex_wheels.publish.directory import DirectoryStore
from apex_wheels.publish.index import RELEASED, STAGING, indexes_in
from apex_wheels.publish.s3 import open_bucket
from apex_wheels.publish.store import Store, contending
from apex_wheels.records.channels import OPEN_CHANNEL, Channel
from apex_wheels.system.errors import Refused, UsageError
from apex_wheels.system.model import Stored, Url
from apex_wheels.system.redaction import redact
from apex_wheels.system.workspace import Workspace

MARKER = "_channel.json"
_S3 = "s3://"


class Marker(Stored):
    """Says whose root this is and where users reach it, to people whose configuration does not know.

    Every release reads it before it writes, so its schema_version keeps earlier releases away from the whole root.
    """

    channel: str
    url: Url | None = None


@dataclass(frozen=True)
class Destination:
    channel: str
    settings: Channel
    root: str  # an absolute path, or s3://bucket/prefix
    public_url: str | None  # ends in `/`
    has_root: bool = True  # False: neither the settings nor --to name one
    in_checkout: bool = False  # it lies in the folder that the command runs in, or in the work folder

    @classmethod
    def choose(cls, config: Config, workspace: Workspace, channel: str, to: str | None = None) -> "Destination":
        channel = known(channel, config.channels, "channel")
        roots = {name: _normalized(each.root, workspace.home) for name, each in config.channels.items() if each.root}
        own = roots.get(channel, str(workspace.index(channel)))
        root = own if to is None else _normalized(to, workspace.home)
        for name, other in roots.items():
            if name in (channel, OPEN_CHANNEL):
                continue
            if _within(root, other) and not _nested(root, own, other):
                raise Refused(
                    f"{root} belongs to the {name} channel.", f"Give the {channel} channel a root of its own."
                )
        # An index's address is the one that people have at hand, and its marker lies further up.
        families = "|".join(map(re.escape, config.families))
        if inside := re.search(rf"(?<!/)/({RELEASED}|{STAGING})(/(?i:{families})(/.*)?)?$", root):
            raise UsageError(f"{root} is an index, not a channel's root.", f"Its root is {root[: inside.start()]}.")
        settings = config.channels[channel]
        url = redact(settings.url).rstrip("/") + "/" if settings.url and root == own else None
        in_checkout = any(_within(root, str(folder.resolve())) for folder in (workspace.home, workspace.root))
        return cls(channel, settings, root, url, to is not None or channel in roots, in_checkout)

    @property
    def keeps_torch(self) -> bool:
        return self.protected if self.settings.keep_torch is None else self.settings.keep_torch

    @property
    def protected(self) -> bool:
        return self.channel != OPEN_CHANNEL

    @property
    def on_s3(self) -> bool:
        return self.root.startswith(_S3)

    def require_confirmed(self, confirmed: bool) -> None:
        if self.protected and not confirmed:
            raise Refused(
                f"This changes the {self.channel} channel.", "Use --dry to see what would change, then add --yes."
            )

    @contextlib.contextmanager
    def open(self) -> Iterator[Store]:
        """The store, once it is known not to be another channel's. Writes nothing."""
        with contextlib.ExitStack() as stack:
            store: Store
            if self.on_s3:
                bucket, _, prefix = self.root.removeprefix(_S3).partition("/")
                store = stack.enter_context(open_bucket(bucket, prefix and f"{prefix}/", self.settings.timeout_seconds))
            else:
                store = DirectoryStore(Path(self.root))
            self._marker(store)
            yield store

    def mark(self, store: Store) -> None:
        """Mark the root as this channel's, and as one of this release's format."""
        for _ in contending(MARKER):
            wanted = Marker(channel=self.channel, url=self.address(store)).to_bytes()
            present, tag = store.read(MARKER) or (b"", None)
            if present:
                self._parsed(present)  # another channel may have come first
            if present == wanted or store.put(MARKER, wanted, tag):
                return

    def address(self, store: Store) -> str | None:
        """Where users reach the root. Someone whose settings do not say keeps the address that is stored."""
        if self.public_url:
            return self.public_url
        marker = self._marker(store)
        if marker and "url" in marker.model_fields_set:
            return marker.url
        catalogs = (replace(index, forgiving=True).catalog() for index in indexes_in(store))
        return next((catalog.public_url for catalog in catalogs if catalog.public_url), None)

    def base_url(self, store: Store) -> str:
        return self.address(store) or store.url()

    def _marker(self, store: Store) -> Marker | None:
        found = store.read(MARKER)
        return self._parsed(found[0]) if found else None

    def _parsed(self, content: bytes) -> Marker:
        try:
            marker = Marker.parse(json.loads(content), f"{self.root}/{MARKER}")
        except ValueError:
            raise UsageError(f"{self.root}/{MARKER} is not valid JSON.", "Delete it, and publish again.") from None
        if marker.channel != self.channel:
            hint = f"Give the {self.channel} channel a root of its own."
            raise Refused(f"{self.root} belongs to the {marker.channel} channel.", hint)
        return marker


def _normalized(root: str, home: Path) -> str:
    """One spelling for each place."""
    root = root.strip()
    if root.lower().startswith(_S3):
        bucket, *parts = root[len(_S3) :].split("/")
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}", bucket) or {".", ".."} & set(parts):
            raise UsageError(f"{root!r} is not a valid S3 address.", "Write it as s3://bucket/prefix.")
        return _S3 + "/".join([bucket, *filter(None, parts)])
    if not root or re.match(r"(?i)[a-z][a-z0-9+.-]*:/|s3:", root):
        raise UsageError(f"Cannot publish to {root!r}.", "Name a folder, or s3://bucket/prefix.")
    try:
        return str((home / Path(root).expanduser()).resolve())
    except RuntimeError as error:  # an unknown ~user, or a loop of links
        raise UsageError(f"Cannot publish to {root!r}: {error}", "Name a folder, or s3://bucket/prefix.") from None


def _within(root: str, other: str) -> bool:
    return f"{root}/".startswith(f"{other}/")


def _nested(root: str, own: str, other: str) -> bool:
    """The configuration itself puts this channel's root inside the other's."""
    return own != other and _within(own, other) and _within(root, own)
