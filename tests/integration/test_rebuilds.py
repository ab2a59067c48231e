"""What is reused, what is compiled again, and that the bytes never depend on it. Real ccache and sccache."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from apex_wheels.compile.cache import choose_cache
from apex_wheels.compile.standalone.system import locked
from apex_wheels.records.settings import Compiler
from tests.integration.conftest import REAL_CACHE
from tests.support.world import APEX_FILES, CELL, PYTHON, SETUP_PY, git, write_files
from tools.mirror.pythons import installed_pythons

ALL = {"amp_C.cpp", "adam.hip", "norm.hip"}


@pytest.fixture
def cached(world):
    pinned = choose_cache(Compiler(), REAL_CACHE).program  # so that each test's own cache need not download it
    world.env["PATH"] = f"{os.environ['PATH']}:{Path(pinned).parent}"
    world.env["APEX_WHEELS_CACHE"] = str(world.root / "cache")
    world.configure("compiler", cache="ccache")
    return world


@pytest.fixture
def other_python():
    others = sorted(set(installed_pythons()) - {PYTHON})
    assert others, "This test needs a second Python. Get one with `uv python install`."
    return others[0]


def compiled(world, cell=CELL, work=".work"):
    """The files that the compiler really ran for."""
    lines = (world.result(cell, work) / "logs" / "compile.log").read_text().splitlines()
    files = [json.loads(line.removeprefix("compiled ")) for line in lines if line.startswith("compiled {")]
    assert files
    return {file["source"].removeprefix("csrc/") for file in files if file["outcome"] != "hit"}


@pytest.mark.parametrize("tool", ["ccache", "sccache"])
def test_each_kind_of_change_rebuilds_what_it_must(cached, tool):
    world, names = cached, set()
    world.configure("compiler", cache=tool)

    def rebuild(reason, files):
        said = world.run("build").said
        assert reason in said.partition("building, because")[2].partition("\n")[0], said
        assert compiled(world) == files
        assert world.wheel().name not in names
        names.add(world.wheel().name)

    rebuild("not built here before", ALL)
    world.push({"csrc/norm.cu": "int norm() { return 2; }\n"})
    rebuild("source", {"norm.hip"})
    shim = APEX_FILES["csrc/shim.h"]
    world.push({"csrc/shim.h": shim + "int more;\n"})
    rebuild("source", {"adam.hip"})
    world.push({"csrc/shim.h": shim.replace("STEP 1", "STEP 2") + "int more;\n"})  # only the device pass sees it
    rebuild("source", {"adam.hip"})
    patch = (
        "--- a/csrc/norm.cu\n+++ b/csrc/norm.cu\n@@ -1 +1 @@\n-int norm() { return 2; }\n+int norm() { return 3; }\n"
    )
    write_files(world.home, {"patches/apex/1.patch": patch})
    rebuild("patches", {"norm.hip"})
    world.configure("build", device_flags=["-ffast-math"])
    rebuild("build settings", {"adam.hip", "norm.hip"})
    world.configure("families.gfx94X-dcgpu", targets=["gfx942", "gfx950"])
    rebuild("targets", {"adam.hip", "norm.hip"})
    (version,) = (world.root / "cache").glob("sdks/*/lib/*/site-packages/_rocm_sdk_devel/bin/version")
    version.unlink()  # a hard link into uv's cache
    version.write_text("7.2.99999-next")  # of the same size, or the cache would take it for damage and undo it
    rebuild("device compiler", {"adam.hip", "norm.hip"})
    (header,) = (world.root / "cache").glob("envs/*/lib/*/site-packages/torch/include/ATen/ATen.h")
    text = header.read_text()
    header.unlink()
    header.write_text(text.replace("ANSWER 1", "ANSWER 2").replace("#pragma once", "int newer();"))
    rebuild("torch headers", {"adam.hip", "amp_C.cpp"})


def test_a_new_header_is_seen_whatever_its_suffix_and_even_if_setup_py_writes_it(cached):
    world, libraries = cached, set()
    optional = "".join(f'#if __has_include("{name}")\n#include "{name}"\n#endif\n' for name in ("a.inl", "b.h"))
    writes = SETUP_PY.replace("# more", 'open("csrc/b.h", "w").write("int b = 2;")')
    for change in ({"csrc/amp_C.cpp": optional}, {"csrc/a.inl": "int a = 1;\n"}, {"setup.py": writes}):
        world.push(change)
        world.run("build")
        with zipfile.ZipFile(world.wheel()) as wheel:
            libraries.add(wheel.read(next(name for name in wheel.namelist() if re.fullmatch(r"amp_C.*\.so", name))))
    assert len(libraries) == 3
    world.push({"apex/more.py": "", "more.md": ""})
    world.run("build")
    assert compiled(world) == set()


def test_a_new_torch_with_the_same_headers_compiles_nothing(cached):
    world = cached
    world.run("build")
    world.index.add_torch("2.9.2")
    (slots,) = (world.root / "cache").glob("jobs/*/slots")
    with locked(slots / "queue"):  # nor does it wait for a compiler slot
        assert "torch 2.9.2" in world.run("build").said
    assert compiled(world) == set()


def test_cpu_files_of_several_extensions_share_a_precompiled_header_until_it_is_hidden(cached):
    def build():
        world.run("build", "--force")
        lines = (world.result() / "logs" / "compile.log").read_text().splitlines()
        files = [json.loads(line.removeprefix("compiled ")) for line in lines if line.startswith("compiled {")]
        with zipfile.ZipFile(world.wheel()) as wheel:
            library = wheel.read(next(name for name in wheel.namelist() if name.startswith("amp_C")))
        return sum(file["precompiled"] for file in files), library

    world, own = cached, '#pragma once\n#define API extern "C"\n#include <torch/extension.h>\n'
    more = 'ops["amp_C"].append("csrc/b.cpp"); ops["fused_layer_norm_cuda"].append("csrc/c.cpp")'
    setup = SETUP_PY.replace("# more", more).replace("=flags)", '=flags, include_dirs=["include"])')
    sources = {
        f"csrc/{name}.cpp": f'#include "own.h"\nAPI int {name}() {{ return TORCH_ANSWER; }}\n'
        for name in ("amp_C", "b", "c")
    }
    world.push({"setup.py": setup, "csrc/own.h": own, **sources})
    using, first = build()
    assert using == 3
    world.push({"include/ATen/ATen.h": '#define TORCH_ANSWER (int)(long)"hidden"\n'})
    using, library = build()
    assert using == 0 and b"hidden" in library and b"hidden" not in first


def test_each_distinct_file_is_compiled_once_for_a_whole_matrix(cached, other_python):
    world = cached
    world.push({"csrc/norm.cu": "// stub: sleep 1\n#include <Python.h>\nint norm() { return PY_MINOR_VERSION; }\n"})
    world.run("build", "--python", f"{PYTHON},{other_python}", "--gfx", "gfx94X-dcgpu,gfx950-dcgpu")
    cells = [folder.name for folder in (world.home / ".work" / "dist").iterdir()]
    everything = [name for cell in cells for name in compiled(world, cell)]
    # For each Python; for each family; and for each cell, since it is device code that includes Python.h.
    assert [everything.count(name) for name in ("amp_C.cpp", "adam.hip", "norm.hip")] == [2, 2, 4]


@pytest.mark.parametrize("tool", ["ccache", "sccache"])
def test_a_lock_gives_the_same_bytes_anywhere_and_the_cache_travels(cached, tool):
    world = cached
    world.configure("compiler", cache=tool)
    world.push({"csrc/norm.cu": "const char* norm() { return __FILE__ __DATE__ __TIME__; }\n"})
    world.run("build")
    first = world.wheel()
    world.push({"csrc/norm.cu": "upstream has moved on"})
    world.index.add_tools("81.0")

    elsewhere = world.root / "another" / "machine"
    shutil.copytree(world.root / "cache" / tool, elsewhere / tool)
    replay = {"APEX_WHEELS_LOCK": world.result() / "manifest.json", "APEX_WHEELS_CACHE": elsewhere, "TZ": "Asia/Tokyo"}
    world.run("build", env=replay | {"APEX_WHEELS_WORKDIR": "warm"})
    assert compiled(world, work="warm") == set()

    world.configure("compiler", cache="none", jobs=1)
    odd = "a $(folder); [with] 'odd' näme"
    mask = os.umask(0o077)
    try:
        world.run("build", env=replay | {"APEX_WHEELS_WORKDIR": odd, "APEX_WHEELS_CACHE": world.root / "my cäche"})
    finally:
        os.umask(mask)
    assert compiled(world, work=odd) == ALL
    for other in (world.wheel(work="warm"), world.wheel(work=odd)):
        assert (other.name, other.read_bytes()) == (first.name, first.read_bytes())


def test_remote_storage_serves_an_empty_machine_and_a_disabled_cache_is_flagged(cached):
    world = cached
    world.configure("compiler", remote_cache=(world.root / "remote").as_uri())
    world.run("build")
    world.run("build", "--force", env={"CCACHE_DIR": world.root / "empty"})
    assert compiled(world) == set()
    assert "ccache did nothing for 3 of 3 files" in world.run("build", "--force", env={"CCACHE_DISABLE": "1"}).said


def test_a_users_own_folder_is_built_with_its_edits_and_left_alone(world):
    git(world.home, "clone", "-q", world.apex, "my apex")
    folder = world.home / "my apex"
    write_files(
        folder, {"setup.py": SETUP_PY.replace("# more", 'ops["mine"] = ["csrc/new.cu"]'), "csrc/new.cu": "int x;"}
    )
    before = git(folder, "status", "--porcelain", "--ignored")
    world.run("build", "--source-dir", "my apex", "--skip-ops", "AMP_C")
    manifest = world.manifest()
    assert manifest["ops"]["prebuilt"] == ["fused_layer_norm_cuda", "mine"]
    assert ".local.dirty." in manifest["wheel"]["version"]
    assert (manifest["sources"]["apex"]["dirty"], manifest["sources"]["apex"]["repo"]) == (True, str(folder))
    assert git(folder, "status", "--porcelain", "--ignored") == before
    assert "Did you mean amp_C?" in world.run("build", "--ops", "ampC", code=2).said
    assert "classic style" in world.run("build", "--ops", "jit", code=2).said


def test_wheel_settings(world):
    world.push({"setup.py": SETUP_PY.replace("=flags)", '=flags, extra_link_args=["-Wl,-rpath", "-Wl,/build/lib"])')})
    world.configure("build", version_style="therock", platform_tag="linux", debug_info=True)
    world.run("build")
    python = f"cp{PYTHON.replace('.', '')}"
    assert world.wheel().name == f"apex-1.9.0+rocm7.2.4-{python}-{python}-linux_x86_64.whl"
    subprocess.run(
        ["tar", "-xf", world.result() / "debug-info.tar.gz", "--one-top-level=debug"], cwd=world.root, check=True
    )
    shutil.unpack_archive(world.wheel(), world.root / "wheel", "zip")
    (symbols,), (library,) = (world.root / "debug").glob("amp_C*.debug"), (world.root / "wheel").glob("amp_C*.so")
    assert b".debug_info" in symbols.read_bytes() and b".debug_info" not in library.read_bytes()
    assert [found["runpath"] for found in world.json("audit", world.wheel())["libraries"]] == [[], []]

    world.push({"csrc/norm.cu": '#include <cstdio>\nint norm() { return puts("x"); }\n'})
    world.configure("build", max_glibc="2.1")
    assert "2.1" in world.run("build", code=1).said.partition("failed its audit")[2]
