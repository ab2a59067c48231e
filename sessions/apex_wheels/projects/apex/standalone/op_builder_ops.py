"""Chooses the ops to prebuild in a tree with an `op_builder` package. The build driver runs it inside the tree."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any


def select_ops(plan: Any) -> None:
    """Only an op's own variable is safe: `APEX_BUILD_CUDA_OPS` turns on every op, even when it is 0."""
    if not Path("op_builder", "all_ops.py").is_file():
        return
    builders = importlib.import_module("op_builder.all_ops").ALL_OPS
    wants_all = "all" in map(str.lower, plan.request["ops"])
    optional = [name for name in plan.request["optional_ops"] if name in builders]
    asked = list(builders) if wants_all else optional
    unsuited = sorted(name for name in asked if not builders[name].is_compatible())
    default = [*plan.request["default_ops"], *(name for name in optional if name not in unsuited)]
    chosen = plan.choose(builders, [name for name in builders if name not in unsuited], default)
    for name in chosen:
        if name not in builders or not builders[name].is_compatible():
            plan.declare(failure=f"The op {name} is missing from this tree, or says that it is not compatible.")
            sys.exit(1)
        os.environ[builders[name].BUILD_VAR] = "1"
    plan.declare(style="jit", prebuilt=chosen, jit=sorted(set(builders) - set(chosen)), incompatible=unsuited)
