"""The two sides of the build benchmark: apex-wheels, and what a skilled user would do without it."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apex_wheels.compile.cache import choose_cache
from apex_wheels.environment.tools import set_up
from apex_wheels.pipeline.planner import Flags, Planner
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.records.cell import Cell
from apex_wheels.system.cores import job_budget
from apex_wheels.system.scripts import write_alias, write_script
from apex_wheels.system.uv import uv_program
from tools.benchmarks.cost import Cost, measure
from tools.mirror.build import DEFAULT_ROOT
from tools.mirror.rehearse import targets_by_llvm

REPOSITORY = Path(__file__).parents[2]
JOBS = job_budget()
_INVOKE = (sys.executable, "-m", "invoke", "-r", str(REPOSITORY))
_WORK_KEPT = ("ccache", "precompiled", "digests")  # in the cache, beside what was installed
_HOLDS_THE_KERNEL = """\
import importlib.util, pathlib, sys, torch
(library,) = pathlib.Path(importlib.util.find_spec("apex").origin).parent.glob("amp_C.*.so")
assert sys.argv[1].encode() in library.read_bytes()
importlib.util.module_from_spec(importlib.util.spec_from_file_location("amp_C", library))
"""


@dataclass(frozen=True)
class Subject:
    """What is built, and what stock needs in order to build the same libraries."""

    title: str
    settings: str  # the name of one of the mirror's files
    project: str = "apex"
    stock_options: Sequence[str] = ()
    stock_variables: Mapping[str, str] = field(default_factory=dict)


class Builders:
    """Both use the same source, torch, hipcc and number of jobs. Their environments are installed beforehand."""

    def __init__(self, scratch: Path, subject: Subject) -> None:
        self.scratch, self.subject = scratch, subject
        self.folder = scratch / subject.settings.removesuffix(".toml") / subject.project
        self.folder.mkdir(parents=True)
        self.patched = self.folder / ".work" / "src" / f"{subject.project}-release2.9"
        self._jobs: dict[Cell, Job] = {}
        self._tools: dict[Cell, Tools] = {}
        self._first_tools: dict[tuple[str, str], Tools] = {}
        self._ccache: str | None = None  # for both sides
        self.empty_caches()

    def install(self, cells: list[Cell], index: str = "") -> None:
        """Take torch from that index. By default it is one that has one torch for every family, as AMD's has now."""
        settings = (DEFAULT_ROOT / self.subject.settings).read_text()
        name = "next" if index else "multi-arch-archive"
        settings = settings.replace('[torch."release/2.9"]', f'[torch."release/2.9"]\nindex = ["{name}"]')
        (self.folder / "apex-wheels.toml").write_text(settings + (f'\n[indexes.next]\nurl = "{index}"\n' * bool(index)))
        planner = Planner(Flags(project=self.subject.project), self.folder)
        self._jobs = {job.cell: job for job in planner.jobs(planner.lock(cells), cells)}
        self._tools = {cell: set_up(job) for cell, job in self._jobs.items()}
        self._ccache = choose_cache(self._jobs[cells[0]].config.compiler, self.scratch / "cache").program
        assert self._ccache, "The benchmark needs the pinned ccache, or one on PATH."
        if not self.patched.exists():
            measure([*_INVOKE, "patch", "--project", self.subject.project], self.folder)

    def empty_caches(self) -> None:
        for name in _WORK_KEPT:
            shutil.rmtree(self.scratch / "cache" / name, ignore_errors=True)

    def ours(self, cells: list[Cell], work: str, *words: str | Path, task: str = "build") -> Cost:
        selection = ["--python", ",".join(cell.python for cell in cells), "--gfx", ",".join(cell.gfx for cell in cells)]
        command = [*_INVOKE, task, "--project", self.subject.project, *selection, *words]
        cost = measure(command, self.folder, {"APEX_WHEELS_WORKDIR": work})
        print(f"ours, {task} of {len(cells)} cell(s) in {work}: {cost}\n  {self._profile(work)}", flush=True)
        return cost

    def ours_after_edit(self, cell: Cell, work: str, number: int) -> Cost:
        check = ["python", "-c", _HOLDS_THE_KERNEL, _add_kernel(self.patched, number)]
        return self.ours([cell], work, "--source-dir", self.patched, "--", *check, task="shell")

    def wheel(self, cell: Cell, work: str) -> Path:
        return next(self.folder.glob(f"{work}/dist/{cell.name}/**/*.whl"))

    def compiled_files(self, work: str) -> list[dict]:
        lines = [line for log in (self.folder / work).rglob("compile.log") for line in log.read_text().splitlines()]
        return [json.loads(line.removeprefix("compiled ")) for line in lines if line.startswith("compiled {")]

    def _profile(self, work: str) -> str:
        """Seconds in each stage, and in the compilers, summed over the cells of a work folder."""
        stages: Counter[str] = Counter()
        compilers: Counter[str] = Counter()
        for manifest in (self.folder / work / "dist").rglob("manifest.json"):
            stages.update(
                {name: stage["seconds"] for name, stage in json.loads(manifest.read_bytes())["stages"].items()}
            )
        for file in self.compiled_files(work):
            compilers[f"{file['role']} {file['outcome']}"] += file["seconds"]
        return "; job slots: ".join(
            ", ".join(f"{name} {seconds:.1f} s" for name, seconds in counted.items() if seconds >= 0.05)
            for counted in (stages, compilers)
        )

    def stock(self, cell: Cell, like: Path) -> Cost:
        """A wheel through ccache, from a fresh tree at one fixed path. It must hold the same GPU code as `like`."""
        tree = self.folder / "stock"
        shutil.rmtree(tree, ignore_errors=True)
        measure(["git", "clone", self.patched, tree], self.folder)
        options = ["--wheel", "--no-isolation", *(f"-C--build-option={each}" for each in self.subject.stock_options)]
        script = tree / "setup.py"  # without ninja, torch compiles on one core
        script.write_text(script.read_text().replace("use_ninja=False", "use_ninja=True"))
        cost = measure(
            [self._stock_tools(cell).python.executable, "-m", "build", *options], tree, self._stock_variables(cell)
        )
        if targets_by_llvm(next(tree.glob("dist/*.whl"))) != targets_by_llvm(like):
            sys.exit(f"The two wheels of {cell.name} differ in their ops or targets, so their times do not compare.")
        print(f"stock, {cell.name}: {cost}; {self._take_cache_counts()}", flush=True)
        return cost

    def _take_cache_counts(self) -> str:
        command = [str(self._ccache), "--dir", self.folder / "stock-ccache", "--print-stats", "--zero-stats"]
        counts = dict(re.findall(r"(\w+)\t(\d+)", subprocess.check_output(command, text=True)))
        hits, misses = (
            int(counts["direct_cache_hit"]) + int(counts["preprocessed_cache_hit"]),
            int(counts["cache_miss"]),
        )
        if hits + misses < len(self.compiled_files("cold")):
            sys.exit(f"Stock's ccache was asked for only {hits + misses} files, so it is no fair peer.")
        return f"{hits} hits and {misses} misses"

    def stock_in_place(self, cell: Cell, edit: int | None = None) -> Cost:
        """In the tree of the last stock build, where ninja decides what to compile."""
        tree, python = self.folder / "stock", self._stock_tools(cell).python.executable
        env = self._stock_variables(cell) | {"CCACHE_DISABLE": "1"}  # it would only cost time here
        kernel = None if edit is None else _add_kernel(tree, edit)
        cost = measure([python, "setup.py", "build_ext", "--inplace", *self.subject.stock_options], tree, env)
        if kernel:
            cost += measure([python, "-c", _HOLDS_THE_KERNEL, kernel], tree, env)
        print(f"stock in place{', after an edit' if kernel else ''}: {cost}", flush=True)
        return cost

    def _stock_tools(self, cell: Cell) -> Tools:
        """A user upgrades torch in place, so the environment and the SDK stay as long as the SDK's version does."""
        tools = self._tools[cell]
        return self._first_tools.setdefault((cell.python, tools.sdk.version), tools)

    def _stock_variables(self, cell: Cell) -> dict[str, str]:
        """Links give torch and the SDK one path, whatever their Python and version, so that ccache can hit."""
        tools, (target,) = self._stock_tools(cell), self._jobs[cell].family.targets
        frontend = self.scratch / f"frontend-{cell.python}"
        if not frontend.exists():
            where = ["--python", str(tools.python.executable), "--target", str(frontend)]
            measure([uv_program(), "pip", "install", *where, "build"], self.scratch)
        packages = _link(self.folder / "packages", self._tools[cell].torch.folder.parent)
        variables = tools.variables(_link(self.folder / "sdk", tools.sdk.home))
        # apex's builders ask this for the GPU.
        rocminfo = f"#!/bin/sh\necho 'Name: {target}'\necho 'Wavefront Size: 64'\n"
        programs = write_script(self.folder / "bin" / "rocminfo", rocminfo).parent
        return {
            **variables,
            **self.subject.stock_variables,
            "PATH": f"{programs}{os.pathsep}{variables['PATH']}",
            "MAX_JOBS": str(JOBS),
            "PYTHONPATH": f"{frontend}{os.pathsep}{packages}",
            "PYTORCH_ROCM_ARCH": target,
            "CXX": str(write_alias(self.folder / "with-ccache" / "g++", [str(self._ccache), "g++"])),
            "PYTORCH_NVCC": f"{self._ccache} compiler_type=clang {self.folder}/sdk/bin/hipcc",
            "CCACHE_DIR": str(self.folder / "stock-ccache"),
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_SLOPPINESS": "include_file_ctime,include_file_mtime,time_macros",
        }


def _link(link: Path, target: Path) -> Path:
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    return link


def _add_kernel(tree: Path, number: int) -> str:
    name = f"added_kernel_{number}"
    with (tree / "csrc" / "multi_tensor_adam.cu").open("a") as source:
        source.write(f"\n__global__ void {name}(float* value) {{ *value = {number}; }}\n")
    return name
