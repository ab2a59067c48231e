"""Which addresses a channel may show to everyone."""

from apex_wheels.plan.config import Config
from apex_wheels.records.public import is_public_address
from apex_wheels.system.redaction import redact


def may_be_named(url: str, config: Config | None) -> bool:
    """Whether it is known to be public, or lies under an index that the settings call `public`."""
    indexes = config.indexes.values() if config else ()
    roots = [redact(index.url).partition("{family}")[0].rstrip("/") + "/" for index in indexes if index.public]
    return is_public_address(url) or f"{url}/".startswith(tuple(roots))
