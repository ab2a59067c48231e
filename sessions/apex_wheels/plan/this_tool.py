"""Where this copy of apex-wheels came from, for the record."""

import importlib.metadata
import json
from pathlib import Path

from apex_wheels.records.lock import TOOL, Source
from apex_wheels.system.git import git, head_of, is_checkout, try_git
from apex_wheels.system.model import read_toml
from apex_wheels.system.redaction import redact
from apex_wheels.system.workspace import PACKAGE


def this_tool() -> tuple[Source, str]:
    """Its source and its version."""
    root = PACKAGE.parents[1]
    if PACKAGE.parent.name == "sessions" and (root / "pyproject.toml").is_file():
        return _source_of_folder(root), read_toml(root / "pyproject.toml")["project"]["version"]
    distribution = importlib.metadata.distribution(TOOL)
    installed_from = json.loads(distribution.read_text("direct_url.json") or "{}")
    source = Source(repo=TOOL, commit=None)
    if vcs := installed_from.get("vcs_info"):
        source = Source(repo=installed_from["url"], commit=vcs["commit_id"], branch=vcs.get("requested_revision"))
    return source, distribution.version


def _source_of_folder(root: Path) -> Source:
    if not is_checkout(root):
        return Source(repo=TOOL, commit=None)
    commit, branch = head_of(root)
    origin = try_git(root, "config", "remote.origin.url").stdout.strip()
    # Only what goes into the tool counts: a CI job unpacks its artifacts in the same folder.
    edits = git(root, "--no-optional-locks", "status", "--porcelain", "--", "sessions", "patches")
    return Source(repo=redact(origin) or TOOL, commit=commit, branch=branch, dirty=bool(edits))
