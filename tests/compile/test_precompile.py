"""Which builds may share a precompiled header. The real g++ makes them, from a small header."""

import subprocess

import pytest

from apex_wheels.compile.launching import STANDALONE
from apex_wheels.compile.standalone.precompile import Header
from apex_wheels.compile.standalone.traces import differences
from tests.support.world import write_files

OPTIONAL = "#if __has_include(<lib/extra.cfg>)\n#endif\n"
INCLUDES = "#include <lib/outer.h>\n"


@pytest.fixture(scope="module")
def tracer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tracer") / "tracer.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", STANDALONE / "tracer.c", "-o", path], check=True)
    return path


@pytest.fixture
def header(tmp_path, monkeypatch, tracer):
    files = {"torch/lib/outer.h": "#include <lib/inner.h>\n", "torch/lib/inner.h": OPTIONAL}
    write_files(tmp_path, files | {"scratch/tmp/note": "", "scratch/tree/csrc/a.cpp": INCLUDES})
    (tmp_path / "scratch/torch").symlink_to(tmp_path / "torch")
    (tmp_path / "scratch/tracer.so").symlink_to(tracer)
    monkeypatch.chdir(tmp_path / "scratch/tree")
    plan = {"scratch": str(tmp_path / "scratch"), "replicas": str(tmp_path / "replicas"), "links": ["torch"]}
    plan |= {"header_inputs": {"host": ""}, "installed": [], "own_code": ""}

    def header(*flags, variables=()):
        made = Header(plan, "host", INCLUDES, list(variables), ["g++", *flags, "-I../torch"])
        assert made.provide(tmp_path / "scratch/tmp/note", wait=True)
        return made

    return header


def test_only_what_cannot_change_a_header_is_left_out_of_its_name(header, monkeypatch):
    plain = header("-DA", "-UA").path
    assert header("-DA", "-UA", "-UA", "-Iinclude", "-DTORCH_EXTENSION_NAME=other").path == plain
    others = [header("-UA", "-DA"), header("-DA", "-UA", "-DA"), header("-DA", "-UA", variables=["-DFAST"])]
    monkeypatch.setenv("CPATH", "/opt/more")
    assert len({plain, header("-DA", "-UA").path, *(each.path for each in others)}) == 5


@pytest.mark.parametrize("flags", [["-Imine"], ["-I", "mine"], ["-isystem", "mine"], ["-iquotemine"]])
@pytest.mark.parametrize("name", ["inner.h", "extra.cfg"])
def test_it_is_not_used_where_the_project_has_a_file_that_it_looked_for(header, tmp_path, flags, name):
    write_files(tmp_path, {"scratch/tree/mine/inner.h": "", "scratch/tree/mine/lib/other.h": ""})
    assert header(*flags).account("csrc/a.cpp") and header(variables=flags).account("csrc/a.cpp")
    write_files(tmp_path, {f"scratch/tree/mine/lib/{name}": ""})
    assert not header(*flags).account("csrc/a.cpp") and not header(variables=flags).account("csrc/a.cpp")
    assert header().account("csrc/a.cpp")


@pytest.mark.parametrize("name", ["inner.h", "extra.cfg"])
def test_it_is_made_again_when_such_a_file_appears_outside_the_project(header, tmp_path, name):
    flag, path = f"-I{tmp_path}/outside", tmp_path / "outside/lib" / name
    assert header(flag).account("csrc/a.cpp")[f"{tmp_path}/outside"] == "absent"
    write_files(tmp_path, {path: "// now\n"})
    assert str(path) in header(flag).account("csrc/a.cpp")


def test_it_reads_through_the_links_that_a_toolchain_adds(header, tmp_path):
    paths = []
    for version in ("1", "2"):
        write_files(tmp_path, {f"libraries{version}/include/lib/inner.h": ""})
        (tmp_path / "scratch/nvidia").unlink(missing_ok=True)
        (tmp_path / "scratch/nvidia").symlink_to(tmp_path / f"libraries{version}")
        made = header("-I../nvidia/include")
        seen = made.account("csrc/a.cpp")
        assert "nvidia/include/lib/inner.h" in seen and not differences(str(tmp_path / "scratch"), seen)
        paths.append(made.path)
    assert paths[0] != paths[1]


def test_one_that_cannot_be_made_is_not_used(header):
    assert not header("-no-such-flag").account("csrc/a.cpp")
