"""What the record says of a project's own checks. apex's real ones are held by tests/integration."""

import pytest
from junitparser import JUnitXml

from apex_wheels.records.manifest import Ops
from apex_wheels.records.smoke import SMOKE_NAME, SmokeRecord
from tests.support.smoke_cell import KERNELS, NORM_ONLY, TORCH, library, smoke_cell

FAULT = "halved weight gradient"
NO_ROWS, FIVE_ROWS = "layer_norm: float32, no rows", "layer_norm: float32, five rows"
BREAKS_THE_GPU = "torch.broken = True"


def outcomes(record):
    found = {check.title: (check.outcome, check.detail) for check in record.checks}
    assert len(found) == len(record.checks)
    return found


def test_a_right_wheel_passes_and_each_op_is_checked_or_only_loaded(tmp_path):
    ops = Ops(style="classic", prebuilt=(*KERNELS, "bnp"))
    cell = smoke_cell(tmp_path, files={"bnp.so": library("bnp")}, ops=ops)
    record = cell.run()

    assert (record.outcome, record.reason, record.mode, record.under) == ("passed", "", "prebuilt", None)
    assert (record.wheel_sha256, record.torch, record.gpu.arch) == (cell.manifest.wheel.sha256, TORCH, "gfx942")
    assert SmokeRecord.read(cell.folder / SMOKE_NAME) == record
    # amp_C's one check was skipped.
    assert record.ops == {"amp_C": "only loaded", "fused_layer_norm_cuda": "checked", "bnp": "only loaded"}
    assert (record.only_loaded, record.too_large) == (("amp_C", "bnp"), 1)
    assert outcomes(record)["kernels: forward"][1].endswith("cuApplyLayerNorm from fused_layer_norm_cuda.so")
    assert [timing.name for timing in record.timings] == ["five rows"]
    (suite,) = JUnitXml.fromfile(str(cell.folder / "smoke.xml"))
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (len(record.checks), 0, 0, 1)
    assert "passed  layer_norm: float32, five rows" in (cell.folder / "logs/smoke.log").read_text()


def test_a_fault_is_refused_by_the_check_that_is_about_it(tmp_path):
    cell = smoke_cell(tmp_path, fault=FAULT)
    record = cell.run()

    assert (record.outcome, record.failure) == ("failed", "check failed")
    assert record.reason.endswith("The first is layer_norm: float32, five rows: the weight gradient is 5.0")
    (suite,) = JUnitXml.fromfile(str(cell.folder / "smoke.xml"))
    assert suite.failures == 1


