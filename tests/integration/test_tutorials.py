"""The tutorials, typed as they are written: on the mirror, or in the small world where a step needs a GPU."""

import os
import secrets
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import extension
from tests.support.gpu_world import make_testable
from tests.support.reader import follow
from tests.support.team import write_team
from tests.support.upstreams import Environment
from tests.support.world import REPOSITORY, write_files
from tests.support.world_index import PYTHON
from tools.mirror.server import serve

TUTORIALS = REPOSITORY / "docs" / "tutorials"
ON_A_GPU = "<!-- From here on, the test uses a stand-in GPU. -->"
CHANNEL = "https://wheels.example.org/dev"
IDENTITY = {f"GIT_{role}_{key}": "reader" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}


def page(name):
    return (TUTORIALS / f"{name}.md").read_text()


@pytest.fixture
def checkout(mirror, tmp_path):
    """A folder that works as a clone does, and shares this checkout's environment and mirror."""
    folder = tmp_path / "checkout"
    write_files(folder, {"dev": f'#!/bin/sh\ncd {shlex.quote(str(REPOSITORY))} && exec ./dev "$@"\n'})
    for name in ("noxfile.py", "development.py", "tasks.py"):
        (folder / name).write_bytes((REPOSITORY / name).read_bytes())
    for name in (".venv", ".mirror"):
        (folder / name).symlink_to(REPOSITORY / name)
    return folder


@pytest.fixture
def on_gpu(world):
    """The variables of a machine that has a gfx942."""
    make_testable(world)
    write_files(world.home, {"tasks.py": (REPOSITORY / "tasks.py").read_text()})
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | world.env | {"STAND_IN_GPU": "gfx942", "PATH": tools}


def test_every_tutorial_has_a_test():
    for path in TUTORIALS.iterdir():
        assert f'page("{path.stem}")' in Path(__file__).read_text()


def test_release_a_wheel_as_far_as_staging(checkout):
    follow(page("release-a-wheel").split(ON_A_GPU)[0], checkout, os.environ)


def test_release_a_wheel_from_the_gpu_on(world, on_gpu):
    world.run("build")
    follow(page("release-a-wheel").split(ON_A_GPU)[1], world.home, on_gpu)


def test_change_a_kernel(checkout):
    # The compiler cache outlives the test, and would already hold the edit as it is written.
    text = page("change-a-kernel").replace("define ILP 8/", f"define ILP (8 + 0 * {secrets.randbelow(10**9)})/")
    follow(text, checkout, os.environ | IDENTITY)


def add_environment(world, folder):
    """Makes `env` in the folder, and gives the variables that keep its pip to the world's default index."""
    user = Environment(folder / "env")
    user.add_pip()
    write_files(user.folder, {"bin/pip": '#!/bin/sh\nexec python -m pip "$@"\n'})
    return {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": world.env["UV_DEFAULT_INDEX"]}


def test_run_an_index(world, on_gpu):
    write_team(world.home)
    (world.home / "site").mkdir()
    world.index.add("pytest", "8.0", requires=["build-tools"])  # which leads to this environment's own
    del world.settings["matrix"]  # the reader writes that table
    world.configure("compiler")
    with serve(world.home / "site") as server:
        text = page("run-an-index").replace(CHANNEL, server.url).replace("3.11", PYTHON)
        follow(text, world.home, on_gpu | add_environment(world, world.home))


def test_install_a_wheel(world, on_gpu):
    root, home = world.root / "channel", world.root / "user"
    root.mkdir()
    no_other_index = add_environment(world, home)
    with serve(root) as server:
        world.configure("channels.dev", root=str(root), url=server.url)
        world.run("build", env=on_gpu)
        world.run("publish", "--dev")
        follow(page("install-a-wheel").replace(CHANNEL, server.url), home, on_gpu | no_other_index)


def test_build_your_extension(world, on_gpu):
    package = extension.FILES["tiny_ext/__init__.py"] + "total = sum\n"
    write_files(world.home / "tiny-ext", extension.FILES | {"tiny_ext/__init__.py": package})
    follow(page("build-your-extension"), world.home, on_gpu)
