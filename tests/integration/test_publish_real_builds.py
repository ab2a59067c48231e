"""Real builds, published one after another: every way of installing gives the files of the last one."""

import itertools
import zipfile

import pytest

from tests.support.gpu_world import make_testable
from tests.support.sites import INDEX
from tests.support.upstreams import Environment, use_default_index
from tests.support.world import write_files
from tools.mirror.server import serve

ON_A_GPU = {"STAND_IN_GPU": "gfx942"}
PATCH = "--- /dev/null\n+++ b/apex/fix{0}.py\n@@ -0,0 +1 @@\n+NUMBER = {0}\n"


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.endswith("/RECORD")}


@pytest.fixture
def url(world, monkeypatch):
    (root := world.root / "channel").mkdir()
    use_default_index(monkeypatch, world.env["UV_DEFAULT_INDEX"], world.env["UV_CACHE_DIR"])
    with serve(root) as server:
        world.configure("channels.dev", root=str(root), url=f"{server.url}/")
        yield f"{server.url}/"


def test_patches_a_setting_and_a_way_back_each_reach_every_user(world, call, url):
    make_testable(world)
    environments = (Environment(world.root / f"env{number}") for number in itertools.count())
    follower, chooser = next(environments), next(environments)  # they keep what they installed before

    def release(installers=("uv pip",)):
        world.run("build", env=ON_A_GPU)
        (published,) = call.json("publish", "--dev")["published"]
        assert not published["warnings"]
        users = {"the requirements file": follower, "install": chooser}
        follower.execute(published["shared"]["uv"])
        call("install", "--from", url, "--gfx", "gfx942", env={"VIRTUAL_ENV": chooser.folder})
        for installer in installers:
            users[installer] = next(environments)
            users[installer].execute(f"{installer} install --no-deps --index-url {url}{INDEX} apex")
        files = files_in(world.wheel())
        for way, user in users.items():
            assert [name for name in files if (user.site / name).read_bytes() != files[name]] == [], way
        return published["wheel"], files

    _, unpatched = release()
    for number in (1, 2, 3):
        write_files(world.home, {f"patches/apex/{number}.patch": PATCH.format(number)})
        a, patched = release()
        assert f"apex/fix{number}.py" in patched.keys() - unpatched.keys()

    world.configure("build", host_flags=["-Damp=renamed"])
    b, changed = release(["uv pip", "pip"])
    assert b != a and any(b"renamed" in changed[name] for name in changed if name.endswith(".so"))

    # Whichever of the two has the higher version, one of these steps goes against the order of the versions.
    world.configure("build", host_flags=[])
    assert release(["uv pip", "pip"]) == (a, patched)
