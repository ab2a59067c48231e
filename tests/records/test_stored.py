"""Files that a release wrote must open, whole, for ever. Add a folder for a new version; never change an old one."""

import json
import shutil
from pathlib import Path

import pytest

from apex_wheels.audit.report import AuditReport
from apex_wheels.cli.planning import LastBuild
from apex_wheels.plan.config import load_config
from apex_wheels.publish.catalog import Catalog
from apex_wheels.publish.destination import Marker
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.receipt import Receipt
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.records.tree_state import TreeState
from apex_wheels.system.model import Stored

STORED = Path(__file__).with_name("stored")
VERSIONS = sorted(folder.name for folder in STORED.iterdir())
FORMATS = {
    "lock.json": Lock,
    "manifest.json": Manifest,
    "audit.json": AuditReport,
    "smoke.json": SmokeRecord,
    "published.json": Receipt,
    "tree-state.json": TreeState,
    "_catalog.json": Catalog,
    "_channel.json": Marker,
    "last-build.json": LastBuild,
}


def leaves(value, path=()):
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, child in children for leaf in leaves(child, (*path, key))}
    return set() if path[-1] == "schema_version" else {(path, value)}


def test_every_format_has_a_sample():
    assert set(FORMATS.values()) == set(Stored.__subclasses__())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_file_opens_and_loses_nothing(version, name):
    path = STORED / version / name
    rewritten = json.loads(FORMATS[name].read(path).to_bytes())
    assert leaves(json.loads(path.read_text())) <= leaves(rewritten)


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_settings_keep_their_meaning(version, tmp_path):
    shutil.copy(STORED / version / "settings.toml", tmp_path / "apex-wheels.toml")
    config = load_config(tmp_path)
    assert config.matrix.families == ("gfx94X-dcgpu", "mi-xnack")
    assert config.families["mi-xnack"].targets == ("gfx90a:xnack+", "gfx942:xnack+")
    assert (config.build.ops, config.compiler.cache) == (("all",), "ccache")
    assert config.channels["nightly"].root == "s3://example-wheels/nightly"
    assert config.projects["mine"].env == {"MINE_VERSION": "{version}"}
