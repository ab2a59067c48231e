"""The two sides of the build benchmark: apex-wheels, and what a skilled user would do without it."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from apex_wheels.compile.cache import choose_cache
from apex_wheels.environment.tools import set_up
from apex_wheels.pipeline.planner import Flags, Planner
from apex_wheels.records.cell import Cell
from apex_wheels.system.cores import job_budget
from apex_wheels.system.uv import uv_program
from tools.benchmarks.cost import Cost, measure
from tools.mirror.rehearse import targets_by_llvm

REPOSITORY = Path(__file__).parents[2]
JOBS = job_budget()
_INVOKE = (sys.executable, "-m", "invoke", "-r", str(REPOSITORY))
_OPS = ("--cpp_ext", "--cuda_ext")
_WORK_KEPT = ("ccache", "precompiled", "hipified", "headers")  # in the cache, beside what was installed
# The mirror's torch cannot load a library, so this stops just short of importing it.
_FIND_KERNEL = """\
import pathlib, sys
library = next(found for folder in sys.path for found in pathlib.Path(folder).glob("amp_C.*.so"))
assert sys.argv[1].encode() in library.read_bytes()
"""


class Builders:
    """Both use the same source, torch, hipcc and number of jobs. Their environments are installed beforehand."""

    def __init__(self, scratch: Path, cells: list[Cell]) -> None:
        self.scratch = scratch
        # From the index that has one torch for every family, as AMD's present one has.
        settings = Path(os.environ["APEX_WHEELS_CONFIG"]).read_text()
        settings = settings.replace('[torch."release/2.9"]', '[torch."release/2.9"]\nindex = ["multi-arch-archive"]')
        (scratch / "settings.toml").write_text(settings)
        os.environ.update(APEX_WHEELS_CACHE=str(scratch / "cache"), APEX_WHEELS_WORKDIR=".work")
        os.environ.update(APEX_WHEELS_CONFIG=str(scratch / "settings.toml"))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        planner = Planner(Flags(), scratch)
        self.jobs = {job.cell: job for job in planner.jobs(planner.lock(cells), cells)}
        self.tools = {cell: set_up(job) for cell, job in self.jobs.items()}
        self.ccache = choose_cache(self.jobs[cells[0]].config.compiler, scratch / "cache").program  # for both sides
        assert self.ccache, "The benchmark needs the pinned ccache, or one on PATH."
        self.patched = scratch / ".work" / "src" / "apex-release2.9"
        measure([*_INVOKE, "patch"], scratch)
        for python, tools in {cell.python: tools for cell, tools in self.tools.items()}.items():
            target = ["--python", str(tools.python.executable), "--target", f"frontend-{python}"]
            measure([uv_program(), "pip", "install", *target, "build"], scratch)

    def empty_caches(self) -> None:
        for name in _WORK_KEPT:
            shutil.rmtree(self.scratch / "cache" / name, ignore_errors=True)

    def ours(self, cells: list[Cell], work: str, *words: str, task: str = "build", **variables: str) -> Cost:
        selection = ["--python", ",".join(cell.python for cell in cells), "--gfx", ",".join(cell.gfx for cell in cells)]
        cost = measure([*_INVOKE, task, *selection, *words], self.scratch, {"APEX_WHEELS_WORKDIR": work, **variables})
        print(f"ours, {task} of {len(cells)} cell(s) in {work}: {cost.seconds:.1f} s", flush=True)
        return cost

    def ours_after_edit(self, cell: Cell, work: str, number: int) -> Cost:
        check = ["python", "-c", _FIND_KERNEL, _add_kernel(self.patched, number)]
        return self.ours([cell], work, "--source-dir", str(self.patched), "--", *check, task="shell")

    def wheel(self, cell: Cell, work: str) -> Path:
        return next(self.scratch.glob(f"{work}/dist/{cell.name}/*.whl"))

    def profile(self, work: str) -> str:
        """Seconds in each stage, and in the compilers, summed over the cells of a work folder."""
        stages: Counter[str] = Counter()
        compilers: Counter[str] = Counter()
        for result in (self.scratch / work).glob("dist/*"):
            manifest = json.loads((result / "manifest.json").read_bytes())
            stages.update({name: stage["seconds"] for name, stage in manifest["stages"].items()})
            for line in (result / "logs" / "compile.log").read_text().splitlines():
                if line.startswith("compiled {"):
                    file = json.loads(line.removeprefix("compiled "))
                    compilers[f"{file['role']} {file['outcome']}"] += file["seconds"]
        return "; job slots: ".join(
            ", ".join(f"{name} {seconds:.1f} s" for name, seconds in counted.items() if seconds >= 0.05)
            for counted in (stages, compilers)
        )

    def stock(self, cell: Cell, like: Path, *, ccache: bool = False) -> tuple[Cost, int]:
        """The cost and the wheel's size. The tree always lies at one path, which helps ccache."""
        tree, tools = self._fresh_tree("stock"), self.tools[cell]
        env = self._variables(cell) | (self._with_ccache(cell) if ccache else {})
        options = ["--wheel", "--no-isolation", *(f"-C--build-option={op}" for op in _OPS)]
        cost = measure([tools.python.executable, "-m", "build", *options], tree, env)
        wheel = next(tree.glob("dist/*.whl"))
        if targets_by_llvm(wheel) != targets_by_llvm(like):
            sys.exit(f"The two wheels of {cell.name} differ in their ops or targets, so their times do not compare.")
        print(f"stock{' with ccache' if ccache else ''}, {cell.name}: {cost.seconds:.1f} s", flush=True)
        return cost, wheel.stat().st_size

    def stock_in_place(self, cell: Cell, edit: int | None = None) -> Cost:
        """The first call builds everything, and ninja then decides what later ones compile."""
        tree = self.scratch / "in-place"
        tree, python = tree if tree.exists() else self._fresh_tree(tree.name), self.tools[cell].python.executable
        kernel = "amp_C" if edit is None else _add_kernel(tree, edit)
        cost = measure([python, "setup.py", "build_ext", "--inplace", *_OPS], tree, self._variables(cell))
        measure([python, "-c", _FIND_KERNEL, kernel], tree)
        print(f"stock in place{'' if edit is None else ', after an edit'}: {cost.seconds:.1f} s", flush=True)
        return cost

    def stock_cache_hits(self) -> tuple[int, int]:
        """Hits and misses so far."""
        command = [str(self.ccache), "--dir", str(self.scratch / "stock-ccache"), "--print-stats"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        counts = {name: int(count) for name, count in map(str.split, lines)}
        return counts["direct_cache_hit"] + counts["preprocessed_cache_hit"], counts["cache_miss"]

    def _fresh_tree(self, name: str) -> Path:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        measure(["git", "clone", self.patched, name], self.scratch)
        return self.scratch / name

    def _variables(self, cell: Cell) -> dict[str, str]:
        return self.tools[cell].variables() | {
            "MAX_JOBS": str(JOBS),
            "PYTHONPATH": str(self.scratch / f"frontend-{cell.python}"),
            "PYTORCH_ROCM_ARCH": ";".join(self.jobs[cell].family.targets),
        }

    def _with_ccache(self, cell: Cell) -> dict[str, str]:
        wrapper = self.scratch / "with-ccache" / "g++"  # torch takes only one word for CXX
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f'#!/bin/sh\nexec {self.ccache} g++ "$@"\n')
        wrapper.chmod(0o755)
        return {
            "CXX": str(wrapper),
            "PYTORCH_NVCC": f"{self.ccache} compiler_type=clang {self.tools[cell].sdk.compiler}",
            "CCACHE_DIR": str(self.scratch / "stock-ccache"),
            "CCACHE_BASEDIR": str(self.scratch),
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_SLOPPINESS": "include_file_ctime,include_file_mtime,time_macros",
        }


def _add_kernel(tree: Path, number: int) -> str:
    name = f"added_kernel_{number}"
    with (tree / "csrc" / "multi_tensor_adam.cu").open("a") as source:
        source.write(f"\n__global__ void {name}(float* value) {{ *value = {number}; }}\n")
    return name
