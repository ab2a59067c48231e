"""`smoke --under`: a launcher can fail a wheel, and can do nothing for it."""

import shlex

import pytest

from apex_wheels.records.smoke import SMOKE_NAME, SmokeRecord
from apex_wheels.records.verdicts import Verdicts
from apex_wheels.smoke.launcher import ProbeLauncher
from apex_wheels.system.errors import UsageError
from tests.support.gpu_world import make_testable
from tests.support.smoke_cell import NORM_ONLY, smoke_cell
from tests.support.world import CELL

CLEAN = "env"
# As compute-sanitizer ends by default: with a count, and the program's own exit code.
FINDS_ERRORS = """sh -c '"$@"; echo "========= ERROR SUMMARY: 3 errors"' sanitizer"""
ON_GPU = {"STAND_IN_GPU": "gfx942"}


def ending(script):
    return shlex.join(["sh", "-c", f'"$@"; {script}', "launcher"])


def under(cell, text, **options):
    return cell.run(launcher=ProbeLauncher.parse(text), **options)


def standing(cell):
    return Verdicts(cell.folder).on(cell.manifest.wheel.sha256)


@pytest.mark.parametrize(
    ("launcher", "outcome", "failure", "said"),
    [
        (CLEAN, "passed", None, ""),
        (ending('echo "========= ERROR SUMMARY: 0 errors"'), "passed", None, ""),
        (ending('echo "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"'), "passed", None, ""),
        (FINDS_ERRORS, "failed", "launcher failed", "reported ERROR SUMMARY: 3 errors"),
        (ending('echo "==77== ERROR SUMMARY: 1 errors from 1 contexts" >&2'), "failed", "launcher failed", "1 errors"),
        (
            ending('echo "=== RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0"'),
            "failed",
            "launcher failed",
            "2 haz",
        ),
        (ending("exit 7"), "failed", "launcher failed", "ended with exit code 7"),
        ("false", "failed", "crashed", "(exit code 1) before its first check"),
        ("true", "not tested", None, "`true` ended without starting the test"),
    ],
)
def test_how_a_launcher_can_end(tmp_path, launcher, outcome, failure, said):
    record = under(smoke_cell(tmp_path), launcher)
    assert (record.outcome, record.failure, record.under) == (outcome, failure, launcher)
    assert said in record.reason


def test_a_launcher_that_hides_a_crash_or_a_wrong_result_passes_nothing(tmp_path):
    for name, options in {
        "crashed": {"on_import": "sys.exit(3)"},
        "check failed": {"fault": "halved weight gradient"},
    }.items():
        (tmp_path / name).mkdir()
        assert under(smoke_cell(tmp_path / name, **options), ending("exit 0")).failure == name


def test_an_emulator_that_gives_no_gpu_tests_nothing(tmp_path):
    assert under(smoke_cell(tmp_path, gpus=[]), CLEAN).outcome == "not tested"


@pytest.mark.slow
def test_it_starts_the_projects_own_tests_too_and_finds_its_files_and_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my launcher.sh").write_text(f'basename "$3" >> {tmp_path}/started; exec "$@"')
    for level, files in (("deep", {}), ("usual", {"t/test_a.py": {}})):
        (tmp_path / level).mkdir()
        cell = smoke_cell(tmp_path / level, spec=NORM_ONLY)
        recipe = cell.manifest.recipe
        recipe = recipe.changed(tests=("t",), smoke=type(recipe.smoke)(**NORM_ONLY, test_files=files))
        cell.manifest = cell.manifest.changed(lock=cell.manifest.lock.changed(recipes={"apex": recipe}))
        cell.pack_tests({"t/test_a.py": ""})
        under(cell, "sh 'my launcher.sh'", level=level)
    started = (tmp_path / "started").read_text().split()
    assert started == ["smoke_probe.quick", "smoke_probe.own_tests", "smoke_probe.quick", "smoke_probe.own_tests"]


