"""A new mend or recipe is one new file. A new check is one new file and its name in the suite."""

import shutil

import pytest

from apex_wheels.projects import Project
from apex_wheels.projects.apex import Apex, runtime
from apex_wheels.projects.apex.checks import suite
from apex_wheels.smoke.run import run_smoke
from apex_wheels.system.errors import Refused
from tests.projects.test_apex_runtime import USE, User
from tests.support.smoke_cell import smoke_cell

MEND = '''\
"""The answer is doubled."""

from . import around, mends


@mends("amp_C")
def install(library):
    around(library, "launch", lambda upstream: 2 * upstream())
'''
CHECK = """\
def run(session):
    def test():
        assert False, "the loss is wrong"

    session.check("focal_loss", "one batch", test)
"""


def test_a_new_mend_is_listed_and_applied(tmp_path, monkeypatch):
    source = shutil.copytree(runtime._SOURCE, tmp_path / "runtime")
    monkeypatch.setattr(runtime, "_SOURCE", source)
    (source / "mends" / "doubled.py").write_text(MEND)

    user = User(tmp_path)
    listed = user.install_apex("classic")
    assert listed["doubled"] == "The answer is doubled."
    assert user.run(USE) == "84"


def test_a_new_check_decides_the_verdict(tmp_path, monkeypatch):
    checks = shutil.copytree(Apex.checks, tmp_path / "checks")
    monkeypatch.setattr(Apex, "checks", checks)
    for name in suite.MODULES:  # they need a real torch
        (checks / f"{name}.py").write_text("def run(session): pass\n")
    (checks / "focal_loss.py").write_text(CHECK)
    listing = checks / "suite.py"
    listing.write_text(listing.read_text().replace("MODULES = (\n", 'MODULES = (\n    "focal_loss",\n'))

    cell = smoke_cell(tmp_path)
    record = run_smoke(cell.manifest, cell.folder, cell.python, toolchain_env={})
    assert record.outcome == "failed"
    assert record.reason.endswith("focal_loss: one batch: the loss is wrong")


def test_a_recipe_whose_table_has_another_name_is_refused(tmp_path, monkeypatch):
    file = tmp_path / "my-ext.toml"
    file.write_text("[projects.my_ext]\n")
    monkeypatch.setattr(Project, "recipe_file", file)
    with pytest.raises(Refused, match=r"my-ext.toml has no table \[projects.my-ext\]"):
        Project("my-ext").recipe_table()
