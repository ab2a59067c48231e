"""The real pinned host compiler, and what it makes, run on the oldest system that the wheel's tag promises."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from apex_wheels.toolchains import pinned
from apex_wheels.toolchains.host import HostCompiler
from apex_wheels.toolchains.rocm import Rocm
from tests.integration.conftest import REAL_CACHE
from tests.support.oldest_system import libraries_of, loader, pinned_folder
from tests.support.world import APEX_FILES, SETUP_PY, write_files
from tests.support.world_index import libc10
from tools.mirror.build import DEFAULT_ROOT

# Each line needs, from a current compiler, something that glibc 2.28 or its libstdc++ lacks.
MODERN = """
#include <condition_variable>
#include <cstdio>
#include <dlfcn.h>
#include <filesystem>
#include <span>
#include <sstream>
#include <sys/stat.h>
#include <thread>
#include <vector>

extern "C" int show(int count) {
    std::ostringstream text;
    std::vector<int> numbers(count);
    std::exception_ptr caught;
    std::thread([&] { try { numbers.at(count); } catch (...) { caught = std::current_exception(); } }).join();
    try { std::rethrow_exception(caught); } catch (std::out_of_range&) { text << "caught "; }
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable().wait(lock, [&] { return count > 0; });
    struct stat status;
    text << stat("/", &status) << !dlsym(RTLD_DEFAULT, "puts") << ' ' << std::span(numbers).size() * 0.5;
    text << ' ' << std::filesystem::path("/a/b").filename();
    return std::puts(text.str().c_str()) < 0;
}
"""
SHOWN = 'caught 00 1.5 "b"\n'
IMPORTER = """
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char** words) {
    void* library = dlopen(words[1], RTLD_LAZY);  /* Python's functions are absent, and not called */
    return library ? ((int (*)(int))dlsym(library, "show"))(3) : !!puts(dlerror());
}
"""


@pytest.fixture
def modern(world, monkeypatch):
    """The small world, with C++20 in a host file and in a device file, and the real pinned compiler."""
    monkeypatch.delenv("CXX")
    world.env["APEX_WHEELS_CACHE"] = str(cache_with_compiler(world.root / "cache"))
    sources = {name: APEX_FILES[name] + MODERN for name in ("csrc/amp_C.cpp", "csrc/norm.cu")}
    # As setuptools adds for a Python that the distribution built.
    system = '=flags, extra_link_args=["-L/usr/lib/x86_64-linux-gnu"])'
    world.push(sources | {"setup.py": SETUP_PY.replace("c++17", "c++20").replace("=flags)", system)})
    return world


def cache_with_compiler(cache):
    folder = pinned_folder(REAL_CACHE)
    (cache / "compilers").mkdir(parents=True)
    subprocess.run(["cp", "-a", "--reflink=auto", folder, cache / "compilers"], check=True)
    return cache


def test_only_a_wheel_of_the_pinned_compiler_runs_on_glibc_2_28_and_behind_an_old_libstdcxx(modern):
    world, folder = modern, pinned_folder(REAL_CACHE)
    write_files(world.root, {"importer.c": IMPORTER, "torch/libc10.so": libc10()})
    importer = world.root / "importer"
    subprocess.run([pinned.program(folder, "gcc"), f"{importer}.c", "-ldl", "-pthread", "-o", importer], check=True)
    # A conda environment's library, as when its Python has loaded it before torch.
    old_first = {"LD_PRELOAD": str(folder / "lib/libstdc++.so.6"), "LD_LIBRARY_PATH": str(world.root / "torch")}

    def outputs(work):
        for library in libraries_of(world.wheel(work=work), world.root / f"unpacked {work}"):
            for command, env in (([*loader(REAL_CACHE, world.root / "torch"), importer], {}), ([importer], old_first)):
                yield subprocess.run([*command, library], env=env, capture_output=True, text=True).stdout

    assert "host compiler" not in world.run("build").said
    assert world.wheel().name.endswith("-manylinux_2_28_x86_64.whl")
    assert list(outputs(".work")) == [SHOWN] * 4

    world.run("build", env={"CXX": "g++", "APEX_WHEELS_WORKDIR": "machine"})
    assert all("not found" in said for said in outputs("machine"))


def test_one_lock_gives_the_same_bytes_whatever_compiler_the_machine_has(modern):
    world = modern
    world.configure("build", debug_info=True)
    world.run("build")
    broken = dict.fromkeys(("g++", "gcc", "c++", "cc", "as", "ld", "objcopy"), "#!/bin/sh\nexit 1\n")
    write_files(world.root / "bin", broken)
    elsewhere = {
        "APEX_WHEELS_LOCK": world.result() / "manifest.json",
        "APEX_WHEELS_WORKDIR": "elsewhere",
        "APEX_WHEELS_CACHE": cache_with_compiler(world.root / "my cäche"),
        "PATH": f"{world.root / 'bin'}:{os.environ['PATH']}",
    }
    world.run("build", env=elsewhere)
    first, second = world.wheel(), world.wheel(work="elsewhere")
    assert (second.name, second.read_bytes()) == (first.name, first.read_bytes())


def test_the_real_clang_stands_in_for_hipcc_and_reads_none_of_the_machines_headers(mirror_built, tmp_path):
    real, home, sdk = DEFAULT_ROOT / "rocm", tmp_path / "without hipcc", tmp_path / "sdk"
    (home / "bin").mkdir(parents=True)
    for name in ("include", "lib", "share", "amdgcn", ".info"):
        (home / name).symlink_to(real / name)
    (home / "bin/amdclang++").symlink_to(real / "lib/llvm/bin/clang++")
    python = SimpleNamespace(torch=None, installed=lambda name: None)
    assert Rocm().examine(home, python, None, None).description.startswith("HIP 7.2.53211, ")
    Rocm().link_sdk(home, sdk)

    folder = pinned_folder(REAL_CACHE)
    (tmp_path / "a.cu").write_text(
        f"#include <hip/hip_runtime.h>\n{MODERN}\n__global__ void put(float* x) {{ *x = 1; }}"
    )
    flags = ["-std=c++20", "--offload-arch=gfx942", *HostCompiler(real, "", "", folder).flags_for_clang(str(folder))]
    subprocess.run([sdk / "bin/hipcc", *flags, "-MD", "-c", "a.cu"], cwd=tmp_path, check=True)
    headers = (tmp_path / "a.d").read_text().split()
    assert any("sysroot/usr/include" in path for path in headers)
    assert [path for path in headers if path.startswith("/usr/")] == []
    objdump = [real / "lib/llvm/bin/llvm-objdump", "--offloading", "a.o"]
    assert "gfx942" in subprocess.check_output(objdump, cwd=tmp_path, text=True)
