"""`invoke shell`, in the small world."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.extension import FILES
from tests.support.world import APEX_FILES, CELL, REPOSITORY, is_running, wait_for, write_files

MARK = ["python", "-c", "import apex; print(apex.MARK)"]
TWO = ["--gfx", "gfx94X-dcgpu,gfx950-dcgpu"]


def own_apex(world, mark):
    write_files(world.home / "my apex", APEX_FILES | {"apex/__init__.py": f"MARK = {mark}\n"})


def inside(world, *command, flags=(), **options):
    return world.run("shell", *flags, "--", *command, **options)


@pytest.mark.slow
def test_a_command_runs_as_typed_with_the_cells_torch_compilers_and_wheel(world):
    words = ["a b", "", "$HOME;*", "--", "--help", "it's"]
    program = (
        "import apex, json, os, shutil, sys, torch; print(json.dumps([sys.argv[1:], os.getcwd(), torch.__version__, "
        "os.environ['PYTORCH_ROCM_ARCH'], os.environ.get('HIP_VISIBLE_DEVICES'), sys.prefix, "
        "apex.__file__, *map(shutil.which, ('hipcc', 'pip', 'pytest', 'ninja'))])); sys.exit(7)"
    )
    printed = json.loads(inside(world, "python", "-c", program, *words, env={"HIP_VISIBLE_DEVICES": 1}, code=7).stdout)
    assert printed[:5] == [words, str(world.home), "2.9.1+rocm7.2.4", "gfx942", "1"]
    assert all(path.startswith(printed[5]) for path in printed[6:]) and "/shells/" in printed[5]

    write_files(world.home, {"my_test.py": f"import apex, sys\ndef test(): assert sys.prefix == {printed[5]!r}\n"})
    again = inside(world, "pytest", "my_test.py")
    assert "1 passed" in again.stdout and "is reused" in again.stderr and "making" not in again.stderr
    assert "cannot run 'absent'" in inside(world, "absent", code=127).stderr
    inside(world, "./my_test.py", code=126)
    inside(world, "sh", "-c", "kill -9 $$", code=137)

    write_files(world.home, {"apex/__init__.py": ""})
    assert "./apex in place of the wheel's" in inside(world, "true").stderr


@pytest.mark.slow
def test_it_goes_on_with_the_last_builds_source_and_never_runs_an_older_wheel(world):
    own_apex(world, 1)
    world.run("build", "--source-dir", "my apex")
    first = inside(world, *MARK)
    assert first.stdout == "1\n" and "As in the last build: --source-dir 'my apex'" in first.stderr
    own_apex(world, 2)
    assert inside(world, *MARK, flags=["--no-build"]).stdout == "1\n"
    elsewhere = inside(world, "true", env={"APEX_WHEELS_WORKDIR": "other"}, flags=["--no-build"], code=1)
    assert "holds no audited wheel" in elsewhere.stderr
    rebuilt = inside(world, *MARK)
    assert rebuilt.stdout == "2\n" and "making" not in rebuilt.stderr

    write_files(world.home / "my apex", {"csrc/norm.cu": "broken"})
    broken = inside(world, *MARK, code=1)
    assert broken.stdout == "" and "my apex/csrc/norm.cu:1:1: error" in broken.stderr
    assert inside(world, *MARK, flags=["--no-build"], code=1).stdout == ""
    world.run("shell", "--no-build", "--source-dir", "my apex", code=2)


@pytest.mark.slow
def test_a_project_without_a_recipe_answers_to_its_folder_and_then_to_its_name(world):
    write_files(world.home / "ext", FILES)
    for flags in (["--project", "./ext"], ["--project", "tiny_ext"], ["--no-build"]):
        inside(world, "python", "-c", "import importlib.metadata as m; m.version('tiny-ext')", flags=flags)


@pytest.mark.slow
def test_what_is_installed_or_removed_there_touches_no_other_environment(world):
    own_apex(world, 1)
    world.index.add("extra", "1.0", {"extra.py": ""})
    install = ["uv", "pip", "install", "--find-links", world.index.folder / "extra", "extra"]
    inside(world, *install, flags=["--source-dir", "my apex"])
    inside(world, "uv", "pip", "uninstall", "apex")
    inside(world, "python", "-c", "import apex, extra")

    inside(world, "uv", "pip", "uninstall", "torch")
    built = world.run("build", "--source-dir", "my apex", "--force").said
    assert "damaged" not in built and "installing" not in built
    assert "made again" in inside(world, "python", "-c", "import apex, torch").stderr


@pytest.mark.slow
def test_with_installed_the_machines_programs_see_the_wheel(world, tmp_path):
    machine = tmp_path / "machine"
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, machine], check=True)
    packages = ["torch", "rocm[devel]", "build-tools", "ninja", "--default-index", world.index.folder.as_uri()]
    subprocess.run(
        ["uv", "pip", "install", "-q", "--python", machine, *packages], env=os.environ | world.env, check=True
    )
    write_files(machine, {"bin/torchrun": f"#!{machine}/bin/python\nimport apex, torch\nprint(torch.__file__)\n"})
    env = {"PATH": f"{machine}/bin:{os.environ['PATH']}"}
    assert inside(world, "torchrun", flags=["--installed"], env=env).stdout.startswith(str(machine))
    assert not list(machine.rglob("apex*"))


@pytest.mark.slow
def test_several_cells_all_run_and_end_on_a_table(world):
    assert "2 are selected" in world.run("shell", *TWO, code=2).stderr and not world.result().exists()
    script = 'echo "in $APEX_WHEELS_CELL"; [ $PYTORCH_ROCM_ARCH = gfx950 ] || exit 5'
    lines = inside(world, "sh", "-c", script, flags=TWO, code=5).stdout.splitlines()
    other = CELL.replace("94X", "950")
    assert lines[:2] == [f"in {CELL}", f"in {other}"]
    assert [line.split()[:-2] for line in lines[-2:]] == [[CELL, "exit", "code", "5"], [other, "passed"]]

    for number in (signal.SIGINT, signal.SIGTERM):
        pids = world.home / f"pids-{number}"
        child = world.start("shell", *TWO, "--no-build", "--", "sh", "-c", f"echo $$ >> {pids.name}; exec sleep 600")
        wait_for(lambda: pids.exists() and pids.read_text())  # noqa: B023
        assert "a run is using it" in world.run("clean", "--caches", "--dry").stdout.partition("/shells/")[2]
        child.send_signal(number)
        child.communicate(timeout=60)
        (pid,) = pids.read_text().split()
        assert child.returncode == 128 + number and not is_running(pid)

    shutil.rmtree(world.result())
    assert "not run" in inside(world, "true", flags=[*TWO, "--no-build"], code=1).stdout.splitlines()[-2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_on_a_terminal_it_opens_the_users_shell_whose_startup_file_cannot_hide_the_cell(world):
    write_files(world.home, {".bashrc": 'PATH=$HOME/bin:$PATH; PS1="mine> "\n', "bin/python": "#!/bin/sh\nexit 9\n"})
    env = os.environ | world.env | {"HOME": str(world.home), "SHELL": shutil.which("bash"), "TERM": "dumb"}
    pid, terminal = pty.fork()
    if pid == 0:
        os.chdir(world.home)
        os.execve(sys.executable, [sys.executable, "-m", "invoke", "-r", REPOSITORY, "shell"], env)

    def answer(keys, expected):
        os.write(terminal, keys.encode())
        seen = b""
        while expected.encode() not in seen:
            seen += os.read(terminal, 1000)

    answer("", f"({CELL}) mine> ")
    answer("python -c 'import apex, time; print(6 * 7); time.sleep(600)'; [ $? != 9 ] || exit\n", "42")
    answer("\x03", "mine> ")
    os.write(terminal, b"exit 3\n")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
    os.close(terminal)
