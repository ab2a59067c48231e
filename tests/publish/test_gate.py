import shlex
import sys

import pytest
from bs4 import BeautifulSoup

from apex_wheels.publish import gate
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.readiness import lacks
from apex_wheels.records.cell import Cell
from apex_wheels.records.channels import Channel
from apex_wheels.records.manifest import Manifest, Stage
from apex_wheels.records.receipt import publications
from apex_wheels.records.smoke import Gpu, SmokeRecord
from tests.support.publish_suite import MARKUP, backdate
from tests.support.results import make_lock
from tests.support.sites import FAMILY, STAGING, Desk, FolderSite

CELL = "3.12-release2.9-gfx94X-dcgpu"
NO_RUNNER = ("3.12", "release/2.9", "gfx908")
GITHUB = {
    "GITHUB_ACTIONS": "true",
    "GITHUB_REPOSITORY": "Team/wheels",
    "GITHUB_REF": "refs/heads/main",
    "GITHUB_EVENT_NAME": "schedule",
}
AZURE = {
    "TF_BUILD": "True",
    "BUILD_REPOSITORY_NAME": "team/wheels",
    "BUILD_SOURCEBRANCH": "refs/heads/main",
    "BUILD_REASON": "Schedule",
}
TRUST = "".join(
    f'[channels.{name}]\nrepository = "team/wheels"\nroot = "../{name}"\n' for name in ("nightly", "release")
)


@pytest.fixture
def site(tmp_path):
    return FolderSite(tmp_path / "index")


@pytest.fixture
def desk(tmp_path, site, monkeypatch):
    monkeypatch.delenv("TF_BUILD", raising=False)
    return Desk(tmp_path / "home", site)


def edit(kind, path, **fields):
    kind.read(path).changed(**fields).write(path)


def manifest_of(wheel):
    return Manifest.read(wheel.parent / "manifest.json")


def test_nothing_to_publish_is_refused(desk, site):
    assert "Nothing to publish" in desk.dev("publish", code=3).err
    desk.build()
    assert "Nothing to publish" in desk.dev("publish", "--python", "3.10", code=3).err
    assert not site.root.exists()
    assert "--python 3.10: no result matches" in desk.dev("publish", "--python", "3.10,3.12", code=3).err


def test_the_default_root_is_local_and_a_receipt_is_left(desk):
    wheel = desk.build()
    assert publications(wheel.parent, manifest_of(wheel)) == ()
    desk.invoke("publish", "--dev")
    assert (desk.home / ".work/index/dev/v2" / FAMILY / wheel.name).read_bytes() == wheel.read_bytes()
    assert [(each.channel, each.staging) for each in publications(wheel.parent, manifest_of(wheel))] == [("dev", False)]
    assert publications(wheel.parent, manifest_of(desk.build(payload=b"rebuilt"))) == ()


def test_pass_fail_and_no_runner(desk, site):
    stale = desk.release("3.12", "release/2.9", "gfx950-dcgpu", version="1.0+a")
    backdate(site, 30, "v2/gfx950-dcgpu/")
    desk.build("3.12", "release/2.9", "gfx950-dcgpu", smoke=None)
    desk.dev("publish", "--staging")
    desk.build("3.12", "release/2.9", "gfx950-dcgpu", smoke="failed", reason=MARKUP)
    passed, untested = desk.build(gpu=MARKUP), desk.build(*NO_RUNNER, smoke="not tested", jit_only=True)

    refused = desk.dev("publish", "--json", code=3).json["refused"]
    assert sorted(each["cell"] for each in refused) == ["3.12-release2.9-gfx908", "3.12-release2.9-gfx950-dcgpu"]
    assert list(site.packages()) == [passed.name] and not site.packages("v2/gfx908/")

    desk.dev("publish", "--allow-untested", code=3)
    assert list(site.packages("v2/gfx950-dcgpu/")) == [stale.name]
    public = site.json_files("v2/gfx908/")[untested.name]
    assert (public["_untested"], public["_jit-only"]) == ("gfx908 has no GPU runner", True)
    assert "Untested: gfx908 has no GPU runner" in (site.root / "v2/gfx908/apex/index.html").read_text()
    front = BeautifulSoup(site.front_page(), "html.parser")
    cells = {title.text: title.find_next("td") for title in front.find_all("h2")}
    assert f"Tested on {MARKUP}" in cells["apex for gfx94X-dcgpu"].text
    assert "Untested: gfx908 has no GPU runner" in cells["apex for gfx908"].text
    assert "JIT-only" in cells["apex for gfx908"].text
    assert MARKUP not in cells["apex for gfx950-dcgpu"].text  # a test's own words are never published
    old, new = (time["datetime"] for time in cells["apex for gfx950-dcgpu"].find_all("time"))
    assert old[:10] < new[:10]
    assert len(front.find_all("script")) == 1
    site.assert_no_link_dangles()


