"""The interface that each GPU vendor's module implements."""

import abc
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from apex_wheels.binary.gpu_code import GpuCode
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import Interpreter, Torch


@dataclass(frozen=True)
class DetectedGpu:
    arch: str  # gfx942, sm_90
    forced: bool = False  # an environment variable dictates the architecture, so it is no evidence


@dataclass(frozen=True)
class Sdk:
    """A vendor's compiler, headers and libraries on this machine."""

    home: Path
    version: str
    compiler: Path
    description: str  # of the compiler, in its own words
    recorded: dict[str, str | None]  # the vendor's own keys in a manifest's `versions`
    from_pip: bool = False


@dataclass(frozen=True)
class CompileRequest:
    """One build's needs. `scratch` holds its tree, and a link `sdk` to the SDK."""

    sdk: Sdk
    torch: Torch
    targets: Sequence[str]
    host_compiler: Path
    host_headers: Sequence[str]  # flags that lead a clang to that compiler's headers
    scratch: Path
    debug: bool
    prefix_maps: Sequence[str]  # flags that keep this machine's folders out of the output


@dataclass(frozen=True)
class DeviceCompiler:
    flags: list[str]
    hidden_flags: list[str]  # added behind the compiler cache, which would refuse them or miss because of them
    host_flags: list[str]  # what the host compiler needs for this vendor's headers
    unique_id_flag: str  # takes a number that stands in for the file's absolute path
    refused_by: tuple[str, ...] = ()  # compiler caches that cannot run it


@dataclass(frozen=True)
class CmakeRequest:
    sdk: Path
    targets: Sequence[str]
    host_headers: Sequence[str]  # flags that lead a clang to the host compiler's headers
    through_launcher: Callable[[], Path]  # makes a wrapper of the device compiler, for calls that skip CMake's launcher


@dataclass(frozen=True)
class CmakeSetup:
    variables: dict[str, str]  # of the environment
    settings: dict[str, str]  # of CMake's cache


class Toolchain(abc.ABC):
    name: str  # in records, and in a wheel's version
    title: str
    vendor: str
    target_pattern: re.Pattern[str]
    example: str  # of a target
    compiler_name: str
    compiler_kind: str  # as ccache names compilers
    other_compiler_names: tuple[str, ...] = ()  # an SDK may have one of these in its place
    runtime_header: str
    home_variables: tuple[str, ...]
    standard_home: Path
    torch_attribute: str  # of torch.version; it is None in a torch for other GPUs
    code: GpuCode
    is_default = False  # its families are built without being named, and each of its chips is a family too
    has_own_torch = False  # with branches, pins and indexes; otherwise torch comes from the default index
    needs_hipify = False

    def version_in(self, torch: Torch) -> str | None:
        """The version of this platform that a torch was built with; None if it is for another."""
        version: str | None = getattr(torch, self.torch_attribute, None)
        return version

    @abc.abstractmethod
    def short_version(self, version: Version) -> str:
        """The platform's version as the vendor's own wheels spell it after the `+`."""

    # Compiling.

    def installed_home(self, python: Interpreter, log: Path | None = None) -> Path:
        """Where this machine has the SDK."""
        if named := self.named_home():
            return named
        programs = (shutil.which(name) for name in (self.compiler_name, *self.other_compiler_names))
        compiler = next(filter(None, programs), None)
        if compiler:
            # A wrapper script in /usr/local/bin does not make /usr/local an SDK. A clang lies in lib/llvm/bin.
            for folder in Path(compiler).resolve().parents[1:4]:
                if self.is_sdk(folder):
                    return folder
        return self.standard_home

    def named_home(self) -> Path | None:
        """The SDK that the user's environment variables point to."""
        for variable in self.home_variables:
            if value := os.environ.get(variable, "").strip():
                return Path(value).absolute()
        return None

    def is_sdk(self, home: Path) -> bool:
        return (home / "include" / self.runtime_header).is_file() and (home / "bin" / self.compiler_name).is_file()

    @abc.abstractmethod
    def examine(self, home: Path, python: Interpreter, locked_version: str | None, log: Path | None) -> Sdk:
        """The SDK in `home`. Raises unless it suits the interpreter's torch."""

    def library_dirs(self, torch: Torch | None) -> list[Path]:
        """Where the vendor's libraries may lie outside the SDK."""
        return []

    @abc.abstractmethod
    def sdk_variables(self, home: Path) -> dict[str, str]:
        """What leads torch and CMake to the SDK."""

    @abc.abstractmethod
    def target_variables(self, targets: Sequence[str]) -> dict[str, str]:
        """What makes a build see these targets, and none of this machine's GPUs."""

    def gpu_properties(self, target: str) -> dict[str, object]:
        """What torch.cuda.get_device_properties would tell a build script on such a GPU."""
        return {"name": target, "major": 0, "minor": 0}

    def gpu_programs(self, targets: Sequence[str]) -> dict[str, str]:
        """The programs that list a machine's GPUs, each with what it would print for these."""
        return {}

    @abc.abstractmethod
    def device_compiler(self, request: CompileRequest) -> DeviceCompiler: ...

    def clangd_flags(self, sdk: Sdk, targets: Sequence[str]) -> list[str]:
        """What makes clangd read a file as this vendor's GPU code."""
        return []

    def link_sdk(self, home: Path, link: Path) -> None:
        """Make the SDK appear at `link`, laid out as projects expect it."""
        link.symlink_to(home)

    def explain_failure(self, output: str, sdk: Sdk, torch: Torch | None) -> StageFailed | None:
        """A better message than a failed build's own, where this vendor's projects are known to fail so."""
        return None

    def porting_advice(self, error: str) -> str:
        """What to change in code that was written for another vendor's GPUs, if that is what the error shows."""
        return ""

    def for_cmake(self, request: CmakeRequest) -> CmakeSetup:
        """What leads CMake to this vendor's compiler and to the cell's targets."""
        return CmakeSetup({}, {})

    # Running.

    @abc.abstractmethod
    def detect_gpus(self) -> list[DetectedGpu]: ...

    def working_chips(self) -> list[str]:
        """The chips of this machine that a wheel must have code for."""
        return list(dict.fromkeys(gpu.arch for gpu in self.detect_gpus()))

    def gpu_order_advice(self) -> tuple[str, str] | None:
        """The problem and its remedy, if torch's default GPU is not one of the `working_chips`."""
        return None

    def own_runtime(self, torch: Torch) -> Path | None:
        """The runtime library that came with a torch, if another installation's must not be mixed with it."""
        return None

    def device_extra(self, chip: str) -> str:
        """The extra of torch that brings this chip's kernels, where one torch serves all the vendor's GPUs."""
        return ""

    @abc.abstractmethod
    def driver_version(self) -> str: ...

    def reported_name(self, chip: str) -> str:
        """The architecture that a GPU reports when it can run this chip's code."""
        return chip

    def runs_on(self, target: str, chip: str) -> bool:
        return target.partition(":")[0] == chip

    def overrides(self) -> list[str]:
        """The variables in force that present one chip as another."""
        return []

    def check_access(self) -> None:  # noqa: B027 - most drivers need no permission
        """Raises if this user may not use the GPU."""
