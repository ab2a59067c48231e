"""What holds for a directory and for a bucket alike. The test modules supply `site` and `desk`."""

import hashlib
import json
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from bs4 import BeautifulSoup
from pypi_simple import ProjectPage

from apex_wheels.publish import upload
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.store import LocalFile
from apex_wheels.records.channels import Channel
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.public import public_manifest
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.workspace import sha256_of
from tests.support.results import make_wheel
from tests.support.sites import INDEX, STAGING, get

MARKUP = '"><script>alert(1)</script> & <a href="x">'


def opened(site):
    return Destination("dev", Channel(), site.to.rstrip("/"), None).open()


def backdate(site, days, index=INDEX):
    catalog = json.loads(get(f"{site.url}{index}_catalog.json"))
    for file in filter(lambda file: "uploaded" in file, catalog["files"]):
        file["uploaded"] = (datetime.fromisoformat(file["uploaded"]) - timedelta(days=days)).isoformat()
    site.put(f"{index}_catalog.json", json.dumps(catalog).encode())


def records(site, wheel):
    return {key.split(".")[-2]: key for key in site.snapshot() if key.startswith(f"{INDEX}_records/{wheel.name}")}


def problems(outcome):
    return {(each["kind"], each["key"].removeprefix(INDEX)) for each in outcome.json["problems"]}


class StoreSuite:
    def test_writes_are_conditional(self, site):
        with opened(site) as store:
            assert store.read("a/b+c") is None
            assert store.put("a/b+c", b"one")
            assert not store.put("a/b+c", b"two")
            content, tag = store.read("a/b+c")
            assert (content, tag) == (b"one", store.stat("a/b+c").tag)
            assert store.put("a/b+c", b"three", tag)
            assert not store.put("a/b+c", b"four", tag)
            assert store.add("a/b+c", b"five") == hashlib.sha256(b"three").hexdigest()
            assert store.listing("a/").files["b+c"].size == 5
            assert store.listing("").folders >= {"a"}
            store.delete("a/b+c")
            assert store.stat("a/b+c") is None

    def test_a_file_that_changed_since_it_was_hashed_is_not_stored(self, site, tmp_path):
        (tmp_path / "wheel").write_bytes(b"changed")
        with opened(site) as store, pytest.raises(StageFailed):
            store.put("wheel", LocalFile(tmp_path / "wheel", hashlib.sha256(b"audited").hexdigest()))
        assert site.snapshot() == {}

    def test_a_slow_writer_does_not_put_an_old_page_over_a_new_one(self, site):
        sources = [b"new", b"old"]

        def render():
            content = sources.pop()
            if content == b"old":
                site.put("page", b"new")
            return {"page": content}

        with opened(site) as store:
            store.rewrite(["page"], render)
            assert store.read("page")[0] == b"new"


