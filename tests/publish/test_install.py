"""`apex-wheels install`, into environments other than the tool's own."""

import functools
import json
import os
import shutil

import pytest

from apex_wheels.consumer import environment
from tests.support import binaries
from tests.support.sites import INDEX, get
from tests.support.upstreams import HERE, NEW, NEW_TORCH, OLD_TORCH, whole_set
from tools.mirror.server import serve


@functools.cache
def ops(target="gfx942"):
    library = binaries.library(hip=[binaries.plain_bundle([target])])
    return {f"{op}.cpython-311.so": library for op in ("amp_C", "fused_layer_norm_cuda")}


@pytest.fixture
def user(fresh, monkeypatch):
    made = fresh()
    monkeypatch.setenv("VIRTUAL_ENV", str(made.folder))
    monkeypatch.setattr(environment, "working_chips", lambda: ["gfx942"])
    return made


@pytest.fixture
def install(desk, site, user):
    return lambda *words, code=0: desk.invoke("install", "--from", site.url, *words, code=code)


@pytest.fixture
def published(desk, build):
    """Two torch branches, and decoys for another Python and another GPU."""
    wheels = [build(files=ops()), build(HERE, "release/2.11", version=NEW, torch=NEW_TORCH, files=ops())]
    build("3.10", version="9+python")
    build(gfx="gfx950-dcgpu", version="9+gpu")
    desk.dev("publish")
    return wheels


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_empty_environment_gets_the_newest_wheel_with_its_torch(published, site, install, user, installer):
    if installer == "pip":
        user.add_pip()
    with serve(site.root) as server:  # the folder was published with no thought of this address
        site.url = f"{server.url}/index.html"
        report = install("--json").json
    assert report["wheel"] == published[1].name and ("-m pip install" in report["command"]) == (installer == "pip")
    assert user.packages() == whole_set(NEW, NEW_TORCH)
    assert len(report["checks"]) >= 5 and all(check["ok"] for check in report["checks"])


@pytest.mark.slow
def test_the_installed_torch_decides_and_is_not_fetched_again(published, install, user, upstream):
    user.run(f"uv pip install --no-deps --index-url {upstream.url}/amd/ torch=={OLD_TORCH}")
    shutil.rmtree(upstream.folder / "amd/torch")
    line = install("--dry").out
    assert list(user.packages()) == ["torch"]
    assert user.run(line) == whole_set()


def test_where_nothing_fits_the_nearest_are_listed_with_why(published, install, user):
    before = user.run("uv pip install torch==3")
    (user.site / "torch/version.py").touch()
    outcome = install("--json", code=1)
    assert (outcome.json["wheel"], outcome.json["command"]) == (None, None) and user.packages() == before
    nearest = [(each["wheel"].split("-")[1], each["why"]) for each in outcome.json["nearest"]]
    assert nearest[0] == (NEW, [f"it needs torch {NEW_TORCH}, and 3 is installed"])
    why = dict(nearest)
    assert "for Python 3.10" in why["9+python"][0] and "for gfx950-dcgpu" in why["9+gpu"][0]
    assert user.run(f"uv {outcome.err.splitlines()[-1]}") == whole_set(NEW, NEW_TORCH)


@pytest.mark.parametrize("name", ["gfx950", "GFX950-dcgpu"])
def test_gfx_names_a_family_or_a_chip(published, install, name):
    assert install("--gfx", name, "--dry", "--json").json["wheel"].startswith("apex-9+gpu")


@pytest.mark.slow
def test_a_family_that_only_the_publisher_knows_can_be_named(published, site, desk, install):
    (site.root / "v2/gfx950-dcgpu").rename(site.root / "v2/theirs")
    desk.dev("verify-index", "--repair")
    assert "/v2/theirs/apex-9" in install("--gfx", "theirs", "--dry").out


