"""ROCm/apex."""

from collections.abc import Sequence
from pathlib import Path

from apex_wheels.projects.apex import ops
from apex_wheels.projects.apex.installed import InstalledApex
from apex_wheels.projects.apex.runtime import JIT_NEEDS, add_runtime, runtime_files
from apex_wheels.projects.base import Project, UnpackedWheel, WheelContents, WheelOps
from apex_wheels.system.findings import Findings
from apex_wheels.system.interpreters import Interpreter


class Apex(Project):
    is_default = True
    requirements_file = "requirements.txt"
    checks = Path(__file__).with_name("checks")
    build_info_file = ops.INFO_FILE
    jit_needs = JIT_NEEDS
    jit_trial = Path(__file__).with_name("standalone") / "compile_one_op.py"

    def folder_in(self, cell_folder: Path) -> Path:
        return cell_folder

    def qualify(self, text: str) -> str:
        return text

    def installed_in(self, python: Interpreter) -> InstalledApex:
        return InstalledApex(python, self.name)

    def finish_wheel(self, wheel: UnpackedWheel) -> dict[str, str]:
        return add_runtime(wheel)

    def added_code(self) -> dict[str, str]:
        return runtime_files()

    def shipped_sources(self, tree: Path) -> Sequence[str]:
        if not (tree / "op_builder" / "all_ops.py").is_file():
            return ()
        return ("apex/csrc/**/*", "apex/contrib/csrc/**/*", "compatibility/*.py")

    def recognises(self, distribution: str, wheel: WheelContents) -> bool:
        return distribution == self.name or ops.INFO_FILE in wheel.sizes  # a fork may have another name

    def check_ops(self, wheel: WheelContents, declared: WheelOps | None, findings: Findings) -> WheelOps:
        return ops.check_ops(wheel, declared, findings)
