"""How any project is treated. A subclass says where its own differs."""

import ast
import io
import tokenize
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from apex_wheels.binary.budget import Budget
from apex_wheels.projects.installed import InstalledProject
from apex_wheels.system.errors import Refused
from apex_wheels.system.findings import Findings
from apex_wheels.system.interpreters import Interpreter, Torch
from apex_wheels.system.model import read_toml
from apex_wheels.toolchains import Toolchain


@dataclass(frozen=True)
class CmakeBuild:
    chips: Sequence[str]
    sdk: Path
    uses_gcc: bool
    host_launcher: Path  # runs the host compiler through the compiler cache
    env: Mapping[str, str]


@dataclass(frozen=True)
class UnpackedWheel:
    folder: Path
    sdk_from_pip: bool  # the user will get the vendor's libraries as Python packages
    toolchain: Toolchain
    targets: Sequence[str]
    torch: Torch | None  # what it was built against; None for torch itself
    cxx_standard: int | None  # of that torch's headers
    prebuilt: Sequence[str]  # ops
    host_only: Sequence[str]  # those of them that have no kernels
    mends: bool = True  # whether to correct the project's known faults


class WheelContents(Protocol):
    """A wheel under audit."""

    budget: Budget

    @property
    def sizes(self) -> Mapping[str, int]:
        """The size of each file."""

    @property
    def modules(self) -> Mapping[str, str]:
        """The file of each compiled module."""

    def text(self, name: str) -> str: ...


class JitOp(NamedTuple):
    name: str
    sources: list[str]  # as the wheel names them
    include_folders: list[str]


class WheelOps(NamedTuple):
    prebuilt: tuple[str, ...] = ()
    jit: tuple[str, ...] = ()
    jit_sources: tuple[JitOp, ...] = ()
    style: str = "classic"  # as the build declared it


@dataclass(frozen=True)
class Project:
    name: str

    is_default: ClassVar[bool] = False  # what a command means when it names no project
    provides_torch: ClassVar[bool] = False  # the other projects of a run are built against its wheel
    chooses_code_by_cpu: ClassVar[bool] = False  # at run time, so its build may use flags for any CPU
    checks: ClassVar[Path | None] = None  # a package for the smoke test, which calls its `run(session)`
    jit_needs: ClassVar[str] = ""  # what a user needs for ops that compile on first use; it follows "This needs"
    jit_trial: ClassVar[Path | None] = None  # a script that compiles one such op from an installed wheel
    build_info_file: ClassVar[str] = ""  # of its wheel: it holds the version, and no such op reads it
    requirements_file: ClassVar[str | None] = None  # where its setup.py reads the wheel's requirements

    def __str__(self) -> str:
        return self.name

    @property
    def recipe_file(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.toml")

    def recipe_table(self) -> dict[str, Any]:
        """The packaged recipe, without the user's settings. It is empty for a project of the user's own."""
        if not self.recipe_file.exists():
            return {}
        tables: dict[str, dict[str, Any]] = read_toml(self.recipe_file).get("projects", {})
        if self.name not in tables:
            raise Refused(f"{self.recipe_file} has no table [projects.{self.name}].", "Name the file after its table.")
        return tables[self.name]

    def folder_in(self, cell_folder: Path) -> Path:
        """Where its wheel, records and logs lie."""
        return cell_folder / self.name

    def qualify(self, text: str) -> str:
        """The name of a cell or a branch, in a list that may hold several projects."""
        return f"{self.name} {text}"

    def installed_in(self, python: Interpreter) -> InstalledProject:
        return InstalledProject(python, self.name)

    def cmake_variables(self, build: CmakeBuild) -> dict[str, str]:
        # With PYTORCH_NVCC, this catches what torch.utils.cpp_extension compiles: newer torchaudio uses it, not CMake.
        return {"CXX": str(build.host_launcher)}

    def finish_wheel(self, wheel: UnpackedWheel) -> dict[str, str] | None:
        """Add what the wheel needs in order to run, before it is packed. Returns its mends, each with a sentence."""

    def added_code(self) -> dict[str, str]:
        """The files of ours that `finish_wheel` may add, by name. They are inputs of the wheel."""
        return {}

    def shipped_sources(self, tree: Path) -> Sequence[str]:
        """Patterns for the files of the tree that the wheel is sure to ship, besides its package's modules."""
        return ()

    def recognises(self, distribution: str, wheel: WheelContents) -> bool:
        """Whether `check_ops` knows this wheel's layout."""
        return False

    def check_ops(self, wheel: WheelContents, declared: WheelOps | None, findings: Findings) -> WheelOps:
        """The wheel's ops, compared with what its build declared, if that is known."""
        if declared and declared.jit:
            findings.not_checked.append("The sources of the JIT ops: the wheel does not say which they are.")
        return declared or WheelOps()

    def preloaded_libraries(self, wheel: WheelContents) -> Sequence[str]:
        """Patterns for the SDK's libraries that the wheel loads first, so that its own need not link them."""
        return ()


def shipped_source(path: Path) -> str:
    """A Python file of ours without comments and docstrings, so that rewording one changes no wheel."""
    text = path.read_text(encoding="utf-8")
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column].rstrip()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            for row in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                lines[row - 1] = ""
    return "".join(f"{line}\n" for line in lines if line)
