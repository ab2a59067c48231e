"""Builders with the habits of ROCm/apex's, the harmful ones on purpose."""

import distutils.ccompiler  # noqa: F401 - from Python 3.12 on, only setuptools has it
import importlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

ROOT = Path(__file__).absolute().parents[1]


def extensions():
    """Imported late, and with it setuptools."""
    return importlib.import_module("torch.utils.cpp_extension")


def from_rocminfo(pattern, default):
    program = shutil.which("/opt/rocm/bin/rocminfo") or shutil.which("rocminfo")
    report = subprocess.run([program], capture_output=True, text=True).stdout if program else ""
    found = re.search(pattern, report)
    return found[1] if found else default


def require_same(what, built, running):
    if running.split(".")[:2] != built.split("."):
        raise RuntimeError(f"apex was built with {what} {built}, and this is {running}")


class OpBuilder:
    _is_rocm_pytorch = None

    def __init__(self):
        self.name = self.NAME

    @staticmethod
    def is_rocm_pytorch():
        """False for a ROCm torch too, where no SDK is found. The first answer is kept."""
        if OpBuilder._is_rocm_pytorch is None:
            OpBuilder._is_rocm_pytorch = bool(torch.version.hip and extensions().ROCM_HOME)
        return OpBuilder._is_rocm_pytorch

    @staticmethod
    def get_rocm_gpu_arch():
        return from_rocminfo(r"(gfx\S*)", "")

    @staticmethod
    def get_rocm_wavefront_size():
        return from_rocminfo(r"Wavefront Size:\s+(\d+)", "32")

    def absolute_name(self):
        return f"apex.{self.NAME}"

    def include_paths(self):
        return ["csrc"]

    def cxx_args(self):
        return ["-O3", "-std=c++17", "-g"]

    def rocm_args(self):
        return ["-D__HIP_PLATFORM_AMD__=1", f"-DROCM_WAVEFRONT_SIZE={self.get_rocm_wavefront_size()}"]

    def nvcc_args(self):
        return ["-O3", "-std=c++17"]

    def is_compatible(self, verbose=False):
        return True

    def warning(self, message):
        print(f"[WARNING] {message}")

    def hipify_extension(self):
        """Host code has nothing to convert."""

    def builder(self):
        return extensions().CppExtension(
            self.absolute_name(),
            self.sources(),
            include_dirs=[str(ROOT / path) for path in self.include_paths()],
            extra_compile_args={"cxx": self.cxx_args()},
        )

    def load(self, verbose=True):
        info = importlib.import_module("apex.git_version_info")
        if not info.installed_ops.get(self.name):
            return self.jit_load(verbose)
        require_same("torch", info.torch_info["version"], torch.__version__)
        if torch.cuda.is_available():
            kind = "hip" if self.is_rocm_pytorch() else "cuda"
            require_same(kind, info.torch_info[f"{kind}_version"], getattr(torch.version, kind))
        return importlib.import_module(self.absolute_name())

    def jit_load(self, verbose=True):
        importlib.import_module("ninja")
        if self.is_rocm_pytorch():
            os.environ["PYTORCH_ROCM_ARCH"] = self.get_rocm_gpu_arch()
        return extensions().load(
            name=self.name,
            sources=[str(ROOT / path) for path in self.sources()],
            extra_include_paths=[str(ROOT / path) for path in self.include_paths()],
            extra_cflags=self.cxx_args() + (self.rocm_args() if self.is_rocm_pytorch() else []),
            extra_cuda_cflags=self.nvcc_args(),
            verbose=verbose,
        )


class CPUOpBuilder(OpBuilder):
    def cxx_args(self):
        flags = Path("/proc/cpuinfo").read_text()
        simd = "-D__AVX512__" if "avx512" in flags else "-D__AVX256__" if "avx2" in flags else "-D__SCALAR__"
        return [*super().cxx_args(), "-march=native", simd]


class CUDAOpBuilder(OpBuilder):
    def hipify_extension(self):
        importlib.import_module("torch.utils.hipify.hipify_python").hipify(
            str(ROOT),
            output_directory=str(ROOT),
            includes=[str(ROOT / "*")],
            header_include_dirs=self.include_paths(),
            extra_files=[str(ROOT / path) for path in self.sources()],
            hipify_extra_files_only=True,
            is_pytorch_extension=True,
        )

    def builder(self):
        if host_gpu := self.get_rocm_gpu_arch():
            os.environ["PYTORCH_ROCM_ARCH"] = host_gpu
        rocm = self.rocm_args() if self.is_rocm_pytorch() else []
        return extensions().CUDAExtension(
            self.absolute_name(),
            self.sources(),
            include_dirs=[str(ROOT / path) for path in self.include_paths()],
            extra_compile_args={"cxx": self.cxx_args() + rocm, "nvcc": self.nvcc_args() + rocm},
        )
