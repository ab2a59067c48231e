"""Finds what earlier releases published although it is not known to be safe. It never shows a value."""

import html
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from apex_wheels.publish import first_format
from apex_wheels.publish.catalog import CATALOG_NAME, RECORDS, Catalog
from apex_wheels.publish.index import FamilyIndex
from apex_wheels.publish.inventory import Inventory
from apex_wheels.publish.store import parallel
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.public import private_places, public_manifest, public_smoke
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.system.errors import UsageError
from apex_wheels.system.findings import first_of
from apex_wheels.system.redaction import redact

WAS_PUBLIC = "Anyone may have read it, so revoke any password or token that it held"
REMOVE = f"write it again without what is not known to be safe. {WAS_PUBLIC}"
_COPY_TORCH = (
    "copy torch into the channel, so that no page names its index. If that address holds no secret, set "
    f"`public = true` for the index instead. {WAS_PUBLIC}"
)
_PLACES_NAMED = 6
_REQUIRED_BY_ADDRESS = re.compile(r"(?im)^Requires-Dist:[^@;\n]*@\s*(?:git\+)?(\S+)")


@dataclass(frozen=True)
class Leak:
    path: str  # in the index
    remedy: str
    repairable: bool = True
    public_form: bytes | None = None  # of a record. The catalog and the pages are simply written again


def suspects(inventory: Inventory) -> set[str]:
    """The texts of the catalog that no page should hold."""
    return free_texts(inventory.index) | _private_addresses(inventory)


def find(inventory: Inventory) -> Iterator[Leak]:
    index = inventory.index
    texts = suspects(inventory)
    addresses = _private_addresses(inventory)
    records = [RECORDS + name for name in sorted(index.store.listing(index.folder + RECORDS).files)]
    metadata = sorted(path for path in inventory.files if path.endswith(".metadata"))
    projects = [*sorted(inventory.existing_pages), None]
    pages = [key.removeprefix(index.folder) for project in projects for key in index.keys_of(project)]

    def examine(path: str) -> Leak | None:
        content = index.store.content(index.folder + path)
        if path.startswith(RECORDS):
            return _in_record(path, content)
        if path.endswith(".metadata"):
            remedy = f"the wheel holds it too, so delete both files and run --repair. {WAS_PUBLIC}"
            has_leaked = is_in_metadata(content, inventory.torch_files.may_name_address)
            return Leak(path, remedy, repairable=False) if has_leaked else None
        if path == CATALOG_NAME and addresses:
            return Leak(path, _COPY_TORCH)
        return Leak(path, REMOVE) if holds_one(content, texts) else None

    return filter(None, parallel(examine, [CATALOG_NAME, *pages, *records, *metadata]))


def holds_one(content: bytes, texts: Collection[str] = ()) -> bool:
    """Whether a file has one of these texts, or an address with a login."""
    text = content.decode(errors="replace")
    try:
        strings = list(_strings(json.loads(text)))
    except ValueError:
        strings = [html.unescape(text)]
    whole = "\n".join(strings)
    return redact(whole) != whole or any(suspect in whole for suspect in texts)


def is_in_metadata(metadata: bytes, may_name: Callable[[str], bool]) -> bool:
    """Whether it holds a login, or requires a package by an address that is not known to be safe."""
    headers = metadata.partition(b"\n\n")[0]  # the rest is a README, which may show a login as an example
    addresses = _REQUIRED_BY_ADDRESS.findall(headers.decode(errors="replace"))
    return holds_one(headers) or not all(map(may_name, addresses))


def free_texts(index: FamilyIndex) -> set[str]:
    catalog = index.catalog()
    if catalog.logged is not None or not catalog.revision:
        return set()
    content = index.store.content(index.folder + CATALOG_NAME)
    return first_format.free_texts(json.loads(content))


def without_logins(catalog: Catalog) -> Catalog:
    text = catalog.model_dump_json(indent=0)  # one value a line, as one URL's pattern could reach into the next
    return catalog if redact(text) == text else Catalog.model_validate_json(redact(text))


def _private_addresses(inventory: Inventory) -> set[str]:
    torches = {entry.torch for entry in inventory.catalog.ours() if not entry.torch.vetted}
    private = [torch for torch in torches if not inventory.torch_files.may_name(torch)]
    upstream = {file.url for torch in private for file in torch.all_files if file.is_upstream}
    return upstream | {torch.index for torch in private if torch.index}


def _in_record(path: str, content: bytes) -> Leak | None:
    kind = Manifest if path.endswith(".manifest.json") else SmokeRecord
    try:
        record = kind.parse(json.loads(content), path)
    except (ValueError, UsageError):  # an attestation, or a damaged record
        remedy = f"delete the file, and publish its result folder again. {WAS_PUBLIC}"
        return Leak(path, remedy, repairable=False) if holds_one(content) else None
    places = private_places(record)
    if not places and not holds_one(content):
        return None
    public = public_manifest(record) if isinstance(record, Manifest) else public_smoke(record)
    named = first_of(places, _PLACES_NAMED)
    return Leak(path, f"write it again without {named or 'its logins'}. {WAS_PUBLIC}", public_form=public.to_bytes())


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list):
        for child in value:
            yield from _strings(child)
