"""The settings, locks and trees of earlier releases open whole, and their locks replay."""

import json
from pathlib import Path

import pytest

from apex_wheels.pipeline.planner import Flags, Planner
from apex_wheels.plan.torch_sources import Contents
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock
from apex_wheels.records.tree_state import TreeState
from tests.plan.old_world import ROOT, STORED, make_upstreams
from tests.support.world import PYTHON, commit
from tests.support.world_index import Index

pytestmark = pytest.mark.parametrize("release", ["39e3743", "80a1b7e"])


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items() if key != "schema_version")
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.fixture
def old(world, release):
    """The world, with the upstreams and the settings of that release's day."""
    root = world.root / "old"
    make_upstreams(root, release)
    world.home = root / "home"
    world.env["UV_DEFAULT_INDEX"] = (root / "default-index").as_uri()
    (root / "lock.json").write_text((STORED / release / "lock.json").read_text().replace(ROOT, str(root)))
    return root


def test_each_record_opens_whole(release):
    for name, record in {"lock.json": Lock, "tree-state.json": TreeState}.items():
        path = STORED / release / name
        rewritten = json.loads(record.read(path).to_bytes())
        assert is_within(json.loads(path.read_text()), rewritten) and rewritten["schema_version"] == 2


@pytest.mark.slow
def test_a_lock_installs_what_it_says_although_every_upstream_has_moved(world, old, call, monkeypatch):
    commit(old / "apex", {"notes.txt": "later"})
    (world.home / "patches/apex/0001-mend.patch").unlink()
    Index(old / "default-index").add("general", "2.0")
    Index(old / "index/gfx94X-dcgpu").add("torch", "2.9.2+rocm7.2.4")
    replay = world.env | {"APEX_WHEELS_LOCK": str(old / "lock.json")}
    call("patch", env=replay)
    assert (world.tree / "notes.txt").read_text() == "a\nmended\nc\n"
    for name, value in replay.items():
        monkeypatch.setenv(name, value)
    planner, cells = Planner(Flags(), world.home), [Cell("3.11", "release/2.9", "gfx94X-dcgpu")]
    (job,) = planner.jobs(planner.lock(cells), cells)
    job.torch.install(job.config, old / "cache", job.torch.find_python(PYTHON), old / "env", Contents(job.tools), None)
    assert sorted(path.stem for path in old.glob("env/lib/*/site-packages/*.dist-info")) == [
        "a_tool-1.0",
        "general-1.0",
        "rocm-7.2.4",
        "rocm_sdk_core-7.2.4",
        "rocm_sdk_libraries_gfx94x_dcgpu-7.2.4",
        "torch-2.9.1+rocm7.2.4",
    ]


@pytest.mark.slow
def test_the_patches_of_its_tree_can_be_saved(world, old, call, release):
    call("patch")
    TreeState.path(world.tree).write_bytes((STORED / release / "tree-state.json").read_bytes())
    commit(world.tree, {"mine.txt": "mine"}, "Mine")
    assert [Path(path).name for path in call.json("save-patches")["written"]] == ["0001-Mine.patch"]
