"""The compiler for code that runs on the CPU."""

import re
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.toolchains import pinned


@dataclass(frozen=True)
class HostCompiler:
    program: Path
    description: str
    identity: str  # changes whenever its output may
    pinned_folder: Path | None = None

    @property
    def is_gcc(self) -> bool:
        return "clang" not in self.description

    @property
    def c_compiler(self) -> Path | None:
        """The matching C compiler, such as gcc-13 for g++-13."""
        name = self.program.name.replace("clang++", "clang").replace("g++", "gcc").replace("c++", "cc")
        sibling = self.program.with_name(name)
        return sibling if sibling != self.program and sibling.is_file() else None

    @property
    def objcopy(self) -> str:
        return str(pinned.program(self.pinned_folder, "objcopy")) if self.pinned_folder else "objcopy"

    def platform_tag(self, earned: str) -> str:
        """With the pinned compiler, every wheel gets the same tag, even one that needs only older functions."""
        glibc = re.fullmatch(r"manylinux_2_(\d+)_(\w+)", earned)
        if not (self.pinned_folder and glibc):
            return earned
        return f"manylinux_2_{max(int(glibc[1]), pinned.GLIBC_MINOR)}_{glibc[2]}"

    def flags_for_clang(self, link: str) -> list[str]:
        """What makes a GPU compiler read the pinned headers and not this machine's. `link` leads to their folder."""
        folder = self.pinned_folder
        if not folder:
            return []
        places = {"--sysroot": pinned.sysroot(folder), "--gcc-install-dir": pinned.gcc_folder(folder)}
        return [f"{flag}={link}/{path.relative_to(folder)}" for flag, path in places.items()]

    def link_flags(self, link: str) -> list[str]:
        """These go first, since setuptools adds Python's own folder, which may hold this machine's libc."""
        folder = self.pinned_folder
        if not folder:
            return []
        places = (pinned.gcc_folder(folder), pinned.sysroot(folder) / "usr" / "lib64")
        return [f"-L{link}/{path.relative_to(folder)}" for path in places]
