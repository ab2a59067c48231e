"""PyTorch, built from source."""

import os
from collections.abc import Sequence
from pathlib import Path

from apex_wheels.binary.libraries import host_libraries, patchelf_program
from apex_wheels.projects.base import CmakeBuild, Project, UnpackedWheel, WheelContents
from apex_wheels.projects.pytorch.standalone import rocm_init
from apex_wheels.system import process

_AOTRITON_CHIPS = ("gfx90a", "gfx942", "gfx950", "gfx11", "gfx12")  # its configuration fails with none of these
_GCC_12_FALSE_ALARMS = ("maybe-uninitialized", "uninitialized", "restrict")
_SDK_LOADER = Path(__file__).with_name("standalone") / "rocm_init.py"


class PyTorch(Project):
    provides_torch = True
    chooses_code_by_cpu = True

    def cmake_variables(self, build: CmakeBuild) -> dict[str, str]:
        """The part that depends on the targets and on the SDK's layout. The rest is in the recipe."""
        attention = "ON" if any(chip.startswith(_AOTRITON_CHIPS) for chip in build.chips) else "OFF"
        variables = {"USE_FLASH_ATTENTION": attention, "USE_MEM_EFF_ATTENTION": attention}
        flags = [f"-Wno-error={warning}" for warning in _GCC_12_FALSE_ALARMS if build.uses_gcc]
        system = build.sdk / "lib" / "rocm_sysdeps"  # the pip SDK's own libdrm, liblzma and others
        if system.is_dir():
            flags += [f"-I{system / 'include'}", f"-I{build.sdk / 'include' / 'roctracer'}"]
            libraries = filter(None, (str(system / "lib"), build.env.get("LD_LIBRARY_PATH")))
            variables |= {
                "LDFLAGS": f"-L{system / 'lib'}",
                "PKG_CONFIG_PATH": str(system / "lib" / "pkgconfig"),
                "LD_LIBRARY_PATH": os.pathsep.join(libraries),
            }
        math = build.sdk / "lib" / "host-math"
        if math.is_dir():
            variables |= {"BLAS": "OpenBLAS", "OpenBLAS_HOME": str(math), "OpenBLAS_LIB_NAME": "rocm-openblas"}
        return variables | {"CXXFLAGS": " ".join(flags)}

    def preloaded_libraries(self, wheel: WheelContents) -> Sequence[str]:
        return [f"lib{name}.so*" for name in rocm_init.LIBRARIES] if "torch/_rocm_init.py" in wheel.sizes else []

    def finish_wheel(self, wheel: UnpackedWheel) -> None:
        if wheel.sdk_from_pip:
            add_sdk_loader(wheel.folder)


def add_sdk_loader(folder: Path) -> None:
    """Let an unpacked torch find the pip SDK's libraries, unless it has a loader of its own."""
    loader = folder / "torch" / "_rocm_init.py"
    if not loader.parent.is_dir() or loader.exists():
        return
    linked = set()
    for library in host_libraries(folder):
        linked.update(process.run([patchelf_program(), "--print-needed", library], check=False).stdout.split())
    template = _SDK_LOADER.read_text(encoding="utf-8")
    loader.write_text(template.replace("LINKED: list[str] = []", f"LINKED = {sorted(linked)}"), encoding="utf-8")
    loader.chmod(0o644)
