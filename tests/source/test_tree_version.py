"""Where a wheel's base version comes from."""

import pytest

from apex_wheels.plan.metadata import SCM_VARIABLE
from apex_wheels.plan.version import UNSTATED
from apex_wheels.records.lock import Source
from apex_wheels.records.recipe import Recipe
from apex_wheels.source.tree_version import stated_version
from apex_wheels.system.errors import StageFailed
from tests.support.world import SETUP_PY, write_files

RECIPE = Recipe(distribution="apex", origin="file:///apex", pairs_with_torch="1.{minor}")
BUILD_SYSTEM = '[build-system]\nrequires = ["setuptools"]\n'
SETUP = 'import torch\nfrom setuptools import setup\ncheck(version="9")\nsetup(name="apex", version={})\n'


@pytest.mark.parametrize(
    ("files", "version", "file"),
    [
        ({"version.txt": "1.9.0", "setup.py": SETUP.format('"0.1"')}, "1.9.0", "version.txt"),
        ({"pyproject.toml": BUILD_SYSTEM, "setup.py": SETUP.format('"0.1"')}, "0.1", "setup.py"),
        ({"setup.py": "\ufeff" + SETUP.format("'0.1'").replace("\n", "\r\n")}, "0.1", "setup.py"),
        (
            {"pyproject.toml": '[project]\nversion = "0.2"\n', "setup.py": SETUP.format('"0.1"')},
            "0.2",
            "pyproject.toml",
        ),
    ],
)
def test_each_place_that_states_a_version(tmp_path, files, version, file):
    write_files(tmp_path, files)
    found, where = stated_version("apex", RECIPE, tmp_path)
    assert (str(found), where) == (version, file)


@pytest.mark.parametrize("setup", [SETUP.format("find_version()"), "<<<<<<< HEAD\n", ""])
def test_a_version_that_only_running_the_tree_would_tell_is_explained(tmp_path, setup):
    write_files(tmp_path, {"setup.py": setup, "pyproject.toml": '[project]\ndynamic = ["version"]\n'})
    with pytest.raises(StageFailed, match=r"no version\.txt, and neither pyproject\.toml nor setup\.py"):
        stated_version("apex", RECIPE, tmp_path)


def test_without_a_pairing_the_build_itself_may_tell_the_version(tmp_path):
    write_files(tmp_path, {"setup.py": SETUP.format("find_version()")})
    assert stated_version("any", RECIPE.changed(pairs_with_torch=None), tmp_path)[0] == UNSTATED


def test_setuptools_scm_needs_a_tag_or_an_sdist(tmp_path):
    recipe = RECIPE.changed(pairs_with_torch=None, version_variables=(SCM_VARIABLE,))
    assert (
        str(stated_version("any", recipe, tmp_path, Source(repo="", commit=None, branch="conv1d-v1.2.post1"))[0])
        == "1.2.post1"
    )
    with pytest.raises(StageFailed, match="takes its version from git's tags"):
        stated_version("any", recipe, tmp_path, Source(repo="", commit=None, branch="main"))
    write_files(tmp_path, {"PKG-INFO": "Name: any\nVersion: 1.3\n"})
    assert str(stated_version("any", recipe, tmp_path)[0]) == "1.3"


def test_a_misspelled_version_file_is_not_passed_over(tmp_path):
    write_files(tmp_path, {"setup.py": SETUP.format('"0.1"')})
    with pytest.raises(StageFailed, match="has no VERSOIN"):
        stated_version("apex", RECIPE.changed(version_file="VERSOIN"), tmp_path)


@pytest.mark.slow
def test_a_pin_whose_version_was_not_yet_raised_builds_with_a_warning(world):
    world.push({"version.txt": "1.8.0\n"})
    assert "release/2.9 pairs with apex 1.9, but version.txt says 1.8.0" in world.run("build").said
    assert world.wheel().name.startswith("apex-1.8.0+")


@pytest.mark.slow
def test_a_tree_without_a_version_file_builds(world):
    (world.apex / "version.txt").unlink()
    world.push({"setup.py": SETUP_PY.replace('os.environ.get("BUILD_VERSION", "0")', '"0.1"')})
    world.run("build")
    assert world.wheel().name.startswith("apex-0.1+")
