"""Projects that come from the default index by their name, and the settings that list them."""

import functools
import http.server
import json
import threading

import pytest

from apex_wheels.system.workspace import sha256_of
from tests.support.extension import FILES, write_sdist
from tests.support.world import commit, git, write_files


class Releases:
    """The default index's page of tiny-ext."""

    def __init__(self, world):
        self.folder, self.links = world.root / "default-index" / "tiny-ext", []
        self.folder.mkdir()

    def add(self, version, attributes="", hashed=True):
        file = write_sdist(self.folder / f"tiny_ext-{version}.tar.gz", FILES | {"release": version})
        self.list(file.name, f"#sha256={sha256_of(file)}" if hashed else "", attributes)
        return file

    def list(self, name, fragment="", attributes=""):
        self.links.append(f'<a href="{name}{fragment}" {attributes}>{name}</a>')
        (self.folder / "index.html").write_text("\n".join(self.links))


@pytest.fixture
def releases(world):
    return Releases(world)


def locked(call, *flags, **options):
    call("lock", *flags, **options)
    lock = json.loads((call.world.home / ".work" / "lock.json").read_text())
    return lock["sources"]["release/2.9"]["projects"]["tiny_ext"]


@pytest.mark.slow
def test_a_name_takes_the_newest_release_and_a_version_takes_that_one(releases, call):
    files = {version: releases.add(version) for version in ("1.9", "1.10", "1.2", "2.0rc1")}
    files["1.11"] = releases.add("1.11", "data-yanked")
    for word, version in {"Tiny.Ext": "1.10", "tiny_ext == 1.2.0": "1.2", "tiny-ext==1.11": "1.11"}.items():
        source = locked(call, "--project", word)
        assert (source["version"], source["sha256"], source["chosen_by"]) == (version, sha256_of(files[version]), "pin")


@pytest.mark.slow
def test_a_recipe_follows_new_releases_and_its_lock_does_not(world, releases, call):
    world.configure("projects.tiny_ext", distribution="tiny-ext")
    world.configure("matrix", projects=["tiny-ext"])
    first = releases.add("1.0", hashed=False)
    assert locked(call)["sha256"] == sha256_of(first)
    releases.add("1.1")
    replay = {"APEX_WHEELS_LOCK": ".work/lock.json", "APEX_WHEELS_CACHE": world.root / "other-cache"}
    call("checkout", "--project", "tiny-ext==1.0", env=replay)
    assert (world.home / ".work/src/tiny_ext-release2.9/release").read_text() == "1.0"
    assert "not for tiny_ext 1.1" in call("checkout", "--project", "tiny-ext==1.1", env=replay, code=2)
    assert locked(call)["version"] == "1.1"


def test_another_version_keeps_the_recipe_but_not_its_hash(world, releases, call):
    old, _ = releases.add("1.0"), releases.add("1.1")
    world.configure("projects.tiny_ext", distribution="tiny-ext", version="1.0", sha256=sha256_of(old), env={"A": "b"})
    assert locked(call, "--project", "tiny-ext")["version"] == "1.0"
    assert locked(call, "--project", "tiny-ext==1.1")["version"] == "1.1"
    assert call.json("recipe", "tiny-ext==1.1")["projects"]["tiny_ext"]["env"] == {"A": "b"}
    world.configure("projects.tiny_ext", sha256="0" * 64)
    assert "is expected" in call("lock", "--project", "tiny-ext", code=1)


def test_a_file_that_is_not_what_the_index_says_stops_the_run(releases, call):
    write_sdist(releases.add("1.0"), FILES | {"more": ""})
    assert "is expected" in call("lock", "--project", "tiny-ext", code=1)


def test_a_recipe_with_an_origin_never_takes_the_indexs_package_of_that_name(world, releases, call):
    releases.add("1.0")
    tagged = commit(origin := world.root / "tiny", FILES)
    git(origin, "tag", "v1.0")
    commit(origin, {"later": ""})
    world.configure("projects.tiny_ext", distribution="tiny-ext", origin=origin.as_uri())
    assert locked(call, "--project", "tiny-ext==1.0")["commit"] == tagged
    assert "no tag for version 1.1" in call("lock", "--project", "tiny-ext==1.1", code=2)


def test_what_the_index_cannot_give_is_explained(world, releases, call):
    releases.add("1.0")
    releases.list("tiny_ext-1.1-py3-none-any.whl")
    write_files(releases.folder.parent, {"apx/index.html": '<a href="apx-1.0.tar.gz">apx-1.0.tar.gz</a>'})
    for word, (code, complaint) in {
        "tiny-ext": (4, "as in tiny-ext==1.0"),
        "tiny-ext==3": (2, "no sdist of tiny-ext 3"),
        "tiny-ext==1.*": (2, "one exact version"),
        "tiny-ext>=1": (2, "NAME==VERSION"),
        "absent": (2, "has no project absent"),
        "apx": (2, "Did you mean apex?"),
    }.items():
        assert complaint in call("lock", "--project", word, code=code), word


def test_the_index_and_its_login_come_from_pips_settings(world, releases, call):
    class Guarded(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            super().do_GET() if self.headers["Authorization"] else self.send_error(401)

    releases.add("1.0")
    handler = functools.partial(Guarded, directory=releases.folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        write_files(world.root, {"pip.conf": f"[global]\nindex-url = http://me:hunter2@127.0.0.1:{server.server_port}"})
        settings = {"UV_DEFAULT_INDEX": "", "PIP_INDEX_URL": "", "PIP_CONFIG_FILE": world.root / "pip.conf"}
        source = call.json("checkout", "--project", "tiny-ext", env=settings)["tiny_ext"]
        server.shutdown()
    assert source["repo"] == "index:tiny_ext-1.0.tar.gz"


def test_the_folders_settings_hold_beside_those_that_the_variable_names(world, releases, call):
    releases.add("1.0")
    (world.home / "apex-wheels.toml").rename(named := world.root / "mirror.toml")
    own = '[matrix]\nprojects = ["tiny-ext"]\ntorch = ["2.8"]\n[projects.tiny_ext]\ndistribution = "tiny-ext"\n'
    write_files(world.home, {"apex-wheels.toml": own})
    assert "in: matrix.torch\n" in call("lock", env={"APEX_WHEELS_CONFIG": named})
    assert locked(call, env={"APEX_WHEELS_CONFIG": named})["version"] == "1.0"


def test_a_huge_pin_file_is_refused_unread(world, call):
    write_files(world.root / "torch", {"related_commits": ""})
    with (world.root / "torch" / "related_commits").open("wb") as file:
        file.truncate(2**40)  # sparse, and more than any machine could read into memory
    assert "larger than the limit" in call("checkout", "--torch-dir", world.root / "torch", code=1)
