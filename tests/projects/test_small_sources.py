"""Small projects whose source has a habit: a version in a tag, a subfolder, a file in Git LFS."""

from pathlib import Path

import pytest

from apex_wheels.records.lock import Lock
from apex_wheels.source.tree_version import stated_version
from tests.support.extension import FILES, SETUP
from tests.support.world import commit, git, write_files
from tests.support.world_index import Index

ASKS_GIT = 'import subprocess\nreturn subprocess.check_output(["git", "describe", "--abbrev=0"], text=True).strip()'
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 4096\n"


def wheel_of(world):
    (wheel,) = world.result().glob("tiny_ext/*.whl")
    return wheel


@pytest.mark.slow
def test_a_build_sees_the_tag_that_its_lock_saw(world, call):
    setup = SETUP.replace("def find_version():", "def find_version():\n    " + ASKS_GIT.replace("\n", "\n    "))
    commit(origin := world.root / "tiny", FILES | {"setup.py": setup})
    git(origin, "tag", "v1.2.3"), git(origin, "tag", "v1.2.3rc1"), git(origin, "tag", "latest")
    commit(origin, {"later": ""})
    call("lock", "--project", origin.as_uri())
    git(origin, "tag", "v2.0")
    world.run("build", env={"APEX_WHEELS_LOCK": ".work/lock.json"})
    assert wheel_of(world).name.startswith("tiny_ext-1.2.3+")


@pytest.mark.parametrize("backend", ["setuptools_scm>=8", "hatch-vcs"])
def test_a_folder_at_a_tag_has_that_version(world, call, backend):
    commit(folder := world.root / "tiny", FILES | {"pyproject.toml": f"[build-system]\nrequires = [{backend!r}]"})
    git(folder, "tag", "v1.2.3")
    Index(world.root / "default-index").add(backend.partition(">")[0].replace("_", "-"), "8.0")
    locked = Lock.read(Path(call.json("lock", "--project", folder)["path"]))
    source = locked.sources["release/2.9"].projects["tiny_ext"]
    assert str(stated_version("tiny_ext", locked.recipes["tiny_ext"], folder, source)[0]) == "1.2.3"


@pytest.mark.parametrize(
    "address",
    [
        "{}/bindings/torch",
        "{}#subdirectory=bindings/torch/",
        "git+file://{}@master#egg=x&subdirectory=bindings%2Ftorch",
    ],
)
def test_a_project_in_a_subfolder_gets_the_whole_repository(world, call, address):
    files = {f"bindings/torch/{name}": text for name, text in FILES.items()} | {"include/shared.h": ""}
    commit(root := world.root / "library", files)
    assert call.json("recipe", address.format(root))["projects"]["tiny_ext"]["subdirectory"] == "bindings/torch"
    call("patch", "--project", address.format(root))
    assert (world.tree.with_name("tiny_ext-release2.9") / "include/shared.h").exists()


def test_a_wrong_subfolder_is_explained(world, call):
    commit(root := world.root / "library", {"bindings/setup.py": ""})
    for fragment, complaint in {"": "#subdirectory=", "#subdirectory=../x": "inside", "#subdir=x": "not known"}.items():
        assert complaint in call("recipe", f"{root}{fragment}", code=2)


def test_a_pointer_in_place_of_data_is_refused_by_name(world, call):
    write_files(world.home / "tiny", FILES | {"tiny_ext/weights.bin": POINTER, "docs/film.bin": POINTER})
    said = call("build", "--project", "./tiny", code=1)
    assert "in place of their data: tiny_ext/weights.bin\n" in said
