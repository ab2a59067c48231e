"""What a build finds when it looks around: the cell's GPU and a fixed set of programs, on whichever machine it runs."""

import fnmatch
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from apex_wheels.compile.launching import STANDALONE
from apex_wheels.compile.standalone.files import CELL, STAND_INS
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.settings import Family
from apex_wheels.system.scripts import write_alias, write_script

# Every builder has these, or cannot build at all.
_USUAL_PROGRAMS = """
    [ awk basename bash cat chmod cmp comm cp cut date dd diff dirname du echo egrep env expr false fgrep find getconf
    grep gzip head hostname id install ldd ln ls md5sum mkdir mktemp mv nice nproc od paste patch printf pwd readlink
    realpath rm rmdir sed seq sh sha1sum sha256sum sleep sort stat tail tar tee test timeout touch tr true uname uniq wc
    which xargs git git-* make ninja ar as c++filt ld ld.bfd nm objcopy objdump ranlib readelf strip c++ cc g++ gcc
""".split()  # noqa: SIM905
_KNOWS_ROCM = re.compile(rb"rocm|(?<![a-z])hip", re.IGNORECASE)
_COMMENT = re.compile(rb"(^|\s)#.*", re.MULTILINE)
_IMPORTED = re.compile(rb"^\s*(?:from|import) +(\w+)", re.MULTILINE)
_PRETENDED_CUDA = "12.8"
_NVCC = """\
#!/bin/sh
case "$*" in
  "" | -V | --version) echo "Cuda compilation tools, release {version}, V{version}.0 (hipcc stands in for nvcc)" ;;
  *) exec {hipcc} "$@" ;;
esac
"""
_NVIDIA_SMI = """\
#!/bin/sh
case "$*" in
  *noheader*) ;;
  *--query-gpu*) echo "$*" | sed -E 's/.*--query-gpu[= ]([^ ]*).*/\\1/; s/,/, /g' ;;
  *) echo "GPU 0: {name}"; exit ;;
esac
echo "$*" | sed -E 's/.*--query-gpu[= ]([^ ]*).*/\\1/; s/,/, /g; s/compute_cap/{capability}/; s/(gpu_)?name/{name}/'
"""


def surroundings(
    recipe: Recipe, family: Family, scripts: Path, tree: Path, env: Mapping[str, str], *, cmake: bool
) -> dict[str, str]:
    """Lay the programs and the GPU's description out beside the tree. Returns `env`, changed to lead to them.

    `scripts` is the folder with the programs of the cell's Python.
    """
    scratch, toolchain, targets = tree.parent, family.toolchain, family.targets
    stand_ins, site = scratch / STAND_INS, scratch / "site"
    gpu_programs = toolchain.gpu_programs(targets)
    for name, output in gpu_programs.items():
        write_script(stand_ins / name, f"#!/bin/sh\nprintf '%s\\n' {shlex.quote(output)}\n")
    for name, variable in (("c++", "CXX"), ("g++", "CXX"), ("cc", "APEX_WHEELS_CC"), ("gcc", "APEX_WHEELS_CC")):
        if env.get(variable):
            write_alias(stand_ins / name, [env[variable]])
    # A project for CUDA alone builds its kernels only if it finds nvcc. CMake would go on to test that compiler.
    pretends_cuda = toolchain.needs_hipify and not cmake and knows_only_cuda(recipe.folder_in(tree))
    gpu = toolchain.gpu_properties(targets[0])
    variables = _pretend_cuda(scratch, env["PYTORCH_NVCC"], gpu) if pretends_cuda else {}
    cell = {
        "tree": str(tree),
        "targets": targets,
        "chips": family.chips,
        "gpu": gpu,
        "gpu_programs": list(gpu_programs),
        "hip": toolchain.needs_hipify,
        "pretended_cuda": _PRETENDED_CUDA if pretends_cuda else None,
        # apex's builder guesses too, but the one macro that follows from its guess is put right with the target.
        "targets_may_be_swapped": recipe.jit_loader,
    }
    (scratch / CELL).write_text(json.dumps(cell), encoding="utf-8")
    site.mkdir()
    shutil.copyfile(STANDALONE / "cell_gpu.py", site / "sitecustomize.py")
    programs = _link_programs(scratch / "programs", recipe.programs)
    search_paths = {"PATH": [stand_ins, scripts, scratch / "sdk" / "bin", programs], "PYTHONPATH": [site]}
    for name, folders in search_paths.items():
        of_the_recipe = [env[name]] if name in recipe.env else []
        variables[name] = os.pathsep.join([*map(str, folders), *of_the_recipe])
    return {**env, **variables}


def _link_programs(folder: Path, of_the_recipe: tuple[str, ...]) -> Path:
    folder.mkdir()
    wanted = re.compile("|".join(map(fnmatch.translate, (*_USUAL_PROGRAMS, *of_the_recipe))))
    for program in _programs_on_path(wanted):
        if not (folder / program.name).is_symlink():
            (folder / program.name).symlink_to(program)
    return folder


def _programs_on_path(wanted: re.Pattern[str]) -> Iterator[Path]:
    for folder in map(Path, os.get_exec_path()):
        names = os.listdir(folder) if folder.is_dir() and os.access(folder, os.R_OK) else []  # noqa: PTH208 - speed
        for program in (folder.absolute() / name for name in names if wanted.match(name)):
            poses_as_a_compiler = program.resolve().name.endswith("ccache") and not program.name.endswith("ccache")
            if program.is_file() and os.access(program, os.X_OK) and not poses_as_a_compiler:
                yield program


def knows_only_cuda(project: Path) -> bool:
    """Whether neither setup.py nor the project's modules that it imports say a word about ROCm, comments aside."""
    scripts = list(project.glob("setup.py"))
    imported = {name.decode() for script in scripts for name in _IMPORTED.findall(script.read_bytes())}
    for name in imported:
        scripts += [*project.glob(f"{name}.py"), *project.glob(f"{name}/*.py")]
    return not any(_KNOWS_ROCM.search(_COMMENT.sub(b"", script.read_bytes())) for script in scripts)


def _pretend_cuda(scratch: Path, hipcc: str, gpu: Mapping[str, object]) -> dict[str, str]:
    home = scratch / "cuda"
    home.mkdir()
    nvcc = write_script(home / "bin" / "nvcc", _NVCC.format(version=_PRETENDED_CUDA, hipcc=shlex.quote(hipcc)))
    (scratch / STAND_INS / "nvcc").symlink_to(nvcc)
    answers = _NVIDIA_SMI.format(name=gpu["name"], capability=f"{gpu['major']}.{gpu['minor']}")
    write_script(scratch / STAND_INS / "nvidia-smi", answers)
    return {"CUDA_HOME": str(home), "TORCH_CUDA_ARCH_LIST": "8.0"}  # the flags that follow from it are dropped
