"""Corrects the op builders of a JIT-style apex from outside, through `load` and torch's `cpp_extension.load`."""

import contextlib
import functools
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from . import built, check_gpu_at_first_call, load_in_place, mend, paired_torch, sdk, shims

_DISTUTILS = ("distutils", "distutils.ccompiler", "distutils.errors", "distutils.log", "distutils.sysconfig")
_WAVEFRONT = "-DROCM_WAVEFRONT_SIZE="
_OWN_TARGETS = ("--offload-arch=", "--amdgpu-target=")
_compiled: dict[str, ModuleType] = {}
_one_at_a_time = threading.RLock()  # compiling changes os.environ


def load_builders(package: str, file_name: str) -> None:
    with _any_distutils():
        builders = load_in_place(package, file_name)
    for builder in vars(builders).values():
        if isinstance(builder, type) and builder.__module__ == package and "load" in vars(builder):
            _correct(builder)


@contextlib.contextmanager
def _any_distutils() -> Iterator[None]:
    """The builders import distutils, which left Python in 3.12, though loading a prebuilt op never calls it."""
    try:
        importlib.import_module("setuptools")  # brings its own copy, even where its .pth file is not read
        placeholders = {}
    except ImportError:
        placeholders = {name: mock.Mock() for name in _DISTUTILS if name not in sys.modules}
    sys.modules.update(placeholders)
    try:
        yield
    finally:
        for name in placeholders:
            del sys.modules[name]


def _correct(builder_class: Any) -> None:
    upstream_load = builder_class.load

    @functools.wraps(upstream_load)
    def load(builder: Any, *arguments: Any, **options: Any) -> ModuleType:
        # Without a ROCM_HOME, upstream takes torch for a CUDA build, and crashes even on a prebuilt op.
        if prebuilt := built()["prebuilt"].get(builder.name):
            return importlib.import_module(prebuilt)
        with _one_at_a_time:
            if builder.name not in _compiled:
                with paired_torch(), _ready_to_compile(builder.name):
                    builder_class._is_rocm_pytorch = None  # it may remember an answer from before the SDK was found
                    library = upstream_load(builder, *arguments, **options)
                mend(builder.name, library)
                _compiled[builder.name] = library
            return _compiled[builder.name]

    builder_class.load = load


@contextlib.contextmanager
def _ready_to_compile(op: str) -> Iterator[None]:
    """Lead torch to the SDK and to ninja, and leave the user's variables as they were."""
    home = sdk.find(built()["platform_version"]) if shims.has_build_tools() else None
    if not home:
        raise shims.cannot_compile(op)
    variables = {"PATH": shims.search_path(), "ROCM_HOME": str(home), "ROCM_PATH": str(home)}
    if (bitcode := home / "lib" / "llvm" / "amdgcn" / "bitcode").is_dir():
        variables["HIP_DEVICE_LIB_PATH"] = str(bitcode)
    extensions = importlib.import_module("torch.utils.cpp_extension")
    # torch settles these when the module is first imported, which may have been long ago.
    settled: dict[str, Any] = {"ROCM_HOME": str(home), "HIP_HOME": str(home / "hip"), "IS_HIP_EXTENSION": True}
    load = functools.partial(_compile, extensions.load, os.environ.get("PYTORCH_ROCM_ARCH", ""))
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        with mock.patch.multiple(extensions, create=True, load=load, **settled):
            yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _compile(
    torch_load: Callable[..., ModuleType], chosen_targets: str, name: str, sources: list[str], **options: Any
) -> ModuleType:
    """Upstream compiles for the first GPU that rocminfo names, which may be an integrated one, or none."""
    targets = re.findall(r"[^;, ]+", chosen_targets) or built()["targets"]
    os.environ["PYTORCH_ROCM_ARCH"] = ";".join(targets)
    for kind in ("extra_cflags", "extra_cuda_cflags"):
        options[kind] = list(_corrected_flags(options.get(kind) or [], targets))
    library = torch_load(name, sources, **options)
    if not chosen_targets and any(source.endswith((".cu", ".hip")) for source in sources):
        check_gpu_at_first_call(library)
    return library


def _corrected_flags(flags: list[str], targets: list[str]) -> Iterator[str]:
    wavefronts = {64 if target.startswith("gfx9") else 32 for target in targets}
    for flag in flags:
        if standard := re.fullmatch(r"(--?std=(?:c|gnu)\+\+)(11|14|17)", flag):
            yield f"{standard[1]}{max(int(standard[2]), built()['cxx_standard'])}"
        elif flag.startswith(_WAVEFRONT):
            if len(wavefronts) == 1:  # no one value is right for a mix
                yield f"{_WAVEFRONT}{min(wavefronts)}"
        elif flag.startswith(_OWN_TARGETS):
            continue  # it would win over PYTORCH_ROCM_ARCH, and fused_bias_swiglu's falls back to gfx906
        elif flag != "-g":  # it nearly doubles the wait
            yield flag
