import os
from types import SimpleNamespace

import pytest

from apex_wheels.compile.backend import idle_cache
from apex_wheels.compile.standalone import beginnings, flags
from apex_wheels.records.manifest import CacheStats
from apex_wheels.system.cores import job_budget
from tests.support.world import write_files


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-O3 -g -ggdb3 -march=native -mtune=native -fopenmp", "-O3 -fopenmp"),
        ("--offload-arch=gfx906 --amdgpu-target=gfx900 -fno-gpu-rdc -ffast-math", "-fno-gpu-rdc -ffast-math"),
        ("-gencode arch=compute_70,code=sm_70 -arch=native --use_fast_math -ccbin gcc", "--use_fast_math"),
        ("-Xcompiler -march=native -Xcompiler -fPIC", "-Xcompiler -fPIC"),
        ("-DROCM_WAVEFRONT_SIZE=32 -D__AVX512__", "-DROCM_WAVEFRONT_SIZE=64 -D__SCALAR__"),
        ("-std=c++17 -std=gnu++14 -std=c++23", "-std=c++20 -std=gnu++20 -std=c++23"),
        ("-Xarch_host -g -O3 -Xarch_device -O2", "-O3 -Xarch_device -O2"),
        ("-Xcompiler=-march=native -Xcompiler -g,-fPIC", "-Xcompiler -fPIC"),
        ("-MMD -MF out.d -Wall", "-Wall"),
    ],
)
def test_the_build_host_is_taken_out(given, expected):
    portable, _ = flags.for_any_cpu(given.split(), [])
    assert flags.for_compiling(portable, 20, flags.wavefront_flags(["gfx942"], "w.h")) == expected.split()


def test_wavefront_size_follows_the_family():
    assert flags.wavefront_flags(["gfx1200", "gfx1201"], "w.h") == ["-DROCM_WAVEFRONT_SIZE=32"]
    assert flags.wavefront_flags(["gfx942", "gfx1250"], "w.h") == ["-include", "w.h"]


def test_only_relative_search_paths_are_linked():
    given = ["-Wl,-rpath,/opt/x", "-Wl,-rpath=/y", "-Wl,-rpath,$ORIGIN/lib", "-L/z"]
    assert flags.for_linking(given) == given[2:]


def test_paths_are_relocated_at_folder_boundaries():
    places = [["/a/tree", "."], ["/a", ".."]]
    moved = [flags.relocate(word, places) for word in ("/a/tree/x.hip", "-I/a/tree", "-I/a/tree2", "-I/ab")]
    assert moved == ["x.hip", "-I.", "-I../tree2", "-I/ab"]


def test_a_header_is_precompiled_only_where_it_pays_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = '/* licence */\n#include "hip/hip_runtime.h"\n#include <ATen/ATen.h>\n'
    write_files(
        tmp_path, {**dict.fromkeys(("a.hip", "b.hip", "c.hip", "other.hip"), usual), "macro.hip": f"#define X\n{usual}"}
    )

    def extension(sources, *own):
        return SimpleNamespace(sources=sources, extra_compile_args={"nvcc": list(own)}, define_macros=[])

    extensions = [
        extension(["a.hip", "b.hip", "macro.hip"], "-O3", "-DTORCH_EXTENSION_NAME=one"),
        extension(["c.hip"], "-O3", "-DTORCH_EXTENSION_NAME=two"),
        extension(["other.hip"], "-O3", "-ffast-math"),
    ]
    assert list(beginnings.choose_sources(extensions, ["host", "device"])) == ["a.hip", "b.hip", "c.hip"]
    assert not beginnings.choose_sources(extensions, ["host"])


@pytest.mark.parametrize(
    ("includes", "shared"),
    [
        (["ATen/One.h c10/Two.h"] * 3, "ATen/One.h c10/Two.h"),
        (["ATen/One.h c10/Two.h", "ATen/One.h c10/Two.h", "ATen/One.h"], "ATen/One.h"),
        (["ATen/One.h c10/Two.h", "ATen/One.h c10/Two.h", "c10/Two.h ATen/One.h"], ""),
        (["mine.h ATen/One.h"] * 3, ""),
        (["ATen/Unguarded.h ATen/One.h"] * 3, ""),
        (["torch/python.h ATen/One.h"] * 3, ""),
    ],
)
def test_a_precompiled_header_holds_what_all_its_files_begin_with(tmp_path, monkeypatch, includes, shared):
    def including(names):
        return "".join(f"#include <{name}>\n" for name in names.split())

    headers = dict.fromkeys(("ATen/One.h", "c10/Two.h", "torch/python.h"), "#pragma once\n") | {"ATen/Unguarded.h": ""}
    write_files(tmp_path / "torch" / "include", headers)
    sources = {f"{number}.hip": including(f"ATen/ATen.h {names}") for number, names in enumerate(includes)}
    write_files(tmp_path / "tree", sources)
    monkeypatch.chdir(tmp_path / "tree")
    extension = SimpleNamespace(sources=list(sources), extra_compile_args=[], define_macros=[])
    header = including(f"hip/hip_runtime.h ATen/ATen.h {shared}")
    assert beginnings.choose_sources([extension], ["device"]) == dict.fromkeys(sources, header)


@pytest.mark.parametrize(
    ("files", "membership", "jobs"),
    [
        ({"memory.max": "max", "cpu.max": "max 100000"}, "0::/", 64),
        ({"memory.max": str(4 * 2**30)}, "0::/", 1),
        ({"cpu.max": "350000 100000"}, "0::/", 4),
        ({"job/memory.max": str(20 * 2**30), "job/step/memory.max": "max"}, "0::/job/step", 8),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, "3:cpu,cpuacct:/x", 2),
        ({"memory/memory.limit_in_bytes": str(8 * 2**30)}, "4:memory:/docker/x", 3),
    ],
)
def test_jobs_fit_the_container(tmp_path, monkeypatch, files, membership, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", lambda _: 2**20)
    write_files(tmp_path, {**files, "membership": membership})
    assert job_budget(tmp_path, tmp_path / "membership") == jobs


def test_an_idle_cache_is_flagged():
    assert idle_cache(CacheStats(tool="ccache", device_misses=2, host_hits=1), 3) is None
    assert idle_cache(CacheStats(tool="ccache"), 3) == "ccache did nothing for 3 of 3 files"
    assert "2 of 3 files. Leave compiler.cache" in idle_cache(CacheStats(tool="sccache", host_misses=1), 3)
    assert "no compiler cache" in idle_cache(CacheStats(tool=None, uncached=3), 3)
