"""Why a build failed, and what to change."""

import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from apex_wheels.compile.diagnostics import first_error
from apex_wheels.compile.failure import failed_file, keep_command, lines_about, own_words
from apex_wheels.compile.launching import Launcher
from apex_wheels.compile.originals import Originals
from apex_wheels.compile.progress import compiled_files, guessed_targets, read_plan
from apex_wheels.compile.standalone import flags
from apex_wheels.plan.job import Job
from apex_wheels.plan.switches import switch_advice
from apex_wheels.records.settings import Build
from apex_wheels.system import process
from apex_wheels.system.errors import ApexWheelsError, StageFailed, UsageError

_OTHER_ERROR = re.compile(
    r"(\S+: (fatal )?|fatal )error: |nvcc fatal|ptxas .*(error|fatal)|CMake Error"
    r"|.*(undefined reference to|ld: cannot find)"
)
_KILLED = re.compile(r"Killed signal terminated program|unable to execute command: Killed|out of memory", re.IGNORECASE)
_FAILED_LINK = re.compile(r"\bld(\.\w+)?: |undefined reference to|multiple definition of")
_SIGKILL = 137
_USED_A_GPU = re.compile(r"No (HIP|CUDA) GPUs are available|Found no NVIDIA driver|CUDA driver version is insufficient")
_MISSING_HEADER = re.compile(r"error: (?:'(.+)' file not found|(\S+): No such file)")
_MISSING_LIBRARY = re.compile(r"cannot find -l([\w.+-]+)")
_MISSING_PROGRAM = re.compile(r"No such file or directory: '([\w.+-]+)'|: ([\w.+-]+): (?:command )?not found")
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)")
_SYSTEM_FOLDERS = ("/usr/include", "/usr/local/include", "/usr/lib", "/usr/lib64", "/usr/local/lib")
_PATCH = "Change that with a patch: `invoke patch` prepares a tree for it. "


def explain(launcher: Launcher, tree: Path, result: process.Finished, variables: Mapping[str, str]) -> ApexWheelsError:
    """The error to raise for a failed build. `variables` are the recipe's own."""
    return (
        _wrong_for_the_cell(launcher.job, tree, result)
        or _known_cause(launcher, result)
        or _compile_error(launcher, tree, result, variables)
    )


def _wrong_for_the_cell(job: Job, tree: Path, result: process.Finished) -> StageFailed | None:
    plan, table = read_plan(tree.parent), f"[projects.{job.project}]"
    if name := plan.get("other_name"):
        return StageFailed(
            f"The tree builds a wheel of {name}, not of {job.recipe.distribution}.",
            f"Set `distribution` under {table}. For a project without that table, `invoke recipe PATH` prints one.",
        )
    advice = switch_advice(job.project.name, job.recipe, tree) or _PATCH
    if plan.get("no_gpu_source"):
        return StageFailed(
            "Stopped before compiling: setup.py declared no GPU source file, so the wheel would be for the CPU.",
            f"{advice}If it has no kernels, set `gpu_libraries = []` under {table}.",
        )
    if guessed := guessed_targets(tree.parent):
        return StageFailed(
            f"The project compiles for {', '.join(guessed)}, but this cell is for {', '.join(job.family.chips)}. "
            "Macros and files that it chose for its own target would be wrong for the cell's.",
            f'If setup.py reads its target from a variable, set env.NAME = "{{targets}}" under {table}. '
            "Otherwise patch it to read PYTORCH_ROCM_ARCH.",
        )
    if used := _USED_A_GPU.search(result.stderr):
        cause = f"setup.py tries to use a GPU ({used[0]}), and a build only hears about the cell's:\n{result.tail(8)}"
        return StageFailed(cause, advice.strip())
    return None


def _known_cause(launcher: Launcher, result: process.Finished) -> ApexWheelsError | None:
    plan, tools = read_plan(launcher.scratch), launcher.tools
    if "refusal" in plan:
        return UsageError(plan["refusal"], "Check --ops and --skip-ops.")
    if "failure" in plan:
        return StageFailed(plan["failure"], "Leave it out with --skip-ops.")
    said = result.stdout + result.stderr
    if known := tools.toolchain.explain_failure(said, tools.sdk, tools.python.torch):
        return known
    killed = next((file["source"] for file in compiled_files(launcher.scratch) if file["code"] == _SIGKILL), None)
    if killed or result.returncode == -9 or _KILLED.search(said):
        where = f" at {killed}" if killed else ""
        return StageFailed(
            f"The compiler was killed{where}, most likely for lack of memory.",
            f"It ran {launcher.jobs} jobs at once. Lower --jobs, or give the machine more memory.",
        )
    return None