def test_a_check_that_a_limit_covers_runs_and_is_a_known_fault_only_if_it_fails(tmp_path):
    limits = {"layer_norm: *, five rows": "Five rows go wrong.", "kernels: *": "", "speed: *": "It may be slow."}
    cell = smoke_cell(tmp_path, fault=FAULT, spec=NORM_ONLY | {"limits": limits})
    record = cell.run()

    assert (record.outcome, record.known_faults) == ("passed", ("Five rows go wrong.",))
    assert outcomes(record)[FIVE_ROWS] == ("known fault", "the weight gradient is 5.0")
    assert outcomes(record)["speed: five rows"][0] == "passed"
    assert "Known fault: the weight" in (cell.folder / "smoke.xml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["os.abort()", BREAKS_THE_GPU, "import time; time.sleep(600)"])
def test_a_known_fault_cannot_harm_other_checks(tmp_path, monkeypatch, harm):
    monkeypatch.setattr("apex_wheels.smoke.probe._LIMITED_SHARE", 1 / 300)
    limits = {"*, no rows": "It needs rows.", "kernels: *": "Covered too, and sound."}
    record = smoke_cell(tmp_path, fault=f"without rows: {harm}", spec=NORM_ONLY | {"limits": limits}).run()

    assert (record.outcome, record.known_faults) == ("passed", ("It needs rows.",))
    found = {title: outcome for title, (outcome, _) in outcomes(record).items()}
    assert (found[NO_ROWS], found["kernels: both passes"], found["speed: five rows"]) == (
        "known fault",
        *["passed"] * 2,
    )


def test_a_declared_fault_stands_while_its_check_is_skipped(tmp_path):
    record = smoke_cell(tmp_path, spec=NORM_ONLY | {"limits": {"*, a huge tensor": "It overflows."}}).run()
    assert (record.outcome, record.known_faults) == ("passed", ("It overflows.",))


def test_no_limit_excuses_the_setup(tmp_path):
    record = smoke_cell(tmp_path, on_import="1 / 0", spec=NORM_ONLY | {"limits": {"*": "Anything."}}).run()
    assert (record.outcome, record.known_faults) == ("failed", ())


@pytest.mark.parametrize(("harm", "failure"), [("os.abort()", "crashed"), (BREAKS_THE_GPU, "check failed")])
def test_one_run_shows_the_failures_after_a_crash_too(tmp_path, harm, failure):
    blind = "torch.launched = type('Deaf', (list,), {'extend': lambda *_: list.append(_[0], 'other')})()"
    record = smoke_cell(tmp_path, fault=f"without rows: {harm}", on_import=blind).run()

    assert record.failure == failure and NO_ROWS in record.reason
    assert record.failed_checks == (NO_ROWS, "kernels: forward", "kernels: both passes")


@pytest.mark.parametrize(
    ("code", "outcome", "verdict"),
    [("assert False", "refused", "passed"), (f"{BREAKS_THE_GPU}; assert False", "failed", "failed")],
)
def test_a_refusal_must_leave_the_gpu_usable(tmp_path, code, outcome, verdict):
    record = smoke_cell(tmp_path, fault=f"without rows: {code}").run()
    assert (outcomes(record)[NO_ROWS][0], record.outcome) == (outcome, verdict)
    assert record.refused == ((NO_ROWS,) if outcome == "refused" else ())


@pytest.mark.slow
def test_a_check_waits_for_memory_that_another_program_holds(tmp_path):
    code = "if not torch.shortages: torch.shortages = 1; raise OSError"
    record = smoke_cell(tmp_path, fault=f"without rows: {code}").run()
    assert outcomes(record)[NO_ROWS] == ("passed", "right")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [("slow", "9 ms on the GPU, over 4 times torch's 1 ms"), ("sleeps", "on the host"), ("leaks", "leaks 512 bytes")],
)
def test_an_op_that_is_several_times_slower_than_torch_or_leaks_fails(tmp_path, fault, said):
    record = smoke_cell(tmp_path, fault=fault).run()
    assert record.failed_checks == ("speed: five rows",)
    assert said in record.reason


def test_a_gpu_that_is_busy_most_of_the_time_does_not_fail_a_sound_wheel(tmp_path):
    busy = """
import itertools
waits, alone = itertools.cycle([50] * 30 + [0]), weight_gradient
def weight_gradient(upstream):
    torch.clock += next(waits)
    return alone(upstream)
"""
    assert smoke_cell(tmp_path, on_import=busy).run().outcome == "passed"


@pytest.mark.parametrize(("fault", "outcome"), [("", "not tested"), (FAULT, "failed")])
def test_only_some_checks_can_fail_a_wheel_and_never_pass_it(tmp_path, fault, outcome):
    record = smoke_cell(tmp_path, fault=fault, spec=NORM_ONLY | {"only": ["layer_norm: *", "!*no rows"]}).run()
    assert record.outcome == outcome
    assert [title for title in outcomes(record) if not title.startswith("setup")] == [FIVE_ROWS]


def test_limits_that_leave_nothing_to_check_pass_no_wheel(tmp_path):
    spec = NORM_ONLY | {"limits": {"*": "Nothing works."}}
    record = smoke_cell(tmp_path, on_import="weight_gradient = None", spec=spec).run()
    assert (record.outcome, record.failure) == ("failed", "no checks")


def test_a_fused_op_that_no_longer_fuses_fails(tmp_path):
    record = smoke_cell(tmp_path, fault="one launch for each tensor").run()
    assert "cuComputeGradInput was launched 8 times" in record.reason


def test_a_recipes_check_covers_the_ops_that_it_calls(tmp_path):
    checks = {"one op": "import amp_C, fused_layer_norm_cuda\nassert amp_C.answer() == 42"}
    record = smoke_cell(tmp_path, spec={"checks": checks}).run()
    assert record.ops == {"amp_C": "checked", "fused_layer_norm_cuda": "only loaded"}
