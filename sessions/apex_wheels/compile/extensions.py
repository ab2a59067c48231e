"""The environment of a build that setuptools and torch.utils.cpp_extension drive.

Commands reach torch, Python, the SDK and the host compiler through links beside the tree, such as ../torch. So a
command is the same in every cell and on every machine, and so is the object that it makes.
"""

from pathlib import Path

from apex_wheels.compile.kept_headers import link_torch
from apex_wheels.compile.launching import PYTHON_CONFIG, Launcher
from apex_wheels.compile.standalone import flags, passes
from apex_wheels.compile.standalone.formats import CompilerPlan, ExtensionsPlan
from apex_wheels.plan.tools import Tools
from apex_wheels.system.workspace import fingerprint
from apex_wheels.toolchains.base import CompileRequest, DeviceCompiler
from apex_wheels.toolchains.host import HostCompiler

_WAVEFRONT_HEADER = "wavefront.h"


def extensions_environment(launcher: Launcher, tree: Path) -> dict[str, str]:
    job, tools, scratch = launcher.job, launcher.tools, launcher.scratch
    replicas = link_torch(tools, scratch, job.workspace.cache, job.config.cache.keep_days)
    (scratch / "python").symlink_to(tools.python.include)
    (scratch / passes.PLACEHOLDER).write_bytes(passes.PLACEHOLDER_TEXT)
    (scratch / _WAVEFRONT_HEADER).write_text(flags.WAVEFRONT_HEADER, encoding="utf-8")
    env = launcher.install(_plan(launcher, tree, replicas))
    cxx, cc = ("g++", "gcc") if tools.host.is_gcc else ("clang++", "clang")
    return env | {
        "CXX": str(launcher.entry(cxx, "launcher", "host")),
        "APEX_WHEELS_CC": str(launcher.entry(cc, "launcher", "c")),
        "PYTORCH_NVCC": str(launcher.entry("device", "launcher", "device")),
    }


def _plan(launcher: Launcher, tree: Path, replicas: Path) -> ExtensionsPlan:
    job, tools, scratch = launcher.job, launcher.tools, launcher.scratch
    debug = job.lock.build.debug_info
    places = _places(tools, tree, scratch)
    # Of two maps that fit a path, the compilers take the later one.
    prefix_maps = [f"-ffile-prefix-map={real}={relative}" for real, relative in reversed(places) if " " not in real]
    host_program = _host_program(tools.host, scratch)
    request = CompileRequest(
        sdk=tools.sdk,
        torch=tools.torch,
        targets=job.family.targets,
        host_compiler=host_program,
        host_headers=tools.host.flags_for_clang("../host"),
        scratch=scratch,
        debug=debug,
        prefix_maps=prefix_maps,
    )
    device = job.toolchain.device_compiler(request)
    host_plan = _host_plan(launcher, host_program, device.host_flags, prefix_maps)
    # A project's flags may name these folders too, but no compiler gets to read them.
    aliases = [
        (str(tools.python.executable.parents[1] / "include"), "../python"),
        (str(job.toolchain.standard_home), "../sdk"),
    ]
    header_inputs = (tools.sdk.home, tools.host.program)
    return {
        **launcher.plan(host_plan, _device_plan(launcher, device)),
        "tree": str(tree),
        "places": [*places, *aliases],
        "standard": tools.cxx_standard,
        "wavefront": flags.wavefront_flags(list(job.family.targets), f"../{_WAVEFRONT_HEADER}"),
        "unique_id_flag": device.unique_id_flag,
        "link_flags": [*tools.host.link_flags(str(scratch / "host")), *([] if debug else ["-s"])],
        "replicas": str(replicas),
        "links": ["torch", "python", "sdk", "host", PYTHON_CONFIG, _WAVEFRONT_HEADER],
        "header_inputs": {
            "host": fingerprint(launcher.identities["host"], *header_inputs, tools.python.include),
            "device": fingerprint(launcher.identities["device"], *header_inputs),  # it serves every Python
        },
    }


def _places(tools: Tools, tree: Path, scratch: Path) -> list[tuple[str, str]]:
    """Each folder that a compiler reads, with its path from the tree. The first that fits a path counts."""
    places = [
        (tree, "."),
        (scratch, ".."),
        (tools.torch.folder, "../torch"),
        (tools.python.include, "../python"),
        (tools.sdk.home, "../sdk"),
    ]
    if tools.host.pinned_folder:
        places.append((tools.host.pinned_folder, "../host"))
    return [(str(real), relative) for real, relative in places]


def _host_program(host: HostCompiler, scratch: Path) -> Path:
    """The pinned compiler is started through its link, so that it finds its own headers there too."""
    if host.pinned_folder:
        return scratch / "host" / host.program.relative_to(host.pinned_folder)
    return host.program


def _host_plan(launcher: Launcher, program: Path, vendor_flags: list[str], prefix_maps: list[str]) -> CompilerPlan:
    host = launcher.tools.host
    hidden = list(prefix_maps)
    if host.is_gcc:
        # gcc spends a sixth of its time collecting garbage that fits the memory budget anyway. The output is the same.
        # -fno-devirtualize would save another fifth, but it changes the code.
        hidden.append("--param=ggc-min-heapsize=1048576")
    if host.pinned_folder and not launcher.job.cpu_flags:
        hidden.append("-mneeded")  # notes the CPU that the code needs, for the audit to read
    return {
        "program": str(program),
        "kind": "gcc" if host.is_gcc else "clang",
        "cache": launcher.cache.command,
        "stand_in": launcher.stand_in(program.name),
        "identity": _identity(launcher.identities["host"], hidden),
        "flags": [*launcher.configured_flags("host"), *vendor_flags, *launcher.python_config_flags("..")],
        "hidden_flags": hidden,
        "lists_headers": launcher.cache.takes_header_lists,
    }


def _device_plan(launcher: Launcher, device: DeviceCompiler) -> CompilerPlan:
    cache, program, kind = launcher.cache, launcher.device_program, launcher.job.toolchain.compiler_kind
    return {
        "program": str(program),
        "kind": kind,
        "cache": [] if cache.name in device.refused_by else cache.command,
        "stand_in": launcher.stand_in(program.name),
        "identity": _identity(launcher.identities["device"], device.hidden_flags),
        "flags": [*device.flags, *launcher.configured_flags("device"), *launcher.python_config_flags("..")],
        "hidden_flags": device.hidden_flags,
        "lists_headers": cache.takes_header_lists and kind != "nvcc",
    }


def _identity(compiler: str, hidden_flags: list[str]) -> str:
    """It covers the flags that the cache does not see, but for those with a path, which differ in each build."""
    return fingerprint(compiler, [flag for flag in hidden_flags if "/" not in flag])
