"""AMD's GPUs."""

import logging
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import Interpreter, Torch
from apex_wheels.system.scripts import write_script
from apex_wheels.system.versions import major_minor, parse_version, rocm_of
from apex_wheels.toolchains.base import (
    CmakeRequest,
    CmakeSetup,
    CompileRequest,
    DetectedGpu,
    DeviceCompiler,
    Sdk,
    Toolchain,
)
from apex_wheels.toolchains.rocm_code import RocmCode, llvm_program
from apex_wheels.toolchains.rocm_porting import porting_advice

logger = logging.getLogger(__name__)

_FIRST_HIP_WITH_COMPRESSION = (6, 2)
# clang 18 began to name templates unlike GCC, which compiled torch. torch gives its own HIP files this flag too.
_GCC_NAMES = "-fclang-abi-compat=17"
_CLANG_PATHS = ("bin/amdclang++", "lib/llvm/bin/amdclang++")
# For an SDK without hipcc, which torch and setup.py files still call. It adds what hipcc adds for compiling a file.
_HIPCC = """\
#!/bin/sh
sdk=${{0%/*}}/..
case " $* " in
  *" --version "*) echo "HIP version: {version}"; exec "$sdk/{clang}" --version ;;
  *" -c "* | *" -E "* | *" -S "*) set -- -O3 -x hip $HIPCC_COMPILE_FLAGS_APPEND "$@" ;;
  *) set -- --hip-link "$@" ;;
esac
exec "$sdk/{clang}" --rocm-path="$sdk" --hip-path="$sdk" "$@"
"""
_FORCE_DETECTION = "ROCM_BOOTSTRAP_FORCE_GFX_ARCH"
_OVERRIDE_RUNTIME = "HSA_OVERRIDE_GFX_VERSION"  # also comes per device, as HSA_OVERRIDE_GFX_VERSION_1
_INTEGRATED = re.compile(r"gfx(902|909|90c|1033|1035|1036|1103|115\d)")
_SELECTING_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_DRIVER_VERSION = Path("/sys/module/amdgpu/version")
_DEVICE = Path("/dev/kfd")


