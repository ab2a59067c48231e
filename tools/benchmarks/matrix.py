"""Build speed beside the best peer for each case, on the mirror. It needs three Pythons and an idle machine."""

import argparse
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.records.cell import Cell
from tools.benchmarks.builders import JOBS, Builders, Subject
from tools.benchmarks.cost import Cost, median
from tools.benchmarks.next_night import write_next_index
from tools.mirror import today_tree
from tools.mirror.build import CONFIG, CONFIG_2021, DEFAULT_ROOT, build_mirror, environment
from tools.mirror.pythons import installed_pythons

FAMILIES = ("gfx94X-dcgpu", "gfx950-dcgpu")
STOCK, WITH_CCACHE, IN_PLACE = "Stock", "Stock with ccache", "In place"
_RECIPE = DEFAULT_PROJECT.recipe_table()
_OP_SWITCHES = {f"APEX_BUILD_{today_tree.OPS[op][0]}": "1" for op in (*_RECIPE["ops"], *_RECIPE["optional_ops"])}
SUBJECTS = {
    "default": Subject("the default ops", CONFIG, stock_variables=_OP_SWITCHES),
    "short": Subject("the two ops of 2021", CONFIG_2021, stock_options=("--cpp_ext", "--cuda_ext")),
    "scatter": Subject("torch-scatter", CONFIG, "torch_scatter", stock_variables={"FORCE_ONLY_CUDA": "1"}),
}


@dataclass(frozen=True)
class Row:
    case: str
    ours: Cost
    peer: str
    theirs: Cost
    goal: str = ""
    met: bool = True

    @classmethod
    def of_ratio(cls, case: str, ours: Cost, peer: str, theirs: Cost, goal: int) -> "Row":
        return cls(case, ours, peer, theirs, f"{goal}x", theirs.seconds >= goal * ours.seconds)

    def __str__(self) -> str:
        times = f"{self.theirs.seconds:.1f} s | {self.ours.seconds:.1f} s"
        ratio, goal = self.theirs.seconds / self.ours.seconds, self.goal + ("" if self.met else ", missed")
        cores = f"{self.theirs.busy_cores:.1f}, {self.ours.busy_cores:.1f}"
        return f"| {self.case} | {self.peer} | {times} | {ratio:.1f}x | {goal} | {cores} |"


def require_same_bytes(one: Path, other: Path) -> None:
    if one.read_bytes() != other.read_bytes():
        sys.exit(f"{one} differs from {other}, which was built from empty caches.")


def libraries_in(wheel: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.endswith(".so")}


def one_cold_cell(builders: Builders, cell: Cell) -> Row:
    builders.install([cell])
    ours = builders.ours([cell], "cold")
    print(f"Profile: {builders.profile('cold')}", flush=True)
    theirs = builders.stock(cell, builders.wheel(cell, "cold"))
    return Row.of_ratio(f"One cell, empty caches, {builders.subject.title}", ours, STOCK, theirs, 4)


def after_a_cold_cell(builders: Builders, cell: Cell) -> Iterator[Row]:
    """The cases in which most of the work has been done before."""
    builders.stock_in_place(cell)
    theirs = median(3, lambda _: builders.stock_in_place(cell))
    ours = median(5, lambda _: builders.ours([cell], "cold"))
    yield Row("Nothing changed", ours, IN_PLACE, theirs, "under 1 s", ours.seconds < 1)

    builders.ours_after_edit(cell, "edit", 0)  # makes the shell's environment, as a first session does
    ours = median(3, lambda number: builders.ours_after_edit(cell, "edit", number + 1))
    print(f"Profile: {builders.profile('edit')}", flush=True)
    theirs = median(3, lambda number: builders.stock_in_place(cell, number + 4))
    yield Row.of_ratio("One kernel edited, until it is imported", ours, IN_PLACE, theirs, 3)


