"""A project with no recipe, up to its lock: what is read from it, and where it may come from."""

import functools
import http.server
import json
import shutil
import threading
import zipfile

import pytest

from apex_wheels.plan import sdist
from apex_wheels.plan.metadata import SCM_VARIABLE, work_out_recipe
from apex_wheels.system.workspace import sha256_of
from tests.support.extension import FILES, write_sdist
from tests.support.world import commit, git, write_files


def recipe_of(files):
    return work_out_recipe(lambda name: files[name].encode() if name in files else None, "/work/the-folder")


def source_of(call, project, name="tiny_ext"):
    return call.json("checkout", "--project", project)[name]


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"setup.py": 'setup(name="a")'}, "a"),
        ({"setup.py": '\ufeffNAME = "a"\r\nsetuptools.setup(name=NAME)\r\n'}, "a"),
        ({"setup.py": 'setup(name="a" if os.getenv("OPS", "1") == "1" else "a-lite")'}, "a"),
        ({"setup.py": 'setup(name="b")', "pyproject.toml": '\ufeff[project]\nname = "a"'}, "a"),
        ({"setup.py": "setup(name=find())", "PKG-INFO": "Metadata-Version: 2.1\nName: a\n"}, "a"),
        ({"setup.py": "setup()", "setup.cfg": "[metadata]\nname = a\n"}, "a"),
        ({"setup.py": 'N = "a"\nN += "-rocm"\nsetup(name=N)'}, "the-folder"),
    ],
)
def test_each_place_that_states_a_name(files, name):
    assert recipe_of(files)["distribution"] == name


def test_build_requirements_come_from_every_place_and_leave_torch_to_the_cell():
    files = {
        "pyproject.toml": '[build-system]\nrequires = ["setuptools<60", "Torch>=2.7,<2.8", "packaging >= 21"]',
        "setup.cfg": "[options]\nsetup_requires =\n  cmake>=3\n",
        "setup.py": "import numpy as np, stranger\nfrom packaging import version\nsetup(setup_requires=['psutil'])",
    }
    assert recipe_of(files)["requires"] == ["packaging >= 21", "psutil", "cmake>=3", "numpy"]


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ('os.getenv("FORCE_CUDA", "0") == "1"', {"FORCE_CUDA": "1"}),
        ('os.getenv("MY_FORCE_BUILD", "FALSE") == "TRUE"', {"MY_FORCE_BUILD": "TRUE"}),
        ('os.environ.get("MY_FORCE_BUILD", "").lower() in ("on", "true")', {"MY_FORCE_BUILD": "on"}),
        ('is_set("FORCE_CUDA")', {"FORCE_CUDA": "1"}),
        ('os.getenv("GPU_ARCHS", "native").split(";")', {"GPU_ARCHS": "{targets}"}),
        ('os.getenv("FORCE_ONLY_CUDA") or os.getenv("MY_FORCE_CXX11_ABI")  # FORCE_CUDA', {}),
    ],
)
def test_a_switch_gets_the_value_that_the_project_takes_for_yes(line, env):
    assert recipe_of({"setup.py": line})["env"] == env


def test_setuptools_scm_is_told_the_version():
    files = {"pyproject.toml": '[build-system]\nrequires = ["setuptools_scm>=8"]'}
    assert recipe_of(files)["version_variables"] == [SCM_VARIABLE]


def test_a_recipes_name_outranks_a_folder_of_that_name(world, call):
    write_files(world.home / "apex", FILES)
    assert source_of(call, "apex", "apex")["repo"] == world.apex.as_uri()
    assert source_of(call, "./apex")["repo"] == str(world.home / "apex")


def test_a_folder_of_a_project_with_a_recipe_keeps_that_recipe(world, call):
    recipe = call.json("recipe", world.apex)["projects"]["apex"]
    assert (recipe["origin"], recipe["pin"]) == (str(world.apex), "folder")
    assert recipe["ops"] == ["amp_C", "fused_layer_norm_cuda"]


