"""Adding `_apex_runtime` to a wheel, with the small packages that lead to it. standalone/runtime/ explains them."""

import ast
import collections
import json
from collections.abc import Iterator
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
    folder, toolchain = wheel.folder, wheel.toolchain
    modules = {}
    for library in sorted([*folder.glob("*.so"), *folder.glob("apex/*.so")]):
        op = library.name.partition(".")[0]
        if op not in wheel.prebuilt:
            continue
        modules[op] = ".".join([*library.relative_to(folder).parts[:-1], op])
        load = f"load_library(__name__, {library.name!r}, has_kernels={op not in wheel.host_only})"
        _precede(library, f"import {RUNTIME}\n\n{RUNTIME}.{load}\n")
        if modules[op] != op and (shim := folder / f"{op}.py").is_file():
            _precede(shim, f"import {RUNTIME}\n\n__getattr__, __dir__ = {RUNTIME}.lazily({modules[op]!r})\n")
    builders = folder / "apex" / "op_builder" / "builder.py"
    left_to_jit = _jit_ops(folder) if builders.is_file() else []
    if builders.is_file():
        _precede(builders, f"from {RUNTIME} import jit\n\njit.load_builders(__name__, {builders.name!r})\n")
    for shim in filter(Path.is_file, (folder / f"{op}.py" for op in left_to_jit)):
        _precede(shim, f"from {RUNTIME} import shims\n\nshims.load_shim(__name__)\n")
    mends = _hook_mends(folder, [*modules, *left_to_jit]) if wheel.mends else {}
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
    for name, text in (runtime_files() | {"built.json": json.dumps(facts, indent=1) + "\n"}).items():
        if mends or not name.startswith("mends/"):
            (folder / RUNTIME / name).parent.mkdir(exist_ok=True, parents=True)
            (folder / RUNTIME / name).write_text(text, encoding="utf-8")
    used = {name for names in mends.values() for name in names if not name.startswith("_")}
    return {mend.name: mend.sentence for mend in read_mends() if mend.name in used}


class Mend(NamedTuple):
    name: str
    sentence: str
    modules: list[str]  # ops by their short names, and apex's Python modules


def read_mends() -> Iterator[Mend]:
    """Read, not imported: they need torch."""
    for path in sorted((_SOURCE / "mends").glob("*.py")):
        tree = ast.parse(path.read_bytes())
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == "mends")
        modules = [ast.literal_eval(argument) for call in calls for argument in call.args]
        yield Mend(path.stem, (ast.get_docstring(tree) or "").partition("\n")[0], modules)


def _hook_mends(folder: Path, ops: list[str]) -> dict[str, list[str]]:
    """The mends of each module that the wheel has. An op leads to the runtime already."""
    mends = collections.defaultdict(list)
    for mend in read_mends():
        for module in mend.modules:
            if module in ops or ("." in module and _file_of(module, folder).is_file()):
                mends[module].append(mend.name)
    for file in (_file_of(module, folder) for module in mends if module not in ops):
        _precede(file, f"import {RUNTIME}\n\n{RUNTIME}.load_module(__name__, {file.name!r})\n")
    return dict(mends)


def _file_of(module: str, folder: Path) -> Path:
    return folder / f"{module.replace('.', '/')}.py"


def _jit_ops(folder: Path) -> list[str]:
    info = folder / INFO_FILE
    installed = installed_ops(ast.parse(info.read_bytes())) if info.is_file() else None
    return [op for op, is_prebuilt in (installed or {}).items() if not is_prebuilt]


def _precede(module: Path, code: str) -> None:
    """Write the package that Python imports in place of `module`."""
    package = module.with_name(module.name.partition(".")[0])
    package.mkdir(exist_ok=True)
    with (package / "__init__.py").open("x", encoding="utf-8") as stream:
        stream.write(code)
