"""A table is one function that checks an op, and the rows that it is called with."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import SkipTest

import torch

from .bench import Bench, Raised
from .memory import same_bits

# A row holds the arguments of the table's function, and may also hold:
#   check                  another function to call
#   layout, order, copies  for the bench
#   unusual                no usual training does this, so the op may raise an error instead
#   once                   the case is not repeated, because it is about many sizes and not about memory
#   gibibytes              the GPU memory that it needs in float32, if that is much
#   second_gpu
Row = Mapping[str, Any]
Rows = Mapping[str, Row]

ORDERS: Rows = {
    "on a side stream": {"order": "side stream"},
    "in a graph": {"order": "graph"},
    "on a second GPU": {"second_gpu": True},
}
IN_EVERY_SOURCE = ("float32", "float16")
_FOR_THE_BENCH = ("layout", "order", "copies")
_FOR_THE_TABLE = ("check", "unusual", "once", "gibibytes", "second_gpu")


@dataclass(frozen=True)
class Table:
    group: str
    op: str  # the library whose kernels it runs
    dtypes: Sequence[str]
    check: Callable[..., None]
    rows: Rows
    repeatable: bool = True  # BLAS libraries do not promise the same bits twice

    def run(self, session: Any) -> None:
        for dtype in self.dtypes:
            for name, row in self.rows.items():
                gibibytes = row.get("gibibytes", 0) * getattr(torch, dtype).itemsize / 4
                case = functools.partial(self._verify, session, row, getattr(torch, dtype))
                session.check(self.group, f"{dtype}, {name}", case, self.op, 0 if session.under_launcher else gibibytes)

    def _verify(self, session: Any, row: Row, dtype: Any) -> str:
        if session.under_launcher and (row.get("gibibytes") or row.get("order") in ("graph", "fenced")):
            raise SkipTest("left out under a launcher")
        device = _another_gpu() if row.get("second_gpu") else session.device
        setting = {key: row[key] for key in _FOR_THE_BENCH if key in row}
        with torch.cuda.device(device) if row.get("second_gpu") else contextlib.nullcontext():
            if session.under_launcher:
                # It watches memory by itself, and slows every kernel down, so the CPU computes the reference.
                return self._try(session, row, Bench(device, "cpu", dtype, first_run=False, **setting))
            # The first run also loads the kernels, as a capture requires.
            first = Bench(device, device, dtype, first_run=True, **setting)
            first.order = "plain"
            seen = self._try(session, row, first)
            if not (row.get("once") or row.get("gibibytes")):
                repeats = first if self.repeatable else None
                self._try(session, row, Bench(device, device, dtype, first_run=False, repeats=repeats, **setting))
        return seen

    def _try(self, session: Any, row: Row, bench: Bench) -> str:
        arguments = {key: value for key, value in row.items() if key not in (*_FOR_THE_BENCH, *_FOR_THE_TABLE)}
        torch.manual_seed(0)
        try:
            row.get("check", self.check)(bench, **arguments)
        except Raised as error:
            if not row.get("unusual"):
                raise
            bench.verdict()  # on what it did before
            raise session.Refused(str(error)) from None
        if bench.repeats:
            for earlier, later in zip(bench.repeats.results, bench.results, strict=True):
                alike = same_bits(*(each.found.nan_to_num(math.nan, math.inf, -math.inf) for each in (earlier, later)))
                bench.demand(alike, f"{later.what} has other bits when the case is repeated")
        worst = bench.verdict()
        return f"the worst element used {worst:.0%} of its tolerance" if bench.results else ""


def given(rows: Rows, **arguments: Any) -> Rows:
    return {name: {**row, **arguments} for name, row in rows.items()}


def unusual(rows: Rows) -> Rows:
    return given(rows, unusual=True)


def _another_gpu() -> str:
    current = torch.cuda.current_device()
    for index in range(torch.cuda.device_count()):
        if index != current and torch.cuda.get_device_name(index) == torch.cuda.get_device_name(current):
            return f"cuda:{index}"
    raise SkipTest("there is no second GPU of this model")
