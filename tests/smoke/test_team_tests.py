"""A team's pytest file lies beside its settings, travels with the lock and the wheel, and gates the wheel."""

import shutil

import pytest

from apex_wheels.plan.config import load_config
from apex_wheels.system.errors import UsageError
from tests.support.gpu_world import make_testable
from tests.support.smoke_cell import NORM_ONLY, smoke_cell
from tests.support.world import write_files

ON_GPU = {"STAND_IN_GPU": "gfx942"}
OURS = "checks/test_ours.py"
TEST = "import apex, torch\ndef test_sum(rows): assert apex.weight_gradient(torch.arange(rows)) == {}\n"
CONFTEST = {"checks/conftest.py": "import pytest\n@pytest.fixture\ndef rows(): return 5\n"}


def listed(folder, name):
    settings = f'[projects.apex.smoke.test_files."{name}"]\nbeside_settings = true\n'
    (folder / "apex-wheels.toml").write_text(settings)
    return load_config(folder).projects["apex"].smoke.test_files


@pytest.mark.slow
def test_it_reaches_a_builder_and_a_runner_that_lack_it_and_gates_the_wheel(world, call):
    make_testable(world).index.add("pytest", "8.0")  # the stand-in torch leads to this environment's own
    write_files(world.home, CONFTEST | {OURS: TEST.format(11)})
    world.configure(("projects", "apex", "smoke", "test_files", OURS), beside_settings=True)
    call("lock", "--out", "nightly.json")
    shutil.rmtree(world.home / "checks")
    del world.settings["projects"]["apex"]["smoke"]["test_files"]
    world.configure("projects.apex.smoke")

    world.run("build", env={"APEX_WHEELS_LOCK": world.home / "nightly.json"})
    assert f"{OURS}: every test: 0 passed, 1 failed" in world.run("smoke", env=ON_GPU, code=1).said
    call("publish", "--dev", code=3)

    write_files(world.home, CONFTEST | {OURS: TEST.format(10)})
    world.configure(("projects", "apex", "smoke", "test_files", OURS), beside_settings=True)
    world.run("smoke", env=ON_GPU)
    write_files(world.home, {OURS: TEST.format(12)})
    assert OURS in call("publish", "--dev", code=3)
    write_files(world.home, {OURS: TEST.format(10)})
    assert call.json("publish", "--dev")["published"]


@pytest.mark.slow
def test_a_folder_travels_whole_and_runs_beside_the_sources_deep_tests(tmp_path):
    reads = (
        "import pathlib, helper\ndef test_data(): assert pathlib.Path('checks/data.bin').read_bytes() == helper.DATA"
    )
    write_files(tmp_path, {OURS: f"\ufeff{reads}\r\n", "checks/helper.py": r"DATA = b'\xff\0'", "checks/.env": "KEY=1"})
    (tmp_path / "checks/data.bin").write_bytes(b"\xff\0")
    files = listed(tmp_path, "checks/")
    assert list(files["checks"].contents) == ["checks/data.bin", "checks/helper.py", OURS]

    (tmp_path / "cell").mkdir()
    cell = smoke_cell(tmp_path / "cell", spec=NORM_ONLY | {"test_files": files})
    cell.pack_tests({OURS: "def test_theirs(): assert False"})
    found = {check.group: check.outcome for check in cell.run(level="deep").checks if check.name == "every test"}
    assert found == {"checks": "passed", OURS: "failed"}


@pytest.mark.parametrize(
    ("name", "said"), [("absent.py", "which is not in"), ("../test_a.py", "not a path inside"), ("big", "larger than")]
)
def test_a_file_that_cannot_travel_is_refused_at_once(tmp_path, name, said):
    write_files(tmp_path, {"big/data": "x" * 5 * 2**20})
    with pytest.raises(UsageError, match=said):
        listed(tmp_path, name)


@pytest.mark.slow
def test_a_pass_that_skips_the_failed_test_lifts_nothing_and_an_excused_file_is_a_known_fault(world, call):
    make_testable(world).index.add("pytest", "8.0")
    state = world.root / "state"
    test = f"""\
import pathlib, pytest
state = pathlib.Path({str(state)!r}).read_text()
@pytest.mark.parametrize("gpus", [1, 2])
def test_on(gpus):
    if gpus == 2 and state == "one GPU":
        pytest.skip("needs two GPUs")
    assert gpus == 1 or state == "mended"
"""
    write_files(world.home, {OURS: test, "checks/test_flaky.py": "def test_flaky(): assert False"})
    files = ("projects", "apex", "smoke", "test_files")
    world.configure((*files, OURS), beside_settings=True)
    world.configure((*files, "checks/test_flaky.py"), beside_settings=True, blocking=False)
    state.write_text("broken")
    world.run("build", env=ON_GPU, code=1)
    state.write_text("one GPU")
    assert "an earlier failure stands" in world.run("smoke", env=ON_GPU, code=1).said
    state.write_text("mended")
    world.run("smoke", env=ON_GPU)
    assert "with 1 known fault" in call("publish", "--dev")
