"""Optimizers and multi-tensor ops take tensors of 2^31 elements or more.

Upstream's sizes overflow, so it gets such a tensor in pieces. Check: "*, past 2^31 elements".
"""

from typing import Any

import torch

from . import TOO_MANY, Function, Tensor, mends
from ._lists import NUMBERS_FOR_EACH, Lists, in_pieces, repeated, sizes_of, when_odd

_ELEMENTWISE = {  # the functions that treat each element alone
    *("scale", "axpby", "sgd", "adagrad", "adam", "adam_capturable", "adam_capturable_master"),
    *("lamb_stage1_cuda", "lamb_stage2_cuda", "lars"),
    *("fused_adam", "fused_adam_capturable", "fused_adam_with_param_remainders", "adam_mt", "maybe_cast_mt"),
}


@mends("amp_C", "distributed_adam_cuda", "distributed_lamb_cuda", "fused_adam_cuda")
def install(library: Any) -> None:
    when_odd(library, _split)


def _split(name: str, proceed: Function, chunk_size: int, flag: Tensor, lists: Lists, *more: Any) -> Any:
    if max(sizes_of(lists[0])) < TOO_MANY:
        return proceed(chunk_size, flag, lists, *more)
    if name not in _ELEMENTWISE and "l2norm" not in name:
        raise RuntimeError(f"apex's {name} cannot take a tensor of 2^31 elements or more: split that parameter.")
    pieces, counts = in_pieces(lists)
    if name in _ELEMENTWISE:
        for_each = [repeated(numbers, counts) for numbers in more[: NUMBERS_FOR_EACH.get(name, 0)]]
        return proceed(chunk_size, flag, pieces, *for_each, *more[len(for_each) :])
    total, of_pieces = proceed(chunk_size, flag, pieces, *more)
    if not len(of_pieces):  # the norm of each was not asked for
        return total, of_pieces
    return total, torch.cat([part if len(part) == 1 else part.norm().view(1) for part in of_pieces.split(counts)])
