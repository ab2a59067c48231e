"""NVIDIA's GPUs."""

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import Interpreter, Torch
from apex_wheels.system.versions import major_minor
from apex_wheels.toolchains.base import (
    CmakeRequest,
    CmakeSetup,
    CompileRequest,
    DetectedGpu,
    DeviceCompiler,
    Sdk,
    Toolchain,
)
from apex_wheels.toolchains.cuda_code import CudaCode

logger = logging.getLogger(__name__)

_FIRST_NVCC_WITH_SEED = (12, 9)
_QUERY_SECONDS = 20
_TARGET = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)[af]?")
_REFUSES_OTHER_MINOR = "a version of Cuda that does not match"  # from NVIDIA/apex and the many that copied its check


class Cuda(Toolchain):
    name = "cuda"
    title = "CUDA"
    vendor = "NVIDIA"
    target_pattern = re.compile(r"sm_\d+[af]?")
    example = "sm_90"
    compiler_name = compiler_kind = "nvcc"
    runtime_header = "cuda_runtime.h"
    home_variables = ("CUDA_HOME", "CUDA_PATH")
    standard_home = Path("/usr/local/cuda")
    torch_attribute = "cuda"
    code = CudaCode()

    def short_version(self, version: Version) -> str:
        return f"cu{version.major}{version.minor}"

    def examine(self, home: Path, python: Interpreter, locked_version: str | None, log: Path | None) -> Sdk:
        nvcc = home / "bin" / self.compiler_name
        torch = python.torch
        assert torch is not None, "torch is never built from source for NVIDIA's GPUs"
        if not nvcc.is_file():
            raise StageFailed(f"There is no {nvcc}.", "Install the CUDA toolkit, or set CUDA_HOME.")
        output = process.run([nvcc, "--version"], log=log).stdout
        release = re.search(r"release (\d+\.\d+), (\S+)", output)
        if not release or major_minor(release[1])[0] != major_minor(str(torch.cuda))[0]:
            raise StageFailed(
                f"nvcc does not match torch: {nvcc} says CUDA {release[1] if release else 'nothing'}, "
                f"and torch.version.cuda in {torch.folder} is {torch.cuda}.",
                "Set CUDA_HOME to a toolkit of the same major version.",
            )
        return Sdk(home, release[1], nvcc, f"nvcc {release[2]}", {"cuda": release[1]})

    def library_dirs(self, torch: Torch | None) -> list[Path]:
        return sorted(torch.folder.parent.glob("nvidia/*/lib")) if torch else []

    def sdk_variables(self, home: Path) -> dict[str, str]:
        return {"CUDA_HOME": str(home)}

    def target_variables(self, targets: Sequence[str]) -> dict[str, str]:
        return {"TORCH_CUDA_ARCH_LIST": ";".join(map(_capability, targets)), "CUDA_VISIBLE_DEVICES": ""}

    def gpu_properties(self, target: str) -> dict[str, object]:
        major, minor = map(int, _capability(target).split("."))
        return {"name": f"NVIDIA {target}", "major": major, "minor": minor, "warp_size": 32}

    def gpu_programs(self, targets: Sequence[str]) -> dict[str, str]:
        return {"nvidia-smi": "\n".join(map(_capability, targets))}  # as with --query-gpu=compute_cap

    def device_compiler(self, request: CompileRequest) -> DeviceCompiler:
        # Pip's CUDA libraries hold headers, such as cuBLAS's, that a bare toolkit may lack.
        libraries = request.torch.folder.parent / "nvidia"
        (request.scratch / "nvidia").symlink_to(libraries)
        includes = [f"-I../nvidia/{folder.parent.name}/include" for folder in sorted(libraries.glob("*/include"))]
        targets = [f"-gencode=arch=compute_{target.removeprefix('sm_')},code={target}" for target in request.targets]
        debug = ["-g"] if request.debug else []
        return DeviceCompiler(
            flags=[*targets, *debug, *includes],
            hidden_flags=["-ccbin", str(request.host_compiler), "-Xfatbin=-compress-all"],
            host_flags=includes,
            unique_id_flag="--frandom-seed=" if major_minor(request.sdk.version) >= _FIRST_NVCC_WITH_SEED else "",
            refused_by=("sccache",),  # it takes nvcc's steps apart
        )

    def clangd_flags(self, sdk: Sdk, targets: Sequence[str]) -> list[str]:
        return ["-xcuda", f"--cuda-path={sdk.home}", "--cuda-host-only", "-nocudalib", "--no-cuda-version-check"]

    def for_cmake(self, request: CmakeRequest) -> CmakeSetup:
        architectures = [f"{target.removeprefix('sm_')}-real" for target in request.targets]
        return CmakeSetup(variables={"CUDAARCHS": ";".join(architectures)}, settings={})

    def explain_failure(self, output: str, sdk: Sdk, torch: Torch | None) -> StageFailed | None:
        if not (torch and _REFUSES_OTHER_MINOR in output):
            return None
        return StageFailed(
            f"The project's setup.py insists on exactly torch's CUDA version, so nothing was compiled: torch was built "
            f"with CUDA {torch.cuda}, and {sdk.compiler} is of CUDA {sdk.version}.",
            f"Set CUDA_HOME to a CUDA {torch.cuda} toolkit. torch itself needs only the first number to agree, so you "
            "can also remove the call of check_cuda_torch_binary_vs_bare_metal with a patch.",
        )

    def detect_gpus(self) -> list[DetectedGpu]:
        capabilities = [line for line in _ask_nvidia_smi("compute_cap") if re.fullmatch(r"\d+\.\d", line)]
        return [DetectedGpu(f"sm_{capability.replace('.', '')}") for capability in capabilities]

    def driver_version(self) -> str:
        return next(iter(_ask_nvidia_smi("driver_version")), "unknown")

    def reported_name(self, chip: str) -> str:
        """A GPU that runs sm_90a or sm_100f code says sm_90 or sm_100."""
        return chip.rstrip("af")

    def runs_on(self, target: str, chip: str) -> bool:
        built, present = _TARGET.fullmatch(target), _TARGET.fullmatch(chip)
        if not built or not present:
            return False
        if (int(built["major"]), int(built["minor"])) > (int(present["major"]), int(present["minor"])):
            return False
        return built["kind"] == "compute" or built["major"] == present["major"]  # PTX runs on any later card


def _capability(target: str) -> str:
    """9.0 for sm_90 or sm_90a."""
    digits = target.removeprefix("sm_").rstrip("af")
    return f"{digits[:-1]}.{digits[-1]}"


def _ask_nvidia_smi(field: str) -> list[str]:
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    try:
        command = [program, f"--query-gpu={field}", "--format=csv,noheader"]
        return [line.strip() for line in process.run(command, timeout=_QUERY_SECONDS).stdout.splitlines()]
    except StageFailed as error:  # the tool without a GPU or a driver, as in many containers
        logger.debug("%s", error)
        return []
