"""What a running build says that it is doing, and what it leaves for a runner."""

import tarfile

import pytest

from apex_wheels.compile.progress import progress
from apex_wheels.compile.standalone.system import locked
from tests.support.world import wait_for


@pytest.mark.slow
def test_a_wait_for_a_compiler_slot_shows_as_such(world):
    world.env["APEX_WHEELS_CACHE"] = str(cache := world.root / "cache")
    world.run("build")
    (slots,) = cache.glob("jobs/*/slots")
    with locked(slots / "queue"):
        build = world.start("build", "--force")
        wait_for(lambda: any("waiting for a compiler slot" in progress(folder) for folder in cache.glob("scratch/*/")))
    build.communicate()
    assert build.returncode == 0


@pytest.mark.slow
def test_the_tests_that_travel_follow_the_recipe_and_must_exist(world):
    world.push({"more/test_more.py": ""})
    world.run("build")
    name = world.wheel().name
    world.configure("projects.apex", tests=["more"])
    world.run("build")
    with tarfile.open(world.result() / "tests.tar.gz") as archive:
        assert archive.getnames() == ["more", "more/test_more.py"] and world.wheel().name == name
    world.configure("projects.apex", tests=["more", "absent"])
    assert "names absent, which this source does not have" in world.run("build", code=1).said
    world.configure("projects.apex", tests=["more"])
    world.index.add("pytest", "8.0")
    world.configure(("projects", "apex", "smoke", "test_files", "more/test_gone.py"), enabled=True)
    assert "names more/test_gone.py, which this source does not have" in world.run("build", code=1).said