class Rocm(Toolchain):
    name = "rocm"
    title = "ROCm"
    vendor = "AMD"
    target_pattern = re.compile(r"gfx[0-9a-f]{3,4}(:(sramecc|xnack)[+-])*")
    example = "gfx942"
    compiler_name = "hipcc"
    compiler_kind = "clang"
    other_compiler_names = ("amdclang++",)
    runtime_header = "hip/hip_runtime.h"
    home_variables = ("ROCM_HOME", "ROCM_PATH")
    standard_home = Path("/opt/rocm")
    torch_attribute = "hip"
    code = RocmCode()
    is_default = True
    has_own_torch = True
    needs_hipify = True

    def short_version(self, version: Version) -> str:
        return ("devrocm" if version.is_devrelease else "rocm") + str(version).replace("+", ".")

    def installed_home(self, python: Interpreter, log: Path | None = None) -> Path:
        if python.installed("rocm-sdk-devel") and not self.named_home():
            return pip_sdk_root(python.executable, log)
        return super().installed_home(python, log)

    def is_sdk(self, home: Path) -> bool:
        return (home / "include" / self.runtime_header).is_file() and _compiler_in(home).is_file()

    def link_sdk(self, home: Path, link: Path) -> None:
        compiler = _compiler_in(home)
        if compiler.name == self.compiler_name:
            link.symlink_to(home)
            return
        (link / "bin").mkdir(parents=True)
        for entry in (*home.iterdir(), *home.glob("bin/*")):
            if entry != home / "bin":
                (link / entry.relative_to(home)).symlink_to(entry)
        hipcc = link / "bin" / self.compiler_name
        write_script(hipcc, _HIPCC.format(version=_hip_version(home), clang=compiler.relative_to(home)))

    def examine(self, home: Path, python: Interpreter, locked_version: str | None, log: Path | None) -> Sdk:
        hipcc = _compiler_in(home)
        torch = python.torch
        if not self.is_sdk(home):
            raise StageFailed(
                f"{home} lacks bin/hipcc or the HIP headers.",
                "Install `rocm[devel]` or ROCm's development packages, or set ROCM_HOME. amdclang++ can replace hipcc.",
            )
        output = self._ask_version(home, log)
        hip = re.search(r"HIP version: *(\S+)", output)
        if not hip:
            raise StageFailed(f"{hipcc} names no HIP version: {output[:200]}", "Set ROCM_HOME to a working ROCm.")
        if torch and major_minor(hip[1]) != major_minor(str(torch.hip)):
            raise StageFailed(
                f"hipcc does not match torch: {hipcc} says HIP {hip[1]}, "
                f"and torch.version.hip in {torch.folder} is {torch.hip}.",
                "Their first two numbers must agree. Set ROCM_HOME to the ROCm that this torch was built with.",
            )
        # HIP and ROCm count differently: ROCm 10.1 has HIP 7.16.
        rocm = locked_version or python.installed("rocm") or _release_in_sdk(home) or _release_of_torch(torch)
        rocm = rocm or "{}.{}".format(*major_minor(hip[1]))
        if torch and torch.rocm and major_minor(torch.rocm) != major_minor(rocm):
            raise StageFailed(f"{home} is ROCm {rocm}, but torch.version.rocm in {torch.folder} is {torch.rocm}.")
        clang = re.search(r".*clang version.*", output)
        description = f"HIP {hip[1]}" + (f", {clang[0].strip()}" if clang else "")
        recorded = {"rocm": rocm, "hip": torch.hip if torch else hip[1]}
        from_pip = bool(locked_version) or "_rocm_sdk_devel" in home.parts
        return Sdk(home, rocm, hipcc, description, recorded, from_pip)

    def _ask_version(self, home: Path, log: Path | None) -> str:
        with tempfile.TemporaryDirectory() as scratch:  # hipcc cannot run from a path with a space
            link = Path(scratch, "sdk")
            self.link_sdk(home, link)
            env = {**os.environ, **self.sdk_variables(link), "HIP_PLATFORM": "amd", "HIPCC_COMPILE_FLAGS_APPEND": ""}
            return process.run([link / "bin" / "hipcc", "--version"], env=env, log=log).stdout

    def sdk_variables(self, home: Path) -> dict[str, str]:
        variables = {"ROCM_HOME": str(home), "ROCM_PATH": str(home), "CMAKE_PREFIX_PATH": str(home / "lib" / "cmake")}
        bitcode = home / "lib" / "llvm" / "amdgcn" / "bitcode"
        if bitcode.is_dir():
            variables["HIP_DEVICE_LIB_PATH"] = str(bitcode)
        return variables

    def target_variables(self, targets: Sequence[str]) -> dict[str, str]:
        hidden = dict.fromkeys(("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "-1")
        return {"PYTORCH_ROCM_ARCH": ";".join(targets), "HIP_PLATFORM": "amd", **hidden}

    def gpu_properties(self, target: str) -> dict[str, object]:
        chip = target.partition(":")[0]
        numbers = {"major": int(chip[3:-2]), "minor": int(chip[-2], 16), "warp_size": _wavefront_size(chip)}
        return {"name": f"AMD {chip}", "gcnArchName": target, **numbers}

    def gpu_programs(self, targets: Sequence[str]) -> dict[str, str]:
        chips = [target.partition(":")[0] for target in targets]
        agents = [f"  Name: {chip}\n  Device Type: GPU\n  Wavefront Size: {_wavefront_size(chip)}" for chip in chips]
        listers = ("rocm_agent_enumerator", "amdgpu-arch", "offload-arch")
        return {"rocminfo": "\n".join(agents), **dict.fromkeys(listers, "\n".join(chips))}

    def device_compiler(self, request: CompileRequest) -> DeviceCompiler:
        can_compress = major_minor(str(request.torch.hip)) >= _FIRST_HIP_WITH_COMPRESSION
        compress = ["--offload-compress"] if can_compress else []
        debug = ["-Xarch_host", "-g"] if request.debug else []
        targets = [f"--offload-arch={target}" for target in request.targets]
        return DeviceCompiler(
            flags=[*targets, _GCC_NAMES, *request.host_headers, *debug],
            hidden_flags=[*compress, *request.prefix_maps],
            host_flags=[],
            unique_id_flag="-cuid=",
        )

    def clangd_flags(self, sdk: Sdk, targets: Sequence[str]) -> list[str]:
        return ["-xhip", f"--rocm-path={sdk.home}", f"--offload-arch={targets[0]}", "--cuda-host-only", "-nogpulib"]

    def porting_advice(self, error: str) -> str:
        return porting_advice(error)

    def for_cmake(self, request: CmakeRequest) -> CmakeSetup:
        hipcc = str(request.through_launcher())  # ROCm's FindHIP calls it from commands that no launcher reaches
        flags = " ".join([_GCC_NAMES, *request.host_headers])
        variables = {
            "PYTORCH_NVCC": hipcc,
            "HIPCC_COMPILE_FLAGS_APPEND": flags,
            "HIPFLAGS": f"--rocm-path={request.sdk} {flags}",
        }
        if clang := llvm_program(request.sdk, "clang++"):  # CMake's HIP language refuses hipcc
            variables["HIPCXX"] = str(clang)
        settings = {"HIP_HIPCC_EXECUTABLE": hipcc, "CMAKE_HIP_COMPILER_ROCM_ROOT": str(request.sdk)}
        settings |= dict.fromkeys(("CMAKE_HIP_ARCHITECTURES", "GPU_TARGETS"), ";".join(request.targets))
        return CmakeSetup(variables, settings)

    def detect_gpus(self) -> list[DetectedGpu]:
        from rocm_bootstrap import detect

        try:
            found = detect.detect_gpus()
        except (ValueError, OSError) as error:
            logger.warning("Cannot identify this machine's AMD GPU: %s", str(error)[:200])
            return []
        forced = bool(os.environ.get(_FORCE_DETECTION) or self.overrides())
        return [DetectedGpu(gpu.target.name, forced) for gpu in found]

    def working_chips(self) -> list[str]:
        """Many processors have a small GPU built in. It counts only where there is no other."""
        chips = super().working_chips()
        override = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get(_OVERRIDE_RUNTIME, "").strip())
        if chips and override:
            major, minor, stepping = map(int, override.groups())
            return [f"gfx{major}{minor:x}{stepping:x}"]
        return [chip for chip in chips if not _INTEGRATED.fullmatch(chip)] or chips

    def gpu_order_advice(self) -> tuple[str, str] | None:
        chips = [gpu.arch for gpu in self.detect_gpus()]
        discrete = [number for number, chip in enumerate(chips) if not _INTEGRATED.fullmatch(chip)]
        if not discrete or discrete[0] == 0 or any(map(os.environ.get, _SELECTING_VARIABLES)):
            return None
        return (
            f"GPU 0, which torch uses unless told otherwise, is the integrated {chips[0]}; "
            f"the real one is GPU {discrete[0]}, {chips[discrete[0]]}",
            f"Set HIP_VISIBLE_DEVICES={','.join(map(str, discrete))}.",
        )

    def own_runtime(self, torch: Torch) -> Path | None:
        folders = (torch.folder / "lib", torch.folder.with_name("_rocm_sdk_core") / "lib")
        for folder in folders:
            if found := sorted(folder.glob("libamdhip64.so*")):
                return found[0]
        return None

    def device_extra(self, chip: str) -> str:
        return f"device-{chip}"

    def driver_version(self) -> str:
        try:
            return f"amdgpu {_DRIVER_VERSION.read_text().strip()}"
        except OSError:  # only AMD's out-of-tree module has a version of its own
            return f"amdgpu of Linux {os.uname().release}"

    def overrides(self) -> list[str]:
        return sorted(name for name, text in os.environ.items() if name.startswith(_OVERRIDE_RUNTIME) and text.strip())

    def check_access(self) -> None:
        if not os.access(_DEVICE, os.R_OK | os.W_OK):
            raise StageFailed(
                f"Cannot open {_DEVICE}.",
                "Join the `render` group; give a container --device /dev/kfd --device /dev/dri.",
            )


def pip_sdk_root(python: Path, log: Path | None = None) -> Path:
    """Where `rocm[devel]` lies in an environment."""
    result = process.run([python, "-I", "-m", "rocm_sdk", "path", "--root"], log=log)
    return Path(result.stdout.splitlines()[-1])


def _wavefront_size(chip: str) -> int:
    return 64 if chip.startswith("gfx9") else 32


def _compiler_in(home: Path) -> Path:
    """hipcc, or else the clang that is replacing it."""
    paths = [home / path for path in ("bin/hipcc", *_CLANG_PATHS)]
    return next(filter(Path.is_file, paths), paths[0])


def _hip_version(home: Path) -> str:
    header = home / "include" / "hip" / "hip_version.h"
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    return ".".join(re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR|PATCH) +(\d+)", text))


def _release_in_sdk(home: Path) -> str | None:
    path = home / ".info" / "version"
    match = re.match(r"\d+(\.\d+)+", path.read_text(encoding="utf-8").strip()) if path.is_file() else None
    return match[0] if match else None


def _release_of_torch(torch: Torch | None) -> str | None:
    if torch is None:
        return None
    return torch.rocm or str(rocm_of(parse_version(torch.version, "torch's version")) or "")
