"""A recipe's own checks: no assertion in one goes unnoticed, and a pass answers only what was asked."""

from pathlib import Path

import pytest

from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.records.smoke_spec import BUILT_IN, SmokeSpec
from tests.support.smoke_cell import FILES, NORM_ONLY, smoke_cell

FAILING = {
    "pasted": "def test_x(): assert False",
    "with the device": "def test_x(device): assert not device",
    "another name": "def verify(): raise ValueError",
    "in a class": "class TestX:\n  def test_x(self): assert False",
    "with a fixture": "def test_x(tmp_path): pass",
    "asynchronous": "async def test_x(): assert False",
    "a generator": "def test_x():\n  yield\n  assert False",
    "twice the same name": "def test_x(): assert False\ndef test_x(): pass",
    "as a script": "if __name__ == '__main__': assert False",
    "without assert": "torch.arange(3) == 1",
    "returned": "def test_x(): return 1 == 2",
}
PASSING = {
    "called": "calls = []\ndef test_x(): calls.append(1); assert len(calls) == 1\ntest_x()",
    "sound": "def helper(x): return x\ndef idle(y): return y\ndef test_x(torch): assert helper(torch.arange(3)).any()",
}


def test_each_way_to_write_a_failing_check_fails(tmp_path):
    record = smoke_cell(tmp_path, spec={"checks": FAILING | PASSING}).run()
    found = {check.name: check.outcome for check in record.checks if check.group == "recipe"}
    assert found == dict.fromkeys(FAILING, "failed") | dict.fromkeys(PASSING, "passed")


def test_a_pass_answers_only_what_was_asked(tmp_path):
    spec = NORM_ONLY | {"checks": {"one": "assert 1", "two": "assert 2"}, "limits": {"adam: *": "A fault."}}
    record = smoke_cell(tmp_path, spec=spec).run()

    def unanswered(suite=FILES / "tiny_checks", **changes):
        return record.unanswered(SmokeSpec(**spec | changes).asked(suite))

    assert unanswered() == unanswered(checks={"one": "assert 1"}) == ()
    assert unanswered(checks={"one": "assert 0", "three": "assert 3"}) == ("recipe: one", "recipe: three")
    assert unanswered(limits={}) == unanswered(rms_norm=True) == unanswered(FILES / "cpu_kernels") == (BUILT_IN,)
    assert unanswered(test_files={"t.py": {}, "u.py": {"blocking": False}}) == ("t.py: every test",)


@pytest.mark.parametrize(("spec", "unanswered"), [({}, ()), (NORM_ONLY, (BUILT_IN,)), ({"imports": ["new"]}, None)])
def test_a_record_of_the_first_format_answers_by_title(spec, unanswered):
    record = SmokeRecord.read(Path(__file__).parents[1] / "records/stored/v1/smoke.json")
    checks = {check.name: "pass" for check in record.checks if check.group == "recipe"}
    asked = SmokeSpec(**spec, checks=checks).asked(FILES / "tiny_checks")
    assert record.unanswered(asked) == (("setup: new imports",) if unanswered is None else unanswered)
