"""A build in which a file does not compile, in the small world."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.extension import FILES, with_setup
from tests.support.world import APEX_FILES, SETUP_PY, is_running, write_files

PATCH = """\
--- a/csrc/norm.cu
+++ b/csrc/norm.cu
@@ -1,2 +1,4 @@
+#define ADDED 1
+int patched = {};
 // The first line.
 int a;
"""
# torch-scatter's: a header in cuda/ hands one of the SDK's templates a type that ROCm 7 refuses.
SCATTER = with_setup('extensions = [CUDAExtension("tiny_ext._C", ["csrc/cuda/slow.cu", "csrc/cuda/scatter.cu"])]') | {
    "csrc/cuda/slow.cu": "// stub: meet 2\n// stub: sleep 3000\n",
    "csrc/cuda/scatter.cu": '// stub: meet 2\n#include "utils.cuh"\nvoid scatter() { up(1u); }\n',
    "csrc/cuda/utils.cuh": "#include <ATen/ATen.h>\n// __global__\n"
    "template <class T> void up(T mask) {\n  sync(mask);\n}\n",
}
SYNC = 'template <class T> void sync(T) { static_assert(sizeof(T) == 8, "The mask must have 64 bits"); }\n'


def script_in(said):
    return Path(re.search(r"To run the failing command again.*: (\S+)", said)[1])


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["none", "sccache"])
def test_the_first_error_comes_at_once_with_the_projects_line_and_can_be_run_again(world, cache):
    project, log, room = world.home / "my scatter", world.root / "stub.log", world.root / "room"
    write_files(project, SCATTER)
    room.mkdir()
    world.index.add_torch("2.9.2", header=SYNC)
    world.configure("compiler", jobs=2, cache=cache)
    world.configure("projects.tiny_ext", distribution="tiny-ext", origin=str(project), pin="folder")
    world.configure("projects.tiny_ext.env", STUB_LOG=str(log), STUB_ROOM=str(room))
    said = world.run("build", "--project", "tiny_ext", code=1).said  # which would time out on the slow file
    assert f"\n{project}/csrc/cuda/utils.cuh:4:7: error: static assertion failed: The mask must have 64 bits\n" in said
    assert f"{project}/csrc/cuda/scatter.cu:3:20: note: required from here" in said
    header = re.search(r"(?m)^(/.*ATen\.h):3:\d+: note: the compiler found the error in this header", said)
    assert Path(header[1]).is_file() and "scratch" not in header[1]
    started = {json.loads(line)["pid"] for line in log.read_text().splitlines()}
    assert len(started) >= 2 and not any(map(is_running, started))
    assert '"command"' not in (world.result() / "tiny_ext/logs/compile.log").read_text()

    script = script_in(said)
    again = subprocess.run([script], capture_output=True, text=True)
    assert again.returncode == 1 and "The mask must have 64 bits" in again.stderr
    assert subprocess.run([script, "-Dstatic_assert(...)="]).returncode == 0
    world.run("clean")
    assert not script.parent.exists()


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["cache", "a cache (unusual)"])
def test_lines_are_those_of_the_users_folder_before_its_patches_and_the_next_build_clears_up(world, cache):
    own, patch = world.home / "own", "patches/apex/1-add.patch"
    env, text = {"APEX_WHEELS_CACHE": world.root / cache}, "// The first line.\nint a;\nint b = cudaFree + {};\n"
    write_files(own, APEX_FILES | {"csrc/norm.cu": text.replace("cudaFree + ", "").format("wrong")})
    write_files(world.home, {patch: PATCH.format(1)})
    said = world.run("build", "--source-dir", own, env=env, code=1).said
    assert f"\n{own}/csrc/norm.cu:3:9: error: " in said and "\n    3 | int b = wrong;\n      |         ^\n" in said
    first = script_in(said)
    assert "wrong" in subprocess.run([first], capture_output=True, text=True).stderr

    write_files(world.home, {patch: PATCH.format("amiss")})
    said = world.run("build", "--source-dir", own, env=env, code=1).said
    assert f"\n{own}/csrc/norm.cu:1:" in said and "\npatch | int patched = amiss;\n" in said
    second = script_in(said)
    assert first == second or not first.parent.exists()

    write_files(world.home, {patch: PATCH.format(1), "own/csrc/norm.cu": "// The first line.\nint a;\n"})
    world.run("build", "--source-dir", own, env=env)
    assert not second.parent.exists()


@pytest.mark.slow
def test_a_probe_that_fails_neither_stops_the_build_nor_is_taken_for_its_error(world):
    probe = """
import subprocess, tempfile
for folder in (tempfile.mkdtemp(), "."):
    with open(f"{folder}/probe.cpp", "w") as file:
        file.write("#error unsupported\\n")
    subprocess.run([os.environ["CXX"], "-c", file.name, "-o", f"{folder}/probe.o"])
"""
    world.push({"setup.py": SETUP_PY.replace("# more", probe), "csrc/norm.cu": "// stub: sleep 1\n"})
    world.run("build")
    world.push({"csrc/norm.cu": "int broken = undeclared;\n"})
    said = world.run("build", code=1).said
    assert "\ncsrc/norm.cu:1:14: error: " in said and "unsupported" not in said


@pytest.mark.slow
def test_a_compiler_that_ends_without_a_message_is_named_with_its_file(world):
    write_files(world.home / "ext", FILES | {"csrc/kernel.cu": "// stub: exit 3\n"})
    said = world.run("build", "--project", "./ext", code=1).said
    assert "The compiler exited with 3 on csrc/kernel.cu." in said and script_in(said).is_file()
