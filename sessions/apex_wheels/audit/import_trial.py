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
from apex_wheels.system import process

_SCRIPT = Path(__file__).with_name("standalone") / "try_import.py"
_SECONDS = 900
# find_packages() sweeps these into many wheels, and no user imports them.
_STRAY_PACKAGES = re.compile(r"tests?|testing|docs?|examples?|benchmarks?|scripts|tools|setup|conftest|build|csrc|_.*")
_NOT_FOR_USERS = re.compile(rf"{_STRAY_PACKAGES.pattern}|test_.*|main|cli")
_WANTS_A_GPU = re.compile(
    r"torch[./]cuda[./]|/triton/|\bGPUs?\b|\bdrivers?\b|\b(CUDA|HIP|ROCm)\b.*\b(available|required)\b"
)
_MISTAKES = ("NameError", "TypeError", "AttributeError", "KeyError", "SyntaxError")  # which no GPU would cure
_MISSING_LIBRARY = re.compile(r"([\w.+-]+): cannot open shared object file")
# pybind11 says this when we import two builds of one module, of which the package itself would pick one.
_ALREADY_REGISTERED = "is already registered"


@dataclass(frozen=True)
class Outcome:
    imported: tuple[str, ...] = ()
    problem: str = ""
    not_checked: str = ""
    missing_package: str = ""  # its import name; the wheel is at fault only if all its requirements are installed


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
        compiled = self._compiled_modules()
        first = list(self.named) or self._top_level_modules(compiled)
        parts = [module for package in first for module in self._left_to_the_user(package)]
        after_torch = [module for module in compiled if module not in first]
        request, answer = self.site.with_name("request.json"), self.site.with_name("answer.json")
        search = [str(folder) for folder in (self.site, *folders)]
        modules = {"first": first, "after_torch": after_torch, "one_of": parts}
        request.write_text(json.dumps({"folders": search, **modules}), "utf-8")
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
        message = f"import {facts['module']} ends the process with code {result.returncode}: {result.tail(3)}"
        return Outcome(not_checked=message) if _WANTS_A_GPU.search(result.tail(1)) else Outcome(problem=message)

    def _top_level_modules(self, compiled: Sequence[str]) -> list[str]:
        """The one with the distribution's name; or else those that have Python code; or else the compiled ones."""
        files = [file.path for file in self.report.size.files if file.path.endswith((".py", ".so"))]
        tops = {re.split(r"[/.]", name)[0] for name in files if name.endswith(".py") and name.count("/") < 2}
        tops |= {module for module in compiled if "." not in module}
        names = sorted(name for name in tops if name.isidentifier() and not _STRAY_PACKAGES.fullmatch(name))

        def has_python(name: str) -> bool:
            return any(file.startswith((f"{name}/", f"{name}.py")) for file in files)

        distribution = canonicalize_name(self.report.wheel.partition("-")[0])
        same_name = [name for name in names if canonicalize_name(name) == distribution]
        return same_name or list(filter(has_python, names)) or names

    def _left_to_the_user(self, package: str) -> list[str]:
        """The public modules of a package that imports nothing by itself. Some may be optional, but not all."""
        start = self.site / package.replace(".", "/") / "__init__.py"
        if self.report.jit_ops or not start.is_file() or b"import " in start.read_bytes():
            return []
        names = sorted(path.stem for path in start.parent.glob("*.py"))
        return [f"{package}.{name}" for name in names if name.isidentifier() and not _NOT_FOR_USERS.fullmatch(name)]

    def _compiled_modules(self) -> list[str]:
        """Leaves out those that register torch ops: their package loads them, and may choose between several."""
        modules = []
        for library in self.report.libraries:
            file = self.site / library.path
            if file.is_file():
                binary = Binary.from_file(library.path, file)
                if binary.module.rpartition(".")[2] in binary.entry_points and not binary.registers_ops:
                    modules.append(binary.module)
        return modules

    def _judge(self, facts: dict[str, Any]) -> Outcome:
        """`facts` describe the exception, as standalone/try_import.py wrote them."""
        own_lines = [f"{file}:{line}" for file, line, _ in facts["frames"] if file.startswith(f"{self.site}/")]
        place = f" at {own_lines[-1]}" if own_lines else ""
        error = facts["first_error"]
        message = f"import {facts['module']} fails{place}: {error[:500]}".replace(f"{self.site}/", "")
        if module := facts["missing_module"]:
            return self._judge_missing_module(module, message)
        if library := _MISSING_LIBRARY.search(error):
            return self._judge_missing_library(library[1], message, had_torch=facts["had_torch"])
        excused = _wants_a_gpu(facts, self.site) or _ALREADY_REGISTERED in error
        return Outcome(not_checked=message) if excused else Outcome(problem=message)

    def _judge_missing_module(self, module: str, message: str) -> Outcome:
        package = module.partition(".")[0]
        if (self.site / package).is_dir():
            advice = "The wheel lacks that part. A folder without __init__.py is left out by find_packages()."
            return Outcome(problem=f"{message}. {advice}")
        advice = "No requirement of the wheel brings it. Add its package to the recipe's `add_requirements`."
        return Outcome(problem=f"{message}. {advice}", missing_package=package)

    def _judge_missing_library(self, name: str, message: str, *, had_torch: bool) -> Outcome:
        provider = provider_of(name)
        if provider and not had_torch:
            return Outcome(problem=f"{message}. The package must import torch before it loads its own libraries.")
        in_the_sdk = any((folder / name).exists() for folder in self.sdk_folders)
        if provider and provider.kind == "runtime" and in_the_sdk:
            return Outcome(problem=f"{message}. The SDK has that library, but torch does not load it for its users.")
        allowed_by_recipe = self.report.needed.get(name) == "unknown"  # or the audit would have failed already
        return Outcome(not_checked=message) if provider or allowed_by_recipe else Outcome(problem=message)


def _wants_a_gpu(facts: dict[str, Any], site: Path) -> bool:
    last_frames = [f"{file} {source}" for file, _, source in facts["frames"][-3:]]
    text = "\n".join([*last_frames, facts["first_error"]])
    text = re.sub(rf"{re.escape(str(site))}/\S*", "", text)  # the wheel's own files may have any name
    lacks_a_file = facts["first_error"].startswith("FileNotFoundError") and f"{site}/" in facts["first_error"]
    is_a_bug = facts["is_import_error"] or facts["first_error"].startswith(_MISTAKES)
    return not (is_a_bug or lacks_a_file) and bool(_WANTS_A_GPU.search(text))
