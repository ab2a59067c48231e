"""A message names the program that its reader typed."""

import sys

import pytest


@pytest.mark.parametrize(("typed", "other"), [("apex-wheels", "invoke"), ("invoke", "apex-wheels")])
def test_a_hint_names_the_program_that_was_typed(call, monkeypatch, typed, other):
    monkeypatch.setattr(sys, "argv", [f"/env/bin/{typed}"])
    said = call("smoke", code=1)
    assert f"Run `{typed} build`" in said and f"`{other} " not in said
