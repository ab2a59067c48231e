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

from packaging.version import Version

from apex_wheels.compile.arch_guards import refuse_missing_gpu_code
from apex_wheels.compile.cache import CompilerCache, open_cache
from apex_wheels.compile.clangd import write_database
from apex_wheels.compile.cmake import cmake_environment, is_driven_by_cmake
from apex_wheels.compile.explain import explain
from apex_wheels.compile.extensions import extensions_environment
from apex_wheels.compile.failure import FirstFailure
from apex_wheels.compile.launching import START, Launcher
from apex_wheels.compile.linked import refuse_ready_made
from apex_wheels.compile.programs import knows_only_cuda, surroundings
from apex_wheels.compile.progress import changed_flags, compiled_files, dropped_flags, read_plan
from apex_wheels.compile.standalone import files, flags
from apex_wheels.compile.standalone.formats import BuildPlan, CompiledFile, DriverRequest
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.plan.version import UNSTATED
from apex_wheels.projects.apex.standalone import op_builder_ops
from apex_wheels.records.manifest import CacheStats, Ops
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.settings import Family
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
    scratch = tree.parent
    _check_own_flags(job)
    identities = {
        "host": inputs["host compiler"],
        "device": inputs["device compiler"] + inputs["host compiler"],  # whose C++ library it reads
    }
    variables = _recipe_variables(job.recipe, job.family, version, scratch / "sdk")
    knew_only_cuda = job.toolchain.needs_hipify and knows_only_cuda(job.recipe.folder_in(tree))
    with open_cache(job.config.compiler, job.workspace.cache) as cache:
        launcher = Launcher(job, tools, scratch, cache, job.config.compiler.jobs or job_budget(), identities)
        result = _run_driver(launcher, tree, variables, log, only_ask=False)

    # These help after a failure too.
    plan, journal = read_plan(scratch), compiled_files(scratch)
    _log_journal(journal, log)
    write_database(job, tools, tree, finished=result.ok)
    _tell_of_changed_flags(job, scratch)
    if not result.ok:
        raise explain(launcher, tree, result, variables)

    wheel = _only_wheel(scratch / files.OUTPUT)
    ops = _built_ops(job, plan)
    stats = _cache_stats(cache.name, journal)
    complaint = idle_cache(stats, plan["files"] or len(journal))
    if complaint and job.config.compiler.cache != "none":
        logger.warning("%s: %s", job.title, complaint)
    unpacked = _unpack(wheel, scratch / "unpacked")
    refuse_ready_made(job.project.name, job.recipe, unpacked)
    if knew_only_cuda and not job.project.provides_torch:  # Other projects' authors have thought of AMD.
        refuse_missing_gpu_code(tree, job.recipe.empty_kernels)
    return Compiled(unpacked, ops, stats)


def requirements_of(job: Job, tools: Tools, tree: Path, log: Path) -> list[str]:
    """What the tree's backend asks for, besides `build-system.requires`. This writes beside the tree."""
    scratch = tree.parent
    launcher = Launcher(job, tools, scratch, CompilerCache(), 1, {"host": "", "device": ""})
    variables = _recipe_variables(job.recipe, job.family, UNSTATED, scratch / "sdk")
    result = _run_driver(launcher, tree, variables, log, only_ask=True)
    if not result.ok:
        raise explain(launcher, tree, result, {})
    return read_plan(scratch)["asks_for"]


def _run_driver(
    launcher: Launcher, tree: Path, variables: dict[str, str], log: Path, *, only_ask: bool
) -> process.Finished:
    """The driver runs the project's build backend in the cell's Python. `variables` are the recipe's own."""
    job, tools, scratch = launcher.job, launcher.tools, launcher.scratch
    cmake = is_driven_by_cmake(job.recipe, tree)
    request = _request(launcher, tree, cmake=cmake, only_ask=only_ask)
    (scratch / files.DRIVER_REQUEST).write_text(json.dumps(request), encoding="utf-8")
    env = cmake_environment(launcher) if cmake else extensions_environment(launcher, tree)
    env = surroundings(job.recipe, job.family, tools.python.scripts, tree, env | variables, cmake=cmake)
    failure = FirstFailure(scratch, declares_extensions=not cmake)
    result = process.run(
        [tools.python.executable, START, "driver", scratch / files.DRIVER_REQUEST],
        cwd=job.recipe.folder_in(tree),
        env=env,
        log=log,
        on_line=failure.read_line,
        until=failure.is_complete,
        check=False,
    )
    if not result.ok:
        process.end_work_in(scratch)
    return result


def _request(launcher: Launcher, tree: Path, *, cmake: bool, only_ask: bool) -> DriverRequest:
    job, recipe = launcher.job, launcher.job.recipe
    backend, backend_path = _backend_of(recipe.folder_in(tree))
    options = {"--build-option": recipe.build_options} if recipe.build_options else {}
    # clang cannot be given one header for gfx942:xnack+ and another for gfx942:xnack-.
    can_precompile = {"host": launcher.tools.host.is_gcc, "device": job.family.targets == job.family.chips}
    return {
        "backend": backend,
        "backend_path": backend_path,
        "config_settings": {**options, **recipe.config_settings},
        "only_ask": only_ask,
        "driven_by_cmake": cmake,
        "hip": job.toolchain.needs_hipify,
        "distribution": recipe.distribution,
        "needs_gpu_code": bool(recipe.required_gpu_code),
        "op_selector": op_builder_ops.__file__ if recipe.jit_loader else None,
        "ops": list(job.build.ops),
        "skip_ops": list(job.build.skip_ops),
        "default_ops": list(recipe.ops),
        "optional_ops": list(recipe.optional_ops),
        "jobs": launcher.jobs,
        "may_precompile": [role for role, possible in can_precompile.items() if possible],
        "tree": str(tree),
        "scratch": str(launcher.scratch),
    }