@pytest.mark.parametrize("flags", [[], ["--staging"], ["--allow-untested"]])
def test_nothing_publishes_a_failed_or_unaudited_wheel(desk, site, flags):
    desk.build(*NO_RUNNER, smoke="failed", reason="NaN")
    desk.build(audit="failed")
    for python, record, detail in (("3.11", None, "halved"), ("3.13", "not tested", "cannot install")):
        wheel = desk.build(python, *NO_RUNNER[1:], smoke=record)
        stages = manifest_of(wheel).stages | {"smoke": Stage(outcome="failed", detail=detail)}
        edit(Manifest, wheel.parent / "manifest.json", stages=stages)
    said = desk.dev("publish", *flags, code=3).err
    assert all(reason in said for reason in ("failed: NaN", "audit failed", "failed: halved", "failed: cannot install"))
    assert not [key for key in site.snapshot() if key.startswith("v2")]


def test_a_failure_is_remembered_when_its_record_is_gone(desk, site):
    desk.build(*NO_RUNNER, smoke=None)
    desk.dev("publish", "--staging")
    desk.build(*NO_RUNNER, smoke="failed", reason="NaN")
    desk.dev("publish", code=3)
    desk.build(*NO_RUNNER, smoke=None)
    assert "failed its test" in desk.dev("publish", "--allow-untested", code=3).err


@pytest.mark.parametrize("level", ["usual", "deep"])
def test_only_a_later_pass_as_deep_clears_a_staged_failure(desk, site, level):
    wheel = desk.build()
    record = wheel.parent / "smoke.json"
    earlier_pass = record.read_bytes()
    desk.dev("publish", "--staging")
    desk.build(smoke="failed", reason="NaN")
    edit(SmokeRecord, record, level=level, failure="check failed")
    desk.dev("publish", code=3)

    def assert_held_back():
        desk.dev("publish", "--staging", code=3)
        assert site.json_files(STAGING)[wheel.name]["_verdict"] == "Failed its test: check failed"
        desk.dev("publish", code=3)

    record.write_bytes(earlier_pass)  # as another machine still has it
    assert_held_back()
    desk.build()
    if level == "deep":
        assert_held_back()
        edit(SmokeRecord, record, level=level)
    desk.dev("publish", "--staging")
    assert "_tested-on" in site.json_files(STAGING)[wheel.name]
    desk.dev("publish")
    assert list(site.packages()) == [wheel.name]


def test_allow_untested_does_not_serve_a_family_with_a_runner(desk):
    desk.build(smoke="not tested", reason="no GPU")
    assert "which has a runner" in desk.dev("publish", "--allow-untested", code=3).err


@pytest.mark.parametrize(
    "change",
    [
        {"wheel_sha256": "0" * 64},
        {"wheel": "apex-1.10.0-cp312-none-any.whl"},
        {"gpu": None},
        {"gpu": Gpu(name="Radeon", arch="gfx1100", driver="6")},
        {"outcome": "not tested"},
    ],
)
def test_only_a_pass_of_this_wheel_on_this_family_counts(desk, change):
    edit(SmokeRecord, desk.build().parent / "smoke.json", **change)
    assert f"{CELL}: not tested" in desk.dev("publish", code=3).err


def test_a_pass_on_a_neighbouring_nvidia_chip_does_not_count(desk):
    record = desk.build("3.12", "release/2.9", "sm80").parent / "smoke.json"
    desk.dev("publish", "--dry")
    edit(SmokeRecord, record, gpu=Gpu(name="L4", arch="sm_89", driver="580"))
    assert "not tested" in desk.dev("publish", "--dry", code=3).err


def test_damaged_results_are_refused_by_name(desk, site, monkeypatch):
    desk.build("3.10").write_bytes(b"swapped after the test")
    desk.build("3.11").unlink()
    (desk.build("3.12").parent / "manifest.json").write_text("{")
    (desk.build("3.13").parent / "smoke.json").write_text("[]")
    desk.build("3.14", payload=bytes(9000))
    good = desk.build("3.12", "nightly")
    monkeypatch.setattr(gate, "MAX_FILE_BYTES", 8000)
    reasons = {each["cell"][:4]: each["reason"] for each in desk.dev("publish", "--json", code=3).json["refused"]}
    expected = {"3.10": "SHA-256", "3.11": "missing", "3.12": "JSON", "3.13": "schema_version", "3.14": "limit"}
    assert all(word in reasons[python] for python, word in expected.items())
    assert list(site.packages()) == [good.name]


