"""Every compiler call of a build that setuptools drives passes through here: PLAN (host | c | device) ARGUMENTS...

    setup.py -> launcher.py (flags) -> compiler cache -> miss.py (job slot, precompiled header) -> compiler
                                                          `-> for each pass of a HIP file: compiler cache -> miss.py

The command that the cache sees has no absolute path, so it is the same for every Python and machine.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from . import cached, calls, dependencies, files, flags, habits, spelling, system, traces

if TYPE_CHECKING:
    from .formats import ExtensionsPlan

_INCLUDES_FIRST = re.compile(r"--?include\b|-imacros")  # these take the place that a precompiled header needs


def main(plan_path: str, role: str, *given: str) -> int:
    plan: ExtensionsPlan = json.loads(Path(plan_path).read_bytes())
    scratch = plan["scratch"]
    flag_files: list[Path] = []
    arguments = list(spelling.with_files_read(list(given), flag_files))
    traces.tell_build(scratch, ((traces.READ, str(path)) for path in flag_files))
    arguments = habits.adapt(scratch, role, arguments)
    arguments = calls.drop_cpu_flags(scratch, arguments, plan["cpu_flags"])
    source = calls.only_source(arguments)
    if role == "c":
        role = "host"
        if source.endswith(".c"):  # the host compiler takes every file for C++ unless it is told
            arguments = ["-xc", *arguments]
    if source and "-o" in arguments:
        return _compile(plan, role, arguments, source)
    return _run_directly(plan, role, arguments)


def _run_directly(plan: ExtensionsPlan, role: str, arguments: list[str]) -> int:
    """Link, or answer a question. A copy of the output proves later that this build made it."""
    if "-shared" in arguments:
        arguments = [*plan["link_flags"], *flags.for_linking(arguments)]
    command = [plan["compilers"][role]["program"], *arguments]
    code, _ = system.spawn(command, env=calls.traced_environment(plan["scratch"]))
    output = flags.output_of(arguments)
    if code == 0 and Path(output).is_file():
        linked = Path(plan["scratch"], files.LINKED)
        linked.mkdir(exist_ok=True)
        shutil.copyfile(output, linked / system.digest(os.path.abspath(output)))
    return code


def _compile(plan: ExtensionsPlan, role: str, arguments: list[str], given_source: str) -> int:
    scratch, compiler = plan["scratch"], plan["compilers"][role].copy()
    given_flags, output = flags.split_command(arguments, given_source)
    output = os.path.abspath(output)
    source = flags.relocate(os.path.abspath(given_source), plan["places"])
    file_flags = _portable_flags(plan, role, given_flags, source)
    os.chdir(plan["tree"])  # the relative paths start here

    from_variables = calls.flags_from_variables()
    precompiled = _precompiled_text(scratch, source, [*file_flags, *from_variables])
    compiler["identity"] = system.digest(compiler["identity"], plan["own_code"], precompiled, from_variables)
    without_targets = [flag for flag in file_flags if "--offload-" not in flag]
    compilation = cached.Compilation(
        role,
        source,
        precompiled=precompiled,
        from_variables=from_variables,
        lists_headers=compiler["lists_headers"] and not any(flag.startswith("-M") for flag in file_flags),
        key=system.digest(compiler["identity"], without_targets, Path(source).read_bytes()),
    )

    prefix_maps = [flag for flag in compiler["hidden_flags"] if "-prefix-map=" in flag]
    os.environ["APEX_WHEELS_PREPROCESSING"] = " ".join(prefix_maps)
    cache_flags = []
    if compilation.lists_headers:
        os.environ["CCACHE_DEPEND"] = "1"
        cache_flags = dependencies.for_cache(f"{os.path.relpath(scratch)}/tmp/{os.getpid()}.d")
    # Another cell may be compiling this very file. Waiting for its result is cheaper than doing it twice.
    turn = Path(plan["turns"], system.digest(compilation.key, file_flags)) if compiler["cache"] else None
    arguments = [*file_flags, "-c", source, "-o", os.path.relpath(output)]
    return calls.compile_file(scratch, compiler, compilation, arguments, cache_flags=cache_flags, turn=turn)


def _portable_flags(plan: ExtensionsPlan, role: str, given: list[str], source: str) -> list[str]:
    """The project's flags and the cell's, with paths that start at the tree's root."""
    absolute = [f"-I{os.path.abspath(flag[2:])}" if flag.startswith("-I") and flag[2:] else flag for flag in given]
    relocated = [flags.relocate(flag, plan["places"]) for flag in absolute]
    portable = flags.for_compiling(relocated, plan["standard"], plan["wavefront"])
    portable += plan["compilers"][role]["flags"]
    if role == "device" and plan["unique_id_flag"]:  # the id would otherwise come from the absolute path, or by chance
        unique_id = int(system.digest(source), 16) % 2**63
        portable.append(f"{plan['unique_id_flag']}{unique_id}")
    return portable


def _precompiled_text(scratch: str, source: str, all_flags: list[str]) -> str:
    """The text of the source's precompiled header. It is empty if the source gets none."""
    if any(map(_INCLUDES_FIRST.match, all_flags)):
        return ""
    texts: dict[str, str] = json.loads(Path(scratch, files.PRECOMPILED_TEXTS).read_bytes())
    return texts.get(source, "")
