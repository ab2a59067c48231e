"""A marker in a project's requirements is judged by the whole version of the cell's Python."""

from types import SimpleNamespace

import pytest

from apex_wheels.package.requirements import wheel_requirements
from apex_wheels.system.errors import StageFailed
from tests.support.smoke_cell import smoke_cell


def test_a_limit_on_torch_counts_only_for_the_pythons_that_it_names(tmp_path):
    manifest = smoke_cell(tmp_path).manifest
    torch = SimpleNamespace(version="2.9.1", wheel_requirements=lambda chips: ["torch==2.9.1"])
    limit = f'torch<2.5; python_full_version < "{manifest.python}.4"'

    def requirements(last_number):
        built = manifest.changed(versions=manifest.versions.changed(python=f"{manifest.python}.{last_number}"))
        return wheel_requirements(built, torch, [limit], is_pure=False, uses_setuptools=False)

    assert requirements(9) == [limit, "torch==2.9.1"]
    with pytest.raises(StageFailed, match=r"this cell has torch 2\.9\.1"):
        requirements(3)
