"""`lock`, the CI matrices, `diff` and `check-patches`."""

import json
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import Mock

import pytest

from apex_wheels.nightly.groups import MAX_JOBS, ci_matrices, group_cells
from apex_wheels.plan.config import load_config
from apex_wheels.plan.matrix import Selection
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock, Patch
from apex_wheels.system.errors import UsageError
from tests.support.results import make_lock, make_result
from tests.support.world import CELL, git, write_files
from tests.support.world_index import PYTHON

CONFIG = load_config(Path(__file__).parent)


def patch_of(line, new):
    context = [f" line {line - 1}", f"-line {line}", f"+{new}", f" line {line + 1}"]
    return "\n".join(["--- a/notes.txt", "+++ b/notes.txt", f"@@ -{line - 1},3 +{line - 1},3 @@", *context, ""])


def test_a_lock_takes_the_whole_matrix_and_a_broken_branch_takes_no_job(world, call):
    world.configure("matrix", torch=["2.8", "2.9"], families=["gfx94X-dcgpu", "gfx950-dcgpu", "gfx120X-all"])
    world.configure("families.gfx950-dcgpu", test=False)
    locked = call.json("lock", "--out", "a folder/night.json")
    assert len(locked["cells"]) == 6 and len(locked["broken"]) == 3
    assert all("release2.8" in name and "no branch release/2.8" in why for name, why in locked["broken"].items())

    env = {"APEX_WHEELS_LOCK": locked["path"], "GITHUB_OUTPUT": world.root / "outputs"}
    matrices = call.json("matrix", "--ci", "GitHub", env=env)
    assert [job["torch"] for job in matrices["build"]] == ["release/2.9"] * 3
    assert [job["runner"] for job in matrices["smoke"]] == [
        CONFIG.families[n].runner for n in ("gfx94X-dcgpu", "gfx120X-all")
    ]
    outputs = dict(line.split("=", 1) for line in env["GITHUB_OUTPUT"].read_text().splitlines())
    assert {key: json.loads(value) for key, value in outputs.items()} == matrices
    assert "No cell could be locked" in call("lock", "--torch", "2.8", code=4)


@pytest.mark.slow
def test_diff_finds_a_wheel_that_was_published_just_before_the_lock(world, call, monkeypatch):
    make_result(world.home / ".work" / "dist", PYTHON)
    for module, microsecond in (("publish.catalog", 100_000), ("plan.resolve", 900_000)):
        moment = datetime(2026, 1, 1, microsecond=microsecond, tzinfo=UTC)
        monkeypatch.setattr(f"apex_wheels.{module}.datetime", Mock(now=Mock(return_value=moment)))
    call("publish", "--dev")
    call("lock", "--out", "night.json")
    assert call.json("diff", "dev", "night.json")["old"] is not None


@pytest.mark.parametrize("table", ["projects", "recipes", "families", "sources", "packages"])
def test_a_lock_that_was_trimmed_too_far_is_refused(table):
    document = json.loads(make_lock([Cell("3.12", "nightly", "gfx90a")]).to_bytes())
    document[table].clear()
    with pytest.raises(UsageError, match=f"is not a valid Lock:\n  {table}"):
        Lock.parse(document, "lock.json")


def test_a_patch_that_was_edited_in_the_lock_is_refused():
    with pytest.raises(ValueError, match="content"):
        Patch(series="apex", name="0001.patch", content="--- a/setup.py")


def test_a_large_matrix_fits_the_job_limit_and_loses_no_cell():
    cells = Selection(families=tuple(CONFIG.families)).cells(CONFIG)
    assert len(group_cells(cells)) > MAX_JOBS
    groups = group_cells(cells, MAX_JOBS)
    assert MAX_JOBS / 2 < len(groups) <= MAX_JOBS
    assert sorted(cell.name for group in groups for cell in group.cells) == sorted(cell.name for cell in cells)
    for group in groups:
        selection = Selection.parse(CONFIG, **{axis: [value] for axis, value in group.selection.items()})
        assert set(selection.cells(CONFIG)) == set(group.cells)
    names = ci_matrices(groups, CONFIG, "azure")["build"]
    assert len(names) == len(groups) and all(re.fullmatch(r"[a-z]\w{0,99}", name) for name in names)
    with pytest.raises(UsageError, match="limit of 3 jobs"):
        group_cells(cells, 3)


def test_families_that_azure_would_spell_alike_stay_apart():
    groups = group_cells([Cell("3.12", "nightly", name) for name in ("a-b", "a.b", "x" * 200)])
    names = ci_matrices(groups, CONFIG, "azure")["build"]
    assert len(names) == 3 and max(map(len, names)) <= 100


