"""NVIDIA's code in a wheel: fat binaries, and the libraries that they need."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from apex_wheels.binary.budget import Budget
from apex_wheels.binary.gpu_code import Bundle, GpuCode, Provider
from apex_wheels.binary.window import Malformed, Window
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed

_MAGIC = 0xBA55ED50
_PREFIXES = {1: "compute", 2: "sm", 8: "lto"}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_COMPRESSED = 0x2000 | 0x8000


class CudaCode(GpuCode):
    section = ".nv_fatbin"
    other_sections = "__nv_relfatbin"
    target_prefixes = tuple(f"{prefix}_" for prefix in _PREFIXES.values())
    providers = (
        Provider("torch", (r"lib(c10|torch)_cuda(_linalg)?\.so", r"libtorch_nvshmem\.so")),
        Provider(
            "runtime",
            (
                r"lib(cuda|cudart|cublas|cublasLt|cudnn\w*|cufft|cufile|cupti|curand|cusolver|cusparse(Lt)?)\.so[.\d]*",
                r"lib(nccl|nvJitLink|nvjpeg|nvrtc|nvshmem_host|nvToolsExt|nvidia-ml)\.so[.\d]*",
            ),
            r"_*(cu|nv|nccl).*",
        ),
    )
    packages = r"(nvidia|cuda|tensorrt)(-.*)?|pycuda|pynvml|.*-(cu|cuda)1\d+x?"
    library_folders = ("lib", "lib64")
    headers = (
        r"(cuda|cub|thrust|cooperative_groups)/.*",
        r"(cuda|cublas|cublasLt|cudnn|cufft|cufile|curand|cusolver\w*|cusparse)(_\w+)?\.h",
        r"(nccl|mma|cooperative_groups|device_launch_parameters|math_constants|vector_types)\.h",
    )
    borrowed_names = ("cuda", "nccl")
    figures_advice = "`cuobjdump --dump-resource-usage LIBRARY` prints their registers."

    def bundles(self, section: Window, budget: Budget) -> Iterator[Bundle]:
        what = "an NVIDIA fat binary"
        offset = section.skip_zeros(0)
        while offset < section.size:
            magic, header_size, size = section.unpack("<I2xHQ", offset, what)
            if magic != _MAGIC or header_size < 16:
                raise Malformed("its GPU section holds something that is no NVIDIA fat binary")
            budget.add_records(1)
            if size:
                yield _read_bundle(section.part(offset + header_size, size, what), budget)
            offset = section.skip_zeros(offset + header_size + size)

    def disassemble(self, library: Path, section: Window, sdk: Path) -> Iterator[tuple[str, str]]:
        missing = [name for name in ("cuobjdump", "nvdisasm") if not (sdk / "bin" / name).is_file()]
        if missing:
            raise StageFailed(f"{sdk / 'bin'} has no {' or '.join(missing)}.", "Install the whole CUDA toolkit.")
        targets = {target for bundle in self.bundles(section, Budget()) for target in bundle.targets}
        env = {**os.environ, "NVDISASM_PATH": str(sdk / "bin")}
        for target in sorted(filter(self.is_native, targets)):
            yield target, process.run([sdk / "bin/cuobjdump", "-sass", "-arch", target, library], env=env).stdout

    def is_native(self, target: str) -> bool:
        return target.startswith("sm_")

    def fall_back(self, target: str) -> str:
        return target.replace("sm_", "compute_")

    def wave_sizes(self, target: str) -> Collection[int]:
        return (32,)


def _read_bundle(entries: Window, budget: Budget) -> Bundle:
    what = "an entry of an NVIDIA fat binary"
    targets, compressed, offset = set(), False, 0
    while offset < entries.size:
        budget.add_records(1)
        kind, header_size, size, architecture, flags = entries.unpack("<H2xIQ12xI8xQ", offset, what)
        if header_size < 48:
            raise Malformed(f"{what} has no header")
        offset += entries.part(offset, header_size + size, what).size
        if size and kind in _PREFIXES:
            suffix = "".join(letter for bit, letter in _SUFFIXES.items() if flags & bit)
            targets.add(f"{_PREFIXES[kind]}_{architecture}{suffix}")
            compressed |= bool(flags & _COMPRESSED)
    return Bundle(frozenset(targets), compressed)
