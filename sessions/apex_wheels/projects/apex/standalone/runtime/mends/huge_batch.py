"""The fused norms take an input of 2^31 elements or more.

Upstream's offsets overflow, so it gets the rows in pieces. Check: "*_norm: *, past 2^31 elements".
"""

from typing import Any

import torch

from . import TOO_MANY, Function, Tensor, mends
from ._norms import when_input

_PIECE = TOO_MANY // 32


@mends("fused_layer_norm_cuda")
def install(library: Any) -> None:
    when_input(library, lambda inputs: inputs.numel() >= TOO_MANY, _run_in_pieces)


def _run_in_pieces(run: Function, tensors: list[Tensor], weights: list[Tensor], is_backward: bool) -> list[Tensor]:
    rows, width = len(tensors[0]), tensors[0][0].numel()
    if width > _PIECE:
        raise RuntimeError(f"With 2^31 elements or more, the fused norms take rows of up to {_PIECE:,}, not {width:,}.")
    step = _PIECE // width
    pieces = (
        (slice(start, start + step), [None if each is None else each[start : start + step] for each in tensors])
        for start in range(0, rows, step)
    )
    if not is_backward:
        results: list[Tensor] = []
        for where, piece in pieces:
            parts = run(piece, weights)
            results = results or [part.new_empty(rows, *part.shape[1:]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[where] = part
        return results
    # In float32, so that the sums over all rows are rounded only once.
    input_gradient, wide_weights = torch.empty_like(tensors[-1]), list(map(_widened, weights))
    sums = list(map(torch.zeros_like, wide_weights))
    for where, piece in pieces:
        input_gradient[where], *parts = run(list(map(_widened, piece)), wide_weights)
        for total, part in zip(sums, parts, strict=True):
            total.add_(part)
    return [input_gradient, *(total.to(weight.dtype) for total, weight in zip(sums, weights, strict=True))]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor is not None and tensor.itemsize < 4 else tensor
