"""A published wheel keeps installing, or `verify-index` says that it does not."""

import hashlib
import json
import os
import shutil
from urllib.parse import quote

import pytest

from apex_wheels.publish import leaks
from tests.support.publish_suite import backdate, problems, records
from tests.support.sites import INDEX, STAGING, get
from tests.support.upstreams import HERE, NEW, NEW_TORCH, OLD, OLD_TORCH, ROCM, TORCH_BYTES, locked, offer, whole_set
from tools.mirror.server import serve

TORCH_FILE = f"torch-{OLD_TORCH}-py3-none-any.whl"


def copies(site):
    return sorted(key.rpartition("/")[2] for key in site.snapshot() if key.startswith("_torch/"))


def torch_bytes(server):
    return sum(count for path, count in server.sent.items() if path.endswith(TORCH_FILE))


def the_problem(desk, wheel):
    outcome = desk.dev("verify-index", "--json", code=1)
    assert problems(outcome) == {("cannot be installed", wheel.name)}
    return outcome.json["problems"][0]["remedy"]


@pytest.mark.parametrize("ranges", [True, False])
def test_checking_downloads_no_torch(desk, build, upstream, ranges):
    build()
    desk.dev("publish")
    upstream.ranges, large = ranges, upstream.folder / "amd/torch" / TORCH_FILE
    if not ranges:  # more than fits in the sockets' buffers, and no zip, so that reading it to the end would fail
        os.truncate(large, 200 * TORCH_BYTES)
    desk.dev("verify-index")
    assert 0 < torch_bytes(upstream) < large.stat().st_size / 10


@pytest.mark.parametrize("project", ["torch", "rocm-sdk-core", "amd-torch-device-gfx942"])
def test_a_file_that_was_deleted_upstream_is_reported(desk, build, upstream, project):
    wheel = build()
    build(HERE, "release/2.11", version=NEW, packages={"torch": NEW_TORCH, "installed": True})
    desk.dev("publish")
    shutil.rmtree(upstream.folder / "amd" / project)
    remedy = the_problem(desk, wheel)
    assert f"it needs {project} " in remedy and "yank" in remedy and "--with-torch" in remedy
    desk.dev("yank", wheel.name)
    desk.dev("verify-index")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_that_was_replaced_upstream_is_reported(desk, build, upstream, ranges):
    upstream.ranges, torch = ranges, upstream.folder / "amd/torch" / TORCH_FILE
    first_hashes = {"torch": hashlib.sha256(torch.read_bytes()).hexdigest()}
    wheel = build(packages=locked(upstream.url) | {"first_hashes": first_hashes})
    desk.dev("publish")
    desk.dev("verify-index")
    offer(upstream.folder / "amd", "torch", OLD_TORCH, "rebuilt")
    assert "is another file now; yank" in the_problem(desk, wheel)


def test_a_copy_that_has_changed_is_reported(desk, site, build):
    wheel = build()
    desk.dev("publish", "--with-torch")
    (key,) = (key for key in site.snapshot() if key.endswith(TORCH_FILE))
    site.put(key, (site.root / key).read_bytes().replace(b"amd", b"bad"))
    assert f"the copy {key} has changed" in the_problem(desk, wheel)


@pytest.mark.parametrize("gone", ["amd/torch", f"amd/torch/{TORCH_FILE}", "amd"])
def test_a_wheel_whose_torch_is_gone_does_not_replace_one_that_installs(desk, site, build, fresh, upstream, gone):
    build()
    line = desk.dev("publish", "--with-torch", "--json").json["published"][0]["shared"]["uv"]
    build(version=f"{OLD}.2", torch=NEW_TORCH)
    path = upstream.folder / gone.replace(OLD_TORCH, NEW_TORCH)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "nobody could install it without its torch" in desk.dev("publish", code=3).err
    assert fresh().run(line) == whole_set()


@pytest.mark.parametrize("project", ["cxxfilt", "numpy"])  # the wheel requires one, and its torch the other
def test_a_general_requirement_that_cannot_be_met_is_reported(desk, build, upstream, project):
    wheel = build()
    desk.dev("publish")
    (upstream.folder / "pypi" / project / "index.html").write_text("")
    remedy = the_problem(desk, wheel)
    assert "cannot be met" in remedy and project in remedy


@pytest.mark.parametrize("ending", [".metadata", ""])
def test_a_file_that_answers_403_to_strangers_is_reported(desk, site, build, public, tmp_path, ending):
    wheel = build()
    desk.dev("publish")
    public.folder = shutil.copytree(site.root, tmp_path / "what strangers see")
    (public.folder / INDEX / f"{wheel.name}{ending}").unlink()
    assert f"{quote(wheel.name)}{ending} answers 403; let anonymous users read" in the_problem(desk, wheel)


def test_the_publishers_netrc_does_not_help_the_check(desk, build, public, tmp_path, monkeypatch):
    wheel = build()
    desk.dev("publish")
    public.login = "me:secret"
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert "answers 401" in the_problem(desk, wheel)


