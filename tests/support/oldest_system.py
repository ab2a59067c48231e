"""The oldest system that manylinux_2_28 promises: glibc 2.28's own loader, and the libstdc++ of GCC 7."""

import re
import shutil
import subprocess

from apex_wheels.plan.resolve import _HOST_COMPILER
from apex_wheels.system.model import read_toml
from apex_wheels.toolchains import pinned

# Of Python, of HIP, and of the GPU half of torch, which the mirror leaves empty.
_OTHERS = re.compile(r"_?Py|_*hip|_ZNK?(2at|3c10)(3hip|4cuda)")


def pinned_folder(cache):
    return pinned.provide(read_toml(_HOST_COMPILER), None, cache)


def loader(cache, *more_folders):
    """The start of a command that runs a program there. None of this machine's libraries comes before these."""
    folder = pinned_folder(cache)
    glibc = pinned.sysroot(folder) / "lib64"
    assert (folder / "lib/libstdc++.so.6").resolve().name == "libstdc++.so.6.0.24"
    path = ":".join(map(str, (glibc, folder / "lib", *more_folders)))
    return [glibc / "ld-2.28.so", "--inhibit-cache", "--library-path", path]


def libraries_of(wheel, folder):
    shutil.unpack_archive(wheel, folder, "zip")
    libraries = sorted(folder.rglob("*.so"))
    assert libraries
    return libraries


def lacking_on_oldest_system(library, cache, torch_version):
    """What the loader misses when it binds every symbol. Empty libraries stand in for torch's and the GPU's."""
    stand_ins = library.with_name("stand-ins")
    stand_ins.mkdir(exist_ok=True)
    dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
    for name in re.findall(r"\[(lib(?:c10|torch|amdhip|cudart)\S*)\]", dynamic):
        subprocess.run(["gcc", "-shared", "-nostdlib", "-xc", "/dev/null", "-o", stand_ins / name], check=True)
    env = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_BIND_NOW": "1", "LD_WARN": "1"}
    traced = subprocess.run([*loader(cache, stand_ins), library], env=env, capture_output=True, text=True)
    assert "sysroot/lib64/libc.so.6" in traced.stdout, traced.stderr
    lines = (traced.stdout + traced.stderr).splitlines()
    undefined = set(re.findall(r"undefined symbol: (\w+)", traced.stderr)) - _defined_by_torch(cache, torch_version)
    return [line for line in lines if "not found" in line] + [name for name in undefined if not _OTHERS.match(name)]


def _defined_by_torch(cache, version):
    """torch carries some of the newer libstdc++ itself, and the linker takes those from it."""
    installed = next(cache.glob(f"envs/*/lib/*/site-packages/torch-{version}.dist-info"))
    libraries = [
        installed.with_name("torch") / "lib" / f"lib{name}.so" for name in ("c10", "torch_cpu", "torch_python")
    ]
    return set(subprocess.check_output(["nm", "-Dj", "--defined-only", *libraries], text=True).split())
