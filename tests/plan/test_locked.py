"""Whatever is installed was locked by hash, also what only running a project tells."""

import json

import pytest

from apex_wheels.environment.pythons import smoke_environment
from apex_wheels.pipeline.planner import Flags, Planner
from apex_wheels.plan.late_pins import lock_for_wheel
from apex_wheels.plan.packages import pinned_version
from apex_wheels.records.cell import Cell
from apex_wheels.system.errors import ApexWheelsError
from tests.support.extension import FILES, SETUP
from tests.support.world import PYTHON, write_files
from tests.support.world_index import Index

CELL = Cell(PYTHON, "release/2.9", "gfx94X-dcgpu")
BACKEND = """\
from setuptools import build_meta
from setuptools.build_meta import build_wheel


def get_requires_for_build_wheel(config_settings=None):
    return [*build_meta.get_requires_for_build_wheel(config_settings), "for" + "-building"]
"""


@pytest.fixture
def default_index(world):
    return Index(world.root / "default-index")


def wheel_requiring(world, *lines):
    Index(world.root / "ours").add("apex", "1.0", requires=lines)
    return next(world.root.glob("ours/apex/*.whl"))


def job_of(world, locked):
    return Planner(Flags(), world.home).jobs(locked, [CELL])[0]


@pytest.mark.slow
def test_what_a_backend_asks_for_and_a_setup_works_out_is_locked_and_replayed(world, call, default_index):
    setup = SETUP.replace("setup(name", "setup(install_requires=['-'.join(['for', 'running'])], name")
    pyproject = '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n'
    write_files(world.home / "tiny", FILES | {"setup.py": setup, "own.py": BACKEND, "pyproject.toml": pyproject})
    for name in ("for-building", "for-running"):
        default_index.add(name, "1.0")
    assert "asking its build backend" in call("lock", "--project", "./tiny")
    assert "asking its build backend" not in call("lock", "--project", "./tiny")
    for name in ("for-building", "for-running"):
        default_index.add(name, "2.0")
    world.run("build", env={"APEX_WHEELS_LOCK": ".work/lock.json"})
    manifest = json.loads((world.result() / "tiny_ext/manifest.json").read_text())
    (packages,) = manifest["lock"]["packages"].values()
    assert manifest["versions"]["tools"]["for-building"] == "1.0"
    assert any(pin.startswith("for-running==1.0 --hash=") for pin in packages["pins"])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["a patch", "a patch to an sdist", "the recipe"])
def test_a_requirement_that_the_user_adds_is_in_the_lock(world, call, default_index, how):
    default_index.add("added", "1.0")
    value = "['add' + str('ed')]" if "sdist" in how else "['added']"
    (old,) = (line for line in SETUP.splitlines() if line.startswith("setup("))
    new = old.replace("setup(", f"setup(install_requires={value}, ")
    patch = f"--- a/setup.py\n+++ b/setup.py\n@@ -18,2 +18,2 @@\n # more\n-{old}\n+{new}\n"
    write_files(
        world.home / "tiny", FILES | ({"PKG-INFO": "Name: tiny-ext\nVersion: 2.1.2\n"} if "sdist" in how else {})
    )
    recipe = call.json("recipe", "./tiny")["projects"]["tiny_ext"]
    world.configure("projects.tiny_ext", **recipe | {"add_requirements": ["added"] * (how == "the recipe")})
    write_files(world.home, {} if how == "the recipe" else {"patches/tiny_ext/1.patch": patch})
    assert ("asking its build backend" in call("lock", "--project", "tiny_ext")) == ("sdist" in how)
    assert "added==1.0 --hash=" in (world.home / ".work/lock.json").read_text()


@pytest.mark.parametrize("line", ["late", "held[more]"])
def test_a_package_that_the_lock_does_not_hold_is_never_installed(world, lock, default_index, tmp_path, line):
    default_index.add("late", "1.0")
    default_index.add("held", "1.0", requires=["late; extra == 'more'"], extras=["more"])
    world.configure("projects.apex", requires=["held"])
    with pytest.raises(ApexWheelsError, match="late"):
        smoke_environment(job_of(world, lock()), wheel_requiring(world, line), tmp_path / "env")
    assert not list(tmp_path.glob("env/lib/*/site-packages/late*"))


def test_what_only_the_wheel_tells_is_pinned_and_moves_no_other_pin(world, lock, default_index):
    default_index.add("held", "1.0")
    world.configure("projects.apex", requires=["held"])
    job = job_of(world, lock())
    default_index.add("held", "2.0"), default_index.add("deeper", "1.0")
    default_index.add("late", "1.0", requires=["held", "deeper", "torch"])
    pins = lock_for_wheel(job, wheel_requiring(world, "late", "torch")).packages_of(CELL).pins
    assert [pinned_version(pins, name) for name in ("held", "late", "deeper")] == ["1.0"] * 3
    assert set(job.packages.pins) < set(pins) and all("--hash=" in pin for pin in pins)


@pytest.mark.parametrize("depth", ["direct", "indirect"])
def test_other_bytes_of_a_locked_package_stop_the_install(world, lock, default_index, tmp_path, depth):
    default_index.add("direct", "1.0", requires=["indirect"]), default_index.add("indirect", "1.0")
    world.configure("projects.apex", requires=["direct"])
    job = job_of(world, lock())
    default_index.add(depth, "1.0", {"other.py": ""}, requires=["indirect"] * (depth == "direct"))
    with pytest.raises(ApexWheelsError, match="has changed since it was locked"):
        smoke_environment(job, wheel_requiring(world, "direct"), tmp_path / "env")
