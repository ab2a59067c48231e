"""What the smoke test asks of a source tree. It is declared, never guessed from errors."""

import ast
import re
import textwrap
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from packaging.requirements import Requirement
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from apex_wheels.records.smoke import RECIPE, SETUP
from apex_wheels.system.model import Model, Name, RequirementLine, TreePath
from apex_wheels.system.workspace import fingerprint, sha256_of

BUILT_IN = "the built-in checks"
EVERY_TEST = "every test"  # the name of the check that stands for a whole test file

Dtype = Literal["float32", "float16", "bfloat16"]


def is_variable_name(name: str) -> bool:
    return bool(re.fullmatch(r"[^=\s\0]+", name))


def _variables(table: dict[str, str]) -> dict[str, str]:
    for name, value in table.items():
        if not is_variable_name(name) or "\0" in value:
            raise ValueError(f'{name!r} cannot be set as a variable; write NAME = "value"')
    return table


def _python(text: object) -> object:
    """A typing error is found now, and not after the build, on the GPU runner."""
    if not isinstance(text, str):
        return text
    code = textwrap.dedent(text)
    try:
        compile(code, "check", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"this is not valid Python: {error}") from None
    # Comments alone would count as a check that passed, and let the wheel through the gate.
    return code if ast.parse(code).body else ""


Variables = Annotated[dict[str, str], AfterValidator(_variables)]
PythonCode = Annotated[str, BeforeValidator(_python)]


class OwnTestFile(Model):
    enabled: bool = True
    blocking: bool = True  # a failure keeps the wheel from being published
    timeout_seconds: PositiveInt = 3600
    skip: tuple[Name, ...] = ()  # tests with one of these words in their name
    beside_settings: bool = False  # a team's own file or folder, whose path starts at the settings file
    # The files of such a test, by path and in base64. They are read with the settings, and so travel in the lock.
    contents: dict[TreePath, str] = Field(default_factory=dict)


class SmokeSpec(Model):
    imports: tuple[Name, ...] = ()
    checks: dict[str, PythonCode] = Field(default_factory=dict)  # by name; each is given `torch` and `device`

    # The project's own test files, each run by pytest.
    test_files: dict[TreePath, OwnTestFile] = Field(default_factory=dict)
    test_requires: tuple[RequirementLine, ...] = ()  # what they import, and what the deep level does
    test_env: Variables = Field(default_factory=dict)

    # apex's fused ops.
    adam_dtypes: tuple[Dtype, ...] = ()
    norm_dtypes: tuple[Dtype, ...] = ()
    rms_norm: bool = False
    trace_kernels: bool = True  # needs a torch whose profiler sees the GPU
    # Faults that the user accepts. A key is a shell-style pattern for `group: check`, and the value tells users of the
    # fault in one sentence. Those checks still run, apart from the others. An empty sentence removes a limit.
    limits: dict[str, str] = Field(default_factory=dict)
    # Such patterns for the only checks to run; one that starts with ! leaves checks out. The wheel then cannot pass.
    only: tuple[str, ...] = ()

    # The deep level. A key is a shell-style pattern for `path/of/file.py` or `path/of/file.py::Class::test`.
    deep_skips: dict[str, str] = Field(default_factory=dict)  # -> the reason; an empty one lifts the skip
    deep_needs: dict[str, tuple[Name, ...]] = Field(default_factory=dict)  # -> ops without which it is skipped
    deep_env: Variables = Field(default_factory=dict)

    @property
    def active_files(self) -> dict[str, OwnTestFile]:
        return {path: file for path, file in self.test_files.items() if file.enabled}

    @property
    def active_limits(self) -> dict[str, str]:
        return {pattern: sentence for pattern, sentence in self.limits.items() if sentence}

    @property
    def requirements(self) -> tuple[str, ...]:
        names_pytest = any(Requirement(line).name.lower() == "pytest" for line in self.test_requires)
        return self.test_requires if names_pytest or not self.active_files else ("pytest", *self.test_requires)

    @property
    def runs_built_in_checks(self) -> bool:
        return bool(self.adam_dtypes or self.norm_dtypes)

    def asked(self, built_in: Path | None) -> dict[str, str]:
        """A digest of each thing that a wheel must pass, by its title. `built_in` is the project's `checks` folder."""
        limits = self.active_limits
        asked = {f"{SETUP}: {module} imports": "" for module in self.imports}
        for name, code in self.checks.items():
            if code:
                title = f"{RECIPE}: {name}"
                excuses = [sentence for pattern, sentence in limits.items() if fnmatchcase(title, pattern)]
                asked[title] = fingerprint(code, excuses)
        for path, file in self.active_files.items():
            if file.blocking:
                asked[f"{path}: {EVERY_TEST}"] = fingerprint(sorted(file.skip), file.contents, self.test_env)
        if built_in and self.runs_built_in_checks:
            sources = {path.name: sha256_of(path) for path in built_in.glob("*.py")}
            choices = self.model_dump(include={"adam_dtypes", "norm_dtypes", "rms_norm", "trace_kernels"})
            asked[BUILT_IN] = fingerprint(sources, choices, limits)
        return asked
