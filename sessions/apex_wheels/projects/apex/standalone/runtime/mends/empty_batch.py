"""The fused norms take an empty batch.

Upstream launches a grid of no blocks, which is a GPU error. One row of zeros gives the types of the results.
Check: "*_norm: *, an empty batch".
"""

from typing import Any

import torch

from . import Function, Tensor, mends
from ._norms import when_input


@mends("fused_layer_norm_cuda")
def install(library: Any) -> None:
    when_input(library, lambda inputs: not inputs.numel(), _run_one_row)


def _run_one_row(run: Function, tensors: list[Tensor], weights: list[Tensor], is_backward: bool) -> list[Tensor]:
    if len(tensors[0]):  # there are rows, but they have no width
        return run(tensors, weights)  # type: ignore[no-any-return]
    first, *others = run([None if each is None else each.new_zeros(1, *each.shape[1:]) for each in tensors], weights)
    return [first[:0], *(torch.zeros_like(each) if is_backward else each[:0] for each in others)]
