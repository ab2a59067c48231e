"""Files that a release wrote must open, whole, for ever. Add a folder for a new version; never change an old one."""

import json
import shutil
from pathlib import Path

import pytest

from apex_wheels.audit.report import AuditReport
from apex_wheels.pipeline.planner import LastBuild
from apex_wheels.plan.config import load_config
from apex_wheels.publish.catalog import Catalog
from apex_wheels.publish.copy_claims import Claims
from apex_wheels.publish.destination import Marker
from apex_wheels.publish.fact_log import Change
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.receipt import Receipt
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.records.tree_state import TreeState
from apex_wheels.records.verdicts import KeptTest
from apex_wheels.system.errors import NewerFormat
from apex_wheels.system.model import Stored

STORED = Path(__file__).with_name("stored")
SAMPLES = sorted(STORED.glob("*/*.json"))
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
    "kept-test.json": KeptTest,
    "change.json": Change,
    "_torch.json": Claims,
}


def leaves(value, path=()):
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, child in children for leaf in leaves(child, (*path, key))}
    return set() if path[-1] == "schema_version" else {(path, value)}


def test_every_format_has_a_sample():
    assert set(FORMATS.values()) == set(Stored.__subclasses__())
    assert {path.name for path in SAMPLES} == set(FORMATS)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_file_opens_and_loses_nothing(path):
    rewritten = json.loads(FORMATS[path.name].read(path).to_bytes())
    assert rewritten["schema_version"] == FORMATS[path.name].current_version() > 1
    assert leaves(json.loads(path.read_text())) <= leaves(rewritten)


@pytest.mark.parametrize("name", FORMATS)
def test_a_newer_file_is_refused_as_newer_and_not_as_damaged(name):
    kind = FORMATS[name]
    with pytest.raises(NewerFormat, match="Upgrade apex-wheels"):
        kind.parse({"schema_version": kind.current_version() + 1, "unheard_of": True}, name)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/settings.toml")), ids=lambda path: path.parent.name)
def test_stored_settings_keep_their_meaning(path, tmp_path):
    shutil.copy(path, tmp_path / "apex-wheels.toml")
    config = load_config(tmp_path)
    assert config.matrix.families == ("gfx94X-dcgpu", "mi-xnack")
    assert config.families["mi-xnack"].targets == ("gfx90a:xnack+", "gfx942:xnack+")
    assert (config.build.ops, config.compiler.cache) == (("all",), "ccache")
    assert config.channels["nightly"].root == "s3://example-wheels/nightly"
    assert config.projects["mine"].env == {"MINE_VERSION": "{version}"}


def test_a_lock_of_a_newer_release_is_not_written_over(world, call):
    newer = '{"schema_version": 99}'
    (world.home / "lock.json").write_text(newer)
    assert "schema_version 99" in call("lock", "--out", "lock.json", code=2)
    assert (world.home / "lock.json").read_text() == newer
