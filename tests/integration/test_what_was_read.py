"""Whatever a build read, or looked for in vain, decides what is reused. With real compilers and caches."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from apex_wheels.compile import outside
from apex_wheels.compile.cache import open_cache
from apex_wheels.compile.cmake import cmake_environment
from apex_wheels.compile.launching import Launcher
from apex_wheels.compile.progress import compiled_files
from apex_wheels.environment.host import find_host_compiler
from apex_wheels.projects import Project as PlainProject
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.settings import Build, Compiler, Family
from apex_wheels.toolchains.host import HostCompiler
from tests.integration.test_passes import Project, with_sources
from tests.support.world import SETUP_PY, write_files

# The second `.incbin` is spelled so that no cache can find it in the text.
SOURCE = r"""
#include <table.tbl>
#if __has_include("tuning.cfg")
const char* tuned() { return "is tuned"; }
#endif
#define EMBED(how) asm(".section .rodata\n.inc" #how " \"FOLDER/weights.md\"\n.text");
EMBED(bin)
"""


def table(word):
    return f'const char* table() {{ return "{word} table"; }}\n'


def changes(folder):
    """Files that the project gains in turn, with what the library must then hold."""
    return [
        ({"second/table.tbl": table("second"), "weights.md": "old weights"}, b"second table"),
        ({"first/table.tbl": table("first")}, b"first table"),
        ({f"{folder}/tuning.cfg": ""}, b"is tuned"),
        ({"weights.md": "new weights"}, b"new weights"),
    ]


def library(world):
    with zipfile.ZipFile(world.wheel()) as wheel:
        return wheel.read(next(name for name in wheel.namelist() if name.startswith("amp_C")))


@pytest.mark.parametrize("tool", ["auto", "sccache"])
def test_a_new_file_of_any_name_and_embedded_data_are_seen(world, tool):
    world.configure("compiler", cache=tool)
    world.env["CCACHE_DIR"] = str(world.root / "ccache")
    setup = SETUP_PY.replace("=flags)", '=flags, include_dirs=["first", "second"])')
    world.push({"setup.py": setup, "csrc/amp_C.cpp": SOURCE.replace("FOLDER", ".")})
    for files, expected in changes("csrc"):
        world.push(files)
        world.run("build")
        assert expected in library(world)
    assert world.manifest()["cache"]["device_misses"] == 0  # they looked for none of these


def test_a_device_pass_sees_a_new_file_that_only_it_looks_for(mirror):
    optional = '#if defined(__HIP_DEVICE_COMPILE__) && __has_include("tuned.hip")\n#define VALUE 2\n#else\n'
    kernel = f"#include <cuda_runtime.h>\n{optional}#define VALUE 1\n#endif\n"
    kernel += "#include <table.tbl>\n__global__ void put(int* x) { *x = VALUE * SCALE; }\n"
    files = {"csrc/kernel.cu": kernel, "include/table.tbl": "#define SCALE 1\n"}
    project = Project(mirror, with_sources() | files)
    project.build()
    first = project.library
    write_files(project.folder, {"csrc/tuned.hip": "", "csrc/unrelated.h": ""})
    assert "gfx942" in project.build()["kernel"]
    assert project.library != first
    (project.folder / "csrc/tuned.hip").unlink()
    assert project.build() == {}
    assert project.library == first


def test_what_lies_outside_the_project_decides_reuse_and_the_name(world):
    away = world.root / "away"
    world.configure("compiler", cache="auto")
    world.env["CCACHE_DIR"] = str(world.root / "ccache")

    def archive(word):
        write_files(away, {"part.c": f'const char* part() {{ return "{word} archive"; }}'})
        subprocess.run(
            "gcc -fPIC -c part.c && rm -f libpart.a && ar cr libpart.a part.o", shell=True, cwd=away, check=True
        )

    def rebuilt(path, expected):
        assert str(path) in world.run("build").said.partition("these changed:")[2].partition("\n")[0]
        assert expected in library(world) and world.wheel().name not in names
        names.add(world.wheel().name)

    more = f"""
