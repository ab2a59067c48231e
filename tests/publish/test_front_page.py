"""What the front page, `install` and `doctor` say of a wheel's test."""

import pytest
from bs4 import BeautifulSoup

from apex_wheels.records.manifest import Manifest
from apex_wheels.records.smoke import Check, SmokeRecord
from tests.support.publish_suite import MARKUP
from tests.support.upstreams import HERE, NEW, NEW_TORCH, OLD

FAULT = f"Adam is wrong for an empty tensor. {MARKUP}"


def page_of(site):
    return BeautifulSoup(site.front_page(), "html.parser")


def overview(site):
    """The table's links, by family, torch and project."""
    page, links = page_of(site), {}
    columns = [title.text for title in page.select("#overview thead th")][2:]
    for body in page.select("#overview tbody"):
        for row in body.select("tr"):
            for column, cell in zip(columns, row.select("td"), strict=True):
                links[body.th.text, row.select("th")[-1].text, column] = cell.a
    return links


def change(wheel, kind, name, **fields):
    path = wheel.with_name(name)
    kind.read(path).changed(**fields).write(path)


@pytest.fixture
def user(fresh, monkeypatch):
    made = fresh()
    monkeypatch.setenv("VIRTUAL_ENV", str(made.folder))
    return made


@pytest.fixture
def doctor(desk, site, user):
    def examine():
        words = ("doctor", "--interpreter", user.folder, "--gfx", "gfx942", "--to", site.to, "--json")
        return desk.invoke(*words, code=1).json  # these wheels hold no ops

    return examine


def verdict_in(report):
    return next(check for check in report["checks"] if check["subject"] == "verdict on apex")


def test_each_cell_of_the_table_leads_to_its_details(desk, site, build):
    build(), build(project="alpha", version="2.0+a"), build(gfx="gfx950-dcgpu")
    build(HERE, "release/2.11", version=NEW, torch=NEW_TORCH)
    desk.dev("publish")
    links, page = overview(site), page_of(site)
    assert [place for place, link in links.items() if link is None] == [
        ("gfx94X-dcgpu", "2.11", "alpha"),
        ("gfx950-dcgpu", "2.9", "alpha"),
    ]
    for (family, torch, project), link in links.items():
        if link:
            name = "all" if project == "All projects" else project
            assert f"/v2/{family}/{name}-release{torch}.txt" in page.find(id=link["href"][1:]).text
    assert links["gfx94X-dcgpu", "2.9", "alpha"].text.split() == ["2.0", "Tested"]
    site.assert_no_link_dangles()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "mark", "words"),
    [
        (
            {"limits": {"adam: *": FAULT}, "checks": (Check(group="adam", name="empty", outcome="known fault"),)},
            "Known faults",
            FAULT,
        ),
        ({"ops": {"amp_C": "checked", "syncbn": "only loaded"}}, "Some ops only loaded", "only loaded: syncbn"),
        ({"too_large": 3}, "Large checks not run", "did not fit in its memory: 3"),
    ],
)
def test_a_qualified_pass_is_never_plain(desk, site, build, user, doctor, fields, mark, words):
    wheel = build()
    record = SmokeRecord.read(wheel.with_name("smoke.json"))
    change(wheel, SmokeRecord, "smoke.json", **fields | {"checks": record.checks + fields.get("checks", ())})
    desk.dev("publish")
    page = page_of(site)
    assert mark in overview(site)["gfx94X-dcgpu", "2.9", "apex"].text
    assert not page.select(".tested") and len(page.find_all("script")) == 1
    planned = desk.invoke("install", "--from", site.url, "--gfx", "gfx942", "--dry")
    user.run(planned.out)
    report = doctor()
    for said in (page.text, planned.err, report["install"]["note"], verdict_in(report)["detail"]):
        assert words in said
    assert " passed, " in desk.invoke("status").out.splitlines()[1]


def test_mends_are_listed(desk, site, build):
    change(build(), Manifest, "manifest.json", mends={"empty": "Adam takes an empty tensor."})
    desk.dev("publish")
    assert "Adam takes an empty tensor." in page_of(site).select_one(".mends li").text


def test_an_untested_wheel_is_explained_to_the_visitor(desk, site, build):
    build(smoke="not tested", reason="gfx94X-dcgpu needs gfx942, and this machine has no GPU")
    desk.dev("publish", "--staging")
    page = page_of(site)
    assert "this machine" not in page.text and "nothing has checked its results" in page.text
    assert "Staging only" in page.header.text and "/v2-staging/" in page.header.code.text


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fails", "is yanked"])
def test_a_released_wheel_that_is_taken_back_is_offered_nowhere(desk, site, build, user, doctor, how):
    def install():
        return desk.invoke("install", "--from", site.url, "--gfx", "gfx942", "--dry", "--json").json

    older = build()
    desk.dev("publish")
    newer = build(version=f"{OLD}.1")
    desk.dev("publish", "--staging")
    desk.dev("publish")
    user.run(install()["command"])
    assert verdict_in(doctor())["ok"]
    if how == "fails":
        build(version=f"{OLD}.1", smoke="failed", reason="wrong")
        desk.dev("publish", code=3)
        assert "A newer one failed" in overview(site)["gfx94X-dcgpu", "2.9", "apex"].text
    else:
        desk.dev("yank", newer.name)
    report = doctor()
    assert install()["wheel"] == older.name and not verdict_in(report)["ok"]
    lines = [report["install"]["command"], *(code.text for code in page_of(site).select("code"))]
    assert not any("2.9.1.1-" in line for line in lines)
