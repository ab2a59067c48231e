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
from tools.benchmarks.next_night import mirrored_dists, write_next_index
from tools.mirror import today_tree
from tools.mirror.build import CONFIG, CONFIG_2021, DEFAULT_ROOT, build_mirror, environment
from tools.mirror.pythons import installed_pythons

FAMILIES = ("gfx94X-dcgpu", "gfx950-dcgpu")
STOCK, IN_PLACE = "Stock", "In place"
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
    theirs = builders.stock(cell, builders.wheel(cell, "cold"))
    return Row.of_ratio(f"One cell, empty caches, {builders.subject.title}", ours, STOCK, theirs, 4)


def same_inputs_again(builders: Builders, cell: Cell) -> Iterator[Row]:
    ours = median(5, lambda _: builders.ours([cell], "cold"))
    theirs = median(3, lambda _: builders.stock_in_place(cell))
    yield Row("Nothing changed", ours, IN_PLACE, theirs, "under 1 s", ours.seconds < 1)

    cold = builders.wheel(cell, "cold")
    ours = median(3, lambda number: builders.ours([cell], f"cached{number}"))
    require_same_bytes(builders.wheel(cell, "cached1"), cold)
    yield Row.of_ratio("Every file cached", ours, STOCK, median(3, lambda _: builders.stock(cell, cold)), 2)


def new_torch(builders: Builders, cell: Cell, index: str) -> Row:
    cold = builders.wheel(cell, "cold")
    builders.install([cell], index)
    ours = builders.ours([cell], "new-torch")
    if libraries_in(builders.wheel(cell, "new-torch")) != libraries_in(cold):
        sys.exit("With the same headers, a new torch gave other libraries than the cold build.")
    outcomes = [file["outcome"] for file in builders.compiled_files("new-torch")]
    all_hit = outcomes == ["hit"] * len(builders.compiled_files("cold"))
    return Row("A new build of torch", ours, STOCK, builders.stock(cell, cold), "no file is compiled", all_hit)


def new_sdk_and_an_edit(builders: Builders, cell: Cell, index: str) -> Iterator[Row]:
    builders.install([cell], index)
    ours = builders.ours([cell], "new-sdk")
    yield Row("A new torch and a new SDK", ours, STOCK, builders.stock(cell, builders.wheel(cell, "new-sdk")))

    builders.ours_after_edit(cell, "edit", 0)  # makes the shell's environment, as a first session does
    ours = median(3, lambda number: builders.ours_after_edit(cell, "edit", number + 1))
    theirs = median(3, lambda number: builders.stock_in_place(cell, number + 4))
    yield Row.of_ratio("One kernel edited, until it is loaded", ours, IN_PLACE, theirs, 3)


def six_cold_cells(builders: Builders, pythons: list[str], index: str, first_of_stock: Cost) -> Row:
    """This is also the cold build for the last two cases, so it takes their SDK and their edited source."""
    first, *others = cells = [Cell(python, "release/2.9", family) for python in pythons for family in FAMILIES]
    builders.empty_caches()
    builders.install(cells, index)
    ours = builders.ours(cells[::-1], "matrix", "--source-dir", builders.patched)
    require_same_bytes(builders.wheel(first, "edit"), builders.wheel(first, "matrix"))

    # Stock's cache holds the first cell already. Its third Python costs as much as its second.
    second_family, *second_python = (builders.stock(cell, builders.wheel(cell, "matrix")) for cell in others[:3])
    theirs = sum([second_family, *second_python, *second_python], first_of_stock)
    return Row.of_ratio("3 Pythons x 2 families, empty caches", ours, STOCK, theirs, 10)


def every_case(builders: Builders, pythons: list[str], dists: list[Path]) -> Iterator[Row]:
    cell = Cell(pythons[0], "release/2.9", FAMILIES[0])
    cold = one_cold_cell(builders, cell)
    yield cold
    yield from same_inputs_again(builders, cell)
    yield new_torch(builders, cell, write_next_index(builders.folder / "new-torch-index", dists, new_sdk=False))
    next_night = write_next_index(builders.folder / "new-sdk-index", dists, new_sdk=True)
    yield from new_sdk_and_an_edit(builders, cell, next_night)
    yield six_cold_cells(builders, pythons, next_night, cold.theirs)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.matrix", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    wanted = parser.parse_args().only
    running = "{}.{}".format(*sys.version_info)
    pythons = sorted(installed_pythons(), key=lambda python: python != running)[:3]
    if len(pythons) < 3:
        sys.exit("The benchmark needs three of Python 3.10 to 3.14. Get more with `uv python install`.")
    build_mirror(DEFAULT_ROOT, pythons, print)
    dists = mirrored_dists(pythons)
    os.environ.update(environment(DEFAULT_ROOT))
    for name in ("APEX_WHEELS_CONFIG", "APEX_WHEELS_WORKDIR", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["APEX_WHEELS_CACHE"] = f"{scratch}/cache"
        for name in wanted:
            builders, cell = Builders(Path(scratch), SUBJECTS[name]), Cell(running, "release/2.9", FAMILIES[0])
            for row in every_case(builders, pythons, dists) if name == "default" else [one_cold_cell(builders, cell)]:
                print(row, flush=True)
                rows.append(row)
    print(f"\nWith {JOBS} jobs:\n\n| Case | Peer | Its time | Ours | Ratio | Goal | Busy cores |\n{'|---' * 7}|")
    print(*rows, sep="\n")
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