def _log_journal(journal: list[CompiledFile], log: Path) -> None:
    with log.open("a", encoding="utf-8") as stream:
        for file in journal:
            brief = {key: value for key, value in file.items() if key not in ("directory", "command")}
            stream.write(f"compiled {json.dumps(brief)}\n")


def _only_wheel(folder: Path) -> Path:
    wheels = list(folder.glob("*.whl"))
    if len(wheels) != 1:
        raise StageFailed(f"The build backend reported success, but made {len(wheels)} wheels instead of one.")
    return wheels[0]


def _built_ops(job: Job, plan: BuildPlan) -> Ops:
    recipe = job.recipe
    if plan.get("incompatible"):
        logger.warning(
            "%s: these ops are not prebuilt, because they report that they are incompatible: %s",
            job.title,
            ", ".join(plan["incompatible"]),
        )
    wants_jit_only = [name.lower() for name in job.build.ops] == ["jit"]
    if recipe.ops and not plan["prebuilt"] and not wants_jit_only:
        raise UsageError("--ops and --skip-ops leave no op to build.", "For a JIT-only wheel, say --ops jit.")
    ops = Ops(
        style=plan["style"],
        prebuilt=tuple(plan["prebuilt"]),
        jit=tuple(plan["jit"]),
        host_only=tuple(plan["host_only"]),
    )
    if not recipe.ops and recipe.gpu_libraries is None:  # only the build knows which libraries hold kernels
        return ops.changed(gpu_libraries=tuple(plan.get("gpu_libraries", ())))
    return ops


def _unpack(wheel: Path, folder: Path) -> Path:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            path = Path(archive.extract(member, folder))
            is_executable = member.is_dir() or member.external_attr >> 16 & stat.S_IXUSR
            path.chmod(0o755 if is_executable else 0o644)
    return folder


def _tell_of_changed_flags(job: Job, scratch: Path) -> None:
    if changes := changed_flags(scratch):
        logger.info("%s: of the project's flags, %s.", job.title, "; ".join(changes))
    if dropped := dropped_flags(scratch):
        logger.warning(
            "%s: left out %s, with which the wheel would need a newer CPU than its tag promises. "
            "If the project needs such a flag, add it to projects.%s.cpu_flags.",
            job.title,
            " ".join(dropped),
            job.project,
        )


def _recipe_variables(recipe: Recipe, family: Family, version: Version, sdk: Path) -> dict[str, str]:
    targets = ";".join(family.targets)
    facts = {"version": str(version), "local": version.local or "", "sdk": str(sdk), "targets": targets}
    filled = {name: _PLACEHOLDER.sub(lambda found: facts[found[1]], value) for name, value in recipe.env.items()}
    if Version(version.public) == UNSTATED:
        return filled
    return filled | dict.fromkeys(recipe.version_variables, str(version))


def idle_cache(stats: CacheStats, total: int) -> str | None:
    """A complaint, if the cache was not asked for each of the `total` files."""
    if total and stats.tool is None:
        return (
            "there is no compiler cache, so every build starts from nothing. "
            "Set compiler.conda_channel to a mirror of conda-forge, or install ccache"
        )
    asked = stats.host_hits + stats.host_misses + stats.device_hits + stats.device_misses
    if asked >= total:
        return None
    remedy = '. Leave compiler.cache at "auto"' if stats.tool == "sccache" else ""
    return f"{stats.tool} did nothing for {total - asked} of {total} files{remedy}"


def describe_cache(stats: CacheStats) -> str:
    if stats.tool is None:
        return "no compiler cache"
    device, host = stats.device_hits + stats.device_misses, stats.host_hits + stats.host_misses
    return f"{stats.tool} hits: device {stats.device_hits}/{device}, host {stats.host_hits}/{host}"


def _cache_stats(tool: str | None, journal: list[CompiledFile]) -> CacheStats:
    count = Counter((file["role"], file["outcome"]) for file in journal)
    return CacheStats(
        tool=tool,
        host_hits=count["host", "hit"],
        host_misses=count["host", "miss"],
        device_hits=count["device", "hit"],
        device_misses=count["device", "miss"],
        uncached=count["host", "uncached"] + count["device", "uncached"],
    )


def _backend_of(tree: Path) -> tuple[str, list[str]]:
    """The build backend, and the folders of the tree in which it may lie."""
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
    return backend, list(map(str, folders))


def _check_own_flags(job: Job) -> None:
    """A project's flags for a newer CPU are dropped, but those of the settings were typed on purpose."""
    typed = [*job.recipe.host_flags, *job.recipe.device_flags, *job.build.host_flags, *job.build.device_flags]
    _, found = flags.for_any_cpu(typed, job.cpu_flags)
    if found:
        raise UsageError(
            f"With {' '.join(found)} from the settings, the wheel would need a newer CPU than its tag promises.",
            f"If every machine that installs it has one, add each to projects.{job.project}.cpu_flags.",
        )
