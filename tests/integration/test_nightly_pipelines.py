"""Both pipelines: their syntax, and their very commands from lock to index."""

import json
import os
import subprocess
import sys
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import pytest
from junitparser import JUnitXml

from tests.support.ci_services import Azure, GitHub, load
from tests.support.gpu_world import make_testable
from tests.support.s3 import tool
from tests.support.stack import VISION_SETUP
from tests.support.world import CELL, REPOSITORY, commit
from tests.support.world_index import PYTHON

MI300 = "linux-gfx942-1gpu-ccs-csp-ossci-rocm"


def check(*command):
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[:3000]


def test_actionlint_and_shellcheck_find_nothing():
    check(tool("actionlint"), "-shellcheck", tool("shellcheck"), ".github/workflows/nightly.yml")
    check(tool("shellcheck"), ".ci/prepare-runner", ".ci/install-nightly", ".github/trim-cache")
    assert os.access(REPOSITORY / ".ci/prepare-runner", os.X_OK)


@pytest.mark.parametrize(
    ("schema", "files"),
    [
        ("github-workflows", [".github/workflows/nightly.yml"]),
        ("github-actions", [".github/actions/setup/action.yml"]),
        ("azure-pipelines", ["azure-pipelines.yml", *sorted(REPOSITORY.glob(".azure/*.yml"))]),
    ],
)
def test_the_published_schemas_accept_the_files(schema, files):
    azure = ["--data-transform", schema, "--regex-variant", "nonunicode"] if schema == "azure-pipelines" else []
    check(sys.executable, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}", *azure, *files)


def test_every_job_has_a_time_limit():
    assert all(job["timeout-minutes"] for job in load(".github/workflows/nightly.yml")["jobs"].values())
    assert all(job["timeoutInMinutes"] for stage in load("azure-pipelines.yml")["stages"] for job in stage["jobs"])


def test_no_job_that_runs_upstreams_code_can_sign_or_write():
    jobs = load(".github/workflows/nightly.yml")["jobs"]
    assert {name for name, job in jobs.items() if "permissions" in job} == {"stage", "publish", "report"}


@pytest.mark.parametrize("report", [f"{CELL}/smoke.xml", f"{CELL}/pytorch/junit-test-test_nn.xml"])
def test_every_kind_of_report_is_handed_to_the_service(report):
    github = load(".github/workflows/nightly.yml")["jobs"]["publish"]["steps"][-1]["with"]["path"]
    azure = load("azure-pipelines.yml")["stages"][-2]["jobs"][0]["steps"][-1]["inputs"]["testResultsFiles"]
    for patterns in (github, azure):
        assert any(fnmatch(f".work/dist/{report}", pattern) for pattern in patterns.split())


def wheels_in(index):
    return sorted(path.parent.name for path in index.glob("*/*.whl"))


@pytest.fixture(params=[GitHub, Azure])
def service(request, world):
    with request.param(world, runners={MI300: "gfx942"}) as started:
        yield started