def _compile_error(
    launcher: Launcher, tree: Path, result: process.Finished, variables: Mapping[str, str]
) -> StageFailed:
    job, scratch = launcher.job, launcher.scratch
    lines = (result.stdout + result.stderr).splitlines()
    originals = Originals.of(job.source, tree)
    if file := failed_file(scratch):
        lines = lines_about(file, lines)
        folder = Path(file["directory"])
        source = folder / file["source"]
        said = "".join(f"\n{line[:300]}" for line in own_words(lines)[:5])
        fallback = f"The compiler exited with {file['code']} on {originals.name_of(source) or source}.{said}"
        cause = first_error(lines, folder, originals, source) or _other_error(lines) or fallback
        objects = flags.output_of(file["command"])
        cell_variables = launcher.tools.variables(scratch / "sdk") | job.toolchain.target_variables(job.family.targets)
        script = keep_command(file, scratch, cell_variables | dict(variables))
        again = f"To run the failing command again, on the build's copy of the sources: {script}"
    else:
        fallback = f"The build backend failed:\n{result.tail(8)}"
        cause = first_error(lines, tree, originals, None) or _other_error(lines) or fallback
        objects = "\n".join(filter(_FAILED_LINK.search, lines))  # a linker's complaint names them
        again = ""
    advice = job.toolchain.porting_advice(cause) or _where_to_get(launcher, tree, cause)
    without = way_around(job, re.findall(r"(\w+)/", objects))  # each extension's objects lie in a folder of its name
    return StageFailed(cause, "\n".join(filter(None, [without, advice, again])))


def _other_error(lines: list[str]) -> str:
    """The first error that names no line of a source, such as a linker's, with the two lines after it."""
    for at, line in enumerate(lines):
        if _OTHER_ERROR.match(line):
            return "\n".join(text[:300] for text in lines[at : at + 3])
    return ""


def way_around(job: Job, failed: Iterable[str]) -> str:
    """The command that builds without the optional ops among these; empty if there is none."""
    ops = sorted(set(failed) & set(job.recipe.optional_ops))
    if not ops:
        return ""
    cell, build = job.cell, job.build
    command = ["invoke", "build", "--python", cell.python, "--torch", cell.torch, "--gfx", cell.gfx]
    if not job.project.is_default:
        command += ["--project", job.project.name]
    if build.ops != Build().ops:
        command += ["--ops", ",".join(build.ops)]
    command += ["--skip-ops", ",".join([*build.skip_ops, *ops])]
    return f"The wheel can do without {', '.join(ops)}: {shlex.join(command)}"


def _where_to_get(launcher: Launcher, tree: Path, cause: str) -> str:
    """Advice about something that the build did not find. It is given only where it would help."""
    table = f"[projects.{launcher.job.project}]"
    header, library = _MISSING_HEADER.search(cause), _MISSING_LIBRARY.search(cause)
    name = f"lib{library[1]}.so" if library else ""
    if header:
        name = header[1] or header[2]
        own = next((path.relative_to(tree) for path in tree.rglob("*") if path.as_posix().endswith(f"/{name}")), None)
        if own:
            folder = own.as_posix().removesuffix(name) or "."
            return f'The tree has {own}. Add "-I{folder}" to host_flags and device_flags under {table}.'
    if name and launcher.tools.host.pinned_folder and _is_on_this_machine(name):
        return (
            f"This machine has {name}, but the pinned host compiler sees none of its headers and libraries. Name the "
            f'library in `host_libraries` under {table}, or set build.host_compiler = "machine".'
        )
    if name and (tree / ".gitmodules").is_file() and not launcher.job.recipe.submodules:
        return f"{name} may lie in a submodule. Set `submodules = true` under {table}."
    if module := _MISSING_MODULE.search(cause):
        return f"Add the package that holds {module[1]} to `requires` under {table}."
    program = next((found[1] or found[2] for found in _MISSING_PROGRAM.finditer(cause)), "")
    if program and shutil.which(program):
        return (
            f"A build does not see this machine's {program}. Under {table}, add a package that brings it to "
            "`requires`, or its name to `programs`."
        )
    return ""


def _is_on_this_machine(name: str) -> bool:
    folders = [*map(Path, _SYSTEM_FOLDERS), *Path("/usr").glob("*/*-linux-gnu")]
    return any((folder / name).exists() for folder in folders)
