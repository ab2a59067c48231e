"""All that builds a cell: its Python, its SDK and the host compiler. The environment stage provides them."""

import os
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.records.manifest import Versions
from apex_wheels.system.interpreters import Interpreter, Torch
from apex_wheels.system.versions import major_minor
from apex_wheels.toolchains import Sdk, Toolchain
from apex_wheels.toolchains.host import HostCompiler

_FIRST_TORCH_WITH_CXX20 = (2, 12)


@dataclass(frozen=True)
class Tools:
    toolchain: Toolchain
    python: Interpreter
    sdk: Sdk
    host: HostCompiler
    versions: Versions
    torch_headers: str  # their digest

    @property
    def torch(self) -> Torch:
        assert self.python.torch is not None, "torch's own build has none"
        return self.python.torch

    @property
    def cxx_standard(self) -> int:
        return 20 if major_minor(self.torch.version) >= _FIRST_TORCH_WITH_CXX20 else 17

    @property
    def library_dirs(self) -> tuple[Path, ...]:
        torch = self.python.torch
        in_sdk = (self.sdk.home / folder for folder in self.toolchain.code.library_folders)
        folders = [*([torch.folder / "lib"] if torch else []), *in_sdk]
        return tuple(filter(Path.is_dir, [*folders, *self.toolchain.library_dirs(torch)]))

    def variables(self, home: Path | None = None) -> dict[str, str]:
        """What torch and the compilers need to find each other. `home` may be a link to the real one."""
        home = home or self.sdk.home
        path = os.pathsep.join([str(self.python.scripts), str(home / "bin"), *os.get_exec_path()])
        # The pinned compiler needs the launcher's flags, so elsewhere torch takes the machine's, as it does for a user.
        compiler = {} if self.host.pinned_folder else {"CXX": str(self.host.program)}
        return {"PATH": path, **compiler, **self.toolchain.sdk_variables(home)}