def test_promotion_takes_only_the_tested_wheel_and_upgrades_its_label(desk, site):
    for version in ("1.10.0+a", "1.9.0+a"):
        desk.build(version=version, smoke="not tested", reason="no GPU")
        desk.dev("publish", "--staging")
    wheel = desk.release(version="1.9.0+a")
    assert list(site.packages()) == [wheel.name]
    desk.dev("publish", "--staging")
    desk.build(version="1.9.0+a", smoke=None)
    desk.dev("publish", "--staging")
    assert "_tested-on" in site.json_files(STAGING)[wheel.name]


def test_a_wheel_yanked_in_staging_is_not_promoted(desk):
    wheel = desk.build()
    desk.dev("publish", "--staging")
    desk.dev("yank", wheel)
    assert "yanked in staging" in desk.dev("publish", code=3).err


def test_a_newer_torch_branch_is_no_rival(desk):
    desk.build(torch="nightly", version="1.11+a")
    desk.dev("publish")
    desk.build()
    (wheel,) = (each for each in desk.dev("publish", "--json").json["published"] if "release" in each["cell"])
    assert not wheel["warnings"]
    assert "pip takes 1.11+a, which is for another torch" in wheel["notes"][-1]


@pytest.mark.slow
def test_a_wheel_waits_only_for_the_projects_that_it_needs(desk, site):
    run = {"projects": ("pytorch", "torchvision", "ourlib", "apex")}
    torch = desk.build(project="pytorch", version="2.9.1+rocm7.2.4", smoke="failed", **run)
    run["built_against"] = torch
    desk.build(**run)
    desk.build(project="ourlib", requires=["torchvision"], **run)
    desk.build(project="torchvision", smoke="failed", **run)
    assert len(desk.dev("publish", "--json", code=3).json["refused"]) == 4
    assert site.projects() == []
    desk.build(project="pytorch", version="2.9.1+rocm7.2.4", projects=run["projects"])
    assert "(ourlib): it needs torchvision, which was refused" in desk.dev("publish", code=3).err
    assert site.projects() == ["apex", "torch"]
    assert "it needs torchvision, and the index has no" in desk.dev("publish", "--project", "ourlib", code=3).err
    desk.build(project="torchvision", source={"commit": "b" * 40}, **run)
    assert "different runs" in desk.dev("publish", code=3).err
    desk.build(project="torchvision", **run)
    desk.dev("publish")
    assert site.projects() == ["apex", "ourlib", "torch", "torchvision"]


def test_a_lock_says_what_must_be_there(desk, site, monkeypatch):
    make_lock([Cell(python, "release/2.9", FAMILY) for python in ("3.10", "3.11", "3.12")]).write(desk.home / "lock")
    monkeypatch.setenv("APEX_WHEELS_LOCK", "lock")
    wheel = desk.build()
    desk.build("3.11", source={"commit": "b" * 40})
    desk.build("3.13")
    said = desk.dev("publish", code=3).err
    assert "3.10-release2.9-gfx94X-dcgpu: planned, but it has no result" in said
    assert "3.11-release2.9-gfx94X-dcgpu: its result comes from another run" in said
    assert list(site.packages()) == [wheel.name]
    desk.dev("publish", "--python", "3.12")


@pytest.mark.parametrize(
    ("channel", "variables", "objection"),
    [
        ("nightly", GITHUB, None),
        ("nightly", AZURE, None),
        ("release", GITHUB | {"GITHUB_REF": "refs/tags/v1", "GITHUB_EVENT_NAME": "push"}, None),
        ("release", AZURE | {"BUILD_SOURCEBRANCH": "refs/tags/v1", "BUILD_REASON": "IndividualCI"}, None),
        ("nightly", {}, "neither GitHub Actions nor Azure"),
        ("nightly", GITHUB | {"GITHUB_REPOSITORY": "fork/wheels"}, "fork/wheels"),
        ("nightly", GITHUB | {"GITHUB_EVENT_NAME": "pull_request_target"}, "pull_request_target"),
        ("nightly", GITHUB | {"GITHUB_EVENT_NAME": "workflow_dispatch"}, "workflow_dispatch"),
        ("nightly", GITHUB | {"GITHUB_REF": "refs/tags/main"}, "refs/tags/main"),
        ("nightly", AZURE | {"BUILD_SOURCEBRANCH": "refs/heads/try/main"}, "try/main"),
        ("release", GITHUB, "started by 'schedule'"),
        ("release", GITHUB | {"GITHUB_REF": "refs/tags/try"}, "the tag 'try'"),
    ],
)
def test_only_the_trusted_pipeline_publishes(desk, monkeypatch, channel, variables, objection):
    desk.configure(TRUST)
    desk.build()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (objection or "") in desk.invoke("publish", f"--{channel}", code=3 if objection else 0).err
    assert (desk.home.parent / channel).exists() == (objection is None)


