"""Build speed beside the best peer for each case, on the mirror. It needs three Pythons and an idle machine."""

import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from apex_wheels.records.cell import Cell
from tools.benchmarks.builders import JOBS, REPOSITORY, Builders
from tools.benchmarks.cost import Cost, measure, median
from tools.mirror.build import DEFAULT_ROOT, build_mirror, environment
from tools.mirror.pythons import installed_pythons

FAMILIES = ("gfx94X-dcgpu", "gfx950-dcgpu", "gfx90a", "gfx110X-all", "gfx1151", "gfx120X-all")
STOCK, WITH_CCACHE, IN_PLACE = "stock", "stock with ccache", "stock in place"


@dataclass(frozen=True)
class Row:
    case: str
    ours: Cost
    peer: str
    theirs: Cost
    goal: float | None = None  # a ratio
    limit: float | None = None  # seconds

    @property
    def met(self) -> bool:
        return self.theirs.seconds / self.ours.seconds >= (self.goal or 0) and self.ours.seconds < (self.limit or 1e9)

    def __str__(self) -> str:
        goal = f"{self.goal}x" if self.goal else f"{self.limit} s" if self.limit else ""
        return (
            f"| {self.case} | {self.peer} | {self.theirs.seconds:.1f} s | {self.ours.seconds:.2f} s "
            f"| {self.theirs.seconds / self.ours.seconds:.1f}x | {goal}{'' if self.met else ', missed'} "
            f"| {self.theirs.memory / 1e9:.1f} / {self.ours.memory / 1e9:.1f} GB |"
        )


def compare(builders: Builders, pythons: list[str]) -> tuple[list[Row], bool]:
    """The rows, and whether all our builds of one cell gave the same bytes."""
    whole = list(builders.jobs)
    small = [cell for cell in whole if cell.python in pythons[:3] and cell.gfx in FAMILIES[:2]]
    one = small[0]
    ours = partial(builders.ours, [one])

    cold = ours("cold")
    cached = median(3, lambda number: ours(f"cached{number}"))
    unchanged = median(5, lambda _: ours("cached1"))
    replayed = median(5, lambda _: ours("cached1", APEX_WHEELS_LOCK="cold/lock.json"))
    builders.ours_after_edit(one, "edit", 0)  # makes the shell's environment, as a first session does
    edited = median(3, lambda number: builders.ours_after_edit(one, "edit", number + 1))
    builders.empty_caches()
    matrix = builders.ours(small, "small")
    builders.empty_caches()
    everything = builders.ours(whole, "whole")
    for work in ("cold", "cached0", "edit", "small", "whole"):
        print(f"Profile of {work}: {builders.profile(work)}", flush=True)
    folders = ("cold", "cached0", "small", "whole")
    same = len({builders.wheel(one, work).read_bytes() for work in folders}) == 1
    same &= all(
        builders.wheel(cell, "small").read_bytes() == builders.wheel(cell, "whole").read_bytes() for cell in small
    )

    def stock(cell: Cell, *, ccache: bool = False) -> Cost:
        cost, size = builders.stock(cell, builders.wheel(cell, "whole"), ccache=ccache)
        sizes.setdefault(cell, size)
        return cost

    sizes: dict[Cell, int] = {}
    builders.stock_in_place(one)
    stock_unchanged = median(3, lambda _: builders.stock_in_place(one))
    stock_edited = median(3, lambda number: builders.stock_in_place(one, number))
    plain = [stock(cell) for cell in small]
    with_ccache = [stock(cell, ccache=True) for cell in small]
    print("Stock's ccache had {} hits and {} misses".format(*builders.stock_cache_hits()))
    warm = stock(one, ccache=True)
    single = Cost(statistics.mean(cost.seconds for cost in plain), plain[0].memory)
    # A stock build costs a fixed part and a part for each target.
    targets = {cell: len(job.family.targets) for cell, job in builders.jobs.items()}
    widest = max(whole, key=targets.__getitem__)
    per_target = (stock(widest).seconds - single.seconds) / (targets[widest] - 1)
    extrapolated = Cost(sum(single.seconds + per_target * (count - 1) for count in targets.values()), single.memory)
    print(
        f"Wheel size: stock {sizes[one] / 1e6:.2f} MB, ours {builders.wheel(one, 'cold').stat().st_size / 1e6:.2f} MB"
    )
    return [
        Row("One kernel file edited", edited, IN_PLACE, stock_edited, goal=2),
        Row("One cell, empty caches", cold, STOCK, single, goal=3.5),
        Row("3 Pythons x 2 families, empty caches", matrix, STOCK, Cost.of_all(plain), goal=8),
        Row("The same", matrix, WITH_CCACHE, Cost.of_all(with_ccache), goal=2),
        Row(f"{len(pythons)} Pythons x 6 families, empty caches", everything, "stock, extrapolated", extrapolated, 15),
        Row("One cell, all files cached", cached, STOCK, single, goal=50),
        Row("The same", cached, WITH_CCACHE, warm),
        Row("Nothing changed", unchanged, IN_PLACE, stock_unchanged, limit=1),
        Row("The same, from a lock", replayed, IN_PLACE, stock_unchanged, limit=1),
    ], same


def main() -> int:
    pythons = sorted(installed_pythons(), key=lambda python: python != "{}.{}".format(*sys.version_info))
    if len(pythons) < 3:
        sys.exit("The benchmark needs three of Python 3.10 to 3.14. Get more with `uv python install`.")
    build_mirror(DEFAULT_ROOT, pythons, print)
    os.environ.update(environment(DEFAULT_ROOT))
    cells = [Cell(python, "release/2.9", family) for family in FAMILIES for python in pythons]
    with tempfile.TemporaryDirectory() as name:
        rows, same = compare(Builders(Path(name), cells), pythons)
    print(f"\n{JOBS} jobs. Our builds of each cell gave {'the same' if same else 'DIFFERENT'} bytes.\n")
    print("| Case | Peer | Its time | Ours | Ratio | Goal | Peak memory, peer / ours |\n|---|---|---|---|---|---|---|")
    print(*rows, sep="\n")
    met = [same, *(row.met for row in rows)]
    for listing in (["nox", "-l"], ["invoke", "matrix"]):
        command = [sys.executable, "-m", *listing]
        seconds = statistics.median(measure(command, REPOSITORY, {"APEX_WHEELS_CONFIG": ""}).seconds for _ in range(5))
        met.append(seconds < 1)
        print(f"| `{' '.join(listing)}` | | | {seconds:.2f} s | | 1 s{'' if met[-1] else ', missed'} | |")
    print("\nEvery goal is met." if all(met) else f"\n{met.count(False)} goal(s) missed.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
