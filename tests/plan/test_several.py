"""Several projects in one lock: one that cannot be locked, or is not for a cell, stops no other."""

import json

import pytest

from apex_wheels.records.cell import Cell
from tests.support.world import PYTHON, write_files
from tests.support.world_index import Index

CELL = Cell(PYTHON, "release/2.9", "gfx94X-dcgpu")


def project(world, name, arguments="", **files):
    write_files(world.home / name, {"setup.py": f"setup(name={name!r}, {arguments})\n", **files})
    return f"./{name}"


@pytest.mark.slow
def test_a_broken_origin_or_requirement_stops_only_its_own_project(world, lock, call):
    world.configure("projects.gone", distribution="gone", origin=(world.root / "nowhere").as_uri())
    Index(world.root / "default-index").add("einops", "1.0")
    greedy = project(world, "greedy", "install_requires=['absent']")
    modest = project(world, "modest", "install_requires=['einops', 'greedy']")
    world.configure("matrix", projects=["apex", "gone", greedy, modest])
    locked = lock()
    assert {name for name in locked.projects if locked.problem_of(CELL, name)} == {"gone", "greedy"}
    assert locked.problem_of(CELL) is None and "absent" in locked.problem_of(CELL, "greedy").cause
    assert any(pin.startswith("einops==1.0 --hash") for pin in locked.packages_of(CELL).pins)
    call("lock")
    heading, row = call.stdout.splitlines()[:2]
    assert heading.split()[1:5] == ["apex", "gone", "greedy", "modest"] and row.split()[2:4] == ["broken", "broken"]


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ("install_requires=['torch>=2.10']", {}),
        ("", {"pyproject.toml": "[project]\nname = 'picky'\ndependencies = ['Torch <2.9']"}),
        ("", {"setup.cfg": "[options]\ninstall_requires =\n  torch==2.10.*  # why\n"}),
        ("install_requires=read('requirements.txt')", {"requirements.txt": "\ufefftorch >= 2.10\r\n"}),
        ("**{'install_requires': work_out()}", {"PKG-INFO": "Name: picky\nRequires-Dist: torch>=2.10\n"}),
    ],
)
def test_a_project_is_left_out_of_a_cell_whose_torch_it_refuses(world, call, arguments, files):
    picky = project(world, "picky", arguments, **files)
    (title, reason), *_ = call.json("lock", "--project", f"apex,{picky}")["left_out"].items()
    assert title == f"picky {CELL.name}" and "the cell has torch 2.9.1" in reason
    assert "picky is left out of" in call("build", "--project", picky, code=2)


def test_a_project_is_left_out_of_a_cell_whose_triton_it_refuses(world, call):
    for torch, triton in {"2.9.1": "3.5.1", "2.9.0": "3.4.0"}.items():
        world.index.add("triton", triton)
        requires = ["rocm[libraries]==7.2.4", f"triton=={triton}"]
        world.index.add("torch", f"{torch}+rocm7.2.4", requires=requires)
    bounds = {"newer": "Triton>=3.6", "older": "triton<3.5", "content": "triton>=3.5"}
    projects = [project(world, name, f"install_requires=[{bound!r}]") for name, bound in bounds.items()]
    assert call.json("lock", "--project", ",".join(projects))["left_out"] == {
        f"{name} {CELL.name}": f"it requires {bounds[name]}, and the cell has triton 3.5.1"
        for name in ("newer", "older")
    }


def test_a_project_chooses_its_triton_where_torch_pins_none(world, lock):
    for version in ("3.4.0", "3.5.1"):
        world.index.add("triton", version)
    locked = lock(project=project(world, "older", "install_requires=['triton<3.5']"))
    assert locked.projects_of(CELL) == ("older",)
    assert any(pin.startswith("triton==3.4.0") for pin in locked.packages_of(CELL).pins)


def test_the_torch_of_an_sdists_maker_and_a_guess_that_no_index_has_leave_nothing_out(world, lock):
    metadata = "Name: any\nRequires-Dist: torch==2.4.0\nRequires-Dist: only-on-windows\n"
    locked = lock(project=project(world, "any", "install_requires=work_out()", **{"PKG-INFO": metadata}))
    assert locked.projects_of(CELL) == ("any",) and locked.problem_of(CELL, "any") is None


def test_an_exclusion_of_one_project_keeps_the_cell_for_the_others(world, call):
    world.configure("exclude.ours", project=["apex"], reason="we do not use it there")
    call("lock", "--project", f"apex,{project(world, 'other')}")
    entry = json.loads((world.home / ".work/lock.json").read_text())["cells"][CELL.name]
    assert entry["left_out"] == {"apex": "we do not use it there"} and entry["packages"]


def test_an_entry_of_the_settings_that_cannot_be_found_stops_no_other_and_diff_says_so(world, call):
    world.configure("matrix", projects=["apex", other := project(world, "other")])
    call("lock", "--out", "before.json")
    (world.home / other / "setup.py").unlink()
    world.configure("matrix", projects=["apex", other, "unheard-of==1.0"])
    broken = call.json("lock", "--out", "after.json")["broken"]
    assert set(broken) == {f"other {CELL.name}", f"unheard_of {CELL.name}"}
    assert "holds no setup.py" in call("diff", "before.json", "after.json")
