"""After `publish` exits with 0, every way of installing leads to that wheel, or `publish` has said why not."""

import json
import shutil

import pytest

from apex_wheels.publish import upload
from apex_wheels.publish.copy_claims import claimed
from apex_wheels.publish.directory import DirectoryStore
from apex_wheels.records.manifest import Manifest
from tests.support.sites import INDEX, Desk
from tests.support.upstreams import NEW_TORCH, OLD, locked, whole_set


@pytest.fixture
def users(desk, site, fresh, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(fresh().folder))

    def versions(installers=("uv pip", "pip")):
        """What each kind of user gets today."""
        plain = [f"{name} install --no-deps --index-url {site.url}{INDEX} apex" for name in installers]
        shared = f"uv pip install --no-deps -r {site.url}{INDEX}apex-release2.9.txt"
        chosen = desk.invoke("install", "--from", site.url, "--gfx", "gfx942", "--dry", "--json").json["wheel"]
        return {chosen.split("-")[1], *(fresh().run(line)["apex"][0] for line in (*plain, shared))}

    return versions


def offered(site):
    return [each.version for each in site.packages().values() if not each.is_yanked]


@pytest.mark.slow
def test_each_of_eight_patches_reaches_users_whatever_its_digest(desk, site, build, users, fresh, public):
    lines = []
    for digest in "gahbfcde":
        build(version=f"{OLD}.h{digest}")
        lines.append(desk.dev("publish", "--json").json["published"][0]["uv"])
        assert max(offered(site)) == f"{OLD}.h{digest}"
    assert users() == {f"{OLD}.he"}
    assert fresh().run(lines[2]) == whole_set(f"{OLD}.hh")
    assert fresh().run(f"pip install --no-deps -i {site.url}{INDEX} apex=={OLD}.hh")["apex"][0] == f"{OLD}.hh"
    desk.dev("yank", f"apex=={OLD}.he")
    assert users(["uv pip"]) == {f"{OLD}.hd"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("1.10.0+src.9", "1.9.0+src.5"),  # a pin moved back
        ("1.9.0+src.5.local.hz", "1.9.0+src.5.local.dirty.ha"),  # an uncommitted edit
        ("1.2.3+src.5", "1.2.4.dev1+src.6"),  # the first commit after a tag
    ],
)
def test_a_then_b_then_a_again(desk, build, users, public, first, then):
    for version, installers in ((first, []), (then, ["pip", "uv pip"]), (first, ["uv pip"])):
        build(version=version)
        desk.dev("publish")
        assert users(installers) == {version}


def test_a_wheel_for_an_older_torch_wins_only_for_those_who_name_that_torch(desk, site, build):
    newer = build(version="1.9+b", torch=NEW_TORCH)
    desk.dev("publish")
    for version in ("1.8+z", "1.8+a", "1.10+a"):
        build(version=version)
        (wheel,) = desk.dev("publish", "--json").json["published"]
        assert f"for an older ROCm or torch than {newer.name}" in wheel["warnings"][0] and not wheel["shared"]
        if version == "1.8+a":
            assert offered(site) == ["1.8+a", "1.9+b"]
    assert "1.10+a" not in offered(site)


@pytest.mark.slow
@pytest.mark.parametrize("pythons", [">=3.10", ">=3.11"])
def test_a_pure_wheel_is_not_outranked_by_an_earlier_one_from_another_python(desk, site, build, users, public, pythons):
    build("3.10", version=f"{OLD}.hz", pure=True), build(version=f"{OLD}.hy", pure=True)
    desk.dev("publish")
    assert len(offered(site)) == 2
    build(version=f"{OLD}.ha", pure=True, pythons=pythons)
    said = desk.dev("publish").out
    if pythons == ">=3.10":
        assert users() == {f"{OLD}.ha"} and f"it is superseded by {OLD}.ha" in said
    else:  # Python 3.10 has no other
        assert f"{OLD}.hz" in offered(site) and f"Plain pip takes {OLD}.hz" in said
    desk.dev("verify-index")


@pytest.mark.slow
def test_staging_says_that_install_stays_with_the_released_wheel(desk, build, users, public):
    build()
    desk.dev("publish")
    assert "`install`" not in desk.dev("publish", "--staging").out
    build(version=f"{OLD}.2", smoke=None)
    assert f"`install` keeps taking {OLD}." in desk.dev("publish", "--staging").out
    assert users([]) == {OLD}


@pytest.mark.parametrize("address", ["git+https://s3cret@example.org/h.git", "https://example.org/h.zip?token=s3cret"])
def test_a_wheel_whose_requirement_holds_a_login_is_refused(desk, site, address):
    desk.build(requires=[f"helper @ {address}"])
    said = desk.dev("publish", code=3).err
    assert "password or token" in said and "s3cret" not in said and not site.snapshot()


