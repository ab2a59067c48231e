"""A release branch falls back to the stable index, in whatever way its nightlies have gone."""

import shutil
import socket

import pytest

from apex_wheels.plan.config import load_config
from apex_wheels.records.cell import Cell
from apex_wheels.system import dead_hosts
from tests.support.world import PYTHON, write_files
from tests.support.world_index import Index
from tools.mirror.server import serve

CELL = Cell(PYTHON, "release/2.9", "gfx94X-dcgpu")
NIGHT, RELEASE = "2.9.1+rocm7.2.4", "2.9.1+rocm7.1.0"


@pytest.fixture
def nightlies(world):
    stable = Index(world.root / "stable")
    stable.add_torch(rocm="7.1.0"), stable.add_rocm("7.1.0"), stable.add_tools()
    world.configure("indexes.stable", url=stable.folder.as_uri())
    with serve(world.root / "index") as bucket:
        world.configure("indexes.per-family", url=f"{bucket.url}/{{family}}/")
        yield bucket
    dead_hosts.forget()


@pytest.mark.parametrize(
    "way", ["pages", "files", "sdk", "notice", "error pages", "closed", "silent", 301, 400, 401, 410, 501]
)
def test_each_way_in_which_nightlies_go(world, nightlies, lock, way):
    folder = world.index.folder
    with socket.socket() as host:
        host.bind(("127.0.0.1", 0))
        if way in ("closed", "silent"):
            world.configure("indexes.per-family", url=f"http://127.0.0.1:{host.getsockname()[1]}/{{family}}/")
            world.configure("environment", patience_seconds=1)
            if way == "silent":
                host.listen()
        elif way in ("pages", "sdk"):
            shutil.rmtree(folder / ("torch" if way == "pages" else "rocm-sdk-devel"))
        elif way == "notice":
            write_files(folder, {"torch/index.html": '<p>We have <a href="/news">moved</a>.</p>'})
        elif way in ("files", "error pages"):
            for wheel in folder.glob("torch/*.whl"):
                wheel.unlink() if way == "files" else wheel.write_text("<p>No such file.</p>")
        else:
            nightlies.errors += [way] * 10
        packages = lock().packages_of(CELL)
    assert packages.torch == RELEASE and "stable index" in packages.note


@pytest.mark.slow
def test_nightlies_come_first_unless_the_user_asks_for_stable(world, nightlies, lock):
    assert lock().packages_of(CELL).torch == NIGHT
    world.configure(("torch", "release/2.9"), index=["Stable", "per-family"])
    packages = lock().packages_of(CELL)
    assert (packages.torch, packages.note) == (RELEASE, "")


def test_a_refused_login_and_the_nightly_branch_do_not_fall_back(world, nightlies, lock):
    nightlies.login = "me:right"
    world.configure("indexes.per-family", url=f"{nightlies.url.replace('//', '//me:wrong@')}/{{family}}/")
    assert "asks for credentials" in lock().problem_of(CELL).cause
    config = load_config(world.home)
    assert config.indexes["stable"] not in config.indexes_of("nightly")


def test_settings_with_a_mirror_never_reach_for_amd_unasked(world, tmp_path):
    def hosts(home):
        return [index.url.split("/")[2] for index in load_config(home).indexes_of("release/2.15")]

    assert hosts(tmp_path) == ["nightly.repo.amd.com", "stable.repo.amd.com", "repo.amd.com", "repo.amd.com"]
    assert hosts(world.home) == [""]
    world.configure("indexes.stable", url="http://127.0.0.1:9/")
    assert hosts(world.home) == ["", "127.0.0.1:9"]
