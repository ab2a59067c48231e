"""Optimizers and multi-tensor ops take tensors of several types in one list.

The kernels read a whole list as the type of its first tensor, and upstream's optimizers put float16 and bfloat16 in
one. Here each run of one type gets its own call. Check: "*, float16 and bfloat16 in one group".
"""

import itertools
from typing import Any

import torch

from . import Function, Tensor, mends
from ._lists import NUMBERS_FOR_EACH, Lists, when_odd


@mends("amp_C")
def install(library: Any) -> None:
    when_odd(library, _one_type_at_a_time)


def _one_type_at_a_time(name: str, proceed: Function, chunk_size: int, flag: Tensor, lists: Lists, *more: Any) -> Any:
    types = [[tensor.dtype for tensor in partners] for partners in zip(*lists, strict=False)]
    ends = list(itertools.accumulate(len(list(run)) for _, run in itertools.groupby(types)))
    if len(ends) == 1 or len(set(map(len, lists))) > 1:
        return proceed(chunk_size, flag, lists, *more)
    count, results = NUMBERS_FOR_EACH.get(name, 0), []
    for run in map(slice, [0, *ends], ends):
        for_each = [numbers[run] for numbers in more[:count]]
        results.append(proceed(chunk_size, flag, [tensors[run] for tensors in lists], *for_each, *more[count:]))
    if "l2norm" not in name:
        return None
    totals, each = map(torch.cat, zip(*results, strict=True))
    return totals.norm().view(1), each
