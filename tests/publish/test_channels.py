"""A team's own scheduler and channels, and the attestation that a pipeline attaches."""

import json

import pytest

from tests.support.ci_services import write_bundle
from tests.support.sites import INDEX, Desk, FolderSite

GITLAB = {"CI_PROJECT_PATH": "team/wheels", "CI_PIPELINE_SOURCE": "schedule"}
GITHUB = {
    "GITHUB_ACTIONS": "true",
    "GITHUB_REPOSITORY": "team/wheels",
    "GITHUB_REF": "refs/heads/main",
    "GITHUB_EVENT_NAME": "schedule",
}
SETTINGS = """
[channels.nightly]
root = "../nightly"
repository = "team/wheels"
scheduler = { CI_PROJECT_PATH = "team/*", CI_PIPELINE_SOURCE = "schedule" }
[channels.Weekly]
root = "weekly"
scheduler = { WHEELS_CRON = "*" }
"""


@pytest.fixture
def desk(tmp_path, monkeypatch):
    for name in (*GITLAB, "TF_BUILD"):
        monkeypatch.delenv(name, raising=False)
    desk = Desk(tmp_path / "home", FolderSite(tmp_path / "index"))
    desk.configure(SETTINGS)
    return desk


@pytest.mark.parametrize(
    ("flag", "variables", "objection"),
    [
        ("--nightly", GITLAB, None),
        ("--nightly", GITHUB, None),
        ("--channel=nightly", GITLAB, None),
        ("--channel=weekly", {"WHEELS_CRON": "1"}, None),
        ("--nightly", {}, "CI_PROJECT_PATH is not set"),
        ("--nightly", GITLAB | {"CI_PIPELINE_SOURCE": "secret"}, "CI_PIPELINE_SOURCE has another value"),
        ("--channel=nightly", {"WHEELS_CRON": "1"}, "neither GitHub Actions nor Azure"),
        ("--channel=weekly", {"WHEELS_CRON": ""}, "WHEELS_CRON is not set"),
        ("--channel=weekly", GITHUB, "WHEELS_CRON is not set"),
        ("--release", GITLAB, "[channels.release.scheduler]"),
    ],
)
def test_only_the_named_scheduler_publishes(desk, monkeypatch, flag, variables, objection):
    desk.build()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    said = desk.invoke("publish", flag, code=3 if objection else 0).err
    assert (objection or "") in said and "secret" not in said
    assert any(desk.home.parent.rglob("_catalog.json")) == (objection is None)


def test_a_teams_own_channel_is_protected_as_nightly_is(desk, monkeypatch):
    wheel = desk.build()
    desk.build("3.11", source={"dirty": True})
    monkeypatch.setenv("WHEELS_CRON", "1")
    assert "uncommitted edits" in desk.invoke("publish", "--channel", "weekly", code=3).err
    assert "belongs to the Weekly channel" in desk.invoke("publish", "--dev", "--to", "weekly", code=3).err
    desk.invoke("yank", wheel.name, "--channel", "weekly", code=3)
    desk.invoke("yank", wheel.name, "--channel", "weekly", "--yes")
    assert FolderSite(desk.home / "weekly").packages()[wheel.name].is_yanked
    assert "Nothing to delete" in desk.invoke("prune", "--channel", "weekly", "--older-than", "1").out


def test_a_misspelled_channel_is_not_a_new_one(desk):
    assert "Did you mean Weekly?" in desk.invoke("publish", "--channel", "weekyl", code=2).err
    assert "Name one channel" in desk.invoke("publish", "--dev", "--channel", "weekly", code=2).err
    desk.configure('[channels.nigthly]\nrepository = "team/wheels"')
    assert "nigthly is not one of dev, nightly, release" in desk.invoke("publish", "--dev", code=2).err


def test_an_attestation_lies_beside_each_wheel_that_it_names_until_that_is_pruned(desk, tmp_path):
    def attestations():
        return sorted((tmp_path / "index" / INDEX).glob("_records/*.sigstore.json"))

    named, other = desk.build(), desk.build("3.11")
    bundle = write_bundle(tmp_path / "bundle.json", [named])
    assert ".sigstore.json" in desk.dev("publish", "--attestation", bundle, "--dry").out and not attestations()
    assert f"does not name {other.name}" in desk.dev("publish", "--attestation", bundle).err
    (first,) = attestations()
    desk.dev("publish", "--attestation", write_bundle(tmp_path / "later.json", [named, other]))
    assert first.name.startswith(named.name) and json.loads(first.read_text()) == json.loads(bundle.read_text())
    assert len(attestations()) == 2

    desk.release(version="2.0+later")
    desk.dev("prune", "--older-than", "0", "--yes")
    assert [path.name.startswith(other.name) for path in attestations()] == [True]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"dsseEnvelope": {"payload": "e30="}}', '{"dsseEnvelope": {"payload": 1}}']
)
def test_a_file_that_is_no_attestation_stops_publishing(desk, text):
    desk.build()
    (desk.home / "bundle.json").write_text(text)
    assert "bundle.json is not" in desk.dev("publish", "--attestation", "bundle.json", code=2).err
    assert desk.site.snapshot() == {}
