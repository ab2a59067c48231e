"""A message names the program that its reader typed."""

import sys

import pytest


@pytest.mark.parametrize(("typed", "other"), [("apex-wheels", "invoke"), ("invoke", "apex-wheels")])
def test_a_hint_names_the_program_that_was_typed(call, monkeypatch, typed, other):
    monkeypatch.setattr(sys, "argv", [f"/env/bin/{typed}"])
    said = call("smoke", code=1)
    assert f"Run `{typed} build`" in said and f"`{other} " not in said


@pytest.mark.parametrize("task", ["audit", "yank", "recipe"])
def test_help_after_a_task_that_takes_an_argument_is_not_that_argument(call, monkeypatch, task):
    monkeypatch.setattr(sys, "argv", ["apex-wheels"])
    assert call(task, "--help") == call("--help", task)
