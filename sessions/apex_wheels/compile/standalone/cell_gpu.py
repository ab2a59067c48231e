"""Each Python of a build starts with this, as `sitecustomize`. A script that asks for the GPU hears of the cell's.

Installed packages, torch above all, still hear that there is none: they would go on to use it.
"""

import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

Cell = dict[str, Any]


class AfterImport:
    """Changes some modules as soon as they are imported. A build script may set variables before it imports torch."""

    def __init__(self, changes: dict[str, Callable[[Any], None]]) -> None:
        self._changes = changes

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        change = self._changes.pop(name, None)
        spec = importlib.util.find_spec(name) if change else None
        if not (change and spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            change(module)

        spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        self._changes[name] = change  # the caller may only be looking, and import it later
        return spec


def asked_by_the_project() -> bool:
    """Whether the function that calls this was itself called from outside the installed packages."""
    return not {"site-packages", "dist-packages"} & set(Path(sys._getframe(2).f_code.co_filename).parts)


def answering(original: Callable[..., object], answer: object) -> Callable[..., object]:
    @functools.wraps(original)
    def ask(*arguments: object, **options: object) -> object:
        return answer if asked_by_the_project() else original(*arguments, **options)

    return ask


def describe_gpu(cell: Cell, cuda: ModuleType) -> None:
    gpu = SimpleNamespace(**cell["gpu"])
    answers = {
        "init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": gpu.name,
        "get_device_capability": (gpu.major, gpu.minor),
        "get_device_properties": gpu,
        "get_arch_list": cell["chips"],
        "is_bf16_supported": gpu.major >= 8,
    }
    for name, answer in answers.items():
        if hasattr(cuda, name):
            setattr(cuda, name, answering(getattr(cuda, name), answer))


def name_toolkit(cell: Cell, cpp_extension: Any) -> None:
    """Some versions of a ROCm torch would name whichever CUDA toolkit the builder has."""
    cpp_extension.CUDA_HOME = os.environ.get("CUDA_HOME") if cell["pretended_cuda"] else None


def pretend_cuda(cell: Cell, version: ModuleType) -> None:
    class Version(ModuleType):
        @property
        def cuda(self) -> str | None:
            return cell["pretended_cuda"] if asked_by_the_project() else None

    version.__class__ = Version


def redirect_programs(cell: Cell, subprocess: Any) -> None:
    """PATH leads to the stand-ins of the programs that list GPUs, but a script may name /opt/rocm/bin/rocminfo."""
    by_path = re.compile(rf"/[^\s\"']*/({'|'.join(cell['gpu_programs'])})(?![\w./-])")
    start = subprocess.Popen.__init__

    def redirected(word: object) -> object:
        text = os.fspath(word) if isinstance(word, os.PathLike) else word
        return by_path.sub(r"\1", text) if isinstance(text, str) else word

    def start_redirected(self: object, args: object, *more: object, **options: object) -> None:
        command = [redirected(args[0]), *args[1:]] if isinstance(args, (list, tuple)) and args else redirected(args)
        start(self, command, *more, **options)

    subprocess.Popen.__init__ = start_redirected


def widen_hipify(cell: Cell, module: Any) -> None:
    """hipify leaves a header unconverted if it has a rare suffix, such as .inl, or lies above the project's folder."""
    hipify, match_extensions = module.hipify, getattr(module, "match_extensions", None)

    def widened(*arguments: object, **options: Any) -> object:
        if arguments or not options.get("hipify_extra_files_only"):  # it would convert every file, included or not
            return hipify(*arguments, **options)
        folders = [str(Path(folder).resolve()) for folder in options.get("header_include_dirs", ())]
        whole_tree = {"project_directory": cell["tree"], "output_directory": cell["tree"]}
        module.match_extensions = lambda *_: True
        try:
            return hipify(**options | whole_tree | {"includes": [f"{cell['tree']}/*"], "header_include_dirs": folders})
        finally:
            module.match_extensions = match_extensions

    module.hipify = widened
    module.open = functools.partial(open, errors="surrogateescape")  # a comment may be in any encoding
    module.RE_QUOTE_HEADER = re.compile(r'#[ \t]*include[ \t]*"([^"]+)"')
    module.RE_ANGLE_HEADER = re.compile(r"#[ \t]*include[ \t]*<([^>]+)>")


def install(cell: Cell) -> None:
    changes: dict[str, Callable[[Cell, Any], None]] = {"torch.cuda": describe_gpu}
    if cell["hip"]:
        changes |= {"torch.utils.cpp_extension": name_toolkit, "torch.utils.hipify.hipify_python": widen_hipify}
    if cell["pretended_cuda"]:
        changes["torch.version"] = pretend_cuda
    sys.meta_path.insert(0, AfterImport({name: functools.partial(change, cell) for name, change in changes.items()}))
    if cell["gpu_programs"]:
        redirect_programs(cell, importlib.import_module("subprocess"))


if __name__ == "sitecustomize":
    install(json.loads((Path(__file__).parents[1] / "cell.json").read_bytes()))
