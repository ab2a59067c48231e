"""Compiling a prepared tree into upstream's own wheel."""

import json
import logging
import re
import stat
import tomllib
import zipfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from apex_wheels.compile.cache import CompilerCache, open_cache
from apex_wheels.compile.clangd import write_database
from apex_wheels.compile.cmake import cmake_environment, is_driven_by_cmake
from apex_wheels.compile.explain import explain
from apex_wheels.compile.extensions import extensions_environment
from apex_wheels.compile.failure import FirstFailure
from apex_wheels.compile.launching import STANDALONE, Launcher, allowed_cpu_flags
from apex_wheels.compile.linked import refuse_ready_made
from apex_wheels.compile.programs import surroundings
from apex_wheels.compile.progress import PLAN, compiled_files, dropped_flags, read_plan
from apex_wheels.compile.standalone import flags
from apex_wheels.compile.standalone.habits import CHANGED_FLAGS
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.plan.version import UNSTATED
from apex_wheels.projects.apex.standalone import op_builder_ops
from apex_wheels.records.manifest import CacheStats, Ops
from apex_wheels.system import process
from apex_wheels.system.cores import job_budget
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.model import read_text

logger = logging.getLogger(__name__)
_PLACEHOLDER = re.compile(r"\{(version|local|sdk|targets)\}")


@dataclass(frozen=True)
class Compiled:
    unpacked: Path  # the project's own wheel
    ops: Ops
    cache: CacheStats


def compile_tree(
    job: Job, tools: Tools, tree: Path, version: Version, inputs: Mapping[str, str], log: Path
) -> Compiled:
    scratch, recipe = tree.parent, job.recipe
    _check_own_flags(job)
    identities = {
        "host": inputs["host compiler"],
        "device": inputs["device compiler"] + inputs["host compiler"],  # whose C++ library it reads
    }
    with open_cache(job.config.compiler, job.workspace.cache) as cache:
        launcher = Launcher(job, tools, scratch, cache, job.config.compiler.jobs or job_budget(), identities)
        result = _run_backend(launcher, tree, version, log, only_ask=False)
    plan, files = read_plan(scratch), compiled_files(scratch)
    with log.open("a", encoding="utf-8") as stream:
        briefly = ({key: file[key] for key in file if key not in ("directory", "command")} for file in files)
        stream.writelines(f"compiled {json.dumps(file)}\n" for file in briefly)
    write_database(job, tools, tree, finished=result.ok)
    _tell_of_changed_flags(job, scratch)
    if not result.ok:
        raise explain(launcher, tree, result, _recipe_variables(job, version, scratch / "sdk"))
    wheels = list((scratch / "output").glob("*.whl"))
    if len(wheels) != 1:
        raise StageFailed(f"The build backend reported success, but made {len(wheels)} wheels instead of one.")
    if plan.get("incompatible"):
        logger.warning(
            "%s: these ops are not prebuilt, because they report that they are incompatible: %s",
            job.title,
            ", ".join(plan["incompatible"]),
        )
    ops = Ops(style=plan["style"], prebuilt=plan["prebuilt"], jit=plan["jit"], host_only=plan["host_only"])
    if not recipe.ops and recipe.gpu_libraries is None:
        ops = ops.changed(gpu_libraries=tuple(plan.get("gpu_libraries", ())))
    if recipe.ops and not ops.prebuilt and [name.lower() for name in job.build.ops] != ["jit"]:
        raise UsageError("--ops and --skip-ops leave no op to build.", "For a JIT-only wheel, say --ops jit.")
    stats = _cache_stats(cache.name, files)
    if job.config.compiler.cache != "none" and (complaint := idle_cache(stats, plan["files"] or len(files))):
        logger.warning("%s: %s", job.title, complaint)
    unpacked = _unpack(wheels[0], scratch / "unpacked")
    refuse_ready_made(job, unpacked)
    return Compiled(unpacked, ops, stats)


def _unpack(wheel: Path, folder: Path) -> Path:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            path = Path(archive.extract(member, folder))
            is_executable = member.is_dir() or member.external_attr >> 16 & stat.S_IXUSR
            path.chmod(0o755 if is_executable else 0o644)
    return folder


def requirements_of(job: Job, tools: Tools, tree: Path, log: Path) -> list[str]:
    """What the tree's backend asks for, besides `build-system.requires`. This writes beside the tree."""
    launcher = Launcher(job, tools, tree.parent, CompilerCache(), 1, {"host": "", "device": ""})
    result = _run_backend(launcher, tree, UNSTATED, log, only_ask=True)
    if not result.ok:
        raise explain(launcher, tree, result, {})
    return list(read_plan(tree.parent)["asks_for"])


def _run_backend(launcher: Launcher, tree: Path, version: Version, log: Path, *, only_ask: bool) -> process.Result:
    job, tools, scratch = launcher.job, launcher.tools, launcher.scratch
    project, cmake = job.recipe.folder_in(tree), is_driven_by_cmake(job.recipe, tree)
    request = _request(launcher, tree) | {"builder": "cmake" if cmake else "extensions", "only_ask": only_ask}
    (scratch / "request.json").write_text(json.dumps(request), encoding="utf-8")
    env = cmake_environment(launcher) if cmake else extensions_environment(launcher, tree)
    env = surroundings(job, tools, tree, env | _recipe_variables(job, version, scratch / "sdk"), cmake=cmake)
    failure = FirstFailure(scratch, declares_extensions=not cmake)
    command: process.Command = [tools.python.executable, STANDALONE / "driver.py", scratch / "request.json"]
    result = process.run(
        command, cwd=project, env=env, log=log, on_line=failure.hear, until=failure.is_told, check=False
    )
    if not result.ok:
        process.end_work_in(scratch)
    return result


