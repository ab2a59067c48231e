"""fused_adam_cuda: the Adam of apex.contrib, whose formula differs from FusedAdam's, and its search for overflows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from . import lists, values
from .bench import Bench, from_apex
from .bounded import Bounded
from .tables import IN_EVERY_SOURCE, ORDERS, Rows, Table, given
from .values import Values

OP = "fused_adam_cuda"
_LR, _BETA1, _BETA2, _EPS, _GRADIENT_SCALE, _STEP = 0.1, 0.75, 0.875, 0.01, 3.0, 3


def run(session: Any) -> None:
    if OP in session.prebuilt:
        Table("contrib_adam", OP, IN_EVERY_SOURCE, check, ROWS).run(session)


def check(
    bench: Bench,
    sizes: Sequence[int] = lists.SIZES,
    gradients: Values = values.near_one,
    as_list: bool = True,
    eps_outside_root: bool = True,
    bias_correction: bool = True,
    decay: float = 0.25,
) -> None:
    """The gradients have the bench's type. A float16 step also writes a float16 copy of the weights."""
    weights, mean, square = (lists.place_list(bench, values.near_one, sizes, torch.float32) for _ in range(3))
    square.buffer.abs_()
    gradient = lists.place_list(bench, gradients, sizes)
    copies = [lists.place_list(bench, values.not_finite, sizes)] if bench.dtype == torch.float16 else []

    unscaled = gradient.exact() / _GRADIENT_SCALE
    new_mean = mean.exact() * _BETA1 + unscaled * (1 - _BETA1)
    new_square = square.exact() * _BETA2 + unscaled * unscaled * (1 - _BETA2)
    divisor = new_square.sqrt() + _EPS if eps_outside_root else (new_square + _EPS).sqrt()
    correction = Bounded.of(1 - _BETA2**_STEP).sqrt() / (1 - _BETA1**_STEP) if bias_correction else 1
    new_weights = weights.exact() - (new_mean / divisor + weights.exact() * decay) * _LR * correction

    options = (_LR, _BETA1, _BETA2, _EPS, _GRADIENT_SCALE, _STEP, int(eps_outside_root), int(bias_correction), decay)
    flag = torch.zeros(1, dtype=torch.int32, device=bench.device)
    tensors = [each.tensors for each in (weights, mean, square, gradient, *copies)]

    def one_by_one() -> None:
        for weight, first, second, slope, *copy in zip(*tensors, strict=True):
            from_apex(OP, "adam")(weight, copy[0] if copy else slope[:0], first, second, slope, *options)

    together = functools.partial(from_apex(OP, "adam_mt"), 65536, flag, tensors, *options)
    bench.run(together if as_list else one_by_one, [gradient], [weights, mean, square, *copies])
    bench.compare("the first moment", mean.tensors, new_mean, torch.float32)
    bench.compare("the second moment", square.tensors, new_square, torch.float32)
    bench.compare("the weights", weights.tensors, new_weights, torch.float32)
    for copy in copies:
        bench.compare("the float16 weights", copy.tensors, new_weights)


def check_finite(bench: Bench) -> None:
    """With a stride, only every so many elements are looked at."""
    search = from_apex(OP, "strided_check_finite")
    for place, special, stride in ((0, 1.0, 1), (0, math.inf, 1), (70000, math.nan, 1), (4098, -math.inf, 3)):
        numbers = values.near_one(bench, 70001)
        numbers[place] = special
        placed, flag = bench.place(numbers), bench.place(values.zeros(bench, 1), dtype=torch.int32)
        bench.run(functools.partial(search, flag.tensor, placed.tensor, stride, 0), [placed], [flag])
        is_right = (flag.tensor != 0).all() != math.isfinite(special)
        bench.demand(is_right, f"the overflow flag is wrong for {special} at element {place:,}")


_OPTIONS: Rows = {
    "the usual options": {},
    "eps under the root": {"eps_outside_root": False},
    "no bias correction": {"bias_correction": False},
    "no decay": {"decay": 0.0},
    "gradients of every magnitude": {"gradients": values.every_magnitude},
    "inf and NaN in the gradient": {"gradients": values.not_finite},
    **ORDERS,
}
ROWS: Rows = {
    **_OPTIONS,
    **{name: row for name, row in lists.SHAPES.items() if not row.get("unusual")},
    **{f"one tensor at a time, {name}": row for name, row in given(_OPTIONS, as_list=False).items()},
    "the search for overflows": {"check": check_finite},
}