@pytest.mark.parametrize("source", [{"dirty": True}, {"chosen_by": "user"}, {"chosen_by": "folder"}, {"commit": None}])
def test_dirty_or_unpinned_sources_go_to_dev_only(desk, monkeypatch, source):
    for name, value in GITHUB.items():
        monkeypatch.setenv(name, value)
    desk.build(source=source)
    assert "repository is not set" in desk.invoke("publish", "--nightly", code=3).err
    desk.configure(TRUST)
    assert f"{CELL}: apex " in desk.invoke("publish", "--nightly", "--staging", code=3).err
    desk.dev("publish")


def test_upkeep_of_a_protected_channel_needs_confirming(desk, monkeypatch):
    desk.configure(TRUST)
    wheel = desk.build()
    with monkeypatch.context() as pipeline:
        for name, value in GITHUB.items():
            pipeline.setenv(name, value)
        desk.invoke("publish", "--nightly")
    site = FolderSite(desk.home.parent / "nightly")
    desk.invoke("yank", wheel.name, "--nightly", code=3)
    desk.invoke("verify-index", "--nightly", "--repair", code=3)
    desk.invoke("yank", wheel.name, "--nightly", "--dry")
    assert not site.packages()[wheel.name].is_yanked
    desk.invoke("yank", wheel.name, "--nightly", "--yes")
    assert site.packages()[wheel.name].is_yanked


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "Name one channel"),
        (["--dev", "--nightly"], 2, "Name one channel"),
        (["--dev", "--to", "https://user:secret@example.invalid/x"], 2, "Name a folder"),
        (["--dev", "--to", "s3:/bucket"], 2, "Name a folder"),
        (["--dev", "--to", "s3://"], 2, "not a valid S3 address"),
        (["--dev", "--to", " "], 2, "Name a folder"),
        (["--dev", "--to", "apex-wheels.toml"], 2, "is a file"),
        (["--dev", "--to", "~no-such-user/index"], 2, "Name a folder"),
        (["--dev", "--to", "other/v2-staging"], 2, "is an index"),
        (["--dev", "--to", f"other/v2/{FAMILY}/"], 2, "is an index"),
        (["--dev", "--to", "S3://production//nightly/"], 3, "belongs to the nightly channel"),
        (["--dev", "--to", "s3://production/nightly/v2"], 3, "belongs to the nightly channel"),
    ],
)
def test_wrong_destinations(desk, words, code, message):
    desk.configure('[channels.nightly]\nroot = "s3://production/nightly"')
    desk.build()
    said = desk.invoke("publish", *words, code=code).err
    assert message in said and "secret" not in said


@pytest.mark.parametrize(
    ("settings", "words", "event", "message"),
    [
        ("", ["--nightly"], "schedule", "has no root"),
        ('root = "index"', ["--nightly"], "schedule", "this job's own folder"),
        ("", ["--dev"], "schedule", "this job's own folder"),
        ("", ["--dev"], "push", None),
    ],
)
def test_a_nightly_does_not_publish_into_a_folder_that_ends_with_it(desk, monkeypatch, settings, words, event, message):
    desk.configure(f'[channels.nightly]\nrepository = "team/wheels"\n{settings}')
    desk.build()
    for name, value in (GITHUB | {"GITHUB_EVENT_NAME": event}).items():
        monkeypatch.setenv(name, value)
    assert (message or "") in desk.invoke("publish", *words, code=3 if message else 0).err


def test_a_version_that_pypi_could_have_is_installed_by_its_url(desk, site):
    wheel = desk.build(version="1.9.0")
    line = desk.dev("publish", "--json").json["published"][0]["pip"]
    assert (
        shlex.split(line)[-1] == f"apex @ {site.url}v2/{FAMILY}/{wheel.name}#sha256={manifest_of(wheel).wheel.sha256}"
    )


def test_what_a_machine_lacks(tmp_path, monkeypatch):
    assert lacks(Destination("dev", Channel(), str(tmp_path / "new"), None), {}) == []
    assert not (tmp_path / "new").exists()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "botocore.config", None)
    untrusted, no_aws = lacks(Destination("nightly", Channel(), "s3://bucket", None), {})
    assert "repository is not set" in untrusted.cause and "no `aws` on PATH" in no_aws.cause


def test_without_requires_python_the_page_has_what_the_tag_says(desk, site):
    wheel = desk.release(pythons=None)
    assert site.packages()[wheel.name].requires_python == ">=3.12"
