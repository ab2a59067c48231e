"""A damaged cache heals itself, never reaches the user's own repository, and does not grow for ever."""

import os
import shutil
import time

import pytest

from apex_wheels.nightly.clean import trim_cache
from apex_wheels.records.settings import Cache
from apex_wheels.system import process
from apex_wheels.system.environments import READY, shared_environment, stop_using_environments
from apex_wheels.system.workspace import Workspace
from tests.support.world import commit, git, write_files


def remove(pattern):
    def damage(cache):
        paths = list(cache.glob(pattern))
        assert paths
        for path in paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    return damage


def cut(pattern, length):
    def damage(cache):
        paths = [path for path in cache.glob(pattern) if path.is_file()]
        assert paths
        for path in paths:
            content = path.read_bytes()
            path.unlink()
            path.write_bytes(content[:length])

    return damage


def state_of(repository):
    return {path: path.read_bytes() for path in (repository / ".git").rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [remove("git/*/HEAD"), remove("git/*/refs"), remove("git/*/objects"), cut("git/*/objects/**/*", 20)],
    ids=["no HEAD", "no refs", "no objects", "objects cut short"],
)
def test_a_damaged_repository_is_fetched_again_and_the_checkout_around_it_is_untouched(world, call, damage):
    commit(world.home, {".gitignore": "*\n"})
    world.env["APEX_WHEELS_CACHE"] = cache = world.home / "cache"
    call("checkout")
    shutil.rmtree(world.tree)
    damage(cache)
    before = state_of(world.home)
    assert "is damaged" in call("checkout")
    assert git(world.tree, "rev-parse", "HEAD") == git(world.apex, "rev-parse", "HEAD")
    assert state_of(world.home) == before


@pytest.mark.slow
def test_a_damaged_environment_or_digest_is_made_again_and_the_wheel_keeps_its_name(world, call):
    world.env["APEX_WHEELS_CACHE"] = cache = world.root / "cache"
    call("build")
    for damage in (
        remove("envs/*/lib/*/site-packages/torch"),
        cut("envs/*/lib/*/site-packages/torch/include/ATen/ATen.h", 5),
        cut("*/*/ready", 0),
        remove("sdks/*/lib/*/site-packages/_rocm_sdk_devel/include"),
        cut("digests/*", 0),
    ):
        damage(cache)
        assert "the wheel is reused" in call("build")


@pytest.fixture
def environments(tmp_path):
    """Three of 1 MB each, last used 0, 2 and 10 days ago."""

    def fill(folder):
        write_files(folder, {"bin/python": "", "torch": bytes(10**6)})
        return folder

    folders = {days: tmp_path / kind / f"{days:016x}" for days, kind in ((0, "envs"), (2, "sdks"), (10, "envs"))}
    for days, folder in folders.items():
        shared_environment(folder, fill)
        os.utime(folder / READY, (0, time.time() - days * 86400))
    return folders


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, [0, 2]), ({"keep_days": 1}, [0]), ({"keep_days": 30}, [0, 2, 10]), ({"max_gigabytes": 0.0015}, [0])],
)
def test_environments_go_by_age_and_by_size(tmp_path, environments, settings, kept):
    stop_using_environments()
    trim_cache(Workspace(tmp_path, tmp_path, tmp_path), Cache(**settings))
    assert [days for days, folder in environments.items() if folder.exists()] == kept


def test_an_environment_that_a_run_is_using_stays(tmp_path, environments):
    trim_cache(Workspace(tmp_path, tmp_path, tmp_path), Cache(keep_days=1, max_gigabytes=0.0001))
    assert all(folder.exists() for folder in environments.values())


@pytest.mark.slow
def test_a_build_removes_the_environment_of_a_torch_that_is_no_longer_used(world, call):
    world.env["APEX_WHEELS_CACHE"] = cache = world.root / "cache"
    write_files(old := cache / "envs" / ("a" * 16), {READY: ""})
    os.utime(old / READY, (0, 0))
    assert f"Removed {old}" in call("build")
    assert not old.exists() and list(cache.glob(f"envs/*/{READY}"))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_log_on_a_full_disk_is_named_and_does_not_block_the_program(tmp_path):
    (log := tmp_path / "compile.log").symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"No space left on device: '{log}'"):
        process.run(["seq", "100000"], log=log, timeout=60)
