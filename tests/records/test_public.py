"""Only what a public record needs is published, whatever a secret looks like and wherever the settings hold it."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from apex_wheels.records.manifest import Manifest
from apex_wheels.records.public import is_public_address, private_places, public_manifest, public_smoke
from apex_wheels.records.smoke import Check, SmokeRecord
from apex_wheels.system.redaction import hide_secret_variables, redact
from tests.support.gpu_world import make_testable

STORED = Path(__file__).with_name("stored") / "80a1b7e"
SECRET = "hush"  # in no name that looks secret, and in no usual form
ON_A_GPU = {"STAND_IN_GPU": "gfx942"}


def holding(text, folder):
    def content(path):
        if path.suffix != ".whl":
            return path.read_bytes()
        with zipfile.ZipFile(path) as wheel:
            return b"".join(map(wheel.read, wheel.namelist()))

    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [str(path.relative_to(folder)) for path in files if text.encode() in content(path)]


@pytest.fixture
def secretive(world):
    make_testable(world)
    (world.root / f"{SECRET}-index").symlink_to(world.root / "index")
    (world.root / f"{SECRET}-origin").symlink_to(world.apex)
    world.configure("indexes.per-family", url=f"{world.root.as_uri()}/{SECRET}-index/{{family}}/", public=False)
    world.configure("projects.apex", origin=f"{world.root.as_uri()}/{SECRET}-origin")
    world.configure(
        "projects.apex.env", HF_TOKEN=f"{SECRET}-token", PLAIN=SECRET, DATA=f"https://example.org/?k={SECRET}"
    )
    world.configure("projects.apex.smoke.test_env", PLAIN=f"{SECRET}-test")
    world.configure("projects.apex.smoke.deep_env", PLAIN=f"{SECRET}-deep")
    world.configure("projects.apex.smoke.checks", talkative=f"print('{SECRET}'); assert len('{SECRET}')")
    world.configure("build", host_flags=[f"-DWORD={SECRET}"])
    return world


@pytest.mark.slow
def test_no_setting_and_no_launcher_reaches_the_index(secretive):
    secretive.run("build", env=ON_A_GPU)
    secretive.run("publish", "--dev")
    failing = f"env LICENSE_KEY={SECRET}-licence WORD={SECRET} false"
    secretive.run("smoke", "--under", failing, env=ON_A_GPU, code=1)
    secretive.run("publish", "--dev", "--staging", code=3)
    assert holding(SECRET, secretive.home / ".work/index") == []
    for secret in (f"{SECRET}-token", f"{SECRET}-licence"):
        assert holding(secret, secretive.result()) == []


@pytest.mark.slow
def test_a_published_manifest_replays_with_the_same_settings_and_with_no_others(secretive, call):
    call("build")
    call("publish", "--dev", "--staging")
    (manifest,) = (secretive.home / ".work/index").rglob("*manifest.json")
    replay = {"APEX_WHEELS_LOCK": shutil.copy(manifest, secretive.root), "APEX_WHEELS_WORKDIR": "again"}
    call("build", env=replay)
    assert secretive.wheel(work="again").read_bytes() == secretive.wheel().read_bytes()

    secretive.configure("projects.apex.env", PLAIN="another")
    assert "env.PLAIN" in call("build", code=2, env=replay | {"APEX_WHEELS_WORKDIR": "other"})


def test_a_public_manifest_keeps_what_identifies_the_wheel():
    manifest = Manifest.read(STORED / "manifest.json")
    public = public_manifest(manifest)
    assert "lock.recipes.apex.origin" in private_places(manifest)
    assert private_places(public) == []
    assert "/example" not in public.to_bytes().decode()
    for field in ("wheel", "versions", "patches", "ops", "inputs"):
        assert getattr(public, field) == getattr(manifest, field)
    assert public.sources["apex"].commit == manifest.sources["apex"].commit
    assert public.recipe.build_options == ("--cpp_ext", "--cuda_ext")


def test_a_public_smoke_record_names_the_failed_check_and_quotes_nothing():
    failed = Check(group="tests/a.py", name=f"test_login[{SECRET}]", outcome="failed", detail=SECRET)
    record = SmokeRecord.read(STORED / "smoke.json")
    public = public_smoke(record.changed(outcome="failed", checks=(failed,), reason=SECRET, under=f"tool {SECRET}"))
    assert SECRET not in public.to_bytes().decode()
    assert public.reason == "failed tests/a.py: test_login"
    assert public.under and private_places(public) == []


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://github.com/ROCm/apex.git", True),
        ("https://stable.repo.amd.com/rocm/whl-next/torch/", True),
        ("https://rocm.nightlies.amd.com/v2/gfx90a/?key=1", False),
        ("https://me@github.com/ROCm/apex.git", False),
        ("https://github.com.example.org/ROCm/apex.git", False),
        ("https://wheels.example.org/a-token/simple/", False),
        ("file:///home/me/index/", False),
    ],
)
def test_an_address_is_public_only_where_that_is_known(url, public):
    assert is_public_address(url) is public


@pytest.mark.parametrize("name", ["api_key", "key", "X-Amz-Credential", "AWSAccessKeyId", "access_token"])
def test_logs_lose_the_secrets_of_a_query(name):
    assert redact(f"https://example.org/f?v=1&{name}={SECRET} failed") == f"https://example.org/f?v=1&{name}= failed"


def test_logs_and_records_lose_a_secret_variable_however_it_is_quoted():
    hide_secret_variables({"MY_API_KEY": 'a "quoted" secret', "TOKENIZERS_PARALLELISM": "never mind"})
    assert "quoted" not in redact('a "quoted" secret') + redact(json.dumps('a "quoted" secret'))
    assert redact("never mind") == "never mind"
