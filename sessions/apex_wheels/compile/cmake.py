"""The environment of a build that CMake drives, such as PyTorch's."""

import os
import re
from pathlib import Path

from apex_wheels.compile.launching import Launcher
from apex_wheels.compile.standalone.formats import CompilerPlan
from apex_wheels.projects.base import CmakeBuild
from apex_wheels.records.recipe import Recipe
from apex_wheels.toolchains import pinned
from apex_wheels.toolchains.base import CmakeRequest

# PyTorch's build downloads AOTriton.
_NETWORK_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir")
_LAUNCHER_VARIABLES = [f"CMAKE_{name}_{job}_LAUNCHER" for name in ("C", "CXX", "HIP") for job in ("COMPILER", "LINKER")]
_RUNS_CMAKE = re.compile(rb"""["']cmake["' ]|\bskbuild\b""")
_DECLARES_AN_EXTENSION = re.compile(rb"\b(CUDA|Cpp)Extension\(")


def is_driven_by_cmake(recipe: Recipe, tree: Path) -> bool:
    """scikit-build-core and Meson need no setup.py. One that runs CMake declares no extension of torch's."""
    project = recipe.folder_in(tree)
    if recipe.builder == "cmake":
        return True
    if not (project / "setup.py").is_file():
        return any((project / name).is_file() for name in ("CMakeLists.txt", "meson.build"))
    script = (project / "setup.py").read_bytes()
    return bool(_RUNS_CMAKE.search(script)) and not (recipe.ops or _DECLARES_AN_EXTENSION.search(script))


def cmake_environment(launcher: Launcher) -> dict[str, str]:
    job, host, scratch = launcher.job, launcher.tools.host, launcher.scratch
    plan = launcher.plan(_compiler_plan(launcher, "host"), _compiler_plan(launcher, "device"))
    env = launcher.install(plan)
    env |= {
        **{name: value for name, value in os.environ.items() if name.lower() in _NETWORK_VARIABLES},
        **dict.fromkeys(_LAUNCHER_VARIABLES, str(launcher.entry("launch", "cmake_launcher"))),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(launcher.jobs),
        "SKBUILD_BUILD_DIR": str(scratch / "build"),  # a temporary folder would differ in each build
        "CXX": str(host.program),
    }
    if host.c_compiler:
        env["CC"] = str(host.c_compiler)
    if link_flags := host.link_flags(str(scratch / "host")):
        # CMake links programs to test the compilers, and the SDK's libraries may need a newer libc than the pinned one.
        env["LDFLAGS"] = " ".join([*link_flags, "-Wl,--allow-shlib-undefined"])
    env |= _toolchain_variables(launcher)
    build = CmakeBuild(job.family.chips, scratch / "sdk", host.is_gcc, _entry_for(launcher, host.program), env)
    return env | job.project.cmake_variables(build)


def _compiler_plan(launcher: Launcher, role: str) -> CompilerPlan:
    return {
        "program": "",  # CMake names it in each call, and that decides its kind
        "kind": "",
        "cache": launcher.cache.command,
        "stand_in": launcher.stand_in("step"),
        "identity": launcher.identities[role],
        "flags": [*launcher.configured_flags(role), *launcher.python_config_flags(str(launcher.scratch))],
        "hidden_flags": [],
        "lists_headers": False,
    }


def _entry_for(launcher: Launcher, compiler: Path) -> Path:
    """A program that leads to the launcher, for a build script that calls this compiler without CMake."""
    return launcher.entry(compiler.name, "cmake_launcher", compiler)


def _toolchain_variables(launcher: Launcher) -> dict[str, str]:
    """Write the toolchain file. Returns the variables that lead CMake to it, to the SDK and to torch."""
    job, host, torch, scratch = launcher.job, launcher.tools.host, launcher.tools.python.torch, launcher.scratch
    sdk, host_headers = scratch / "sdk", host.flags_for_clang(str(scratch / "host"))
    request = CmakeRequest(sdk, job.family.targets, host_headers, lambda: _entry_for(launcher, launcher.device_program))
    setup = job.toolchain.for_cmake(request)
    settings = dict(setup.settings)
    prefixes = [sdk, sdk / "lib" / "cmake"]
    if torch:
        prefixes.append(torch.folder)
    if host.pinned_folder:  # find_package must not see this machine's libraries either
        settings["CMAKE_FIND_USE_CMAKE_SYSTEM_PATH"] = "OFF"
        prefixes.append(pinned.sysroot(host.pinned_folder) / "usr")
    # A toolchain file is the one way to change CMake's settings whichever program runs it.
    lines = (f'set({name} [==[{value}]==] CACHE STRING "")\n' for name, value in settings.items())
    (scratch / "toolchain.cmake").write_text("".join(lines), encoding="utf-8")
    return setup.variables | {
        "CMAKE_TOOLCHAIN_FILE": str(scratch / "toolchain.cmake"),
        "CMAKE_PREFIX_PATH": os.pathsep.join(map(str, prefixes)),
    }
