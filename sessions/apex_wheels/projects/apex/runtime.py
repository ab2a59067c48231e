"""Adding `_apex_runtime` to a wheel, with the small packages that lead to it. standalone/runtime/ explains them."""

import ast
import collections
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from apex_wheels.projects.apex.ops import INFO_FILE, installed_ops
from apex_wheels.projects.base import UnpackedWheel, shipped_source

RUNTIME = "_apex_runtime"
JIT_NEEDS = (
    "g++, Python's headers, ninja, setuptools and the ROCm SDK that torch was built with "
    "(the `devel` extra of its `rocm` package and then `rocm-sdk init`, or an installation that ROCM_HOME names)"
)
_SOURCE = Path(__file__).with_name("standalone") / "runtime"


def runtime_files() -> dict[str, str]:
    """All that a wheel may get, by its path in the package."""
    return {str(path.relative_to(_SOURCE)): shipped_source(path) for path in sorted(_SOURCE.rglob("*.py"))}


def add_runtime(wheel: UnpackedWheel) -> dict[str, str]:
    """Returns the mends that this wheel has a use for, each with its sentence."""
    assert wheel.torch
    toolchain = wheel.toolchain
    modules = _hook_prebuilt_ops(wheel.folder, wheel.prebuilt, wheel.host_only)
    left_to_jit = _hook_jit_ops(wheel.folder)
    mends = _hook_mends(wheel.folder, [*modules, *left_to_jit]) if wheel.mends else {}
    facts = {
        "torch": str(Version(wheel.torch.version)),
        "platform": toolchain.torch_attribute,
        "platform_version": toolchain.version_in(wheel.torch),
        "targets": list(wheel.targets),
        "chips": sorted({toolchain.reported_name(target.partition(":")[0]) for target in wheel.targets}),
        "cxx_standard": wheel.cxx_standard,
        "prebuilt": modules,
        "jit_needs": JIT_NEEDS,
        "mends": mends,
    }
    files = runtime_files() | {"built.json": json.dumps(facts, indent=1) + "\n"}
    for name, text in files.items():
        if mends or not name.startswith("mends/"):
            path = wheel.folder / RUNTIME / name
            path.parent.mkdir(exist_ok=True, parents=True)
            path.write_text(text, encoding="utf-8")
    return dict(_sentences(mends, left_to_jit))


def _sentences(mends_by_module: dict[str, list[str]], left_to_jit: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The test runs only prebuilt ops, so a mend of the others must not pass for tested."""
    for mend in read_mends():
        modules = {module for module, names in mends_by_module.items() if mend.name in names}
        if modules and not mend.name.startswith("_"):
            is_untested = modules.issubset(left_to_jit)
            yield mend.name, mend.sentence + " Its op compiles on first use, and was not tested." * is_untested


class Mend(NamedTuple):
    name: str
    sentence: str
    modules: list[str]  # ops by their short names, and apex's Python modules


def read_mends() -> Iterator[Mend]:
    """The files are parsed and not imported, since they need torch."""
    for path in sorted((_SOURCE / "mends").glob("*.py")):
        tree = ast.parse(path.read_bytes())
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == "mends")
        modules = [ast.literal_eval(argument) for call in calls for argument in call.args]
        yield Mend(path.stem, (ast.get_docstring(tree) or "").partition("\n")[0], modules)


def _hook_prebuilt_ops(folder: Path, prebuilt: Sequence[str], host_only: Sequence[str]) -> dict[str, str]:
    """Make each op's library load through the runtime. Returns the module name of each op."""
    modules = {}
    for library in sorted([*folder.glob("*.so"), *folder.glob("apex/*.so")]):
        op = library.name.partition(".")[0]
        if op not in prebuilt:
            continue
        modules[op] = ".".join([*library.relative_to(folder).parts[:-1], op])
        load = f"load_library(__name__, {library.name!r}, has_kernels={op not in host_only})"
        _shadow(library, f"import {RUNTIME}\n\n{RUNTIME}.{load}\n")
        shim = folder / f"{op}.py"
        if modules[op] != op and shim.is_file():
            _shadow(shim, f"import {RUNTIME}\n\n__getattr__, __dir__ = {RUNTIME}.lazily({modules[op]!r})\n")
    return modules


def _hook_jit_ops(folder: Path) -> list[str]:
    """Make the op builders and the shims load through the runtime. Returns the ops that compile on first use."""
    builders = folder / "apex" / "op_builder" / "builder.py"
    if not builders.is_file():
        return []
    _shadow(builders, f"from {RUNTIME} import jit\n\njit.load_builders(__name__, {builders.name!r})\n")
    ops = _jit_ops(folder)
    for op in ops:
        shim = folder / f"{op}.py"
        if shim.is_file():
            _shadow(shim, f"from {RUNTIME} import shims\n\nshims.load_shim(__name__)\n")
    return ops


def _hook_mends(folder: Path, ops: list[str]) -> dict[str, list[str]]:
    """Make the Python modules that have mends load through the runtime. Returns the mends of each module and op."""
    mends = collections.defaultdict(list)
    for mend in read_mends():
        for module in mend.modules:
            if module in ops or ("." in module and _file_of(module, folder).is_file()):
                mends[module].append(mend.name)
    for module in mends.keys() - ops:
        file = _file_of(module, folder)
        _shadow(file, f"import {RUNTIME}\n\n{RUNTIME}.load_module(__name__, {file.name!r})\n")
    return dict(mends)


def _file_of(module: str, folder: Path) -> Path:
    return folder / f"{module.replace('.', '/')}.py"


def _jit_ops(folder: Path) -> list[str]:
    info = folder / INFO_FILE
    installed = installed_ops(ast.parse(info.read_bytes())) if info.is_file() else None
    return [op for op, is_prebuilt in (installed or {}).items() if not is_prebuilt]


def _shadow(module: Path, code: str) -> None:
    """Write the package that Python imports in place of `module`."""
    package = module.with_name(module.name.partition(".")[0])
    package.mkdir(exist_ok=True)
    with (package / "__init__.py").open("x", encoding="utf-8") as stream:
        stream.write(code)
