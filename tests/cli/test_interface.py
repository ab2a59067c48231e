"""A program written against a release keeps working. Things may be added, and nothing may go or change."""

import json
from pathlib import Path

import pytest

from apex_wheels.cli.common import print_json
from tests.cli.interface import describe, sessions
from tests.support.world import REPOSITORY

RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))
# Without the flag, `matrix.projects` decides, and its default is apex.
RESTATED = {"matrix --project: str, default 'apex'": "matrix --project: str, default ''"}


@pytest.mark.slow
def test_every_task_flag_setting_variable_json_key_and_exit_code_is_still_there(world):
    present = describe(REPOSITORY, world)
    for release in RELEASES:
        promised = json.loads(release.read_text())
        gone = [line for kind in present for line in promised[kind] if RESTATED.get(line, line) not in present[kind]]
        assert gone == [], release.stem


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_nox_session_can_still_be_named(tmp_path, release):
    promised = json.loads(release.read_text())["sessions"]
    assert set(sessions(REPOSITORY, tmp_path, "--sessions", *promised)) == set(promised)


def test_json_output_cannot_give_azure_a_command(capsys):
    document = {"reason": "##vso[task.setvariable variable=x]1 ###[error]\n::error::x"}
    print_json(document)
    printed = capsys.readouterr().out
    assert json.loads(printed) == document
    assert "##" not in printed.replace("#\\u0023", "") and "\n::" not in printed
