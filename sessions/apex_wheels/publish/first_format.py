"""Opens the catalogs of schema_version 1, which held a label for each wheel in place of its facts."""

import re
from datetime import UTC, datetime
from typing import Any

from apex_wheels.records.facts import NOT_RUN, Fact, launcher_digest
from apex_wheels.system.workspace import fingerprint

FAILED = "its smoke test failed"
_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
# What those releases wrote themselves. Any other label may quote a launcher's command or a test's output.
_FOR_VISITORS = re.compile(r"its recipe has no checks|[\w.-]+ has no GPU runner|tests are turned off for [\w.-]+")
_HARMLESS = re.compile(
    r"|[\w.-]+ needs [\w ]+, and this machine has [\w ,]+|the smoke test was not asked for|it has no smoke record"
)
_FOUND_BY_LAUNCHER = re.compile(r"`([^`]+)` (?:reported|ended with exit code)")


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    try:
        entries = [_migrated_entry(file) for file in document.get("files", ())]
    except (LookupError, TypeError, AttributeError):
        raise ValueError("its files are not those of a catalog") from None
    facts = {entry["name"]: about for entry, about in entries if about}
    return document | {"files": [entry for entry, _ in entries], "facts": facts}


def free_texts(document: dict[str, Any]) -> set[str]:
    """The labels that are not known to be safe."""
    files = document.get("files", ()) if document["schema_version"] == 1 else ()
    labels = {file["origin"].get("untested", "") for file in files if file.get("origin")}
    return {label for label in labels if not (_FOR_VISITORS.fullmatch(label) or _HARMLESS.fullmatch(label))}


def failure(wheel: str, sha256: str, label: str, at: datetime | str, deep: bool = False) -> Fact:
    launcher = _FOUND_BY_LAUNCHER.search(label)
    return Fact(
        id=fingerprint("failed", wheel, sha256),
        kind="failed",
        wheel=wheel,
        sha256=sha256,
        at=at,
        reason="launcher failed" if launcher else "check failed",
        deep=deep,
        launcher=launcher_digest(launcher[1]) if launcher else None,
    )


def _migrated_entry(file: dict[str, Any]) -> tuple[dict[str, Any], list[Fact]]:
    if not file.get("origin"):
        return file, []
    origin, name, sha256 = dict(file["origin"]), file["name"], file["sha256"]
    uploaded, label = file.get("uploaded") or _LONG_AGO, origin.get("untested", "")
    failed_at, failed_deep = origin.pop("failed_at", None), origin.pop("failed_deep", None)
    excuse = label if _FOR_VISITORS.fullmatch(label) else ""

    def fact(kind: str, **fields: Any) -> Fact:
        identity = {"id": fingerprint(kind, name, sha256), "kind": kind, "wheel": name, "sha256": sha256}
        return Fact.model_validate(identity | {"at": uploaded} | fields)

    facts = [fact("published", reason=excuse)]
    if file.get("yanked") is not None:
        facts.append(fact("yanked", reason=file["yanked"]))
    if origin.get("failed"):
        facts.append(failure(name, sha256, label, failed_at or uploaded, bool(failed_deep)))
        origin["untested"] = facts[-1].reason
    elif origin.get("tested_on"):
        facts.append(fact("passed", gpu=origin["tested_on"], known_faults=origin.get("limits") or ()))
    else:
        origin["untested"] = excuse or NOT_RUN
    return file | {"origin": origin}, facts