class PublishSuite:
    def test_the_index_follows_the_peps(self, desk, site):
        wheel = desk.release()
        package = site.packages()[wheel.name]
        assert "%2B" in package.url and "+" not in package.url
        assert package.digests == {"sha256": sha256_of(wheel)}
        assert package.requires_python == ">=3.10"
        assert b"Requires-Dist: torch==2.9.1+rocm7.2.4" in get(package.metadata_url)
        assert site.projects() == ["apex"]
        url = f"{site.url}{INDEX}apex/index.json"
        page = ProjectPage.from_json_data(json.loads(get(url)), base_url=url)
        (twin,) = page.packages
        assert (page.repository_version, page.versions) == ("1.1", [package.version])
        assert (twin.url, twin.digests, twin.size) == (package.url, package.digests, wheel.stat().st_size)
        assert twin.metadata_digests == package.metadata_digests
        assert datetime.now(UTC) - twin.upload_time < timedelta(hours=1)
        published = {kind: get(site.url + quote(key)) for kind, key in records(site, wheel).items()}
        assert published["manifest"] == public_manifest(Manifest.read(wheel.with_name("manifest.json"))).to_bytes()
        assert json.loads(published["smoke"])["wheel_sha256"] == sha256_of(wheel)
        assert set(records(site, wheel)) == {"manifest", "smoke"}
        site.assert_no_link_dangles()

    def test_a_rebuild_with_the_same_bytes_writes_nothing(self, desk, site):
        desk.release()
        before = site.snapshot()
        desk.build(gpu="another card")
        assert "Already published" in desk.dev("publish").out
        assert site.snapshot() == before

    def test_other_bytes_under_a_taken_name_are_refused_and_other_cells_go_on(self, desk, site):
        first = desk.release(payload=bytes(9 * 2**20))  # above awscli's multipart threshold
        sha256 = sha256_of(first)
        desk.build(payload=b"other")
        second = desk.build("3.11")
        assert f"3.12-release2.9-gfx94X-dcgpu: the name {first.name} is taken" in desk.dev("publish", code=3).err
        assert set(site.packages()) == {first.name, second.name}
        assert site.packages()[first.name].digests["sha256"] == sha256
        site.assert_no_link_dangles()

    def test_losing_the_race_for_a_name_lists_nothing_that_needs_it(self, desk, site, monkeypatch):
        projects = ("pytorch", "apex")
        wheel = desk.build(project="pytorch", projects=projects, version="2.9.1+rocm7.2.4")
        desk.build(projects=projects, built_against=wheel)
        carry_out = upload.carry_out
        monkeypatch.setattr(
            upload, "carry_out", lambda *all: (site.put(INDEX + wheel.name, b"theirs"), carry_out(*all))
        )
        assert len(desk.dev("publish", "--json", code=3).json["refused"]) == 2
        assert get(site.url + INDEX + quote(wheel.name)) == b"theirs"
        assert site.packages() == site.packages(project="torch") == {}
        desk.dev("verify-index", "--repair", code=1)
        assert site.packages() == {}

    def test_the_dry_plan_is_exactly_what_gets_written(self, desk, site):
        wheel = desk.build()
        plan = desk.dev("publish", "--dry", "--json").json
        assert site.snapshot() == {} and not (wheel.parent / "published.json").exists()
        desk.dev("publish")
        assert {*plan["published"][0]["uploads"], *plan["pages"]} == set(site.snapshot())

    def test_what_others_put_there_stays_listed_and_untouched(self, desk, site, tmp_path):
        names = [("apex", "1.0+old"), ("numpy", "2.0"), ("loose_one", "3")]
        old, numpy, loose = (make_wheel(tmp_path / "theirs", *name) for name in names)
        nested = make_wheel(tmp_path / "theirs", "apex", "0.5")
        theirs = {
            **{INDEX + wheel.name: wheel.read_bytes() for wheel in (old, numpy, loose)},
            f"{INDEX}apex/{nested.name}": nested.read_bytes(),
            f"{INDEX}numpy/index.html": f'<a href="../{numpy.name}">{numpy.name}</a>'.encode(),
            f"{INDEX}Odd_Name/index.html": b"<p>Not spelled as PEP 503 asks</p>",
            f"{INDEX}notes.txt": b"keep",
            "index.html": b"<h1>Their site</h1>",
        }
        for key, content in theirs.items():
            site.put(key, content)
        far = "apex-0.1-py3-none-any.whl"
        site.put(
            f"{INDEX}apex/index.html",
            f'<a href="../{quote(old.name)}" data-yanked="bad" data-requires-python="&gt;=3.8">{old.name}</a>'
            f'<a href="../../elsewhere/{far}#sha256={"0" * 64}">{far}</a>'
            '<a href="../apex-0.2-py3-none-any.whl">dangling</a>'.encode(),
        )
        before = site.snapshot()
        ours = desk.release()
        assert {key: site.snapshot()[key] for key in theirs} == {key: before[key] for key in theirs}
        assert site.projects() == ["Odd_Name", "apex", "loose-one", "numpy"]
        listed = site.packages()
        assert set(listed) == {ours.name, old.name, nested.name, far}
        assert (listed[old.name].yanked_reason, listed[old.name].requires_python) == ("bad", ">=3.8")
        assert get(listed[nested.name].url) == nested.read_bytes()
        assert site.packages(project="loose-one")[loose.name].digests == {"sha256": sha256_of(loose)}
        assert ours.name.encode().replace(b"+", b"%2B") in get(f"{site.url}apex-wheels.html")

        site.remove(INDEX + old.name)
        replaced = make_wheel(tmp_path / "theirs", "loose_one", "3", payload=b"new")
        site.put(INDEX + loose.name, replaced.read_bytes())
        desk.dev("publish")
        assert old.name not in site.packages()
        assert site.packages(project="loose-one")[loose.name].digests == {"sha256": sha256_of(replaced)}
        desk.dev("verify-index")

    def test_an_outranking_leftover_refuses_the_publish_until_it_is_yanked(self, desk, site, tmp_path):
        leftover = make_wheel(tmp_path, "apex", "1.9.0+rocmsdk20251122", tag="cp312-cp312-linux_x86_64")
        site.put(INDEX + leftover.name, leftover.read_bytes())
        desk.build()
        desk.build("3.11")
        assert desk.dev("publish", "--dry", code=3).err.count(f"will lose to {leftover.name}") == 1
        desk.dev("yank", leftover.name)
        assert "will lose" not in desk.dev("publish").err
        assert site.packages()[leftover.name].is_yanked

    def test_another_channel_cannot_write_to_the_root(self, desk, site):
        site.put("_channel.json", b'{"schema_version": 1, "channel": "nightly"}')
        desk.build()
        assert "belongs to the nightly channel" in desk.dev("publish", code=3).err
        desk.dev("prune", "--older-than", 0, "--yes", code=3)
        assert list(site.snapshot()) == ["_channel.json"]


