"""GPU vendors. All that differs between them is in one module each, behind `Toolchain`."""

from pkgutil import resolve_name

from apex_wheels.toolchains.base import DetectedGpu, Sdk, Toolchain

__all__ = [
    "TOOLCHAINS",
    "DetectedGpu",
    "Sdk",
    "Toolchain",
    "detect_gpus",
    "toolchain_named",
    "toolchain_of",
    "working_chips",
]

_VENDORS = ("rocm:Rocm", "cuda:Cuda")  # each is a module and its class
TOOLCHAINS: tuple[Toolchain, ...] = tuple(resolve_name(f"{__name__}.{vendor}")() for vendor in _VENDORS)


def toolchain_named(name: str) -> Toolchain:
    return {toolchain.name: toolchain for toolchain in TOOLCHAINS}[name]


def toolchain_of(target: str) -> Toolchain:
    """The one that compiles for a target, such as gfx942 or sm_90."""
    for toolchain in TOOLCHAINS:
        if toolchain.target_pattern.fullmatch(target):
            return toolchain
    examples = " or ".join(toolchain.example for toolchain in TOOLCHAINS)
    raise ValueError(f"{target!r} is not a GPU target such as {examples}")


def detect_gpus() -> list[DetectedGpu]:
    """This machine's GPUs, found without torch. A machine whose GPUs cannot be named has none."""
    return [gpu for toolchain in TOOLCHAINS for gpu in toolchain.detect_gpus()]


def working_chips() -> list[str]:
    """The chips of this machine that a wheel must have code for."""
    return [chip for toolchain in TOOLCHAINS for chip in toolchain.working_chips()]
