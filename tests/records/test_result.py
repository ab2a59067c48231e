"""One reader says what became of a cell, so `status` and `publish` agree, and no wheel that failed gets out."""

import os
import random
import shutil
from pathlib import Path

import pytest

from apex_wheels.pipeline import build as build_pipeline
from apex_wheels.pipeline import smoke as smoke_pipeline
from apex_wheels.records.manifest import Manifest, Ops, Stage, WheelFile
from apex_wheels.records.smoke import Check, Gpu, SmokeRecord
from apex_wheels.smoke import run as smoke_run
from apex_wheels.smoke.probe import SmokeFindings
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.workspace import sha256_of
from apex_wheels.toolchains import DetectedGpu
from tests.support.gpu_world import make_testable
from tests.support.results import make_result, make_wheel
from tests.support.world import CELL, PYTHON

OWN_TEST = """\
import os, unittest
class Case(unittest.TestCase):
    def test_kernel(self):
        self.assertFalse(os.path.exists({flag!r}), "the gradient is wrong")
"""
ON_GPU = {"STAND_IN_GPU": "gfx942"}


def released(world):
    return [sha256_of(wheel) for wheel in world.home.glob(".work/index/dev/v2/*/*.whl")]


@pytest.mark.slow
def test_a_deep_failure_outlives_a_rebuild_and_a_cut_copy_until_a_deep_pass(world, call):
    make_testable(world)
    (broken := world.root / "broken").touch()
    world.push({"tests/L0/run_kernels/test_kernel.py": OWN_TEST.format(flag=str(broken))})
    call("build")
    world.run("smoke", "--deep", env=ON_GPU, code=1)
    wheel, whole = world.wheel(), world.wheel().read_bytes()

    assert call.json("build", "--force", code=1)[0]["outcome"] == "built, failed its test"
    assert world.wheel().read_bytes() == whole
    assert "1 failed, 0 skipped: test_kernel" in call("publish", "--dev", code=3)

    wheel.write_bytes(whole[:100])
    world.run("smoke", env=ON_GPU, code=1)
    wheel.write_bytes(whole)
    assert "1 failed, 0 skipped: test_kernel" in world.run("smoke", env=ON_GPU, code=1).said
    assert "1 failed, 0 skipped: test_kernel" in call("publish", "--dev", "--staging", code=3)
    assert not released(world)

    broken.unlink()
    world.run("smoke", "--deep", env=ON_GPU)
    call("status", "--require-tests")
    call("publish", "--dev")
    assert released(world) == [sha256_of(wheel)]