def test_a_replay_of_an_older_lock_does_not_set_users_back(desk, site, monkeypatch):
    def replayed(version):
        wheel = desk.build(version=version)
        Manifest.read(wheel.with_name("manifest.json")).lock.write(desk.home / "lock.json")
        return shutil.copytree(desk.home, desk.home.with_name(version))

    monkeypatch.setenv("APEX_WHEELS_LOCK", "lock.json")
    monday, tuesday, wednesday = (Desk(replayed(version), site) for version in ("1.9+c", "1.9+b", "1.9+a"))
    tuesday.dev("publish"), wednesday.dev("publish")
    for night in (monday, tuesday):
        assert "is a replay" in night.dev("publish").err
        assert offered(site) == ["1.9+a"]
    monkeypatch.delenv("APEX_WHEELS_LOCK")
    monday.dev("publish")
    assert max(offered(site)) == "1.9+c"


def test_two_cells_that_make_one_name_do_not_pass_for_each_other(desk, site):
    desk.build(version="1.9+rocm7"), desk.build(torch="nightly", version="1.9+rocm7", payload=b"other")
    outcome = desk.dev("publish", "--json", code=3).json
    assert len(outcome["published"]) == 1 and "is taken" in outcome["refused"][0]["reason"]


def test_a_colleague_without_the_url_setting_keeps_the_stored_address(desk, site, build, public, upstream, tmp_path):
    build()
    desk.dev("publish")
    colleague = Desk(tmp_path / "colleague", site)
    colleague.build(gfx="gfx950-dcgpu", packages=locked(upstream.url))
    colleague.build(packages=locked(upstream.url))
    site.remove(f"{INDEX}_catalog.json")
    assert "file://" not in colleague.dev("publish").out
    assert not [key for key in site.snapshot() if b"file://" in (site.root / key).read_bytes()]


@pytest.mark.slow
def test_outside_dev_a_wheel_outlives_the_index_of_its_torch(desk, site, build, fresh, upstream, monkeypatch):
    desk.configure(f'[channels.nightly]\nroot = "{site.to}"\nscheduler = {{ NIGHT = "yes" }}')
    monkeypatch.setenv("NIGHT", "yes")
    build(jit=("amp_C",))
    (wheel,) = desk.invoke("publish", "--nightly", "--json").json["published"]
    shutil.rmtree(upstream.folder / "amd")
    assert fresh().run(wheel["shared"]["uv"]) == whole_set()
    assert upstream.url not in json.dumps(wheel)  # nor does the line that adds the compiler lead there
    desk.invoke("publish", "--nightly")
    desk.invoke("verify-index", "--nightly")


@pytest.mark.parametrize("kind", ["a token in its path", "signed links"])
def test_a_torch_whose_address_may_be_a_secret_is_copied_and_never_named(desk, site, build, fresh, upstream, kind):
    if kind == "signed links":
        page = upstream.folder / "amd/torch/index.html"
        page.write_text(page.read_text().replace('.whl"', '.whl?X-Amz-Credential=s3cret"'))
        build()
    else:
        shutil.move(upstream.folder / "amd", upstream.folder / "s3cret/amd")
        build(packages=locked(f"{upstream.url}/s3cret"))
    outcome = desk.dev("publish", "--json")
    assert not [key for key in site.snapshot() if b"s3cret" in (site.root / key).read_bytes()]
    assert fresh().run(outcome.json["published"][0]["uv"]) == whole_set()
    desk.dev("verify-index")


@pytest.mark.parametrize("moment", ["carry_out", "_copy_torch"])
def test_a_prune_spares_the_copy_of_torch_that_a_publisher_is_reusing(desk, site, build, fresh, monkeypatch, moment):
    build()
    desk.dev("publish", "--with-torch")
    desk.dev("yank", f"apex=={OLD}")
    real = getattr(upload, moment)

    def after_a_prune(*arguments):
        assert "Wheels deleted: 1" in desk.dev("prune", "--older-than", 0, "--yes").out
        return real(*arguments)

    monkeypatch.setattr(upload, moment, after_a_prune)
    build(version=f"{OLD}.2")
    line = desk.dev("publish", "--with-torch", "--json").json["published"][0]["uv"]
    assert fresh().run(line) == whole_set(f"{OLD}.2")


def test_a_publisher_does_not_reuse_a_copy_that_a_prune_is_deleting(desk, site, build, monkeypatch):
    build()
    desk.dev("publish", "--with-torch")
    build(version=f"{OLD}.2")
    monkeypatch.setattr("apex_wheels.publish.store.MAX_ATTEMPTS", 2)
    with claimed(DirectoryStore(site.root), [key for key in site.snapshot() if "_torch/" in key], deleting=True):
        assert "Run the command again" in desk.dev("publish", "--with-torch", code=1).err
    desk.dev("publish", "--with-torch")