def test_a_good_night_and_then_a_bad_one(world, service):
    make_testable(world)
    for section, values in tomllib.loads((REPOSITORY / "nightly.toml").read_text()).items():
        world.configure(section, **values)
    world.configure("environment", wait_seconds=0)
    index = world.root / "published"
    world.configure("channels.nightly", root=str(index), repository="team/wheels")

    night = service.run(scheduled=True)
    assert night.failed == [], night.log
    assert night.roles == ["nightly", "nightly"]
    assert wheels_in(index / "v2") == wheels_in(index / "v2-staging") == ["gfx94X-dcgpu"]
    for kind in ("v2", "v2-staging"):  # AMD deletes its nightlies, so the channel has its own copy
        lines = (index / kind / "gfx94X-dcgpu/all-release2.9.txt").read_text()
        assert f"torch @ {index.as_uri()}/_torch/" in lines and world.index.folder.parent.as_uri() not in lines
    assert "1 passed" in night.summary
    assert json.loads((night.artifacts["lock"] / "lock.json").read_text())["build"]["ops"] == ["all"]
    assert (night.artifacts["junit"] / ".work/dist" / CELL / "smoke.xml").is_file()
    assert service.tracker.items == []
    assert len([*index.glob("v2*/*/_records/*.sigstore.json")]) == (2 if isinstance(service, GitHub) else 0)
    # What a job downloads lies in its checkout, which the next job on that runner cleans.
    working = [machine for name, machine in night.machines.items() if name.startswith(("build", "smoke"))]
    assert [any((machine.folder / ".cache/uv").iterdir()) for machine in working] == [True, True]

    # 2.7 has no branch; 2.8 fails in the build; gfx950's runner is away; gfx120X's tests are off.
    families = ["gfx94X-dcgpu", "gfx950-dcgpu", "gfx120X-all"]
    world.configure("matrix", torch=["2.7", "2.8", "2.9"], families=families)
    world.configure("exclude.few", torch=["2.7", "2.8"], gfx=families[1:], reason="to save time")
    world.configure("families.gfx120X-all", test=False)
    world.index.add_torch("2.8.0")
    world.pin(world.push({"notes.txt": ""}, "Tune <b>Adam</b>"), branch="release/2.8")
    night = service.run(scheduled=True)
    assert night.failed == ["build", "publish", "smoke", "stage"], night.log
    assert wheels_in(index / "v2") == ["gfx94X-dcgpu"] * 2
    assert wheels_in(index / "v2-staging") == sorted([*families, "gfx94X-dcgpu"])
    (suite,) = JUnitXml.fromfile(str(night.artifacts["junit"] / "cells.xml"))
    assert {case.name.removeprefix(PYTHON): [r.message.split(":")[0] for r in case.result] for case in suite} == {
        "-release2.7-gfx94X-dcgpu": ["upstream"],
        "-release2.8-gfx94X-dcgpu": ["failed"],
        "-release2.9-gfx94X-dcgpu": [],
        "-release2.9-gfx950-dcgpu": ["no report"],
        "-release2.9-gfx120X-all": ["not tested"],
    }
    assert "| release/2.8 | gfx94X-dcgpu | ❌ failed: patch |" in night.summary
    assert r"Tune \<b\>Adam\</b\>" in night.summary
    (report,) = service.tracker.items
    assert "build ended as fail" in report["notes"][0] and "lock" not in report["notes"][0]

    # At home, the kept manifest fails in the same way, though upstream has moved on.
    (kept,) = (path for name, path in night.artifacts.items() if name.startswith("build-release2.8"))
    (manifest,) = kept.glob("*/manifest.json")
    assert "pairs with apex 1.8" in manifest.with_name("logs").joinpath("patch.log").read_text()
    world.pin(world.push({"version.txt": "1.8.0"}, pin=False), branch="release/2.8")
    assert "pairs with apex 1.8" in world.run("build", env={"APEX_WHEELS_LOCK": manifest}, code=1).said


def test_a_manual_run_goes_to_dev_and_its_inputs_stay_text(world, service):
    world.configure("families.gfx94X-dcgpu", test=False)
    world.configure("channels.dev", root=str(world.root / "dev"))
    marker = Path(world.root, "ran")
    run = service.run(scheduled=False, gfx=f'"; touch {marker}; "')
    assert run.failed == ["lock"] and len(run.machines) == 1 and not marker.exists()

    files = {"setup.py": VISION_SETUP.replace("torchvision", "extra"), "extra/__init__.py": "", "nms.cu": "int nms;"}
    commit(world.root / "extra", files | {"version.txt": "1.0"})
    recipe = {"distribution": "extra", "origin": (world.root / "extra").as_uri(), "env": {"FORCE_CUDA": "1"}}
    world.configure("projects.extra", **recipe)
    run = service.run(scheduled=False, torch="2.9", project="apex, extra")
    assert run.roles == ["dev", "dev"] and run.failed == ["publish"], run.log
    assert "--allow-untested publishes it" in run.log
    assert wheels_in(world.root / "dev/v2-staging") == ["gfx94X-dcgpu"] * 2 and not (world.root / "dev/v2").exists()
    assert "| release/2.9 (extra) | gfx94X-dcgpu |" in run.summary


def test_the_projects_are_the_settings_unless_the_variable_or_the_run_names_others(world, service):
    def locked(**inputs):
        run = service.run(scheduled=not inputs, last_job="lock", **inputs)
        assert run.failed == [], run.log
        return set(json.loads((run.artifacts["lock"] / "lock.json").read_text())["projects"])

    for name in ("one", "two"):
        commit(world.root / name, {"setup.py": VISION_SETUP.replace("torchvision", name), "version.txt": "1.0"})
        world.configure(f"projects.{name}", distribution=name, origin=(world.root / name).as_uri())
    world.configure("matrix", projects=["one", "two"])
    world.configure("channels.nightly", root=str(world.root / "nightly"), repository="team/wheels")
    world.configure("channels.dev", root=str(world.root / "dev"))
    assert locked() == {"one", "two"}
    service.settings["PROJECTS"] = "apex, two"
    assert locked() == {"apex", "two"}
    assert locked(project="one") == {"one"}


@pytest.mark.parametrize(("channel", "root"), [("nightly", None), ("dev", None), ("nightly", "in-the-checkout")])
def test_a_run_whose_index_would_be_lost_with_the_runner_builds_nothing(world, service, channel, root):
    world.configure("channels.nightly", repository="team/wheels", **{"root": root} if root else {})
    run = service.run(scheduled=channel == "nightly")
    assert run.failed == ["lock"] and f"channels.{channel}.root" in run.log, run.log
    assert not any(name.startswith("build") for name in run.machines)
