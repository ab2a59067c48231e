"""Every compiler call of a build that CMake drives passes through here: PLAN COMPILER ARGUMENTS...

    CMake -> cmake_launcher.py -> compiler cache -> miss.py (job slot) -> compiler

CMake names the compiler itself, and nearly all of its flags are left alone.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from . import cached, calls, habits, system

if TYPE_CHECKING:
    from .formats import CompilerPlan, LauncherPlan


def main(plan_path: str, program: str, *given: str) -> int:
    plan: LauncherPlan = json.loads(Path(plan_path).read_bytes())
    scratch = plan["scratch"]
    program = shutil.which(program) or program
    arguments = habits.adapt(scratch, "cmake", list(given))
    is_probe = not {"CMakeTmp", "CMakeScratch"}.isdisjoint(Path.cwd().parts)
    if not is_probe:
        arguments = calls.drop_cpu_flags(scratch, arguments, plan["cpu_flags"])
    source = calls.only_source(arguments)
    leads_back_here = Path(program).parent == Path(scratch, "bin")
    if is_probe or leads_back_here or not source:
        os.execve(program, [program, *arguments], calls.traced_environment(scratch))

    # CMake's HIP language calls clang++ itself, and may give it a .cpp file.
    for_gpu = source.endswith(calls.DEVICE_SUFFIXES) or any(word.startswith("--offload-arch") for word in arguments)
    role = "device" if Path(program).name == "hipcc" or for_gpu else "host"
    compiler = _named_compiler(plan, role, program)
    compilation = cached.Compilation(role, source, as_given=True)
    return calls.compile_file(scratch, compiler, compilation, [*arguments, *compiler["flags"]])


def _named_compiler(plan: LauncherPlan, role: str, program: str) -> CompilerPlan:
    """The role's plan, completed with the program that CMake named."""
    planned, name = plan["compilers"][role], Path(program).name
    stand_in = Path(planned["stand_in"]).with_name(name)  # a cache tells C from C++ by the compiler's name
    with contextlib.suppress(FileExistsError):
        os.link(planned["stand_in"], stand_in)
    from_variables = [word.replace(plan["scratch"], "") for word in calls.flags_from_variables()]
    return {
        **planned,
        "program": program,
        "kind": "clang" if name == "hipcc" or "clang" in name else "gcc",
        "stand_in": str(stand_in),
        "identity": system.digest(planned["identity"], plan["own_code"], name, from_variables),
    }
