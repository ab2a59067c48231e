import json
import subprocess
import sys
import tomllib

import pytest

from apex_wheels.cli.common import plain
from apex_wheels.plan.config import load_config
from apex_wheels.plan.matrix import Selection, buildable, exclusion
from apex_wheels.plan.this_machine import for_this_machine
from apex_wheels.records.cell import Cell
from apex_wheels.system.errors import UsageError
from apex_wheels.system.model import MAX_TOML_BYTES
from tests.support.world import REPOSITORY

CLEAN = """\
[matrix]
pythons = ["3.12"]
torch = ["release/2.9"]
[families.gfx90a]
runner = "mine"
[torch."release/2.9"]
index = "multi-arch"
"""


def load(folder, content):
    (folder / "apex-wheels.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(folder)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", " \r\n\r\n"),
        CLEAN.replace("gfx90a", "GFX90A").replace("release/2.9", "Release2.9").replace('"3.12"', '" 3.12 "'),
        CLEAN.replace("release/2.9", "2.9"),
    ],
)
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, text):
    config = load(tmp_path, text)
    assert config == load(tmp_path, CLEAN)
    assert (config.families["gfx90a"].runner, config.families["gfx90a"].targets) == ("mine", ("gfx90a",))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[bild]\n[build]\nopz = 1", "(?s)opz: unknown key.*bild: unknown key"),
        ("[matrix]\npythons = [3.10]", "in quotes"),
        ('[matrix]\nfamilies = ["gfx94X"]', "Did you mean gfx94"),
        ('[families.mine]\ntargets = ["native"]', "not a GPU target"),
        ('[families.mine]\ntargets = ["gfx94X-dcgpu"]', "not a GPU target"),
        ("[families.mine]\ntargets = []", "at least 1"),
        ('[families."../up"]\ntargets = ["gfx942"]', "should match pattern"),
        ('[torch."2.9"]\n[torch."release/2.9"]', "twice"),
        ('[torch."2.9"]\nversion = "latest"', "not a version"),
        ('[environment]\ntools = ["--index-url x"]', "not a requirement"),
        ('[indexes.multi-arch]\nurl = "index"', "not an http, https or file URL"),
        ("[matrix]\npythons = []", "at least 1"),
        ('[build]\nhost_flags = "-O2"', "should be a list"),
        ('[exclude.x]\npython = ["3.12"]\nreason = " "', "reason: .* at least 1"),
        ("[matrix", "not valid TOML"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("#" * (MAX_TOML_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_wrong_settings_are_named(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        load(tmp_path, content)


@pytest.mark.parametrize("password", ["s3/cret", "s3 cret", "s3#cret"])
def test_a_password_that_would_end_the_host_is_refused_unshown(tmp_path, password):
    with pytest.raises(UsageError, match="percent-encoded") as failure:
        load(tmp_path, f'[projects.apex]\norigin = "https://me:{password}@127.0.0.1/apex"')
    assert "cret" not in str(failure.value)
    assert load(tmp_path, '[projects.apex]\norigin = "https://127.0.0.1:8443/a@b"')


def test_selection_takes_repeats_commas_all_and_any_case(tmp_path):
    config = load_config(tmp_path)
    selection = Selection.parse(config, ["3.12, 3.13"], ["2.9", "RELEASE2.9", "release/2.9"], ["GFX94x-DCGPU"])
    assert [cell.name for cell in selection.cells(config)] == [
        "3.12-release2.9-gfx94X-dcgpu",
        "3.13-release2.9-gfx94X-dcgpu",
    ]
    assert len(Selection.parse(config, ["ALL"], ["all"], ["gfx1201"]).cells(config)) == 5 * 10
    for wrong in ({"python": ["3"]}, {"torch": ["2.3"]}, {"gfx": ["native"]}, {"gfx": [","]}):
        with pytest.raises(UsageError):
            Selection.parse(config, **wrong)


def test_exclusions_give_their_reason(tmp_path):
    config = load_config(tmp_path)
    assert exclusion(config, Cell("3.14", "release/2.9", "gfx90a")) is None
    assert "Windows" in exclusion(config, Cell("3.12", "nightly", "gfx90a"), platform="win32")
    with pytest.raises(UsageError, match=r"Python 3\.14 wheels from 2\.9"):
        buildable(config, [Cell("3.14", "release/2.8", "gfx90a")])


def test_an_exclusion_knows_a_project_by_either_name(tmp_path):
    config = load(tmp_path, '[exclude.mine]\nproject = ["Torch"]\nreason = "too big"')
    assert exclusion(config, Cell("3.12", "nightly", "gfx90a"), "pytorch") == "too big"


@pytest.mark.parametrize(
    ("variables", "family"),
    [
        ({"ROCM_BOOTSTRAP_DISABLE_DETECTION": "1"}, "gfx94X-dcgpu"),
        ({"ROCM_BOOTSTRAP_FORCE_GFX_ARCH": "gfx1201"}, "gfx120X-all"),
        ({"ROCM_BOOTSTRAP_FORCE_GFX_ARCH": "gfx1201", "APEX_WHEELS_GFX": " GFX90A"}, "gfx90a"),
    ],
)
def test_open_axes_suit_the_machine(tmp_path, monkeypatch, variables, family):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    chosen = for_this_machine(load_config(tmp_path), Selection(pythons=("3.12",)))
    assert chosen == Selection(("3.12",), ("release/2.15",), (family,))


def test_output_stays_text():
    shown = plain("\x1b[2J https://me:secret@host/x\n  ::error::x ##vso[task.complete]")
    assert shown == "?[2J https://host/x\n  : :error::x # #vso[task.complete]"


@pytest.mark.slow
def test_sessions_have_their_exact_names_and_bare_nox_runs_only_the_light_ones(tmp_path):
    def nox(*arguments):
        said = subprocess.check_output([sys.executable, "-m", "nox", "-l", "--json", *arguments], cwd=REPOSITORY)
        return [session["session"] for session in json.loads(said)]

    named = ["build_apex-3.12-release2.9", "smoke_apex-3.14-nightly-gfx950-dcgpu", "build_apex-3.10-release2.7-gfx1030"]
    assert nox("-s", *named) == named
    assert nox() == ["tests", "lint"]
    assert nox("-t", "gfx90a", "--python", "3.12", "-k", "nightly") == ["build_apex-3.12-nightly-gfx90a"]


def test_a_bare_nox_installs_what_the_project_needs():
    header = (REPOSITORY / "noxfile.py").read_text().split("# ///")[1].removeprefix(" script").replace("# ", "")
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert tomllib.loads(header)["dependencies"] == project["dependencies"]


@pytest.mark.slow
def test_the_command_line(world):
    cells = world.json("matrix", "--python", "3.14", "--torch", "2.8,2.9")
    assert cells == [
        {"cell": "3.14-release2.9-gfx94X-dcgpu", "python": "3.14", "torch": "release/2.9", "gfx": "gfx94X-dcgpu"}
    ]
    assert "--nope" in world.run("build", "--nope", code=2).said
    assert "no dry run" in world.run("build", "--dry", code=2).said
    assert not (world.home / ".work").exists()


def test_a_series_limits_lie_under_the_users(tmp_path):
    (folder := tmp_path / "patches/mine").mkdir(parents=True)
    (folder / "series.toml").write_text('[limits]\na = "Its own."\nb = "Its own."')
    config = load(tmp_path, '[projects.apex]\nseries = ["mine"]\nsmoke.limits.b = "Mine."')
    assert config.projects["apex"].smoke.limits == {"a": "Its own.", "b": "Mine."}


@pytest.mark.parametrize("text", ["limits = 1", "[limits]\na = true", "[limit]"])
def test_a_series_file_with_wrong_limits_is_named(tmp_path, text):
    (folder := tmp_path / "patches/mine").mkdir(parents=True)
    (folder / "series.toml").write_text(text)
    with pytest.raises(UsageError, match=r"mine/series\.toml is not valid"):
        load(tmp_path, '[projects.apex]\nseries = ["mine"]')
