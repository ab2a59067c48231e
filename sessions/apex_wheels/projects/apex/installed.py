"""What is special about an installed apex, whoever built it."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from apex_wheels.projects.apex.ops import INFO_FILE
from apex_wheels.projects.apex.runtime import JIT_NEEDS, RUNTIME
from apex_wheels.projects.apex.standalone.runtime import sdk
from apex_wheels.projects.installed import InstalledProject
from apex_wheels.system.errors import StageFailed
from apex_wheels.toolchains.rocm import Rocm

_JIT_FILES = (INFO_FILE, "apex/op_builder/")
_OWN_FILES = (*_JIT_FILES, "apex/optimizers/", "apex/normalization/", "amp_C.")


class InstalledApex(InstalledProject):
    def check_identity(self) -> str:
        version = self.distribution.version
        if not self.torch_requirement and not any(name.startswith(_OWN_FILES) for name in self.files):
            raise StageFailed(
                f"apex {version} is not the PyTorch extension: PyPI's package of that name is a web toolkit.",
                f"Remove it with `{self.python.executable} -m pip uninstall apex`, then use the line below.",
            )
        return version

    def torch_release(self) -> str | None:
        """Others' wheels require no torch. They name it in a file, or through their own version."""
        info = self.files[INFO_FILE].read_text(encoding="utf-8") if INFO_FILE in self.files else ""
        if recorded := re.search(r"torch_info\b.*['\"]version['\"]: ['\"](\d+\.\d+)", info):
            return recorded[1]
        paired = re.match(r"1\.(\d+)\.", self.distribution.version)
        return f"2.{paired[1]}" if paired else None

    def check_ops(self, needed: Sequence[str]) -> str:
        jit_style = any(name.startswith(_JIT_FILES) for name in self.files)
        absent = ", ".join(self.absent_ops(needed))
        if jit_style and absent:
            lacking = ", ".join(self._missing_build_tools())
            if lacking:
                raise StageFailed(
                    f"{absent} would compile on first use, and this machine lacks {lacking}.",
                    f"Install a prebuilt wheel, or else {JIT_NEEDS}.",
                )
            return f"{absent} will compile on first use"
        on_rocm = self.python.torch and self.python.torch.hip
        if jit_style and on_rocm and RUNTIME not in self.modules and not self._rocm_homes():
            raise StageFailed(
                "torch will find no ROCM_HOME, and this apex then crashes on loading an op, even a prebuilt one.",
                "Set ROCM_HOME; for prebuilt ops, any folder will do. Wheels that apex-wheels builds now need none.",
            )
        return super().check_ops(needed)

    def _program(self, name: str) -> str | None:
        return shutil.which(name, path=os.pathsep.join([str(self.python.scripts), *os.get_exec_path()]))

    def _rocm_homes(self) -> list[Path]:
        """Where torch looks, in its order. It takes the first, whatever that holds."""
        homes = []
        if named := Rocm().named_home():
            homes.append(named)
        if hipcc := self._program("hipcc"):
            homes.append(Path(hipcc).resolve().parents[1])
        if Rocm.standard_home.exists():
            homes.append(Rocm.standard_home)
        return homes

    def _missing_build_tools(self) -> Iterator[str]:
        homes = self._rocm_homes() or [Rocm.standard_home]
        hip = (self.python.torch and self.python.torch.hip) or ""
        if RUNTIME in self.modules:  # it searches further than torch does
            has_sdk = self.python.installed("rocm-sdk-devel") or any(sdk.suits(home, hip) for home in homes)
        else:
            has_sdk = sdk.suits(homes[0], hip)
        if not has_sdk:
            yield f"hipcc and the headers of torch's HIP and hipBLAS in {homes[0]}"
        if not self._program("ninja"):
            yield "ninja"
        compiler_command = os.environ.get("CXX", "").split() or ["c++"]
        if not self._program(compiler_command[0]):
            yield "g++"
        if not self.python.has_headers:
            yield "Python's headers"
