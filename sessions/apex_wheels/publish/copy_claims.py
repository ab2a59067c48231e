"""`_torch.json`: keeps a prune from deleting a copy of torch that a publisher is about to name."""

import contextlib
import uuid
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime, timedelta

from pydantic import AwareDatetime, Field

from apex_wheels.publish.store import Store, contending, parse_record
from apex_wheels.system.model import Model, Stored

CLAIMS = "_torch.json"
# The claim of a command that was killed ends after this time.
PUBLISHING_TAKES = timedelta(days=1)
_DELETING_TAKES = timedelta(minutes=30)


class Claim(Model):
    keys: tuple[str, ...]
    deleting: bool
    until: AwareDatetime


class Claims(Stored):
    revision: int = 0  # so that the file never returns to an earlier ETag
    claims: dict[str, Claim] = Field(default_factory=dict)


@contextlib.contextmanager
def claimed(store: Store, keys: Collection[str], *, deleting: bool) -> Iterator[set[str]]:
    """A publisher waits until it has all these keys. A prune gets those that no publisher holds."""
    name, granted = uuid.uuid4().hex, set(keys)

    def add(claims: dict[str, Claim]) -> dict[str, Claim] | None:
        held = {key for claim in claims.values() if claim.deleting != deleting for key in claim.keys}
        if not deleting and held & granted:
            return None
        granted.difference_update(held)
        until = datetime.now(UTC) + (_DELETING_TAKES if deleting else PUBLISHING_TAKES)
        return claims | {name: Claim(keys=tuple(sorted(granted)), deleting=deleting, until=until)}

    if not keys:
        yield granted
        return
    _change(store, add)
    try:
        yield granted
    finally:
        _change(store, lambda claims: {other: claim for other, claim in claims.items() if other != name})


def _change(store: Store, edit: Callable[[dict[str, Claim]], dict[str, Claim] | None]) -> None:
    """`edit` gives None to wait for its turn."""
    for _ in contending(f"the copies of torch, which {CLAIMS} keeps track of,"):
        content, tag = store.read(CLAIMS) or (b"", None)
        before = parse_record(Claims, content, f"{store.location}/{CLAIMS}") or Claims()
        now = datetime.now(UTC)
        claims = edit({name: claim for name, claim in before.claims.items() if claim.until > now})
        if claims is None:
            continue
        after = Claims(revision=before.revision + 1, claims=claims)
        if store.put(CLAIMS, after.to_bytes(), tag):
            return
