"""`doctor --upstream`: real git origins, and an index on loopback."""

import pytest

from tests.support.world import CELL, PYTHON
from tools.mirror.server import serve


@pytest.mark.slow
def test_it_says_what_each_cell_would_get_and_builds_nothing(world, call):
    pinned = world.push({"op_builder/all_ops.py": ""})
    world.index.add_torch(rocm="7.11.0a20260302", pythons=["3.9"])
    size = sum(path.stat().st_size for path in world.index.folder.glob("*/*7.2.4*.whl"))
    with serve(world.root / "index", login="me:s3cret") as bucket:
        world.configure("indexes.per-family", url=bucket.url.replace("//", "//me:s3cret@") + "/{family}/")
        (cell,) = call.json("doctor", "--upstream", env={"APEX_WHEELS_CACHE": world.root / "cache"})["cells"]
        said = call("doctor", "--upstream")
    index = f"{bucket.url}/gfx94X-dcgpu/"
    assert [cell[key] for key in ("cell", "ok", "torch", "index", "problem")] == [
        CELL,
        True,
        "2.9.1+rocm7.2.4",
        index,
        None,
    ]
    assert [cell[key] for key in ("commit", "style", "rocm", "download_bytes")] == [pinned, "jit", "7.2.4", size]
    assert all(text in said for text in (pinned[:12], "jit", "2.9.1+rocm7.2.4", index, "kB", cell["note"]))
    assert "s3cret" not in said and not (world.root / "cache" / "envs").exists()
    assert not list(world.home.rglob("lock.json"))


@pytest.mark.slow
def test_it_names_what_is_missing_and_goes_on_with_the_other_cells(world, call):
    world.configure("environment", wait_seconds=3600)
    world.pin("a" * 40, "release/2.10")
    flags = ("doctor", "--upstream", "--torch", "2.9,2.10,2.11", "--gfx", "gfx94X-dcgpu,gfx1151")
    cells = {each["cell"]: each for each in call.json(*flags, code=4)["cells"]}
    assert [name for name, each in cells.items() if each["ok"]] == [CELL] and cells[CELL]["style"] == "classic"
    no_index = cells[f"{PYTHON}-release2.9-gfx1151"]
    assert no_index["commit"] and no_index["torch"] is None and "has no ROCm torch" in no_index["problem"]
    assert f"does not have commit {'a' * 40}" in cells[f"{PYTHON}-release2.10-gfx1151"]["problem"]
    assert "no branch release/2.11" in cells[f"{PYTHON}-release2.11-gfx1151"]["problem"]
    said = call(*flags, code=4)
    assert "5 of 6 cells" in said and said.count("no branch release/2.11") == 1


def test_it_does_not_pass_a_locks_old_answers_off_as_todays(world, call):
    call("lock", "--out", "lock.json")
    assert "APEX_WHEELS_LOCK" in call("doctor", "--upstream", env={"APEX_WHEELS_LOCK": "lock.json"}, code=2)
    assert "--upstream takes" in call("doctor", "--upstream", "--need", "build", code=2)
