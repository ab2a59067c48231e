"""The software bill of materials that PEP 770 puts in a wheel, in CycloneDX's format.

It names only what the manifest's `inputs` cover, so that one file name still means one set of bytes. That leaves out
dates, origins and patches' names, and with them any credential or path.
"""

import json
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from packaging.version import Version

from apex_wheels.records.manifest import Manifest

SBOM = "sboms/apex-wheels.cdx.json"  # in the .dist-info folder


def add_sbom(folder: Path, manifest: Manifest, version: Version) -> None:
    (dist_info,) = folder.glob("*.dist-info")
    (dist_info / SBOM).parent.mkdir(exist_ok=True)
    (dist_info / SBOM).write_text(json.dumps(_bill(manifest, str(version)), indent=1) + "\n", encoding="utf-8")


def _bill(manifest: Manifest, version: str) -> dict[str, object]:
    assert manifest.versions and manifest.ops
    versions, source, platform = manifest.versions, manifest.sources[manifest.project], manifest.family.toolchain
    facts: dict[str, Sequence[str | None]] = {
        "source-commit": [source.commit],
        "edited-tree": [source.tree if source.dirty else None],
        "patch-sha256": [patch.sha256 for patch in manifest.patches],
        "gpu-target": manifest.family.targets,
        "prebuilt-op": manifest.ops.prebuilt,
        "jit-op": manifest.ops.jit,
    }
    # Not pkg:pypi: the package of this name on PyPI may be a stranger's.
    wheel = _component(manifest.recipe.distribution, version)
    wheel["properties"] = [
        {"name": f"apex-wheels:{name}", "value": value} for name, values in facts.items() for value in values if value
    ]
    needed = [_component("python", versions.python), _component(platform.name, getattr(versions, platform.name))]
    if manifest.recipe.distribution != "torch":
        needed.append(_component("torch", versions.torch, "pypi"))
    tools = [
        _component(platform.compiler_name, _version_in(versions.compiler)),
        _component("host-compiler", _version_in(versions.host_compiler)),
        *(_component(name, number, "pypi") for name, number in sorted(versions.tools.items())),
    ]
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_URL, json.dumps([wheel, needed, tools])).urn,
        "version": 1,
        "metadata": {"component": wheel, "tools": {"components": [tool | {"type": "application"} for tool in tools]}},
        "components": needed,
        "dependencies": [{"ref": wheel["bom-ref"], "dependsOn": [each["bom-ref"] for each in needed]}],
    }


def _component(name: str, version: str, kind: str = "generic") -> dict[str, object]:
    url = f"pkg:{kind}/{quote(name.lower())}@{quote(version)}"
    return {"type": "library", "bom-ref": url, "name": name, "version": version, "purl": url}


def _version_in(description: str) -> str:
    """A compiler's own words may hold the path or the URL that it was built from."""
    found = re.search(r"\d+(\.\d+)+", re.sub(r"\(.*?\)|\S*/\S*", "", description))
    return found[0] if found else "unknown"
