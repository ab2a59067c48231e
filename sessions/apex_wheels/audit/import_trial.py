"""Importing an installed wheel in a fresh process, and telling the wheel's faults from what this machine lacks."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from apex_wheels.audit.binaries import Binary
from apex_wheels.audit.policy import provider_of
from apex_wheels.audit.report import AuditReport
from apex_wheels.binary.budget import Budget
from apex_wheels.binary.elf import Elf
from apex_wheels.binary.window import Window
from apex_wheels.system import process

_SCRIPT = Path(__file__).with_name("standalone") / "try_import.py"
_SECONDS = 900
# find_packages() sweeps these into many wheels, and no user imports them.
_STRAYS = re.compile(r"tests?|testing|docs?|examples?|benchmarks?|scripts|tools|setup|conftest|build|csrc|_.*")
_WANTS_A_GPU = re.compile(
    r"torch[./]cuda[./]|/triton/|\bGPUs?\b|\bdrivers?\b|\b(CUDA|HIP|ROCm)\b.*\b(available|required)\b|\b_Z\w*(hip|cuda)"
)
_MISSING_LIBRARY = re.compile(r"([\w.+-]+): cannot open shared object file")
_MISSING_SYMBOL = re.compile(r"([^\s:]+): undefined symbol")
_ALTERNATIVE = "is already registered"  # pybind11, of two builds of one module, of which the package picks one


@dataclass(frozen=True)
class Outcome:
    imported: tuple[str, ...] = ()
    problem: str = ""
    not_checked: str = ""
    missing_package: str = ""  # by its module's name; the problem is the wheel's only if all requirements are there


@dataclass(frozen=True)
class Trial:
    report: AuditReport
    site: Path  # the wheel is installed here
    python: Path
    env: Mapping[str, str]
    sdk_folders: Sequence[Path]
    log: Path
    named: Sequence[str] = ()  # what the recipe says that a user imports

    def run(self, folders: Sequence[Path]) -> Outcome:
        """`folders` hold the other packages that are installed."""
        first = list(self.named) or self._entry_points()
        after_torch = [module for module in self._compiled_modules() if module not in first]
        request, answer = self.site.with_name("request.json"), self.site.with_name("answer.json")
        search = [str(folder) for folder in (self.site, *folders)]
        request.write_text(json.dumps({"folders": search, "first": first, "after_torch": after_torch}), "utf-8")
        command: process.Command = [self.python, "-I", "-S", "-B", "-Xutf8", _SCRIPT, request, answer]
        result = process.run(command, cwd=self.site.parent, env=self.env, log=self.log, timeout=_SECONDS, check=False)
        facts: dict[str, Any] = json.loads(answer.read_bytes()) if answer.exists() else {"module": "the wheel"}
        if facts.get("flushes_subnormals") and self.report.libraries:
            return Outcome(
                problem="Importing the wheel makes the whole process flush subnormal numbers to zero. "
                "One of its libraries was linked with -ffast-math or -Ofast, or sets that mode itself."
            )
        if facts.get("finished"):
            return Outcome(imported=(*first, *after_torch))
        if "error" in facts:
            return self._judge(facts)
        said = f"import {facts['module']} ends the process with code {result.returncode}: {result.tail(3)}"
        return Outcome(not_checked=said) if _WANTS_A_GPU.search(result.tail(1)) else Outcome(problem=said)

    def _entry_points(self) -> list[str]:
        """The package of the distribution's name, or else all that the wheel puts at the top."""
        files = [file.path for file in self.report.size.files if file.path.endswith((".py", ".so"))]
        tops = {re.split(r"[/.]", name)[0] for name in files if name.endswith(".py") and name.count("/") < 2}
        tops |= {module for module in self._compiled_modules() if "." not in module}
        names = sorted(name for name in tops if name.isidentifier() and not _STRAYS.fullmatch(name))
        distribution = canonicalize_name(self.report.wheel.partition("-")[0])
        with_python = [name for name in names if any(file.startswith((f"{name}/", f"{name}.py")) for file in files)]
        return [name for name in names if canonicalize_name(name) == distribution] or with_python or names

    def _compiled_modules(self) -> list[str]:
        """Without those that register torch ops. Their package loads them, and may choose between several."""
        modules = []
        for library in self.report.libraries:
            if (self.site / library.path).is_file():
                with (self.site / library.path).open("rb") as file:
                    binary = Binary.read(library.path, Elf(Window.whole(file)), Budget(), symbols=False)
                if binary.module.rpartition(".")[2] in binary.entry_points and not binary.registers_ops:
                    modules.append(binary.module)
        return modules

    def _judge(self, facts: dict[str, Any]) -> Outcome:
        own_frames = [frame for frame in facts["frames"] if frame[0].startswith(f"{self.site}/")]
        place = f" at {own_frames[-1][0]}:{own_frames[-1][1]}" if own_frames else ""
        error = facts["first_error"]
        said = f"import {facts['module']} fails{place}: {error[:500]}".replace(f"{self.site}/", "")
        if module := facts["missing_module"]:
            top = module.partition(".")[0]
            if (self.site / top).is_dir():
                advice = "The wheel lacks that part. A folder without __init__.py is left out by find_packages()."
                return Outcome(problem=f"{said}. {advice}")
            advice = "No requirement of the wheel brings it. Add its package to the recipe's `add_requirements`."
            return Outcome(problem=f"{said}. {advice}", missing_package=top)
        if library := _MISSING_LIBRARY.search(error):
            return self._judge_missing_library(library[1], said, had_torch=facts["had_torch"])
        if symbol := _MISSING_SYMBOL.search(error):
            path = symbol[1].removeprefix(f"{self.site}/")
            unsure = any(each.path == path and each.symbols == "not checked" for each in self.report.libraries)
            return Outcome(not_checked=said) if unsure else Outcome(problem=said)
        last_steps = "\n".join([*(f"{file} {text}" for file, _, text in facts["frames"][-3:]), error])
        wants_a_gpu = not facts["is_import_error"] and _WANTS_A_GPU.search(last_steps)
        return Outcome(not_checked=said) if wants_a_gpu or _ALTERNATIVE in error else Outcome(problem=said)

    def _judge_missing_library(self, name: str, said: str, *, had_torch: bool) -> Outcome:
        provider = provider_of(name)
        if provider and not had_torch:
            return Outcome(problem=f"{said}. The package must import torch before it loads its own libraries.")
        in_the_sdk = any((folder / name).exists() for folder in self.sdk_folders)
        if provider and provider.kind == "runtime" and in_the_sdk:
            return Outcome(problem=f"{said}. The SDK has that library, but torch does not load it for its users.")
        lacking_here = provider or self.report.needed.get(name) == "unknown"  # which the recipe has allowed
        return Outcome(not_checked=said) if lacking_here else Outcome(problem=said)