class UpkeepSuite:
    def test_a_yank_survives_publishing_and_can_be_undone(self, desk, site):
        older, wheel = desk.release(version="1.8+a"), desk.release(version="1.9+a")
        desk.dev("yank", "apex==1.9+a", "--reason", MARKUP)
        assert "is yanked" in desk.dev("publish", code=3).err
        assert {name: each.yanked_reason for name, each in site.packages().items()} == {
            older.name: None,
            wheel.name: MARKUP,
        }
        assert site.json_files()[wheel.name]["yanked"] == MARKUP
        assert not BeautifulSoup(get(f"{site.url}{INDEX}apex/"), "html.parser").find("script")
        assert "1.8%2Ba" in site.front_page() and "1.9%2Ba" not in site.front_page()
        desk.dev("yank", wheel.name, "--undo")
        assert not site.packages()[wheel.name].is_yanked
        assert "No listed wheel matches" in desk.dev("yank", "1.9", code=2).err

    def test_prune_shows_its_plan_and_spares_the_last_good_wheel(self, desk, site, tmp_path):
        theirs = make_wheel(tmp_path, "apex", "0.1")
        site.put(INDEX + theirs.name, theirs.read_bytes())
        yanked, oldest, good = (desk.release(version=f"1.{minor}+a") for minor in (9, 7, 8))
        desk.dev("yank", yanked.name)
        alone = desk.release("3.11")
        backdate(site, 40)
        fresh = desk.release("3.11", version="2.0+a")
        before = site.snapshot()
        plan = desk.dev("prune", "--older-than", 30).out
        assert f"delete {INDEX}{oldest.name}" in plan and f"spare  {INDEX}{good.name}" in plan
        desk.dev("prune", "--older-than", 30, "--yes", "--dry")
        assert site.snapshot() == before
        desk.dev("prune", "--older-than", 30, "--yes")
        assert set(site.packages()) == {theirs.name, good.name, fresh.name}
        assert not [key for key in site.snapshot() for wheel in (oldest, yanked, alone) if wheel.name in key]
        desk.dev("verify-index")

        desk.build(version="1.7+a", payload=b"other")
        assert "is taken" in desk.dev("publish", code=3).err
        assert desk.release(version="1.7+a").name in site.packages()

    def test_verify_index_finds_and_repairs(self, desk, site, tmp_path):
        lost, damaged, no_metadata, sound = (desk.build(python) for python in ("3.10", "3.11", "3.12", "3.13"))
        desk.dev("publish")
        assert desk.dev("verify-index", "--json").json == {"ok": True, "checked": 4, "problems": []}
        stray = make_wheel(tmp_path, "apex", "0.1")
        site.put(INDEX + stray.name, stray.read_bytes())
        site.remove(INDEX + lost.name)
        site.put(INDEX + damaged.name, b"not what was tested")
        site.remove(f"{INDEX}{no_metadata.name}.metadata")
        site.put(f"{INDEX}apex/index.json", b"{}")
        before = site.snapshot()
        assert problems(desk.dev("verify-index", "--json", code=1)) == {
            ("unlisted wheel", stray.name),
            ("dangling link", lost.name),
            ("wrong hash", damaged.name),
            ("dangling link", f"{no_metadata.name}.metadata"),
            ("stale page", "apex/index.json"),
        }
        assert site.snapshot() == before
        desk.dev("verify-index", "--repair")
        assert set(site.packages()) == {stray.name, no_metadata.name, sound.name}
        site.assert_no_link_dangles()
        desk.dev("verify-index")

        assert "Delete that file" in desk.dev("publish", code=3).err
        assert lost.name in site.packages() and damaged.name not in site.packages()

    def test_a_lost_catalog_is_rebuilt_with_its_yanks_and_labels(self, desk, site):
        yanked = desk.build(smoke=None)
        tested = desk.build("3.11")
        desk.dev("publish", "--staging")
        desk.dev("yank", yanked.name, "--reason", "wrong")
        site.put(f"{STAGING}_catalog.json", b"{")
        assert "--repair" in desk.dev("publish", "--staging", code=2).err
        assert "damaged catalog" in desk.dev("verify-index", code=1).out
        desk.dev("verify-index", "--repair")
        files = site.json_files(STAGING)
        assert (files[yanked.name]["yanked"], "_untested" in files[yanked.name]) == ("wrong", True)
        assert files[tested.name]["_tested-on"] == "AMD Instinct MI300X (gfx942)"
        desk.dev("verify-index")