@pytest.mark.slow
def test_with_torch_copies_each_file_once_and_the_lines_outlive_the_upstream(
    desk, site, build, fresh, upstream, public
):
    build(), build("3.10"), build(gfx="gfx950-dcgpu")
    plan = desk.dev("publish", "--with-torch", "--staging", "--dry", "--json").json
    assert torch_bytes(upstream) == 0 and not site.root.exists()
    desk.dev("publish", "--with-torch", "--staging")
    assert {*plan["pages"], *(key for each in plan["published"] for key in each["uploads"])} == set(site.snapshot())
    assert torch_bytes(upstream) == (upstream.folder / "amd/torch" / TORCH_FILE).stat().st_size
    shutil.rmtree(upstream.folder / "amd")

    published = desk.dev("publish", "--with-torch", "--json").json["published"]
    assert [name.partition("-")[0] for name in copies(site)] == [
        *("amd_torch_device_gfx942", "amd_torch_device_gfx950", "rocm", "rocm_sdk_core", "torch")
    ]
    (wheel,) = (each for each in published if each["cell"] == f"{HERE}-release2.9-gfx94X-dcgpu")
    for line in (wheel["pip"], wheel["uv"], wheel["shared"]["uv"]):
        assert fresh().run(line) == whole_set()
    (listed,) = site.packages(project="torch").values()
    assert hashlib.sha256(get(listed.url)).hexdigest() == listed.digests["sha256"]
    before = site.snapshot()
    desk.dev("publish", "--with-torch")
    desk.dev("verify-index")
    assert site.snapshot() == before


@pytest.mark.slow
def test_torch_can_be_copied_later_and_a_lost_copy_again(desk, site, build, fresh, upstream):
    wheel = build()
    desk.dev("publish")
    assert "Updated" in desk.dev("publish", "--with-torch").out
    site.remove(next(key for key in site.snapshot() if key.endswith(TORCH_FILE)))
    assert "copy it again" in the_problem(desk, wheel)
    line = desk.dev("publish", "--with-torch", "--json").json["published"][0]["uv"]
    shutil.rmtree(upstream.folder / "amd")
    assert fresh().run(line) == whole_set()


def test_files_of_one_name_from_two_indexes_are_kept_apart(desk, site, build, upstream):
    build()
    build(gfx="gfx950-dcgpu", packages=locked(upstream.url) | {"index": f"{upstream.url}/pypi/"})
    desk.dev("publish", "--with-torch")
    assert len({get(site.packages(index, "torch")[TORCH_FILE].url) for index in (INDEX, "v2/gfx950-dcgpu/")}) == 2


def test_a_torch_that_is_gone_or_is_not_the_locked_one_is_not_copied(desk, site, build, upstream):
    packages = locked(upstream.url)
    build(packages=packages | {"pins": (f"torch=={OLD_TORCH} --hash=sha256:{'0' * 64}",)})
    build("3.10", torch="2.8.0+gone")
    good = build("3.13", "release/2.11", version=NEW, torch=NEW_TORCH)
    said = desk.dev("publish", "--with-torch", code=3).err
    assert "does not have the SHA-256 that the lock" in said and "no longer has torch 2.8.0+gone" in said
    assert list(site.packages()) == [good.name] and TORCH_FILE not in copies(site)


def test_a_file_without_a_hash_upstream_gets_the_one_that_the_build_saw(desk, build, fresh, upstream):
    build(packages=locked(upstream.url) | {"first_hashes": {"rocm-sdk-core": "0" * 64}})
    assert "Hash mismatch" in fresh().run(desk.dev("publish", "--json").json["published"][0]["uv"], ok=False)


def test_a_private_torch_index_is_copied_with_the_settings_password(desk, site, build, upstream):
    with serve(upstream.folder, login="me:secret") as private:
        desk.configure(f'[indexes.multi-arch]\nurl = "{private.url.replace("//", "//me:secret@")}/amd/"')
        build(packages=locked(private.url))
        assert "secret" not in desk.dev("publish", "--with-torch", "--json").out
    assert TORCH_FILE in copies(site)
    assert not [key for key in site.snapshot() if b"secret" in (site.root / key).read_bytes()]


@pytest.mark.slow
def test_prune_removes_a_copy_with_the_last_wheel_that_needs_it(desk, site, build, upstream):
    build()
    desk.dev("publish", "--with-torch", "--staging")
    desk.dev("publish", "--with-torch")
    build(version=f"{OLD}.2", torch=NEW_TORCH)
    desk.dev("publish", "--with-torch", "--staging")
    desk.dev("publish", "--with-torch")
    everything = copies(site)
    backdate(site, 40)
    desk.dev("prune", "--older-than", 30, "--yes")
    assert copies(site) == everything and TORCH_FILE not in site.packages(project="torch")  # staging still needs it

    backdate(site, 40, STAGING)
    assert f"{TORCH_FILE} (no wheel" in desk.dev("prune", "--older-than", 30).out and copies(site) == everything
    desk.dev("prune", "--older-than", 30, "--yes")
    assert copies(site) == [name for name in everything if OLD_TORCH not in name] and len(copies(site)) == 4
    desk.dev("verify-index")


