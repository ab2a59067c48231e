"""The benchmarks still fit the product. Nothing is timed here."""

from tools.benchmarks.plan import LOOK_UPS, plan


def test_the_planning_benchmark_sees_every_kind_of_look_up(world, monkeypatch):
    monkeypatch.chdir(world.home)
    for name, value in world.env.items():
        monkeypatch.setenv(name, str(value))
    cells, _, _, counts = plan()
    assert cells == 1 and set(counts) == {name for _, name in LOOK_UPS}
