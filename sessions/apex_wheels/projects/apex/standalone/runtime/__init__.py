"""Ships in every apex wheel as `_apex_runtime`, mends known faults, and explains a wheel that does not fit.

Python prefers a package to a module of the same name. So the build puts a two-line package, such as `amp_C/`, beside
each module that needs help. It calls this code, which loads the real module in its place. No file of apex is edited,
and nothing runs until such a module is imported.
"""

import contextlib
import functools
import importlib
import importlib.util
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

_PICKER = "apex-wheels install --from INDEX"
_gpu_fits = False


@functools.cache
def built() -> dict[str, Any]:
    """What the build recorded about this wheel."""
    facts: dict[str, Any] = json.loads(Path(__file__).with_name("built.json").read_bytes())
    return facts


def load_in_place(package: str, file_name: str) -> ModuleType:
    """Replace the package that is being imported with the module that lies beside it."""
    spec = importlib.util.spec_from_file_location(package, Path(sys.modules[package].__path__[0]).with_name(file_name))
    assert spec and spec.loader
    module = sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_library(package: str, file_name: str, *, has_kernels: bool) -> None:
    with paired_torch():
        library = load_in_place(package, file_name)
    if has_kernels:
        check_gpu_at_first_call(library)
    mend(package.rpartition(".")[2], library)


def load_module(package: str, file_name: str) -> None:
    mend(package, load_in_place(package, file_name))


def mend(name: str, module: ModuleType) -> None:
    if name in built()["mends"]:
        importlib.import_module(".mends", __name__).apply(name, module)


def lazily(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for an op's top-level name. Upstream's way there needs an SDK and setuptools."""

    def attribute(name: str) -> Any:
        if name.startswith("_"):  # tools that inspect every module must not load the op
            raise AttributeError(name)
        return getattr(importlib.import_module(module), name)

    def names() -> list[str]:
        return dir(importlib.import_module(module))

    return attribute, names


@contextlib.contextmanager
def paired_torch() -> Iterator[None]:
    """Refuse a torch of another release. Another build of the same release often works, so it gets its chance."""
    import torch

    wanted, present = built()["torch"], str(torch.__version__)
    platform = getattr(torch.version, built()["platform"], None)
    comparable = present if "+" in wanted else present.partition("+")[0]  # PyPI's version leaves out the `+cu130`
    if platform and re.sub(r"[-_]", ".", comparable.lower()) == wanted:
        yield
        return
    other_wheel = f"the apex wheel for torch {present} (`{_PICKER}` picks it), or " if platform else ""
    sentence = (
        f"This apex wheel was built for torch {wanted}, but torch {present} is installed: "
        f"install {other_wheel}torch=={wanted}."
    )
    _warn_once(sentence)  # apex itself catches ImportError, and then blames its build options
    if _release(present) != _release(wanted) or _release(platform or "") != _release(built()["platform_version"]):
        raise ImportError(sentence)
    try:
        yield
    except ImportError as error:
        raise ImportError(sentence) from error


def check_gpu_at_first_call(library: ModuleType) -> None:
    """Not at import: that would start the GPU, which breaks forked workers, and would refuse work on the CPU."""

    def checked(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if not _gpu_fits:
                _check_gpu()
            return function(*arguments, **options)

        return call

    for name, value in list(vars(library).items()):
        if isinstance(value, BuiltinFunctionType):
            setattr(library, name, checked(value))


def _check_gpu() -> None:
    import torch

    global _gpu_fits
    if not torch.cuda.is_initialized():  # so no tensor is on a GPU yet
        return
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    amd = built()["platform"] == "hip"
    chips = sorted({gpu.gcnArchName.partition(":")[0] if amd else f"sm_{gpu.major}{gpu.minor}" for gpu in gpus})
    overridden = amd and any(name.startswith("HSA_OVERRIDE_GFX_VERSION") and os.environ[name] for name in os.environ)
    if chips and not overridden and not any(map(_has_code_for, chips)):
        raise RuntimeError(
            f"This apex wheel has GPU code only for {', '.join(built()['chips'])}, but this machine has "
            f"{' and '.join(chips)}: install the apex wheel for {' or '.join(chips)} and torch {torch.__version__} "
            f"(`{_PICKER}` picks it)."
        )
    _gpu_fits = True


def _has_code_for(chip: str) -> bool:
    if chip.startswith("sm_"):  # NVIDIA's code also runs on the later chips of its generation
        return any(held[:-1] == chip[:-1] and held <= chip for held in built()["chips"])
    return chip in built()["chips"]


def _release(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:2]


@functools.cache
def _warn_once(sentence: str) -> None:
    logging.getLogger(__name__).warning(sentence)
