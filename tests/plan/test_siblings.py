"""A run takes in the team's projects that its own projects need, and builds those first."""

import pytest

from apex_wheels.nightly.groups import Group, split_by_project
from apex_wheels.records.lock import Lock
from tests.support.team import write_project
from tests.support.world import git
from tests.support.world_index import Index


@pytest.fixture
def lock_of(world, call):
    requires = {"top": ["Middle>=1"], "middle": ["base"], "base": [], "apart": [], "tester": [], "quiet": []}
    requires["base"] = ["apart; extra == 'more'"]
    for name, needed in requires.items():
        world.configure(f"projects.{name}", distribution=name, origin=write_project(world.root / name, requires=needed))
    world.configure("projects.tester.smoke", test_requires=["base"])
    world.configure("projects.quiet", needs=["apart"])
    world.configure("matrix", projects=["top", "middle", "base", "tester", "quiet"])

    def lock(*words):
        path = world.home / call.json("lock", *words)["path"]
        return Lock.read(path)

    return lock


@pytest.mark.parametrize(
    ("asked", "built"),
    [("top", ("base", "middle", "top")), ("tester", ("base", "tester")), ("quiet", ("apart", "quiet"))],
)
def test_what_is_needed_is_built_first_and_never_taken_from_an_index(lock_of, asked, built):
    lock = lock_of("--project", asked)
    (entry,) = lock.cells.values()
    assert lock.projects_of(entry.cell) == built and not entry.problems
    assert not any(pin.startswith(built) for pin in lock.packages_of(entry.cell).pins)


def test_projects_that_need_each_other_are_both_built(world, lock_of):
    world.configure("projects.apart", needs=["quiet"])
    lock = lock_of("--project", "apart")
    (entry,) = lock.cells.values()
    assert set(lock.projects_of(entry.cell)) == {"apart", "quiet"}


@pytest.mark.slow
def test_a_job_holds_the_projects_that_need_each_other(lock_of):
    lock = lock_of()
    whole = Group(tuple(entry.cell for entry in lock.cells.values()), lock.projects)
    parts = split_by_project(whole, lock)
    assert [part.projects for part in parts] == [("apart", "quiet"), ("base", "middle", "tester", "top")]
    assert len({part.name for part in parts}) == 2
    (together,) = split_by_project(whole, lock, most=1)
    assert (together.name, set(together.projects)) == (whole.name, set(lock.projects))


@pytest.mark.slow
@pytest.mark.parametrize("listed", ["by its address", "only as a recipe"])
def test_a_sibling_is_found_however_the_settings_name_it(world, call, listed):
    origin = write_project(world.root / "base")
    (world.root / "base").rename(world.root / "repository")
    origin = origin.removesuffix("base") + "repository"
    world.configure("projects.top", distribution="top", origin=write_project(world.root / "top", requires=["base"]))
    if listed == "by its address":
        world.configure("matrix", projects=["top", f"git+{origin}", f"git+{origin}-gone"])
    else:
        world.configure("projects.base", distribution="base", origin=origin)
    assert set(Lock.read(world.home / call.json("lock", "--project", "top")["path"]).projects) == {"top", "base"}


def test_a_sibling_that_a_build_requires_is_not_taken_from_an_index(world, call, lock_of):
    Index(world.root / "default-index").add("base", "99")
    world.configure("projects.apart", requires=["base"])
    assert "apart asks for base while it is built" in call("lock", "--project", "apart")


@pytest.fixture
def seer(world):
    """Writes a project with that `install_requires`, beside an index that has a stranger's torchvision."""
    Index(world.root / "default-index").add("torchvision", "99")
    Index(world.root / "default-index").add("models", "1", requires=["torchvision"])
    world.index.add("pytest", "8.0")
    world.configure("projects.torchvision", origin=write_project(world.root / "torchvision"), pin="related-commits")
    world.configure("projects.torchvision", version="1.0", requires=[], smoke={"test_requires": [], "test_files": {}})
    git(world.root / "torchvision", "tag", "v1.0")

    def write(install_requires, **recipe):
        setup = f"from setuptools import setup\nsetup(name='seer', install_requires={install_requires})\n"
        origin = write_project(world.root / "seer", files={"setup.py": setup})
        world.configure("projects.seer", distribution="seer", origin=origin, **recipe)

    return write


@pytest.mark.slow
@pytest.mark.parametrize(
    ("required", "recipe", "built"),
    [
        ("['torchvision']", {}, {"torchvision", "seer"}),
        ("['torch' + 'vision']", {}, {"torchvision", "seer"}),
        ("['models']", {"needs": ["torchvision"]}, {"torchvision", "seer"}),
        ("['torchvision']", {"drop_requirements": ["TorchVision"]}, {"seer"}),
        ("""['torchvision; sys_platform == "win32"']""", {}, {"seer"}),
    ],
)
def test_a_packaged_project_is_built_and_never_taken_from_the_default_index(world, call, seer, required, recipe, built):
    seer(required, **recipe)
    lock = Lock.read(world.home / call.json("lock", "--project", "seer")["path"])
    (entry,) = lock.cells.values()
    assert set(lock.projects_of(entry.cell)) == built and not entry.problems
    assert not any(pin.startswith("torchvision") for pin in lock.packages_of(entry.cell).pins)


def test_a_torchvision_that_another_package_brings_is_refused(call, seer):
    seer("['models']")
    assert 'Add "torchvision" to the project' in call("lock", "--project", "seer", code=2)


def test_projects_that_rule_out_each_others_requirements_are_both_named(world, call):
    for name, needed in (("early", "six<2"), ("late", "six>=2")):
        Index(world.root / "default-index").add("six", "1" if "<" in needed else "2")
        world.configure(
            f"projects.{name}", distribution=name, origin=write_project(world.root / name, requires=[needed])
        )
    assert "early requires six<2, and late requires six>=2" in call("lock", "--project", "early,late", code=None)


@pytest.mark.parametrize(
    ("pyproject", "reason"),
    [
        (
            '[build-system]\nrequires = ["setuptools", "Torch>=2.10"]',
            "Torch>=2.10, and the cell has torch 2.9",
        ),
        ('[project]\nrequires-python = ">=3.99"', "requires python>=3.99, and the cell has python 3."),
    ],
)
def test_a_cell_that_the_project_rules_out_is_left_out(world, call, pyproject, reason):
    origin = write_project(world.root / "picky", files={"pyproject.toml": pyproject})
    world.configure("projects.picky", distribution="picky", origin=origin)
    assert reason in call("lock", "--project", "picky", code=None)


@pytest.mark.slow
def test_a_reused_wheel_is_imported_again_beside_a_changed_sibling(world, call):
    for name, code, requires in (("base", "old = 1", []), ("top", "from base import old", ["base"])):
        world.configure(f"projects.{name}", distribution=name, origin=write_project(world.root / name, code, requires))
    call("build", "--project", "top")
    assert call("build", "--project", "top").count("the wheel is reused") == 2
    write_project(world.root / "base", "new = 1")
    said = call("build", "--project", "top", code=1)
    assert "no longer imports beside its siblings" in said and "cannot import name 'old'" in said
