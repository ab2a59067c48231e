"""The simple repository API, as HTML (PEP 503, 592, 658, 714) and as JSON (PEP 691, 700)."""

import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC
from html import escape
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from apex_wheels.publish.catalog import Entry
from apex_wheels.publish.file_names import parse_version
from apex_wheels.publish.resolvers import as_shown

GENERATOR = '<meta name="generator" content="apex-wheels">'  # tells our pages from others'
JSON_NAME = "index.json"
_REVISION = re.compile(rb'"revision" content="\d+"|"_revision": \d+')


def project_html(project: str, entries: Sequence[Entry], revision: int) -> bytes:
    return _page(f"Links for {project}", (_anchor(*shown) for shown in as_shown(entries)), revision)


def project_json(project: str, entries: Sequence[Entry], revision: int) -> bytes:
    # Version 1.1 promises every size, which a link to another site lacks.
    api = "1.1" if all(entry.size is not None for entry in entries) else "1.0"
    shown = as_shown(entries)
    versions = sorted({entry.version for entry, _ in shown}, key=parse_version)
    return _json(api, revision, name=project, versions=versions, files=[_file(*each) for each in shown])


def root_html(projects: Sequence[str], revision: int) -> bytes:
    return _page("Projects", (f'<a href="{quote(name)}/">{escape(name)}</a>' for name in projects), revision)


def root_json(projects: Sequence[str], revision: int) -> bytes:
    return _json("1.1", revision, projects=[{"name": name} for name in projects])


def labels(entry: Entry) -> list[str]:
    """What anyone who installs this wheel should know."""
    found = []
    if entry.origin and entry.origin.jit_only:
        found.append("JIT-only: compiles its ops on first use")
    verdict = entry.origin and entry.origin.verdict
    if verdict and not verdict.is_plain_pass:
        found += [verdict.label, *(f"Known fault: {fault}" for fault in verdict.known_faults)]
    if entry.yanked is not None:
        found.append(f"yanked: {entry.yanked}" if entry.yanked else "yanked")
    return found


def _href(entry: Entry) -> str:
    # S3 reads a bare `+` as a space.
    return entry.link or ("" if entry.nested else "../") + quote(entry.name)


def _upload_time(entry: Entry) -> str | None:
    return entry.uploaded.astimezone(UTC).isoformat().replace("+00:00", "Z") if entry.uploaded else None


def _anchor(entry: Entry, passed_over: str | None) -> str:
    metadata = entry.metadata_sha256 and f"sha256={entry.metadata_sha256}"
    attributes = {
        "href": _href(entry) + (f"#sha256={entry.sha256}" if entry.sha256 else ""),
        "data-requires-python": entry.requires_python,
        "data-core-metadata": metadata,
        "data-dist-info-metadata": metadata,
        "data-upload-time": _upload_time(entry),
        "data-yanked": "yanked" if passed_over == "" else passed_over,  # some clients miss ""
    }
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value is not None)
    return f"<a {written}>{escape(entry.name)}</a>" + "".join(f" ({escape(label)})" for label in labels(entry))


def _file(entry: Entry, passed_over: str | None) -> dict[str, Any]:
    origin = entry.origin
    keys = {
        "filename": entry.name,
        "url": _href(entry),
        "hashes": {"sha256": entry.sha256} if entry.sha256 else {},
        "requires-python": entry.requires_python,
        "core-metadata": entry.metadata_sha256 and {"sha256": entry.metadata_sha256},
        "size": entry.size,
        "upload-time": _upload_time(entry),
        "yanked": False if passed_over is None else passed_over or True,
        "_verdict": origin and origin.verdict.label,
        "_tested-on": origin and origin.tested_on,
        "_known-faults": origin and origin.limits,
        "_only-loaded": (origin and origin.only_loaded) or None,
        "_mends": (origin and origin.mends) or None,
        "_untested": origin.untested if origin and not origin.tested_on else None,
        "_jit-only": True if origin and origin.jit_only else None,
    }
    return {name: value for name, value in keys.items() if value is not None}


def _page(title: str, lines: Iterable[str], revision: int) -> bytes:
    body = "".join(f"{line}<br>\n" for line in lines)
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n{GENERATOR}\n'
        f'<meta name="pypi:repository-version" content="1.1">\n<meta name="revision" content="{revision}">\n'
        f"<title>{escape(title)}</title>\n</head>\n<body>\n<h1>{escape(title)}</h1>\n{body}</body>\n</html>\n"
    ).encode()


def _json(api: str, revision: int, **keys: Any) -> bytes:
    return json.dumps({"meta": {"api-version": api, "_revision": revision}, **keys}).encode() + b"\n"


@dataclass(frozen=True)
class Link:
    """An anchor of anyone's page."""

    address: str  # without its fragment
    sha256: str | None
    attributes: dict[str, str]
    remark: str = ""  # the text up to the next anchor

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.address).path.rpartition("/")[2])

    @property
    def metadata_sha256(self) -> str | None:
        return _sha256_in(self.attributes.get("data-core-metadata") or self.attributes.get("data-dist-info-metadata"))


def parse_links(page: bytes) -> list[Link]:
    links: list[Link] = []

    class Reader(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            attributes = {name: value or "" for name, value in attrs}
            if tag == "a" and attributes.get("href"):
                with contextlib.suppress(ValueError):  # no installer can follow it either
                    parts = urlsplit(attributes["href"])
                    links.append(Link(parts._replace(fragment="").geturl(), _sha256_in(parts.fragment), attributes))

        def handle_data(self, data: str) -> None:
            if links:
                links[-1] = replace(links[-1], remark=links[-1].remark + data)

    Reader().feed(page.decode(errors="replace"))
    return links


def link_texts(page: bytes) -> set[bytes]:
    """The file names on a page of ours. This is far quicker than parsing it."""
    return set(re.findall(rb">([^<>]+)</a>", page))


def revision_of(page: bytes) -> bytes:
    found = _REVISION.search(page)
    return found[0] if found else b""


def without_revision(page: bytes) -> bytes:
    return _REVISION.sub(b"", page, count=1)


def is_ours(page: bytes) -> bool:
    return GENERATOR.encode() in page[:500]


def _sha256_in(text: str | None) -> str | None:
    return text.removeprefix("sha256=") if text and text.startswith("sha256=") else None