@pytest.mark.slow
def test_an_origin_gives_its_default_branch_or_its_newest_tag(world, call):
    origin, commits = world.root / "tiny", {}
    for tag in ("v1.9.0", "v1.10.0", "v1.2.0", "v1.11.0rc1", "very-old"):
        commits[tag] = commit(origin, FILES | {"notes": tag}, branch="main")
        git(origin, "tag", "-a", tag, "-m", tag)
    assert source_of(call, origin.as_uri())["branch"] == "main"
    assert source_of(call, f"git+{origin.as_uri()}@v1.2.0")["commit"] == commits["v1.2.0"]
    world.configure("projects.tiny_ext", distribution="tiny-ext", origin=origin.as_uri())
    assert source_of(call, "tiny-ext")["branch"] == "main"
    world.configure("projects.tiny_ext", ref="v*")
    assert source_of(call, "tiny_ext")["commit"] == commits["v1.10.0"]
    world.configure("projects.tiny_ext", ref="v2.*")
    assert "has no release tag like v2.*" in call("checkout", "--project", "tiny_ext", code=4)


@pytest.mark.slow
def test_an_sdist_is_fetched_by_hash_and_a_lock_replays_it_on_another_machine(world, call, tmp_path):
    file = write_sdist(tmp_path / "tiny_ext-2.1.2.tar.gz", FILES | {".gitignore": "*.cu\n", ".git/config": "?"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://user:hunter2@127.0.0.1:{server.server_port}/{file.name}"
        assert "is expected" in call("recipe", f"{url}#sha256={'0' * 64}", code=1)
        world.configure("projects.tiny_ext", distribution="tiny-ext", origin=url, sha256=sha256_of(file).upper())
        call("lock", "--project", "tiny_ext")
        lock = (world.home / ".work" / "lock.json").read_text()
        source = json.loads(lock)["sources"]["release/2.9"]["projects"]["tiny_ext"]
        assert (source["sha256"], source["chosen_by"]) == (sha256_of(file), "pin") and "hunter2" not in lock

        replay = {"APEX_WHEELS_LOCK": ".work/lock.json", "APEX_WHEELS_CACHE": tmp_path / "other-cache"}
        call("checkout", env=replay)
        tree = world.home / ".work" / "src" / "tiny_ext-release2.9"
        assert git(tree, "rev-parse", "HEAD") == source["commit"] and (tree / "csrc" / "kernel.cu").exists()
        write_sdist(file, FILES | {"more": ""})
        shutil.rmtree(tmp_path / "other-cache")
        assert "is expected" in call("checkout", env=replay, code=1)
        server.shutdown()


def test_a_zip_is_an_sdist_too(world, call):
    with zipfile.ZipFile(world.home / "my, ext.zip", "w") as archive:
        for name, text in FILES.items():
            archive.writestr(f"tiny/{name}", text)
    assert call.json("recipe", "my, ext.zip")["projects"]["tiny_ext"]["env"] == {"FORCE_CUDA": "1"}


def test_what_is_no_project_is_explained(world, call, monkeypatch):
    home, outside = world.home, world.root / "outside"
    outside.mkdir()
    whole = write_sdist(home / "whole.tar.gz").read_bytes()
    write_files(home, {"cut.tar.gz": whole[:-200], "page.zip": "<html>", "empty/notes": "", "a.whl": ""})
    write_sdist(home / "up.tar.gz", {"../../up": ""})
    write_sdist(home / "link.tar.gz", {"link/file": ""}, links={"link": outside})
    for project, complaint in {
        "./absent": "no such folder or file",
        "absent.tar.gz": "no sdist at",
        "apx": "Did you mean apex?",
        "empty": "holds no setup.py or pyproject.toml",
        "a.whl": "is not an sdist",
        "cut.tar.gz": "not a whole tar or zip",
        "page.zip": "not a whole tar or zip",
        "up.tar.gz": "leads out of the archive",
        "link.tar.gz": "leads out of the archive",
    }.items():
        assert complaint in call("build", "--project", project, code=2), project
    assert not list(outside.iterdir())
    monkeypatch.setattr(sdist, "MAX_BYTES", 100)
    assert "over the limit" in call("build", "--project", "whole.tar.gz", code=2)
