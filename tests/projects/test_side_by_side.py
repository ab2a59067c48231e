"""Another project beside apex: in one cell, and in a user's interpreter."""

import json
import venv
from importlib.metadata import distributions

import pytest

from apex_wheels.system.workspace import exclusive
from tests.support import binaries
from tests.support.extension import FILES
from tests.support.results import TORCH
from tests.support.world import CELL, wait_for, write_files


@pytest.mark.slow
def test_two_projects_share_one_torch_and_neither_waits_for_the_other(world, call):
    world.env["APEX_WHEELS_CACHE"] = cache = world.root / "cache"
    world.index.add("helper", "1.0", {"helper.py": ""})
    write_files(world.home / "tiny", FILES | {"pyproject.toml": '[build-system]\nrequires = ["helper"]\n'})
    world.push({"csrc/norm.cu": "// stub: sleep 600\n"})
    world.configure("compiler", jobs=3)
    apex = world.start("build")
    try:
        wait_for(lambda: list(cache.glob("scratch/*/running/*")))
        call("build", "--project", "tiny")
        assert "needs gfx942" in call("smoke", "--project", "tiny_ext", code=1)
        assert apex.poll() is None
        manifest = world.result() / "tiny_ext" / "manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"stages": {}, "projects": {}}))
        assert "interrupted" in call("status", "--project", "tiny_ext", code=1), "apex's run is not its own"
    finally:
        apex.terminate()
        apex.communicate()
    assert len(list(cache.glob("envs/*/lib/*/site-packages/torch"))) == 1
    assert len(list(cache.glob("envs/*/lib/*/site-packages/helper.py"))) == 1


@pytest.mark.slow
def test_a_shared_torch_does_not_bring_another_locks_versions(world, call):
    world.env["APEX_WHEELS_CACHE"] = cache = world.root / "cache"
    world.index.add("rocm-sdk-core", "7.2.4", requires=["helper"])
    for version in ("1.0", "2.0"):
        world.index.add("helper", version)
        call("hipify")
    found = distributions(name="helper", path=list(map(str, cache.glob("envs/*/lib/*/site-packages"))))
    assert sorted(each.version for each in found) == ["1.0", "2.0"]
    assert len(list(cache.glob("envs/*/lib/*/site-packages/torch"))) == 1


def test_clean_spares_a_cell_in_which_any_project_is_at_work(world, call):
    write_files(world.result() / "tiny_ext", {"logs/compile.log": ""})
    with exclusive(world.home / ".work" / "locks" / f"tiny_ext {CELL}"):
        call("clean")
    assert (world.result() / "tiny_ext").exists()


def test_doctor_examines_any_installed_project(world, call):
    venv.create(world.root / "env", symlinks=True)
    site = next((world.root / "env").glob("lib/*/site-packages"))
    write_files(
        site, binaries.wheel_members({"torch/__init__.py": "", "torch/version.py": "hip = '7.2'"}, "torch", TORCH)
    )
    words = ("doctor", "--interpreter", world.root / "env", "--project", "torch-scatter", "--gfx")
    assert "has no torch-scatter" in call(*words, "gfx942", code=1)

    files = {"torch_scatter/_scatter_cuda.so": binaries.library(hip=[binaries.plain_bundle(["gfx942"])])}
    write_files(site, binaries.wheel_members(files, "torch_scatter", "2.1.2", requires=["torch>=2", f"torch=={TORCH}"]))
    assert f"torch-scatter and torch: built for torch {TORCH}" in call(*words, "gfx942")
    assert "no code for gfx950 in torch_scatter/_scatter_cuda.so" in call(*words, "gfx950", code=1)
