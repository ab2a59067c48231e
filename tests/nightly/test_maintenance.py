"""`status`, `clean`, and TheRock's outputs and manifests."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from junitparser import JUnitXml

from apex_wheels.cli.ci import write_github_outputs
from apex_wheels.nightly.therock import version_outputs
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Problem
from apex_wheels.records.manifest import Manifest, Stage
from apex_wheels.system.redaction import withheld
from apex_wheels.system.workspace import exclusive
from tests.support.results import TORCH, VERSION, make_lock, make_result
from tests.support.world import git, write_files

FAMILY = "gfx94X-dcgpu"


@pytest.fixture
def dist(world):
    return world.home / ".work" / "dist"


def rewrite(wheel, **changes):
    path = wheel.with_name("manifest.json")
    Manifest.read(path).changed(**changes).write(path)


def test_status_reconciles_the_plan_with_the_results(world, dist, call):
    cells = [Cell(f"3.{minor}", "release/2.9", FAMILY) for minor in range(10, 21)]
    lock = make_lock(cells)
    late = lock.cells[cells[10].name].changed(problem=Problem(cause="no torch yet", exit_code=4))
    lock = lock.changed(cells=lock.cells | {cells[10].name: late})
    lock.write(world.home / "lock.json")

    def result(number, stages=None, **options):
        wheel = make_result(dist, cells[number].python, **options)
        rewrite(wheel, lock=lock.only([cells[number]]), **({"stages": stages} if stages else {}))
        return wheel

    result(0)
    result(1, smoke="failed", reason="wrong | <b>gradient</b>\x1b[31m\n::error::x")
    result(2, smoke=None)
    result(3, {"compile": Stage(outcome="failed", seconds=75, log="logs/compile.log", exit_code=1)})
    result(4, {"compile": Stage(outcome="running")})
    result(5, {"compile": Stage(outcome="running")})
    rewrite(result(6), lock=lock.changed(created=lock.created - timedelta(days=1)))
    result(7).with_name("manifest.json").write_text("{")
    result(8).unlink()
    env = {"APEX_WHEELS_LOCK": "lock.json"}
    with exclusive(world.home / ".work" / "locks" / cells[5].name):
        rows = call.json("status", "--junit", "out/cells.xml", code=1, env=env)
    assert [row["outcome"] for row in rows] == [
        *("passed", "failed", "not tested", "failed", "interrupted", "running"),
        *("no report", "failed", "failed", "no report", "upstream"),
    ]
    assert (rows[3]["stage"], rows[3]["seconds"]) == ("compile", 75)
    assert rows[3]["log"] == str(dist / cells[3].name / "logs/compile.log")
    (suite,) = JUnitXml.fromfile(str(world.home / "out/cells.xml"))
    assert (suite.tests, suite.failures, suite.skipped) == (11, 8, 2)

    assert r"wrong \| \<b\>gradient" in call("status", "--markdown", code=1, env=env)
    assert "1 min 15 s" in (said := call("status", code=1, env=env)) and "\x1b" not in said and "\n::" not in said
    call("status", "--python", "3.10,3.12", env=env)
    assert "no verdict came from" in call("status", "--python", "3.12", "--require-tests", code=1, env=env)
    world.configure(("families", FAMILY), test=False)
    assert "turned off" in call("status", "--python", "3.12", "--require-tests", env=env)


def test_status_without_a_lock_takes_the_last_plan_and_all_other_results(world, dist, call):
    assert call.json("status") == []
    make_result(dist, "3.10")
    old = make_result(dist, "3.11")
    long_ago = datetime(2000, 1, 1, tzinfo=UTC)
    rewrite(old, started=long_ago, lock=Manifest.read(old.with_name("manifest.json")).lock.changed(created=long_ago))
    make_result(dist, "3.12")  # as after a replay of another lock
    lock = make_lock([Cell(python, "release/2.9", FAMILY) for python in ("3.11", "3.12")])
    lock.changed(created=lock.created - timedelta(hours=1)).write(dist.with_name("lock.json"))
    found = {row["python"]: row["outcome"] for row in call.json("status", code=1)}
    assert found == {"3.10": "passed", "3.11": "no report", "3.12": "passed"}


def test_clean_spares_what_cannot_be_made_again(world, dist, call):
    published, staged, busy, stray = (make_result(dist, f"3.{minor}") for minor in (10, 11, 12, 13))
    call("publish", "--dev", "--python", "3.10,3.12,3.13")
    call("publish", "--dev", "--staging", "--python", "3.11")
    shutil.copy(stray, stray.with_name("copy.whl"))
    write_files(dist, {"mine/notes.txt": ""})
    cache = world.root / "cache"
    write_files(
        cache,
        {f"{name}/file": "x" * 5000 for name in (f"envs/{'a' * 16}", "envs/mine", "ccache", f"scratch/{'b' * 16}")},
    )
    env = {"APEX_WHEELS_CACHE": cache}

    with exclusive(world.home / ".work" / "locks" / busy.parent.name):
        plan = call.json("clean", "--dry", "--caches", env=env)
        assert published.exists()
        assert call.json("clean", "--caches", env=env) == plan | {"dry": False}
    removed = [item for item in plan["items"] if not item["spared"]]
    assert [item["path"] for item in removed] == [str(published.parent), str(cache / "scratch" / ("b" * 16))]
    assert plan["freed"] == sum(item["size"] for item in removed) > 5000
    assert not published.exists() and all(path.exists() for path in (staged, busy, stray, dist / "mine"))
    call("clean", env=env)
    assert (cache / "ccache").exists()
    assert "Freed" in call("clean", "--caches", env=env)
    assert [path.parent.name for path in cache.rglob("file")] == ["mine"]
    assert len(list(world.home.glob(".work/index/dev/v2/*/*.whl"))) == 3


@pytest.mark.slow
def test_clean_spares_every_kind_of_edit(world, call):
    world.push({".gitignore": "*.log\n"})
    call("patch")
    edits = {
        "uncommitted": lambda tree: write_files(tree, {"notes.txt": "mine"}),
        "committed": lambda tree: git(tree, "commit", "--allow-empty", "-m", "Mine"),
        "branch": lambda tree: git(tree, "branch", "mine"),
        "stash": lambda tree: (write_files(tree, {"notes.txt": "mine"}), git(tree, "stash")),
        "ignored": lambda tree: write_files(tree, {"run.log": ""}),
    }
    for name, edit in edits.items():
        edit(shutil.copytree(world.tree, world.tree.with_name(name)))
    call("clean")
    assert {path.name for path in world.tree.parent.iterdir()} == set(edits)


def manifests(dist):
    return [Manifest.read(path) for path in sorted(dist.rglob("manifest.json"))]


def test_each_output_comes_from_its_own_wheel(dist):
    make_result(dist)
    assert version_outputs(manifests(dist)) == {"apex_version": VERSION, "torch_version": TORCH}
    make_result(dist, project="pytorch", version="2.9.1+built")
    make_result(dist, project="torchaudio", version="2.9.0+audio")
    make_result(dist, project="torchvision", version="0.24.0", audit="failed")
    expected = {"torch_version": "2.9.1+built", "torchaudio_version": "2.9.0+audio"}
    assert version_outputs(manifests(dist)) == expected | {"apex_version": VERSION}


def test_an_output_that_cells_disagree_on_is_left_out(dist):
    make_result(dist, "3.11", version="1.9.0+a")
    make_result(dist, "3.12", version="1.9.0+b")
    assert version_outputs(manifests(dist)) == {"torch_version": TORCH}


def test_a_value_cannot_set_another_output(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "outputs"))
    write_github_outputs({"one": "1\nother=2"})
    assert (tmp_path / "outputs").read_text() == "one=1 other=2\n"


def test_the_export_has_therocks_keys_names_and_place(world, dist, call):
    assert "--run-id" in call("export-therock", code=2)
    assert "no audited wheel" in call("export-therock", "--run-id", "7", code=3)
    source = {"branch": "release/1.9.0", "repo": "https://user:secret@example.invalid/a.git"}
    make_result(dist, "3.10", source=source)
    make_result(
        dist, "3.10", project="pytorch", version="2.9.1+built", source={"branch": "release/2.9", "chosen_by": "branch"}
    )
    make_result(dist, "3.10", project="torchvision", version="0.24.0")
    make_result(dist, "3.11")
    call("export-therock", "--to", "out", env={"GITHUB_RUN_ID": "42"})
    folder = world.home / "out/42-linux/manifests" / FAMILY
    document = json.loads((folder / "therock-manifest_torch_py3.10_release-2.9.json").read_text())
    assert set(document) == {"schema_version", "pytorch", "pytorch_vision", "apex", "therock"}
    assert document["apex"] == {
        "repo": withheld("https://example.invalid/a.git"),
        "commit": "a" * 40,
        "version": VERSION,
    }
    assert (document["pytorch"]["branch"], document["pytorch"]["version"]) == ("release/2.9", "2.9.1+built")
    assert document["therock"]["version"] == "7.2.4"

    by_platform = ["export-therock", "--to", "out", "--run-id", "42", "--no-per-python"]
    assert "Several Pythons" in call(*by_platform, code=3)
    call(*by_platform, "--python", "3.11")
    assert (folder / "therock-manifest_torch_linux_release-2.9.json").is_file()
    assert "not a run's id" in call("export-therock", "--run-id", "../up", code=2)


@pytest.mark.parametrize(
    "words", [("diff", "~nobody-here/a", "~nobody-here/b"), ("doctor", "--interpreter=~nobody-here")]
)
def test_a_mistyped_home_folder_is_only_a_missing_path(call, words):
    assert "~nobody-here" in call(*words, code=2)
