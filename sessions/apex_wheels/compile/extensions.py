"""The environment of a build that setuptools and torch.utils.cpp_extension drive."""

from pathlib import Path

from apex_wheels.compile.kept_headers import link_torch
from apex_wheels.compile.launching import PYTHON_CONFIG, Launcher, allowed_cpu_flags
from apex_wheels.compile.standalone import flags, passes
from apex_wheels.system.workspace import fingerprint
from apex_wheels.toolchains.base import CompileRequest


def extensions_environment(launcher: Launcher, tree: Path) -> dict[str, str]:
    job, tools, scratch, cache = launcher.job, launcher.tools, launcher.scratch, launcher.cache
    host, build = tools.host, job.lock.build
    twins = link_torch(job, tools, scratch)
    (scratch / passes.PLACEHOLDER).write_bytes(passes.PLACEHOLDER_TEXT)
    (scratch / "python").symlink_to(tools.python.include)
    (scratch / "wavefront.h").write_text(flags.WAVEFRONT_HEADER, encoding="utf-8")
    linked = {"torch": tools.torch.folder, "python": tools.python.include, "sdk": tools.sdk.home}
    linked |= {"host": host.pinned_folder} if host.pinned_folder else {}
    places = [(str(tree), "."), (str(scratch), ".."), *((str(real), f"../{name}") for name, real in linked.items())]
    prefix_maps = [f"-ffile-prefix-map={real}={stand_in}" for real, stand_in in reversed(places) if " " not in real]
    places += [
        (str(tools.python.executable.parents[1] / "include"), "../python"),
        (str(job.toolchain.standard_home), "../sdk"),
    ]
    program = scratch / "host" / host.program.relative_to(host.pinned_folder) if host.pinned_folder else host.program
    device = job.toolchain.device_compiler(
        CompileRequest(
            sdk=tools.sdk,
            torch=tools.torch,
            targets=job.family.targets,
            host_compiler=program,
            host_headers=host.flags_for_clang("../host"),
            scratch=scratch,
            debug=build.debug_info,
            prefix_maps=prefix_maps,
        )
    )

    def compiler(role: str, real: Path, kind: str, visible: list[str], hidden: list[str]) -> dict[str, object]:
        uncacheable = cache.program is None or (role == "device" and cache.name in device.refused_by)
        portable = [flag for flag in hidden if "/" not in flag]
        return {
            "compiler": str(real),
            "step": launcher.step(real.name),
            "type": kind,
            "cache": [] if uncacheable else [cache.program],
            "depend": cache.takes_header_lists and kind != "nvcc",
            "reads": fingerprint(
                launcher.identities[role], tools.sdk.home, host.program, role == "host" and tools.python.include
            ),
            "flags": [*visible, *launcher.python_config_flags("..")],
            "hidden_flags": hidden,
            "identity": fingerprint(launcher.identities[role], portable),
        }

    host_flags = [*(["-g"] if build.debug_info else []), *job.recipe.host_flags, *build.host_flags, *device.host_flags]
    # gcc spends a sixth of its time collecting garbage that fits the memory budget anyway. The output is the same.
    host_hidden = [*prefix_maps, *(["--param=ggc-min-heapsize=1048576"] if host.is_gcc else [])]
    if host.pinned_folder and not allowed_cpu_flags(job):
        host_hidden.append("-mneeded")  # notes the CPU that the code needs, for the audit to read
    device_flags = [*device.flags, *job.recipe.device_flags, *build.device_flags]
    env = launcher.install(
        tree=str(tree),
        places=places,
        twins=str(twins),
        links=["torch", "python", "sdk", "host", PYTHON_CONFIG, "wavefront.h"],
        standard=tools.cxx_standard,
        wavefront=flags.wavefront_flags(list(job.family.targets), "../wavefront.h"),
        unique_id_flag=device.unique_id_flag,
        link_flags=[*host.link_flags(str(scratch / "host")), *([] if build.debug_info else ["-s"])],
        host=compiler("host", program, "gcc" if host.is_gcc else "clang", host_flags, host_hidden),
        device=compiler("device", launcher.device_program, device.kind, device_flags, device.hidden_flags),
    )
    return env | {
        "CXX": str(launcher.entry("g++" if host.is_gcc else "clang++", "host")),
        "APEX_WHEELS_CC": str(launcher.entry("gcc" if host.is_gcc else "clang", "c")),
        "PYTORCH_NVCC": str(launcher.entry("device", "device")),
    }