def test_a_yanked_wheel_and_one_for_a_newer_glibc_are_passed_over(published, desk, site, install):
    desk.dev("yank", published[1].name)
    assert install("--dry", "--json").json["wheel"] == published[0].name
    key = f"{INDEX}_catalog.json"
    site.put(key, get(site.url + key).replace(b'none-any.whl","project', b'none-manylinux_2_99_x86_64.whl","project'))
    assert "manylinux_2_99_x86_64, which this system cannot run" in install("--dry", code=1).err


def test_only_the_dev_channel_offers_a_staged_wheel(desk, site, build, install, user):
    wheel = build(smoke=None)
    desk.dev("publish", "--staging")
    outcome = install("--dry", "--json")
    assert outcome.json["wheel"] == wheel.name and "staging" in outcome.err and "Untested" in outcome.err
    advice = desk.invoke("doctor", "--interpreter", user.folder, "--gfx", "gfx942", "--to", site.to, "--json", code=1)
    assert advice.json["install"]["uv"] == outcome.json["command"] and "staging" in advice.json["install"]["note"]
    site.put("_channel.json", b'{"schema_version": 1, "channel": "release"}')
    assert "it is only in staging" in install(code=1).err


@pytest.mark.slow
def test_an_index_of_the_first_release_gives_the_same_packages(published, site, install, user):
    (record,) = site.root.glob(f"{INDEX}_records/{published[1].name}.*.manifest.json")
    record.write_bytes(published[1].with_name("manifest.json").read_bytes())  # that release withheld nothing
    catalog = json.loads(get(f"{site.url}{INDEX}_catalog.json"))
    for file in catalog["files"]:
        del file["origin"]["torch"]["files"]
    site.put(f"{INDEX}_catalog.json", json.dumps(catalog).encode())
    install()
    assert user.packages() == whole_set(NEW, NEW_TORCH)


@pytest.mark.slow
def test_a_wheel_that_fails_the_check_or_does_not_install_is_an_error(desk, site, build, install):
    wheel = build(files=ops("gfx90a"))
    desk.dev("publish")
    sound = wheel.read_bytes()
    site.put(INDEX + wheel.name, build(payload=b"swapped").read_bytes())
    assert "Hash mismatch" in install(code=1).err
    site.put(INDEX + wheel.name, sound)
    outcome = install(code=1)
    assert "no code for gfx942" in outcome.out and "doctor --interpreter" in outcome.err


def test_without_an_activated_environment_path_decides(published, install, user, fresh, tmp_path, monkeypatch):
    of_uvx = tmp_path / "archive-v0" / "abc"
    of_uvx.parent.mkdir()
    fresh().folder.rename(of_uvx)
    monkeypatch.delenv("VIRTUAL_ENV")
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setenv("PATH", f"{of_uvx}/bin:{user.folder}/bin:{os.environ['PATH']}")
    assert f"--python '{user.folder}/bin/python'" in install("--dry").out


@pytest.mark.slow
def test_a_password_in_the_address_is_used_and_not_shown(published, desk, site, user):
    with serve(site.root, login="me:hunter2") as server:
        assert "answers 401" in desk.invoke("install", "--from", server.url, code=4).err
        outcome = desk.invoke("install", "--from", server.url.replace("//", "//me:hunter2@"), "--json")
    assert "apex" in user.packages() and "hunter2" not in outcome.out + outcome.err


def test_wrong_usage(published, desk, site, install, monkeypatch):
    for address, message in [
        ("", "--from is missing"),
        ("s3://bucket", "neither a web address nor a folder"),
        (site.root / INDEX, f"Try {site.url}\n"),
        (desk.home, "is not a channel's root"),
    ]:
        assert message in desk.invoke("install", f"--from={address}" if address else "--dry", code=2).err
    assert "Did you mean gfx942" in install("--gfx", "gfx9422", code=2).err
    monkeypatch.setattr(environment, "working_chips", list)
    assert "--gfx" in install(code=2).err


def test_a_released_jit_wheel_comes_before_an_older_untested_one(desk, build, install):
    build(version="1.0+prebuilt", smoke=None)
    desk.dev("publish", "--staging")
    released = build(version="1.0+jit", jit_only=True)
    desk.dev("publish")
    assert install("--dry", "--json").json["wheel"] == released.name