class Bench:
    """The real commands, locks and records. A stand-in compiles in no time, and a stand-in GPU does as it is told."""

    def __init__(self, world, call, monkeypatch):
        self.world, self.call = world, call
        self.source, self.compiles, self.gpu_finds_fault = 0, True, False
        self.tested = []  # (digest, level, passed), as the GPU saw it
        monkeypatch.setattr(build_pipeline, "_run_stages", self._build)
        monkeypatch.setattr(build_pipeline, "_reason_to_build", self._why_rebuild)
        monkeypatch.setattr(smoke_pipeline, "detect_gpus", lambda: [DetectedGpu("gfx942")])
        monkeypatch.setattr(smoke_pipeline, "smoke_environment", lambda *_: world.root)
        monkeypatch.setattr(smoke_run, "_examine", self._examine)

    def _why_rebuild(self, job, previous):
        unchanged = previous.wheel and previous.manifest.wheel.version == f"1.{self.source}+bench" and self.compiles
        return None if unchanged else "it changed"

    def _build(self, journal, tree):
        with journal.stage("compile"):
            if not self.compiles:
                raise StageFailed("a typo")
            version = f"1.{self.source}+bench"
            path = make_wheel(journal.folder, "apex", version, tag=f"cp{PYTHON.replace('.', '')}-none-any")
            wheel = WheelFile(name=path.name, version=version, sha256=sha256_of(path), size=path.stat().st_size)
            journal.note(wheel=wheel, ops=Ops(style="classic", prebuilt=("amp_C",)))
        with journal.stage("audit"):
            pass

    def _examine(self, manifest, wheel, python, level, *_):
        self.tested.append((sha256_of(wheel), level, not self.gpu_finds_fault))
        check = Check(group="adam", name="one step", outcome="failed" if self.gpu_finds_fault else "passed")
        return SmokeFindings(checks=[check], gpu=Gpu(name="stand-in", arch="gfx942", driver="1"))

    def succeeds(self, *words):
        self.call(*words, code=None)
        return self.call.code == 0

    def build(self, *flags, source=None, compiles=True):
        self.source, self.compiles = self.source if source is None else source, compiles
        return self.succeeds("build", "--no-smoke", *flags)

    def smoke(self, *flags, passes=True):
        self.gpu_finds_fault = not passes
        return self.succeeds("smoke", *flags)

    def without_origin(self, *words):
        away = self.world.pytorch.rename(self.world.root / "away")
        self.call(*words, code=4)
        away.rename(self.world.pytorch)

    def copy_work_folder(self):
        """As `cp -r` does it: every file gets a new time, in no order."""
        work, copy = self.world.home / ".work", self.world.home / "copy"
        shutil.copytree(work, copy, copy_function=shutil.copy)
        shutil.rmtree(work)
        for path in copy.rename(work).rglob("*"):
            os.utime(path, (0, hash(path.name) % 2**32))

    def has_standing_failure(self, digest):
        needed = set()
        for _, level, passed in (test for test in self.tested if test[0] == digest):
            needed = needed - ({"usual", "deep"} if level == "deep" else {"usual"}) if passed else needed | {level}
        return bool(needed)


