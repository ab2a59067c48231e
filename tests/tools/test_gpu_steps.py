import threading

import pytest

from tools.gpu.bench import require
from tools.gpu.schedule import Step, choose, run_all
from tools.gpu.steps import STEPS


def test_a_chosen_step_brings_those_that_it_needs():
    names = [step.name for step in choose(STEPS, ["*/megatron"])]
    assert names == ["today/build", "today/gate", "today/release", "today/megatron"]
    with pytest.raises(ValueError, match=r"no step is called megatorn\. There are: today/build"):
        choose(STEPS, ["today/*", "megatorn"])


def test_steps_run_side_by_side_and_a_failure_stops_only_those_that_need_it(capsys):
    both, ended = threading.Barrier(2, timeout=60), []

    def meet(bench):
        both.wait()
        ended.append(True)
        return "met"

    steps = [
        Step("wrong", lambda bench: require(False, "it is wrong")),
        Step("crashes", lambda bench: 1 / 0),
        Step("dependent", lambda bench: "ran", needs="wrong"),
        Step("one", meet),
        Step("other", meet),
        Step("timed", lambda bench: f"after {len(ended)}", alone=True),
    ]
    assert run_all(steps, None, jobs=2) == ["wrong", "crashes", "dependent"]
    said = capsys.readouterr().out
    assert all(text in said for text in ("it is wrong", "ZeroDivisionError", "NOT RUN  dependent", "after 2"))