def _request(launcher: Launcher, tree: Path) -> dict[str, Any]:
    """What the driver needs to know."""
    job, recipe, scratch = launcher.job, launcher.job.recipe, launcher.scratch
    # clang cannot be given one header for gfx942:xnack+ and another for gfx942:xnack-.
    can_precompile = {"host": launcher.tools.host.is_gcc, "device": job.family.targets == job.family.chips}
    options = {"--build-option": recipe.build_options} if recipe.build_options else {}
    return {
        **_backend_of(recipe.folder_in(tree)),
        "config_settings": {**options, **recipe.config_settings},
        "hip": job.toolchain.needs_hipify,
        "distribution": recipe.distribution,
        "needs_gpu_code": bool(recipe.required_gpu_code),
        "op_selector": op_builder_ops.__file__ if recipe.jit_loader else None,
        "ops": job.build.ops,
        "skip_ops": job.build.skip_ops,
        "default_ops": recipe.ops,
        "optional_ops": recipe.optional_ops,
        "jobs": launcher.jobs,
        "may_precompile": [role for role, possible in can_precompile.items() if possible],
        "tree": str(tree),
        "scratch": str(scratch),
        "plan": str(scratch / PLAN),
        "output": str(scratch / "output"),
    }


def _tell_of_changed_flags(job: Job, scratch: Path) -> None:
    if (scratch / CHANGED_FLAGS).exists():
        changes = sorted(set((scratch / CHANGED_FLAGS).read_text(encoding="utf-8").splitlines()))
        logger.info("%s: of the project's flags, %s.", job.title, "; ".join(changes))
    if dropped := dropped_flags(scratch):
        logger.warning(
            "%s: left out %s, with which the wheel would need a newer CPU than its tag promises. "
            "If the project needs such a flag, add it to projects.%s.cpu_flags.",
            *(job.title, " ".join(dropped), job.project),
        )


def _recipe_variables(job: Job, version: Version, sdk: Path) -> dict[str, str]:
    recipe, targets = job.recipe, ";".join(job.family.targets)
    facts = {"version": str(version), "local": version.local or "", "sdk": str(sdk), "targets": targets}
    filled = {name: _PLACEHOLDER.sub(lambda found: facts[found[1]], value) for name, value in recipe.env.items()}
    stated = Version(version.public) != UNSTATED
    return filled | dict.fromkeys(recipe.version_variables if stated else (), str(version))


def idle_cache(stats: CacheStats, files: int) -> str | None:
    asked = stats.host_hits + stats.host_misses + stats.device_hits + stats.device_misses
    if files and stats.tool is None:
        return (
            "there is no compiler cache, so every build starts from nothing. "
            "Set compiler.conda_channel to a mirror of conda-forge, or install ccache"
        )
    remedy = '. Leave compiler.cache at "auto"' if stats.tool == "sccache" else ""
    return f"{stats.tool} did nothing for {files - asked} of {files} files{remedy}" if asked < files else None


def describe_cache(stats: CacheStats) -> str:
    if stats.tool is None:
        return "no compiler cache"
    device, host = stats.device_hits + stats.device_misses, stats.host_hits + stats.host_misses
    return f"{stats.tool} hits: device {stats.device_hits}/{device}, host {stats.host_hits}/{host}"


def _cache_stats(tool: str | None, files: list[dict[str, Any]]) -> CacheStats:
    count = Counter((file["role"], file["outcome"]) for file in files)
    return CacheStats(
        tool=tool,
        host_hits=count["host", "hit"],
        host_misses=count["host", "miss"],
        device_hits=count["device", "hit"],
        device_misses=count["device", "miss"],
        uncached=count["host", "uncached"] + count["device", "uncached"],
    )


def _backend_of(tree: Path) -> dict[str, Any]:
    path = tree / "pyproject.toml"
    try:
        system = tomllib.loads(read_text(path, 2**20)).get("build-system", {}) if path.is_file() else {}
    except tomllib.TOMLDecodeError as error:
        raise StageFailed(f"The tree's pyproject.toml is not valid TOML: {error}.") from None
    listed = system.get("backend-path", [])
    folders = [(tree / str(name)).resolve() for name in listed] if isinstance(listed, list) else None
    if folders is None or not all(folder.is_relative_to(tree) for folder in folders):
        raise StageFailed("`backend-path` in the tree's pyproject.toml must be a list of folders inside the tree.")
    backend = str(system.get("build-backend", "setuptools.build_meta:__legacy__"))
    return {"backend": backend, "backend_path": list(map(str, folders))}


def _check_own_flags(job: Job) -> None:
    """A project's flags for a newer CPU are dropped, but those of the settings were typed on purpose."""
    typed = [*job.recipe.host_flags, *job.recipe.device_flags, *job.build.host_flags, *job.build.device_flags]
    _, found = flags.for_any_cpu(typed, allowed_cpu_flags(job))
    if found:
        raise UsageError(
            f"With {' '.join(found)} from the settings, the wheel would need a newer CPU than its tag promises.",
            f"If every machine that installs it has one, add each to projects.{job.project}.cpu_flags.",
        )