def with_warm_caches(builders: Builders, cell: Cell) -> Iterator[Row]:
    """Both sides' caches hold this cell. It ends with empty ones on our side."""
    cold = builders.wheel(cell, "cold")
    ours = median(3, lambda number: builders.ours([cell], f"cached{number}"))
    print(f"Profile: {builders.profile('cached1')}", flush=True)
    require_same_bytes(builders.wheel(cell, "cached1"), cold)
    theirs = median(3, lambda _: builders.stock(cell, cold, ccache=True))
    yield Row.of_ratio("Every file cached", ours, WITH_CCACHE, theirs, 2)

    builders.install([cell], write_next_index(builders.folder / "torch", cell.python, "gfx942", new_sdk=False))
    ours = builders.ours([cell], "new-torch")
    print(f"Profile: {builders.profile('new-torch')}", flush=True)
    if libraries_in(builders.wheel(cell, "new-torch")) != libraries_in(cold):
        sys.exit("With the same headers, a new torch gave other libraries than the cold build.")
    none_compiled = all(file["outcome"] == "hit" for file in builders.compiled_files("new-torch"))
    theirs = builders.stock(cell, cold, ccache=True)
    yield Row("A new build of torch", ours, WITH_CCACHE, theirs, "no file is compiled", none_compiled)

    builders.install([cell], write_next_index(builders.folder / "sdks", cell.python, "gfx942", new_sdk=True))
    ours = builders.ours([cell], "new-sdk")
    print(f"Profile: {builders.profile('new-sdk')}", flush=True)
    yield Row("A new torch and a new SDK", ours, WITH_CCACHE, builders.stock(cell, cold, ccache=True))
    builders.empty_caches()
    builders.ours([cell], "new-sdk-cold")
    require_same_bytes(builders.wheel(cell, "new-sdk"), builders.wheel(cell, "new-sdk-cold"))
    builders.empty_caches()


def whole_comparison(builders: Builders, pythons: list[str]) -> Iterator[Row]:
    cell, second_family = (Cell(pythons[0], "release/2.9", family) for family in FAMILIES)
    yield one_cold_cell(builders, cell)
    yield from after_a_cold_cell(builders, cell)
    one_python = builders.stock(cell, builders.wheel(cell, "cold"), ccache=True)
    yield from with_warm_caches(builders, cell)

    # The edited source serves here, so that this is also the cold build with which the edit's wheel is compared.
    cells = [Cell(python, "release/2.9", family) for family in FAMILIES[::-1] for python in pythons[::-1]]
    builders.install(cells)
    ours = builders.ours(cells, "matrix", "--source-dir", builders.patched)
    print(f"Profile: {builders.profile('matrix')}", flush=True)
    require_same_bytes(builders.wheel(cell, "edit"), builders.wheel(cell, "matrix"))
    one_python += builders.stock(second_family, builders.wheel(second_family, "matrix"), ccache=True)
    # Each Python has its torch at another path, so stock's cache shares nothing between them.
    theirs = one_python + one_python + one_python
    yield Row.of_ratio("3 Pythons x 2 families, empty caches", ours, f"{WITH_CCACHE}, one Python x 3", theirs, 10)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.matrix", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    wanted = parser.parse_args().only
    running = "{}.{}".format(*sys.version_info)
    pythons = sorted(installed_pythons(), key=lambda python: python != running)[:3]
    if len(pythons) < 3:
        sys.exit("The benchmark needs three of Python 3.10 to 3.14. Get more with `uv python install`.")
    build_mirror(DEFAULT_ROOT, pythons, print)
    os.environ.update(environment(DEFAULT_ROOT))
    for name in ("APEX_WHEELS_CONFIG", "APEX_WHEELS_WORKDIR", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["APEX_WHEELS_CACHE"] = f"{scratch}/cache"
        for name in wanted:
            builders, cell = Builders(Path(scratch), SUBJECTS[name]), Cell(running, "release/2.9", FAMILIES[0])
            for row in whole_comparison(builders, pythons) if name == "default" else [one_cold_cell(builders, cell)]:
                print(row, flush=True)
                rows.append(row)
    print(f"\nWith {JOBS} jobs:\n\n| Case | Peer | Its time | Ours | Ratio | Goal | Busy cores |\n{'|---' * 7}|")
    print(*rows, sep="\n")
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