@pytest.fixture
def bench(world, call, monkeypatch):
    return Bench(world, call, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("today", ["build", "lock"])
def test_yesterdays_wheel_is_not_published_when_todays_lock_fails(world, call, bench, today):
    assert bench.build() and bench.smoke()
    bench.without_origin(today)
    for afterwards in (lambda: None, bench.smoke, bench.copy_work_folder):
        afterwards()
        assert call.json("status", code=1)[0]["outcome"] == "upstream"
        assert "lock failed" in call("publish", "--dev", code=3)
    assert not released(world)


@pytest.mark.slow
def test_a_new_lock_holds_a_wheel_back_only_once_its_build_has_started(world, call, bench, monkeypatch):
    def stopped_at_once(*_, **__):
        raise process.Interrupted

    assert bench.build() and bench.smoke()
    call("lock")
    call("publish", "--dev", "--dry")
    monkeypatch.setattr("apex_wheels.pipeline.run.build_cells", stopped_at_once)
    call("build", code=130)
    assert call.json("status", code=1)[0]["outcome"] == "no report"
    refusal = call("publish", "--dev", code=3)
    assert "another run" in refusal and "Run `invoke build`" in refusal


@pytest.mark.slow
def test_a_wheel_is_not_published_once_the_lock_has_moved_on(world, call, bench):
    assert bench.build() and bench.smoke()
    world.configure("projects.apex", env={"NEW_SETTING": "1"})
    call("lock")
    assert "another run" in call("publish", "--dev", code=3)
    assert bench.build()
    call("publish", "--dev", "--dry")
    world.push({"README.md": "The pin has moved."})
    call("lock")
    assert "another run" in call("publish", "--dev", code=3)


@pytest.mark.slow
def test_a_check_that_is_added_after_a_pass_runs_before_the_wheel_is_released(world, call):
    make_testable(world)
    world.run("build", env=ON_GPU)
    world.configure("projects.apex.smoke.checks", added="assert False")
    assert call.json("build")[0]["outcome"] == "built, not tested"
    assert "recipe: added" in call("publish", "--dev", code=3)
    world.configure("projects.apex.smoke.checks", added="assert True", later="assert False, 'it ran'")
    assert "it ran" in world.run("smoke", env=ON_GPU, code=1).said
    assert call.json("build", code=1)[0]["outcome"] == "built, failed its test"
    call("publish", "--dev", code=3)


@pytest.mark.slow
def test_a_build_does_not_leave_out_the_edits_in_the_checked_out_tree(world, call, bench):
    tree = Path(call.json("patch")["apex"]["path"])
    assert bench.build()
    (tree / "version.txt").write_text("2.0")
    assert f"--source-dir {tree}" in call("build", code=3)


def test_status_does_not_pass_a_truncated_wheel(world, call, bench):
    assert bench.build() and bench.smoke()
    world.wheel().write_bytes(world.wheel().read_bytes()[:-1])
    assert "SHA-256" in call.json("status", "--require-tests", code=1)[0]["detail"]
    assert "SHA-256" in call("publish", "--dev", code=3)


def test_a_build_that_fails_at_its_sources_is_still_shown_after_the_next_build(world, call, bench):
    bench.without_origin("build", "--gfx", "gfx950-dcgpu")
    assert bench.build()
    outcomes = {row["gfx"]: row["outcome"] for row in call.json("status", code=1)}
    assert outcomes == {"gfx950-dcgpu": "upstream", "gfx94X-dcgpu": "not tested"}


@pytest.mark.slow
def test_a_failed_rebuild_keeps_the_last_good_wheel_where_nothing_publishes_it(world, call, bench):
    assert bench.build() and bench.smoke()
    good = world.wheel().read_bytes()
    for _ in range(2):
        assert not bench.build(source=1, compiles=False)
        assert [wheel.read_bytes() for wheel in world.result().glob("last-good/*.whl")] == [good]
    assert "compile failed: a typo" in call("publish", "--dev", "--staging", code=3)
    call("clean")
    assert list(world.result().glob("last-good/*.whl"))
    assert bench.build(source=0) and not (world.result() / "last-good").exists()
    assert call.json("status")[0]["outcome"] == "passed"  # the same bytes again, so their pass stands


@pytest.mark.slow
def test_a_build_that_cannot_check_its_environment_does_not_leave_the_old_result_green(world, call):
    call("build")
    call("build", code=1, env={"CXX": "no-such-compiler"})
    assert call.json("status", code=1)[0]["stage"] == "environment"


@pytest.mark.slow
def test_a_failure_that_only_an_earlier_release_recorded_outlives_a_rebuild(world, call, bench):
    assert bench.build() and not bench.smoke("--deep", passes=False)
    shutil.rmtree(world.result() / "verdicts")
    assert not bench.build("--force")
    assert SmokeRecord.read(world.result() / "smoke.json").failed_deep
    call("publish", "--dev", code=3)


def test_a_copy_from_before_the_failure_does_not_release_the_same_bytes(world, call, bench):
    assert bench.build() and bench.smoke()
    shutil.copytree(world.result(), world.result().with_name(f"{CELL}.backup"))
    assert not bench.smoke("--deep", passes=False)
    call("publish", "--dev", code=3)
    assert not released(world)


@pytest.mark.slow
def test_a_pass_on_a_machine_that_never_saw_the_failure_does_not_lift_it(world, call, bench):
    untested, elsewhere = world.root / "untested", world.root / "elsewhere"
    assert bench.build()
    shutil.copytree(world.result(), untested)
    assert all(bench.smoke() for _ in range(3))
    world.result().rename(elsewhere)
    untested.rename(world.result())
    assert not bench.smoke(passes=False)
    assert len(list(world.result().glob("verdicts/*"))) == 1
    shutil.copytree(elsewhere, world.result(), dirs_exist_ok=True)
    call("status", code=1)
    call("publish", "--dev", code=3)
    assert bench.smoke()
    call("publish", "--dev")


def test_status_shows_a_wheel_whose_sibling_has_been_rebuilt_from_other_sources(world, call):
    dist, both = world.home / ".work" / "dist", {"projects": ("apex", "torchvision")}
    make_result(dist, PYTHON, **both)
    make_result(dist, PYTHON, project="torchvision", requires=["apex"], **both)
    call("status", "--require-tests")
    make_result(dist, PYTHON, source={"commit": "b" * 40})
    assert "different runs" in call("publish", "--dev", code=3)
    assert "different runs" in call.json("status")[-1]["detail"]
    call("status", "--require-tests", code=1)


def test_a_wheel_does_not_go_out_with_another_torch_than_it_was_built_against(world, call):
    dist, both = world.home / ".work" / "dist", {"projects": ("pytorch", "apex")}
    torch = {"project": "pytorch", "version": "2.9.1+rocm7.2.4", **both}
    make_result(dist, PYTHON, built_against=make_result(dist, PYTHON, **torch), **both)
    call("status", "--require-tests")
    make_result(dist, PYTHON, payload=b"other bytes", **torch)
    assert "apex was built against another torch wheel" in call("publish", "--dev", code=3)
    call("status", "--require-tests", code=1)


@pytest.mark.slow
@pytest.mark.parametrize("since", ["nothing", "another wheel"])
def test_clean_does_not_forget_a_failure(world, call, bench, since):
    assert bench.build() and bench.smoke()
    call("publish", "--dev")
    assert not bench.smoke("--deep", passes=False)
    if since == "another wheel":
        assert bench.build(source=1) and bench.smoke()
        call("publish", "--dev")
    call("clean")
    assert not bench.build(source=0)
    assert bench.smoke() and bench.tested[-1][1] == "deep"
    call("publish", "--dev")
    call("clean")
    assert not world.result().exists()


def test_publish_and_status_select_by_project(world, call):
    dist = world.home / ".work" / "dist"
    make_result(dist, PYTHON)
    unfinished = make_result(dist, PYTHON, project="torchvision").with_name("manifest.json")
    Manifest.read(unfinished).changed(stages={"compile": Stage(outcome="running")}).write(unfinished)
    call("status", code=1)
    assert [row["project"] for row in call.json("status", "--project", "APEX")] == ["apex"]
    assert [wheel["project"] for wheel in call.json("publish", "--dev", "--project", "apex")["published"]] == ["apex"]
    assert "torchvision" in call("publish", "--dev", code=3)
    assert "--project torchaudio: no result" in call("publish", "--dev", "--project", "apex,torchaudio", code=3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_status_and_publish_agree_and_no_failed_bytes_are_released(world, call, bench, seed):
    chance, saved, steps = random.Random(seed), world.root / "saved", []

    def damage():
        for wheel in world.result().glob("*.whl"):
            wheel.write_bytes(wheel.read_bytes()[:-7])

    def save():
        shutil.rmtree(saved, ignore_errors=True)
        shutil.copytree(world.result(), saved)

    def restore_wheel():
        for wheel in saved.glob("*.whl"):
            shutil.copy(wheel, world.result())

    actions = {
        "build": lambda: bench.build(source=chance.choice([0, 1])),
        "forced build": lambda: bench.build("--force"),
        "failed build": lambda: bench.build(compiles=False),
        "failed lock": lambda: bench.without_origin(chance.choice(["build", "lock"])),
        "quick pass": bench.smoke,
        "quick failure": lambda: bench.smoke(passes=False),
        "deep pass": lambda: bench.smoke("--deep"),
        "deep failure": lambda: bench.smoke("--deep", passes=False),
        "damage": damage,
        "restore the wheel": restore_wheel,
        "save a copy": save,
        "copy it back": lambda: shutil.copytree(saved, world.result(), dirs_exist_ok=True),
        "copy everything": bench.copy_work_folder,
    }
    assert bench.build()
    save()
    verdicts = set()
    for step in chance.choices(list(actions), [4, 2, 1, 1, 4, 2, 3, 2, 1, 1, 2, 2, 1], k=60):
        steps.append(step)
        actions[step]()
        shutil.rmtree(world.home / ".work" / "index", ignore_errors=True)
        verdicts.add(green := bench.succeeds("status", "--require-tests"))
        assert bench.succeeds("publish", "--dev") == green == bool(released(world)), steps
        for digest in released(world):
            assert (digest, True) in {(each, passed) for each, _, passed in bench.tested}, steps
            assert not bench.has_standing_failure(digest), steps
    assert verdicts == {True, False}
