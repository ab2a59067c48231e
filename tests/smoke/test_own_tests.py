import pytest
from junitparser import JUnitXml

from apex_wheels.records.smoke_spec import SmokeSpec
from apex_wheels.records.verdicts import Verdicts
from tests.support.smoke_cell import NORM_ONLY, smoke_cell

FILE = "tests/L0/run_a/test_a.py"
HIDES_THE_WHEEL = {FILE: "import apex\ndef test(): pass", "tests/L0/run_a/apex.py": ""}


def case(*methods):
    return "import os, unittest, apex\nclass Case(unittest.TestCase):\n" + "".join(f"  {text}\n" for text in methods)


@pytest.mark.slow
def test_the_sources_tests_run_and_every_skip_has_its_reason(tmp_path):
    spec = NORM_ONLY | {
        "deep_skips": {"*::test_listed": "known to be flaky", "*/run_b/*": "a script", "*::test_right": ""},
        "deep_needs": {"*/run_mlp/*": ["mlp_cuda"], "*/run_a/*": ["amp_C"]},
        "deep_env": {"WITH_ROCM": "1"},
    }
    cell = smoke_cell(tmp_path, spec=spec)
    methods = [
        "def test_right(self): import helper; self.assertEqual(os.environ['WITH_ROCM'], '1')",
        "def test_listed(self): self.fail()",
        "def test_own_skip(self): self.skipTest('needs two GPUs')",
    ]
    unwanted = dict.fromkeys(["tests/L0/run_b/test_b.py", "tests/L0/run_mlp/test_mlp.py"], "raise SystemExit")
    cell.pack_tests({FILE: case(*methods), "tests/L0/run_a/helper.py": "", **unwanted})
    record = cell.run(level="deep")

    assert (record.outcome, record.level) == ("passed", "deep")
    assert [(check.name, check.outcome, check.detail) for check in record.checks if "L0" in check.group] == [
        ("every test", "passed", "1 passed, 0 failed, 2 skipped"),
        ("every test", "skipped", "a script"),
        ("every test", "skipped", "needs mlp_cuda, which this wheel does not hold compiled"),
    ]
    (suite,) = JUnitXml.fromfile(str(cell.folder / "junit-tests-L0-run_a-test_a.xml"))
    assert [result.message for test in suite for result in test.result] == ["known to be flaky", "needs two GPUs"]


@pytest.mark.parametrize(
    ("files", "failure", "said"),
    [
        ({FILE: case("def test(self): self.assertEqual(1, 2)")}, "check failed", "0 passed, 1 failed"),
        ({FILE: case("def test(self):\n    with self.subTest(n=1.5): self.fail()")}, "check failed", "1 failed"),
        ({FILE: case("setUpClass = classmethod(lambda _: 1 / 0)", "def test(self): 0")}, "check failed", "1 failed"),
        ({FILE: "import absent"}, "check failed", "see logs/test-tests-L0"),
        ({FILE: case("def test(self): os.abort()")}, "check failed", "no report"),
        ({FILE: "def test(): assert False"}, "check failed", "1 failed"),
        (HIDES_THE_WHEEL, "check failed", "which is not the wheel's"),
        ({FILE: case("def test(self): self.skipTest('no')")}, "no checks", "ran no test"),
        ({"../test_outside.py": ""}, "no checks", "leads out of the archive"),
        (None, "no checks", "tests.tar.gz"),
    ],
)
def test_the_deep_level_fails(tmp_path, files, failure, said):
    cell = smoke_cell(tmp_path)
    if files:
        cell.pack_tests(files)
    record = cell.run(level="deep")
    assert (record.outcome, record.failure) == ("failed", failure)
    assert said in record.reason


def test_a_machine_without_pytest_fails_no_wheel(tmp_path):
    cell = smoke_cell(tmp_path)
    cell.pack_tests({FILE: "def test(): pass"})
    (cell.site / "pytest").unlink()
    record = cell.run(level="deep")
    assert record.outcome == "not tested" and "need pytest" in record.reason


@pytest.mark.slow
def test_the_usual_level_does_not_clear_a_deep_failure(tmp_path):
    cell = smoke_cell(tmp_path, spec={"checks": {"cheap": "pass"}})
    cell.pack_tests({FILE: case("def test(self): self.fail()")})
    assert cell.run(level="deep").outcome == "failed"
    again = cell.run()
    assert (again.outcome, again.level) == ("failed", "deep")


@pytest.mark.slow
@pytest.mark.parametrize(
    "skipping",
    [
        {"deep_skips": {"*::test_wrong*1]": "it fails"}},
        {"test_files": {FILE: {"skip": ["Wrong"]}}},
        {"test_files": {FILE: {}}, "test_env": {"PYTEST_ADDOPTS": "-k 'not 1'"}},
        {"test_files": {"tests/L0": {}}, "test_env": {"NO_GPUS": "1"}},
        {"test_files": {FILE: {"skip": ["wrong"]}}, "test_env": {"PYTEST_ADDOPTS": "-p xdist.plugin -n 1"}},
    ],
)
def test_skipping_a_test_that_failed_does_not_lift_the_failure(tmp_path, skipping):
    listed = {"test_files": {path: {} for path in skipping.get("test_files", ())}}
    cell = smoke_cell(tmp_path, spec=NORM_ONLY | listed)
    wrong = "@pytest.mark.parametrize('n', range(300))\ndef test_wrong(n): assert n != 1"
    opening = "import os, pytest\nif 'NO_GPUS' in os.environ: pytest.skip('no', allow_module_level=True)"
    right = "def test_right(): pass"
    cell.pack_tests({FILE: f"{opening}\n{wrong}\n{right}", "tests/L0/test_other.py": right})
    assert cell.run(level="deep").outcome == "failed"
    recipe = cell.manifest.recipe.changed(smoke=SmokeSpec(**NORM_ONLY | skipping))
    cell.manifest = cell.manifest.changed(lock=cell.manifest.lock.changed(recipes={"apex": recipe}))
    assert cell.run(level="deep").outcome == "passed"
    assert Verdicts(cell.folder).any_failure_stands()
