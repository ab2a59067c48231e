"""Records are written without credentials. This gives them back, from the settings, to a run that replays one."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from apex_wheels.system.errors import UsageError
from apex_wheels.system.model import Model
from apex_wheels.system.redaction import WITHHELD, redact, withheld

T = TypeVar("T")
_URL = re.compile(r"[A-Za-z][\w+]*://(?:[^/\s]*@)?[^\s\"']+")  # a password may hold a quote


def borrow_login(url: str, configured: Iterable[str]) -> str:
    """`url` with the user name and password of the configured address on its host that is most like it."""
    if url != redact(url):
        return url
    place = urlsplit(url)
    on_host = [each for each in configured if urlsplit(redact(each))[:2] == place[:2]]
    closest = max(on_host, key=lambda each: (redact(each) == url, _shared(redact(each), url)), default=url)
    return place._replace(netloc=urlsplit(closest).netloc).geturl() if closest != redact(closest) else url


def restore_urls(record: T, settings: Model) -> T:
    """`record`, in which each URL that the settings have with credentials has them again."""
    secret: dict[str, str] = {}

    def collect(text: str) -> str:
        secret.update((redact(url), url) for url in _URL.findall(text) if url != redact(url))
        return text

    _map_strings(settings, collect)
    if not secret:
        return record
    return cast(T, _map_strings(record, lambda text: _URL.sub(lambda url: secret.get(url[0], url[0]), text)))


def restore_withheld(record: T, settings: Model, addresses: Iterable[str]) -> T:
    """`record`, in which each withheld value that the settings have is there again. `addresses` follow from them."""

    @functools.cache  # the digests are slow, and most records withhold nothing
    def values() -> dict[str, str]:
        texts = list(addresses)

        def collect(text: str) -> str:
            texts.extend((text, *_URL.findall(text)))
            return text

        _map_strings(settings, collect)
        return {withheld(text): text for text in texts}

    def restore(text: str) -> str:
        return WITHHELD.sub(lambda mark: values().get(mark[0], mark[0]), text)

    return cast(T, _map_strings(record, restore))


def refuse_withheld(**needed: object) -> None:
    """Stop where the settings could not give a value back, since any other value would give another result."""
    missing: list[str] = []

    def look(value: Any, place: str) -> None:
        match value:
            case str() if WITHHELD.search(value):
                missing.append(place)
            case Model() | dict():
                for key, child in dict(value).items():
                    look(child, f"{place}.{key}".lstrip("."))
            case tuple():
                for child in value:
                    look(child, place)

    look(needed, "")
    if missing:
        raise UsageError(
            f"The record withholds {', '.join(dict.fromkeys(missing))}, and your settings do not have the same values.",
            "Use the settings that it was made with. A published manifest holds no private address or variable.",
        )


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - an index may have {family} inside a path


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    match value:
        case str():
            return change(value)
        case Model():
            return value.changed(**_map_strings(dict(value), change))
        case dict():
            return {key: _map_strings(item, change) for key, item in value.items()}
        case tuple():
            return tuple(_map_strings(item, change) for item in value)
    return value
