import pytest

from apex_wheels.pipeline.planner import Flags, Planner
from apex_wheels.records.cell import Cell
from tests.support.world import PYTHON


@pytest.fixture
def lock(world, monkeypatch):
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)

    def resolve(*cells, packages=True, **flags):
        cells = cells or [Cell(PYTHON, "release/2.9", "gfx94X-dcgpu")]
        return Planner(Flags(**flags), world.home).lock(cells, with_packages=packages)

    return resolve
