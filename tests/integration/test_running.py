"""Builds that are interrupted, killed, run twice at once, or short of cores or memory."""

import itertools
import json
import signal

import pytest

from tests.support.world import SETUP_PY, is_running, wait_for


@pytest.fixture
def events(world):
    """What the stand-in hipcc has logged so far."""
    log, room = world.root / "hipcc.log", world.root / "room"
    log.touch()
    room.mkdir()
    world.configure("projects.apex.env", STUB_LOG=str(log), STUB_ROOM=str(room))
    return lambda: [json.loads(line) for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")]


def extensions_of_one_file(count, first_line):
    files = {f"csrc/op{number}.cu": f"{first_line}\nint op{number};\n" for number in range(count)}
    names = f'[*ops, *(f"op{{n}}" for n in range({count - 2}))]'
    more = f'ops = {{name: [f"csrc/op{{n}}.cu"] for n, name in enumerate({names})}}'
    return files | {"setup.py": SETUP_PY.replace("# more", more)}


def most_at_once(events):
    return max(itertools.accumulate(1 if event["event"] == "start" else -1 for event in events))


def test_sixteen_jobs_run_at_once_across_extensions_and_cells(world, events):
    world.push(extensions_of_one_file(8, "// stub: meet 16"))
    world.run("build", "--gfx", "gfx94X-dcgpu,gfx950-dcgpu", "--jobs", "16")
    assert most_at_once(events()) == 16


def test_two_runs_share_one_budget_and_never_mix_trees(world, events):
    world.push(extensions_of_one_file(3, "// stub: sleep 1"))
    families = {"gfx94X-dcgpu": ["gfx942"], "gfx120X-all": ["gfx1200", "gfx1201"]}
    runs = [
        world.start("build", "--gfx", order, "--jobs", "2")
        for order in (",".join(families), ",".join(reversed(families)))
    ]
    said = "".join("".join(run.communicate()) for run in runs)
    assert [run.returncode for run in runs] == [0, 0], said
    assert most_at_once(events()) == 2
    assert said.count("the wheel is reused") == 2
    for family, targets in families.items():
        wheel = world.wheel(world.result().name.replace("gfx94X-dcgpu", family))
        assert [library["targets"] for library in world.json("audit", wheel)["libraries"]] == [targets] * 3


@pytest.mark.parametrize(
    ("ending", "cache", "nox"),
    [(signal.SIGINT, "sccache", False), (signal.SIGTERM, "none", True), (signal.SIGKILL, "sccache", False)],
)
def test_no_compiler_outlives_its_run(world, events, ending, cache, nox):
    world.configure("compiler", cache=cache)
    world.push(extensions_of_one_file(2, "// stub: sleep 600"))
    run = world.start(
        *(["-s", f"build_apex-{world.result().name}"] if nox else ["build"]), nox=nox, env={"APEX_WHEELS_JOBS": 2}
    )
    compilers = [event["pid"] for event in wait_for(lambda: len(events()) == 2 and events())]
    run.send_signal(ending)
    said = "".join(run.communicate(timeout=60))
    if ending == signal.SIGKILL:
        wait_for(lambda: not any(map(is_running, compilers)), seconds=30)
    else:
        assert not any(map(is_running, compilers))
        assert run.returncode in (130, 143) and "Traceback" not in said
        assert world.manifest()["stages"]["compile"]["outcome"] == "interrupted"


def test_the_same_command_works_after_kill_9_in_any_stage(world):
    world.env["APEX_WHEELS_CACHE"] = str(world.root / "cache")
    logs = world.result() / "logs"
    for stage in ("checkout", "patch", "environment", "hipify", "compile", "package", "audit"):
        run = world.start("build")
        wait_for(lambda: (logs / f"{stage}.log").exists() or run.poll() is not None)  # noqa: B023
        run.kill()
        said = "".join(run.communicate())
        assert run.returncode in (0, -signal.SIGKILL), said
    world.run("build")
    recovered = world.wheel().read_bytes()
    world.run("build", "--force")
    assert world.wheel().read_bytes() == recovered


def test_a_likely_out_of_memory_kill_is_named(world):
    world.push({"csrc/norm.cu": "// stub: exit 137\n"})
    assert "killed at csrc/norm.hip, most likely for lack of memory" in world.run("build", code=1).said


def test_a_backend_that_makes_no_wheel_has_failed(world):
    world.push({"setup.py": "import os; os._exit(0)"})
    assert "made 0 wheels" in world.run("build", code=1).said
    assert world.manifest()["stages"]["compile"]["outcome"] == "failed"


def test_a_torch_that_needs_cxx20_gets_it(world):
    world.index.add_torch("2.14.0", header="static_assert(__cplusplus >= 202002L);\n#define TORCH_ANSWER 1\n")
    world.pin(world.push({"version.txt": "1.14.0"}, pin=False), "release/2.14")
    (outcome,) = world.json("build", "--torch", "2.14")
    assert outcome["outcome"] == "built, not tested" and "apex-1.14.0+" in outcome["wheel"]