@pytest.mark.slow
def test_diff_names_commits_packages_and_patches(world, call):
    first = git(world.apex, "rev-parse", "HEAD")
    call("lock", "--out", "old.json")
    assert "Nothing changed" in call("diff", "old.json", "old.json")
    world.push({"a": ""}, "Fix the warp size", pin=False)
    last = world.push({"b": ""}, "::error::Speed up [Adam](http://x)")
    world.index.add_torch("2.9.2", "7.2.5")
    world.index.add_rocm("7.2.5")
    world.index.add_tools("81.0")
    write_files(world.home, {"patches/apex/0001-new.patch": patch_of(5, "five")})
    call("lock", "--out", "new.json", "--ops", "all")

    changes = {(c["kind"], c["name"]): c for c in call.json("diff", "old.json", "new.json")["changes"]}
    apex = changes["commit", "apex"]
    assert (apex["old"], apex["new"], apex["cells"]) == (first, last, [CELL])
    assert [each["subject"] for each in apex["commits"]] == ["::error::Speed up [Adam](http://x)", "Fix the warp size"]
    assert [each["subject"] for each in changes["commit", "pytorch"]["commits"]] == ["Pin apex"]
    assert changes["torch", "torch"]["new"] == "2.9.2+rocm7.2.5" and changes["rocm", "ROCm"]["old"] == "7.2.4"
    assert changes["package", "build-tools"]["new"].startswith("81.0") and ("package", "ninja") not in changes
    assert changes["patch", "apex/0001-new.patch"]["old"] is None
    assert changes["setting", "build.ops"]["new"] == '["all"]'
    assert f"dropped: {last[:12]}" in call("diff", "new.json", "old.json")
    assert r"\[Adam\](http\://x)" in call("diff", "old.json", "new.json", "--markdown")

    shutil.rmtree(world.apex)
    said = call("diff", "old.json", "new.json", env={"APEX_WHEELS_CACHE": world.root / "empty"})
    assert f"{first[:12]} -> {last[:12]}" in said and "subjects cannot be fetched" in said


@pytest.mark.slow
def test_diff_takes_each_cells_last_good_wheel_from_a_channel(world, call):
    def publish(python, patch, *flags):
        dist, torch = world.home / ".work" / "dist", {"torch": f"2.9.{patch}"}
        make_result(dist, python, version=f"1.9.{patch}+py{python}", packages=torch)
        call("publish", "--dev", "--python", python, *flags)

    for python, patch in (("3.10", 0), ("3.11", 1), ("3.11", 2), ("3.11", 3)):
        publish(python, patch)
    call("yank", "--dev", "1.9.3+py3.11", "--reason", "wrong")
    publish("3.12", 4, "--staging")
    cells = [Cell(python, "release/2.9", "gfx94X-dcgpu") for python in ("3.10", "3.11", "3.12")]
    make_lock(cells, packages={"torch": "2.9.5"}).write(world.home / "night.json")
    publish("3.11", 5)  # this very night's

    assert [(c["old"], c["new"], c["cells"]) for c in call.json("diff", "dev", "night.json")["changes"]] == [
        ("2.9.0", "2.9.5", [cells[0].name]),
        ("2.9.2", "2.9.5", [cells[1].name]),
        (None, "1 with no earlier wheel", [cells[2].name]),
    ]
    assert "torch: 2.9.2 -> 2.9.5 [3.11]\n" in call("diff", "dev", "night.json")
    assert "torch: 2.9.0 -> 2.9.5\n" in call("diff", f".work/dist/{cells[0].name}", "night.json")
    assert "3 with no earlier wheel" in call("diff", "Nightly", "night.json")


def test_diff_refuses_what_it_cannot_compare(world, call):
    make_lock([Cell("3.10", "nightly", "gfx90a"), Cell("3.11", "nightly", "gfx90a")]).write(world.home / "a.json")
    make_lock([Cell(PYTHON, "release/2.9", "gfx90a")]).write(world.home / "b.json")
    write_files(world.home, {"c.json": "[]"})
    assert "no cell in common" in call("diff", "a.json", "b.json", code=2)
    assert "schema_version" in call("diff", "a.json", "c.json", code=2)
    assert "Cannot read" in call("diff", "a.json", "absent.json", code=2)


@pytest.mark.slow
def test_the_patch_check_tells_branches_apart_without_an_index(world, call):
    notes = (world.apex / "notes.txt").read_text()
    for branch, line in (("2.10", "five"), ("2.11", "other")):
        files = {"notes.txt": notes.replace("line 5\n", f"{line}\n"), "version.txt": f"1{branch[1:]}.0"}
        world.pin(world.push(files, pin=False), f"release/{branch}")
    world.configure("matrix", torch=["2.8", "2.11", "2.9", "2.10"])
    world.configure("environment", wait_seconds=3600)  # for the night; a check does not wait
    write_files(world.home, {"patches/apex/0001-five.patch": patch_of(5, "five")})
    shutil.rmtree(world.index.folder)
    found = {each["torch"][8:]: each for each in call.json("check-patches", code=1)}
    assert [found[name]["patches"][0]["outcome"] for name in ("2.9", "2.10")] == ["applied", "already merged"]
    assert "notes.txt, hunk 1" in found["2.11"]["error"] and "no branch" in found["2.8"]["error"]
    assert not world.tree.exists()