def test_prune_sweeps_abandoned_copies_and_spares_those_of_a_lost_catalog(desk, site, build, upstream):
    build()
    desk.dev("publish", "--with-torch")
    needed, (folder,) = copies(site), (site.root / "_torch").iterdir()
    (folder / "rocm-1.tar.gz").touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    (folder / "rocm-2.tar.gz").touch()  # a publisher has just copied it, and has yet to list its wheel
    site.remove(f"{INDEX}_catalog.json")
    shutil.rmtree(upstream.folder / "amd")
    desk.dev("prune", "--older-than", 30, "--yes")
    assert copies(site) == sorted([*needed, "rocm-2.tar.gz"])
    desk.dev("verify-index", "--repair")
    desk.dev("verify-index")
    assert f"_torch/{folder.name}/rocm-{ROCM}" in get(f"{site.url}{INDEX}apex-release2.9.txt").decode()


@pytest.mark.parametrize(("other", "typed"), [("pytorch", "torch"), ("pytorch", "PyTorch"), ("no_recipe", "no_recipe")])
def test_prune_takes_a_project(desk, site, other, typed):
    old = [desk.release(project=project, version="1.0+a") for project in ("apex", other)]
    for project in ("apex", other):
        desk.release(project=project, version="1.1+a")
    desk.dev("prune", "--older-than", 0, "--yes", "--project", typed)
    assert [INDEX + wheel.name in site.snapshot() for wheel in old] == [True, False]
    assert "Unknown project" in desk.dev("prune", "--older-than", 0, "--project", "apx", code=2).err


@pytest.mark.parametrize("url", ["https://me:hunter2@example.invalid/x", "https://example.invalid/x?token=hunter2"])
def test_a_published_credential_is_reported_without_being_shown(desk, site, monkeypatch, url):
    wheel = desk.build(requires=[f"helper @ {url} ; extra == 'more'"])
    refusal = desk.dev("publish", code=3).err
    assert "its METADATA holds a password or token" in refusal and "hunter2" not in refusal
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(leaks, "is_in_metadata", lambda *_: False)
        desk.dev("publish")
    manifest, front = records(site, wheel)["manifest"], site.front_page()
    for key, place in ((manifest, b'"detail": "'), (f"{INDEX}_catalog.json", b'"tested_on":"')):
        site.put(key, (site.root / key).read_bytes().replace(place, place + f"{url} ".encode()))
    site.put(f"{INDEX}apex/index.html", get(f"{site.url}{INDEX}apex/") + url.encode())
    site.put("index.html", (front + url).encode())
    outcome = desk.dev("verify-index", "--json", code=1)
    by_hand = {manifest.removeprefix(INDEX), f"{wheel.name}.metadata"}
    found = {key for kind, key in problems(outcome) if kind == "credential"}
    assert found == by_hand | {"_catalog.json", "apex/index.html", "index.html"}
    repair = desk.dev("verify-index", "--repair", code=1)
    assert "revoke" in repair.out and "hunter2" not in json.dumps([vars(outcome), vars(repair)])
    assert problems(desk.dev("verify-index", "--json", code=1)) == {("credential", f"{wheel.name}.metadata")}


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("https://example.invalid/hunter2/helper-1-py3-none-any.whl", 3),
        ("git+https://github.com/acme/helper#token2=hunter2", 3),
        ("git+https://github.com/acme/helper@v1#subdirectory=python", 0),
    ],
)
def test_a_requirement_is_published_only_with_an_address_that_is_known_to_be_safe(desk, url, code):
    desk.build(requires=[f"helper @ {url} ; extra == 'more'"])
    assert "hunter2" not in desk.dev("publish", code=code).err


@pytest.mark.slow
def test_prune_spares_the_released_sibling_of_a_staged_wheel(desk, site):
    needed = desk.release(project="torchsort", version="1.0+a")
    shutil.rmtree(desk.dist)
    desk.build(project="ourlib", version="1.0+a", requires=["torchsort"], smoke=None)
    desk.dev("publish", "--staging")
    shutil.rmtree(desk.dist)
    desk.release(project="torchsort", version="1.0+b", packages={"torch": "2.9.2+rocm7.2.4"})
    desk.dev("prune", "--older-than", 0, "--yes")
    assert (site.root / INDEX / needed.name).exists()
    desk.dev("yank", "torchsort==1.0+a")
    assert "it needs torchsort" in desk.dev("verify-index", code=1).out


def test_a_repair_does_not_hide_that_facts_are_lost(desk, site):
    desk.release(version="1.0+a")
    desk.dev("yank", "apex==1.0+a")
    yank = max(site.root.glob("_facts/*/*.json"))
    cut_short = yank.read_bytes()[:50]
    yank.write_bytes(cut_short)
    site.put(f"{INDEX}_catalog.json", b"{")
    for _ in range(2):
        assert "may have been a yank" in desk.dev("verify-index", "--repair", code=1).out
    (kept,) = site.root.glob("_facts/*/*.lost")
    assert kept.read_bytes() == cut_short
    kept.unlink()
    desk.dev("verify-index")
