"""The form in which a record may be published.

No list of what secrets look like is ever complete, so this is a list of what a public record needs. Every other text is
withheld, and so is the text of any field that is added later, until it is listed here.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from apex_wheels.projects import PROJECTS
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.system.model import Stored, read_toml
from apex_wheels.system.redaction import withheld

Place = tuple[str, ...]  # the keys that lead to a text; a list adds none


def _places(table: dict[str, str]) -> frozenset[Place]:
    """`table` has the keys below each parent. A `*` stands for any one key."""
    places = set()
    for parent, keys in table.items():
        above = parent.split(".") if parent else []
        places |= {(*above, *key.split(".")) for key in keys.split()}
    return frozenset(places)


_SOURCE = "commit branch tag tag_commit chosen_by tree sha256 version"
# The names, versions and digests that this tool worked out, and the settings that can only be names or choices.
_NEEDED_OF_MANIFEST = _places({
    "": "cell project python torch gfx started",
    "sources.*": _SOURCE,
    "projects.*": "outcome version",
    "patches": "series name sha256 outcome",
    "versions": "python torch torch_commit rocm hip cuda tools.*",
    "ops": "style prebuilt jit host_only gpu_libraries",
    "mends": "*",
    "stages.*": "outcome log",
    "cache": "tool",
    "wheel": "name version sha256",
    "torch_wheel": "name version sha256",
    "lock": "created tool_version projects host_compiler.*",
    "lock.tool": _SOURCE,
    "lock.build": "ops skip_ops version_style host_compiler platform_tag max_glibc max_glibcxx",
    "lock.families.*": "targets runner",
    "lock.cells.*": "python torch gfx sources packages left_out.*",
    "lock.sources.*": "triton_version needs.*",
    "lock.sources.*.projects.*": _SOURCE,
    "lock.sources.*.patches.*": "series name content only_for.*",
    "lock.packages.*": "torch rocm triton first_hashes.*",
    "lock.recipes.*": """distribution version sha256 subdirectory pin ref series hipify hipify_script builder needs
        version_file pairs_with_torch version_variables ops optional_ops cpu_flags contents gpu_libraries programs
        ready_made_libraries host_libraries required_libraries empty_kernels drop_requirements tests""",
    "lock.recipes.*.smoke": "imports adam_dtypes norm_dtypes limits.* deep_needs.* test_files.*.skip",
})  # fmt: skip
_NEEDED_OF_SMOKE_RECORD = _places({
    "": "outcome failure cell wheel wheel_sha256 torch mode level finished beside ops.* limits.* asked.*",
    "gpu": "name arch driver",
    "timings": "name",
    "checks": "group name outcome unpassed",
})  # fmt: skip
# These are needed too, apart from an address inside one, as in `helper @ https://...`.
_NEEDED_WITHOUT_ADDRESSES = _places({
    "inputs": "*",
    "versions": "compiler host_compiler",
    "lock.sources.*": "backend_requires.*",
    "lock.packages.*": "tools pins",
    "lock.recipes.*": "requires add_requirements smoke.test_requires",
})  # fmt: skip
# Sentences that may quote anything. No replay reads them, so they are left empty.
_PROSE = {"detail", "reason", "note", "cause", "hint"}

_PUBLIC_HOST = re.compile(r"github\.com|download\.pytorch\.org|([a-z0-9-]+\.)*(repo|nightlies)\.amd\.com")
_PIPS_FRAGMENT = re.compile(r"((sha256|subdirectory|egg)=[^&]*(&|\Z))*")
_ADDRESS = re.compile(r"[A-Za-z][\w+]*://\S+")
# A switch, a small number, or only what the build fills in.
_SAYS_NOTHING = re.compile(r"\d{0,3}|true|false|on|off|yes|no|\{[a-z]+\}", re.IGNORECASE)
_SDIST_OF_THE_INDEX = re.compile(r"index:[\w.+!-]+")
_TEST_PARAMETERS = re.compile(r"(?<=\w)\[.*", re.DOTALL)
_FAILED_CHECKS_NAMED = 3


def is_public_address(url: str) -> bool:
    """Whether it lies on a host that serves everyone alike, and has no login, query or unknown fragment."""
    scheme, _, rest = url.partition("://")
    host = rest.partition("/")[0]
    if scheme != "https" or not _PUBLIC_HOST.fullmatch(host):
        return False
    parts = urlsplit(url)
    return not parts.query and bool(_PIPS_FRAGMENT.fullmatch(parts.fragment))


def public_manifest(manifest: Manifest) -> Manifest:
    document = _public(manifest.model_dump(mode="json"), (), _NEEDED_OF_MANIFEST)
    for packages in document["lock"]["packages"].values():  # links only spare a replay from asking the index
        packages["links"] = {name: url for name, url in packages["links"].items() if is_public_address(url)}
    return Manifest.model_validate(document)


def public_smoke(record: SmokeRecord) -> SmokeRecord:
    document = _public(record.model_dump(mode="json"), (), _NEEDED_OF_SMOKE_RECORD)
    for check in document["checks"]:  # a test may take its parameters from a variable
        check["name"] = _TEST_PARAMETERS.sub("", check["name"])
    public = SmokeRecord.model_validate(document)
    return public.changed(reason=_public_reason(public))


def private_places(record: Manifest | SmokeRecord) -> list[str]:
    """Where a record holds what may not be published. The values themselves are never given."""
    public: Stored = public_manifest(record) if isinstance(record, Manifest) else public_smoke(record)
    kept = set(_texts(public.model_dump(mode="json"), ()))
    found = (place for place, text in _texts(record.model_dump(mode="json"), ()) if text and (place, text) not in kept)
    return sorted({".".join(place) for place in found})


def _public_reason(record: SmokeRecord) -> str:
    if record.outcome == "passed":
        return ""
    named = record.failed_checks[:_FAILED_CHECKS_NAMED]
    if named:
        return f"failed {'; '.join(named)}"
    return record.failure or record.outcome


def _public(value: Any, place: Place, needed: frozenset[Place]) -> Any:
    match value:
        case dict():
            return {key: _public(child, (*place, key), needed) for key, child in value.items()}
        case list():
            return [_public(child, place, needed) for child in value]
        case str() if not _is_among(place, needed):
            return _public_text(value, place)
    return value


def _public_text(text: str, place: Place) -> str:
    if _is_among(place, _NEEDED_WITHOUT_ADDRESSES):
        return _ADDRESS.sub(lambda found: found[0] if is_public_address(found[0]) else withheld(found[0]), text)
    if place[-1] in _PROSE and "recipes" not in place:
        return ""
    is_known = text in _packaged_texts() or _SAYS_NOTHING.fullmatch(text) or _SDIST_OF_THE_INDEX.fullmatch(text)
    is_one_address = _ADDRESS.fullmatch(text) and is_public_address(text)
    return text if is_known or is_one_address else withheld(text)


@functools.lru_cache(maxsize=4096)
def _is_among(place: Place, patterns: frozenset[Place]) -> bool:
    return any(_matches(place, pattern) for pattern in patterns if len(pattern) == len(place))


def _matches(place: Place, pattern: Place) -> bool:
    return all(wanted in ("*", key) for wanted, key in zip(pattern, place, strict=True))


@functools.cache
def _packaged_texts() -> frozenset[str]:
    """What stands in this tool's own recipes is public already."""
    recipes = (read_toml(project.recipe_file) for project in PROJECTS)
    return frozenset(text.strip() for recipe in recipes for _, text in _texts(recipe, ())) | {"apex-wheels"}


def _texts(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    match value:
        case dict():
            for key, child in value.items():
                yield from _texts(child, (*place, key))
        case list():
            for child in value:
                yield from _texts(child, place)
        case str():
            yield place, value
