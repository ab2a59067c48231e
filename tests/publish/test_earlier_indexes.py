"""Roots that earlier releases wrote open whole, and what they leaked is found and removed.

Each archive in `stored/` came from that commit's own commands. It has published, pruned and yanked wheels, and one that
was released and then failed under a launcher. Every secret in it starts with `s3cret`.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support.sites import INDEX, STAGING
from tests.support.upstreams import offer
from tools.mirror.server import serve

STORED = Path(__file__).with_name("stored")
TORCH = "2.9.1+rocm7.2.4"


@pytest.fixture(params=["39e3743", "80a1b7e"])
def earlier(request, tmp_path, desk, site, upstream):
    """Unpacks the root, with this test's server in place of the one that it was published with."""
    served = tmp_path / "served"
    with tarfile.open(STORED / f"{request.param}.tar.gz") as archive:
        archive.extractall(served, filter="data")
    offer(served / "s3cret-path/amd", "torch", TORCH, "amd")
    shutil.move(served / "dist", desk.dist)
    with serve(served) as server:
        for path in [*served.rglob("*.*"), *desk.dist.rglob("*.json")]:
            if path.suffix in (".json", ".html", ".txt"):
                path.write_text(path.read_text().replace("http://127.0.0.1:45871", server.url))
        site.root, site.to, site.url = served / "channel", str(served / "channel"), f"{server.url}/channel/"
        yield request.param


def leaking(site):
    return {key for key in site.snapshot() if b"s3cret" in (site.root / key).read_bytes()}


def marks(site):
    return {each.version: each.yanked_reason for each in site.packages().values()}


def assert_nothing_was_forgotten(desk, site):
    assert marks(site) == {
        "1.1+good": None,
        "1.2+yanked": "wrong gradients",
        "1.3+failed": "failed its test: launcher failed",
    }
    desk.build("3.11", version="1.0+pruned", payload=b"other")
    assert "is taken" in desk.dev("publish", code=3).err
    desk.build("3.11", version="1.3+failed", payload=b"us")
    assert "the same --under command" in desk.dev("publish", code=3).err


@pytest.mark.slow
def test_repair_removes_every_leak_and_keeps_the_wheels_installable(earlier, desk, site, fresh):
    before, leaks = site.snapshot(), leaking(site)
    outcome = desk.dev("verify-index", "--json", code=1)
    assert site.snapshot() == before
    assert leaks <= {each["key"] for each in outcome.json["problems"] if each["kind"] == "credential"}
    repair = desk.dev("verify-index", "--repair")
    assert "revoke" in repair.out and "s3cret" not in json.dumps([vars(outcome), vars(repair)])
    assert not leaking(site)
    desk.dev("verify-index")
    shutil.rmtree(site.root.with_name("s3cret-path"))
    installed = fresh().run(f"uv pip install -r {site.url}{INDEX}apex-release2.9.txt")
    assert installed == {"apex": ("1.1+good", "us"), "torch": (TORCH, "amd")}
    for index in (INDEX, STAGING):
        site.remove(f"{index}_catalog.json")
    desk.dev("verify-index", "--repair")
    assert_nothing_was_forgotten(desk, site)


def test_the_first_write_keeps_their_facts_for_good_and_shuts_earlier_releases_out(earlier, desk, site):
    desk.build("3.12", gfx="gfx950-dcgpu")
    shutil.rmtree(desk.dist / "3.11-release2.9-gfx94X-dcgpu")
    outcome = desk.dev("publish", "--json")
    assert "revoke" in outcome.err
    assert outcome.json["front_page"].startswith(site.url) == (earlier == "80a1b7e")  # the first stored no address
    # Both releases read this file before anything else, and stop at any version but 1.
    assert json.loads((site.root / "_channel.json").read_text())["schema_version"] == 2
    assert not [key for key in leaking(site) if key.startswith("_facts/")]
    for index in (INDEX, STAGING):
        site.put(f"{index}_catalog.json", b'{"schema_version": 2, "fil')
    desk.dev("verify-index", "--repair")
    assert not leaking(site)
    assert_nothing_was_forgotten(desk, site)


@pytest.mark.parametrize("earlier", ["80a1b7e"], indirect=True)
def test_a_failure_that_an_earlier_release_lifted_stays_lifted_and_no_other_does(earlier, desk):
    assert desk.invoke("status", "--json").json[0]["outcome"] == "passed"
    (note,) = desk.dist.glob("*/verdicts/*.lifted")
    note.unlink()
    assert desk.invoke("status", "--json", code=1).json[0]["outcome"] == "failed"


@pytest.mark.parametrize("newer", ["_channel.json", f"{STAGING}_catalog.json", "v2/gfx950-dcgpu/_catalog.json", "log"])
def test_a_newer_format_anywhere_stops_every_command_before_it_writes(desk, site, newer):
    desk.release(version="1.0+a"), desk.release(version="1.1+a")
    site.put("_facts/gfx94X-dcgpu/00000003.json" if newer == "log" else newer, b'{"schema_version": 3}')
    site.remove(f"{INDEX}apex/index.json")
    desk.build(version="1.2+a")
    before = site.snapshot()
    for words in (["publish"], ["yank", "1.0+a"], ["prune", "--older-than", 0, "--yes"], ["verify-index", "--repair"]):
        assert "Upgrade apex-wheels" in desk.dev(*words, code=2).err
    assert site.snapshot() == before
