"""A small apex in the JIT style, around ROCm/apex's real setup.py. Each op compiles in seconds."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tools.mirror.cache import write
from tools.mirror.origins import APEX_BRANCH, git, serve_partial_fetches


@dataclass(frozen=True)
class Op:
    name: str
    build_var: str
    module: str
    builder: str
    kernel: str | None


OPS = (
    Op("amp_C", "APEX_BUILD_AMP_C", "amp_C", "AmpCBuilder", "scale"),
    Op("apex_C", "APEX_BUILD_APEX_C", "apex_C", "ApexCBuilder", None),
    Op("fused_layer_norm_cuda", "APEX_BUILD_FUSED_LAYER_NORM", "fused_layer_norm", "FusedLayerNormBuilder", "center"),
    Op("fused_rotary_positional_embedding", "APEX_BUILD_FUSED_ROPE", "fused_rope", "FusedRopeBuilder", "rotate"),
    Op("mlp_cuda", "APEX_BUILD_MLP", "mlp", "MlpBuilder", "relu"),
)
# Upstream's list: all of it becomes the wheel's requirements, and torch is not on it.
REQUIREMENTS = (
    "cxxfilt>=0.2.0 tqdm>=4.28.1 numpy PyYAML>=5.1 pytest>=3.5.1 packaging>=14.0 "
    "matplotlib>=3.8 pandas>=2.2.2 py-cpuinfo build ninja wheel"
)
JIT_FILES = Path(__file__).with_name("jit_files")
BUILDER = """\
from .builder import {base}


class {builder}({base}):
    BUILD_VAR = "{build_var}"
    INCLUDE_FLAG = "{flag}"
    NAME = "{name}"

    def sources(self):
        return {sources!r}
"""
NVIDIA_ONLY = """
    def is_compatible(self, verbose=False):
        return super().is_compatible() and not self.is_rocm_pytorch()
"""
SHIM = """\
import functools
import importlib
import sys


class _Lazy:
    @functools.cached_property
    def _op(self):
        try:
            return importlib.import_module("apex.op_builder").{builder}().load()
        except Exception as error:
            raise ImportError(f"{name} did not load: {{error}}") from error

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._op, name)


sys.modules[__name__] = _Lazy()
"""


def write_jit_tree(tree: Path, setup_py: Path, version: str = "1.9.0") -> str:
    """Make `tree` a git repository, on master and with a release branch. Returns the commit."""
    shutil.copytree(JIT_FILES, tree, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copyfile(setup_py, tree / "setup.py")
    write(tree / "tests/L0/run_test.py", "")
    for op in OPS:
        sources = ["csrc/host_facts.cpp"]
        if op.kernel:
            sources = [f"csrc/{op.module}.cpp", f"csrc/kernels/{op.kernel}.cu"]
            write(tree / sources[0], f'#include "module.h"\n\nKERNEL_MODULE({op.kernel})\n')
        write_builder(tree, op.name, op.build_var, sources)
    write_jit_layout(tree, version)
    git(tree, "init", "--quiet", "--initial-branch=master")
    git(tree, "add", "--all")
    git(tree, "commit", "--quiet", "-m", "Import the source")
    git(tree, "branch", APEX_BRANCH)
    serve_partial_fetches(tree)
    return git(tree, "rev-parse", "HEAD")


def write_jit_layout(tree: Path, version: str = "1.9.0") -> None:
    """What a tree of the JIT style has besides its ops."""
    for name in ("apex/git_version_info.py", *(f"op_builder/{x}.py" for x in ("__init__", "all_ops", "builder"))):
        shutil.copyfile(JIT_FILES / name, tree / name)
    write(tree / "version.txt", f"{version}\n")
    write(tree / "requirements.txt", "\n".join([*REQUIREMENTS.split(), ""]))
    write(tree / ".gitignore", "__pycache__\napex.egg-info\nbuild\ndist\n")
    write(tree / "compatibility/__init__.py", "")
    for shared in ("csrc", "op_builder"):
        (tree / "apex" / shared).symlink_to(f"../{shared}")


def write_builder(tree: Path, name: str, build_var: str, sources: list[str], *, nvidia_only: bool = False) -> None:
    """An op's builder, and the lazy shim that has its name."""
    words = build_var.removeprefix("APEX_BUILD_")
    builder = f"{words.title().replace('_', '')}Builder"
    base, flag = (
        ("CPUOpBuilder", "APEX_BUILD_CPP_OPS") if name == "apex_C" else ("CUDAOpBuilder", "APEX_BUILD_CUDA_OPS")
    )
    text = BUILDER.format(base=base, builder=builder, build_var=build_var, flag=flag, name=name, sources=sources)
    module = name if name.endswith("_C") else words.lower()
    write(tree / f"op_builder/{module}.py", text + (NVIDIA_ONLY if nvidia_only else ""))
    write(tree / f"compatibility/{name}.py", SHIM.format(builder=builder, name=name))
