"""The environment of a build that CMake drives, such as PyTorch's."""

import os
import re
from pathlib import Path

from apex_wheels.compile.launching import Launcher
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
    has_build_file = any((project / name).is_file() for name in ("CMakeLists.txt", "meson.build"))
    if recipe.builder == "cmake" or not (project / "setup.py").is_file():
        return recipe.builder == "cmake" or has_build_file
    script = (project / "setup.py").read_bytes()
    return bool(_RUNS_CMAKE.search(script)) and not (recipe.ops or _DECLARES_AN_EXTENSION.search(script))


def cmake_environment(launcher: Launcher) -> dict[str, str]:
    job, host, scratch, build = launcher.job, launcher.tools.host, launcher.scratch, launcher.job.lock.build
    clang_flags = host.flags_for_clang(str(scratch / "host"))

    def compiler(role: str, flags: list[str]) -> dict[str, object]:
        cache = [launcher.cache.program] if launcher.cache.program else []
        flags += launcher.python_config_flags(str(scratch))
        return {"cache": cache, "identity": launcher.identities[role], "flags": flags, "step": launcher.step("step")}

    env = launcher.install(
        host=compiler("host", [*(["-g"] if build.debug_info else []), *job.recipe.host_flags, *build.host_flags]),
        device=compiler("device", [*job.recipe.device_flags, *build.device_flags]),
    )
    env |= {
        **{name: value for name, value in os.environ.items() if name.lower() in _NETWORK_VARIABLES},
        **dict.fromkeys(_LAUNCHER_VARIABLES, str(launcher.entry("launch", "cmake"))),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(launcher.jobs),
        "SKBUILD_BUILD_DIR": str(scratch / "build"),  # a temporary folder would differ in each build
        "CXX": str(host.program),
        **({"CC": str(host.c_compiler)} if host.c_compiler else {}),
    }
    if link_flags := host.link_flags(str(scratch / "host")):
        # CMake links programs to test the compilers, and the SDK's libraries may need a newer libc than the pinned one.
        env["LDFLAGS"] = " ".join([*link_flags, "-Wl,--allow-shlib-undefined"])
    device, torch, sdk = launcher.device_program, launcher.tools.python.torch, scratch / "sdk"
    request = CmakeRequest(sdk, job.family.targets, clang_flags, lambda: launcher.entry(device.name, "cmake", device))
    setup = job.toolchain.for_cmake(request)
    prefixes = [sdk, sdk / "lib" / "cmake", *([torch.folder] if torch else [])]
    settings = dict(setup.settings)
    if host.pinned_folder:  # find_package must not see this machine's libraries either
        settings["CMAKE_FIND_USE_CMAKE_SYSTEM_PATH"] = "OFF"
        prefixes.append(pinned.sysroot(host.pinned_folder) / "usr")
    # A toolchain file is the one way to change CMake's settings whichever program runs it.
    lines = (f'set({name} [==[{value}]==] CACHE STRING "")\n' for name, value in settings.items())
    (scratch / "toolchain.cmake").write_text("".join(lines), encoding="utf-8")
    env |= setup.variables | {
        "CMAKE_TOOLCHAIN_FILE": str(scratch / "toolchain.cmake"),
        "CMAKE_PREFIX_PATH": os.pathsep.join(map(str, prefixes)),
    }
    host_entry = launcher.entry(host.program.name, "cmake", host.program)
    return env | job.project.cmake_variables(
        CmakeBuild(job.family.chips, scratch / "sdk", host.is_gcc, host_entry, env)
    )
