"""compile_commands.json, in the small world."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.world import APEX_FILES, SETUP_PY, write_files

OWN = APEX_FILES | {
    "setup.py": SETUP_PY.replace("# more", 'flags["nvcc"] += ["-I" + os.path.abspath("inc"), "-D", "OWN=1"]'),
    "inc/own.h": "// __device__\n",
    "csrc/parts/header.cuh": "#include <ATen/ATen.h>\n",
    "csrc/norm.cu": "#include <cuda_runtime.h>\n#include <own.h>\nint hipFree = OWN, *freed = &cudaFree;\n",
}
SOURCES = ["csrc/adam.cu", "csrc/amp_C.cpp", "csrc/norm.cu", "csrc/parts/header.cuh", "inc/own.h"]


def entries(world):
    return json.loads((world.home / ".work/compile_commands.json").read_text())


def reads_as_it_is(world, folder):
    """g++ stands in for clangd, and is given each entry's includes and macros, and the SDK's headers."""
    assert [entry["file"] for entry in entries(world)] == [str(folder / name) for name in SOURCES]
    for entry in entries(world):
        assert ("-xhip" in entry["arguments"]) != entry["file"].endswith(".cpp")
        words = [
            word.replace("--rocm-path=", "-I") + "/include" * ("--rocm" in word) for word in entry["arguments"][1:]
        ]
        words = [word for word in words if not word.startswith(("-xhip", "--offload", "--cuda", "-nogpulib"))]
        assert not any("scratch" in word for word in words)
        subprocess.run(["g++", "-xc++", "-fsyntax-only", *words], cwd=entry["directory"], check=True)


@pytest.mark.slow
def test_it_names_the_users_files_after_every_kind_of_build(world):
    own, moved = world.home / "my apex", world.home / "moved"
    world.configure("compiler", cache="sccache")
    write_files(own, OWN | {"csrc/norm.cu": "#include <own.h>\n"})
    world.run("build", "--source-dir", own)
    write_files(own, OWN)
    reads_as_it_is(world, own)
    assert sorted(str(path.relative_to(own)) for path in own.rglob("*") if path.is_file()) == sorted(OWN)

    write_files(own, {"csrc/norm.cu": "#include <own.h>\n"})
    (world.result() / "compile_commands.json").write_text("damaged")
    assert "device 2/2, host 1/1" in world.run("build", "--source-dir", own, "--force").said
    reads_as_it_is(world, own)

    shutil.move(own, moved)
    assert "the wheel is reused" in world.run("build", "--source-dir", moved).said
    reads_as_it_is(world, moved)

    for broken in ({"csrc/amp_C.cpp": "broken"}, {"setup.py": "not Python"}):
        write_files(moved, broken)
        world.run("build", "--source-dir", moved, code=1)
        write_files(moved, OWN)
        reads_as_it_is(world, moved)


@pytest.mark.slow
def test_a_first_build_that_fails_has_it_and_another_source_gets_the_prepared_tree(world):
    world.push({"csrc/norm.cu": "broken"})
    write_files(world.home / ".work", {"compile_commands.json": "mine"})
    world.run("build", code=1)
    assert (world.home / ".work/compile_commands.json").read_text() == "mine"
    (database,) = world.home.glob(".work/dist/*/compile_commands.json")
    files = [entry["file"] for entry in json.loads(database.read_text())]
    assert str(world.tree / "csrc/norm.cu") in files
    world.run("patch")
    assert all(Path(file).is_file() for file in files)