@pytest.mark.parametrize(("text", "said"), [("absent-tool -x", "not a program"), ("env 'a", "cannot be split")])
def test_a_mistyped_launcher_is_no_verdict(text, said):
    with pytest.raises(UsageError, match=said):
        ProbeLauncher.parse(text)


@pytest.mark.slow
def test_a_pass_under_a_launcher_neither_erases_a_pass_nor_lifts_a_failure(tmp_path):
    cell = smoke_cell(tmp_path)
    real = cell.run()
    assert under(cell, CLEAN).outcome == "passed"
    assert standing(cell) == SmokeRecord.read(cell.folder / SMOKE_NAME) == real
    assert {test.under for test in Verdicts(cell.folder).tests_of(real.wheel_sha256).values()} == {None, CLEAN}

    failure = under(cell, "false")
    under(cell, CLEAN)
    assert standing(cell) == SmokeRecord.read(cell.folder / SMOKE_NAME) == failure
    assert cell.run() == standing(cell)


@pytest.mark.slow
def test_what_only_a_launcher_can_see_outlives_a_plain_pass(tmp_path):
    cell = smoke_cell(tmp_path)
    sanitizer = ending(f'[ -e {tmp_path}/clean ] || echo "========= ERROR SUMMARY: 3 errors"')
    failure = under(cell, sanitizer)
    (tmp_path / "clean").touch()
    for afterwards in (cell.run, lambda: under(cell, sanitizer)):
        assert afterwards().outcome == "passed"
        assert standing(cell) == SmokeRecord.read(cell.folder / SMOKE_NAME) == failure
    assert cell.run() == standing(cell)


def test_a_finding_that_aborts_the_test_is_still_the_launchers(tmp_path):
    """compute-sanitizer stops a kernel at a stray read, and torch then aborts. Without it, the same wheel passes."""
    cell = smoke_cell(tmp_path, on_import="import os; os.environ.get('SANITIZED') and os._exit(6)")
    failure = under(cell, f"env SANITIZED=1 {FINDS_ERRORS}")
    assert failure.failure == "launcher failed"
    assert "ERROR SUMMARY: 3 errors, and the test crashed" in failure.reason
    assert cell.run().outcome == "passed"
    assert standing(cell) == failure


def test_a_finding_in_the_projects_test_files_is_the_launchers_too(tmp_path):
    cell = smoke_cell(tmp_path, spec=NORM_ONLY)
    recipe = cell.manifest.recipe
    recipe = recipe.changed(tests=("t",), smoke=type(recipe.smoke)(**NORM_ONLY, test_files={"t/test_a.py": {}}))
    cell.manifest = cell.manifest.changed(lock=cell.manifest.lock.changed(recipes={"apex": recipe}))
    cell.pack_tests({"t/test_a.py": "def test_a(): pass"})
    record = under(cell, ending('[ "$3" != smoke_probe.own_tests ] || echo "========= ERROR SUMMARY: 1 error"'))
    assert record.failure == "launcher failed"
    assert record.reason.endswith("in t/test_a.py.")


@pytest.mark.slow
def test_the_commands_on_a_machine_whose_only_gpu_is_emulated(world, call):
    make_testable(world)
    call("build")
    assert "is empty" in call("smoke", "--under", " ", code=2)
    assert call.json("smoke", "--under", CLEAN)[0]["outcome"] == "built, not tested"
    assert SmokeRecord.read(world.result() / SMOKE_NAME).under == CLEAN
    assert "only under `env`" in call("publish", "--dev", code=3)
    call("status", "--require-tests", code=1)

    world.run("smoke", env=ON_GPU)
    world.run("-s", f"smoke_apex-{CELL}", "--", "--under", "env A=b", nox=True)
    assert world.manifest()["stages"]["smoke"]["detail"].startswith("every check passed under `env A=b`")
    call("status", "--require-tests")

    call("smoke", "--under", FINDS_ERRORS, code=1)
    assert "an earlier failure stands" in world.run("smoke", env=ON_GPU, code=1).said
    assert "ERROR SUMMARY" in call("publish", "--dev", "--staging", code=3)