import subprocess
os.symlink("{away}/current", "linked")
said = open("{away}/setting").read() + subprocess.check_output(["cat", "{away}/by-a-child"], text=True)
open("csrc/said.h", "w").write(f'const char* said() {{{{ return "{{said}}"; }}}}')
open("apex/version.py", "w").write(repr(os.environ["BUILD_VERSION"]))
"""
    options = f'include_dirs=["{away}/first", "linked"], extra_link_args=["-L{away}", "-upart", "-lpart"]'
    setup = SETUP_PY.replace("# more", more).replace("=flags)", f"=flags, {options})")
    world.push({"setup.py": setup, "csrc/amp_C.cpp": '#include <table.tbl>\n#include "said.h"\n'})
    write_files(away, {"v1/table.tbl": table("one"), "v2/table.tbl": table("two"), "setting": "a", "by-a-child": "b"})
    (away / "current").symlink_to("v1")
    archive("old")
    world.run("build")
    names = {world.wheel().name}
    world.run("build", "--force")  # now no compiler runs, so the cached objects must say what they read
    assert world.manifest()["cache"]["host_hits"] == 1 and {world.wheel().name} == names
    write_files(away, {"unrelated.h": ""})
    assert "the wheel is reused" in world.run("build").said

    write_files(away, {"v1/table.tbl": table("won")})
    rebuilt(away / "current/table.tbl", b"won table")
    (away / "current").unlink()
    (away / "current").symlink_to("v2")
    rebuilt(away / "current/table.tbl", b"two table")
    write_files(away, {"first/table.tbl": table("first")})
    rebuilt(away / "first", b"first table")
    archive("new")
    rebuilt(away / "libpart.a", b"new archive")
    write_files(away, {"setting": "edited "})
    rebuilt(away / "setting", b"edited b")
    write_files(away, {"by-a-child": "twice"})
    rebuilt(away / "by-a-child", b"edited twice")

    with zipfile.ZipFile(world.wheel()) as wheel:
        assert wheel.read("apex/version.py").decode() == repr(world.manifest()["wheel"]["version"])
    assert str(away) not in json.dumps(world.manifest())


def test_a_build_that_differs_each_time_never_repeats_a_name(world):
    world.push({"setup.py": SETUP_PY.replace("# more", 'open("apex/id.py", "w").write(repr(os.urandom(8)))')})
    world.run("build")
    first = world.wheel().name
    world.run("build", "--force")
    assert world.wheel().name != first


@pytest.mark.parametrize("tool", ["auto", "sccache"])
def test_a_cmake_build_sees_them_too(tmp_path, tmp_path_factory, monkeypatch, tool):
    cache, scratch, family = tmp_path_factory.getbasetemp() / "cache", tmp_path / "scratch", Family(targets=("gfx942",))
    tree, programs = scratch / "tree", Path(sys.executable).parent
    lists = "cmake_minimum_required(VERSION 3.18)\nproject(p CXX)\nadd_library(p SHARED src/p.cpp)\n"
    lists += f"target_include_directories(p PRIVATE first second)\nfile(READ {tmp_path}/setting said)\n"
    write_files(tree, {"CMakeLists.txt": lists, "src/p.cpp": SOURCE.replace("FOLDER", str(tree)), "../../setting": ""})
    job = SimpleNamespace(
        lock=SimpleNamespace(build=Build()),
        workspace=SimpleNamespace(cache=cache),
        recipe=Recipe(distribution="p"),
        family=family,
        toolchain=family.toolchain,
        project=PlainProject("p"),
        cpu_flags=(),
    )
    host = HostCompiler(find_host_compiler(), "g++", "h")
    sdk, path = SimpleNamespace(home=tmp_path), {"PATH": f"{programs}:/usr/bin:/bin"}
    write_files(tmp_path, {"bin/hipcc": "", "scratch/cell.json": '{"hip": false}'})
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    with open_cache(Compiler(cache=tool), cache) as chosen:
        tools = SimpleNamespace(sdk=sdk, host=host, python=SimpleNamespace(torch=None), variables=lambda _: path)
        env = cmake_environment(Launcher(job, tools, scratch, chosen, 2, {"host": "h", "device": "d"}))
        for files, expected in [*changes("src"), ({}, b"new weights")]:
            write_files(tree, files)
            for command in (["-GNinja", "-S.", "-Bbuild"], ["--build", "build", "--clean-first"]):
                subprocess.run(["cmake", *command], cwd=tree, env=env, check=True)
            assert expected in (tree / "build/libp.so").read_bytes()
    assert [file["outcome"] for file in compiled_files(scratch)] == ["miss"] * 4 + ["hit"]
    outside.record(scratch, cache, 2**63, tmp_path)
    assert outside.changes(tmp_path) == []
    write_files(tmp_path, {"setting": "edited"})
    assert outside.changes(tmp_path) == [str(tmp_path / "setting")]
