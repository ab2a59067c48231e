"""The scaled softmaxes take 2^31 scores or more.

Upstream's offsets overflow, so it gets the batch, and if need be the heads, in pieces.
Check: "*softmax: *, past 2^31 elements".
"""

from typing import Any

import torch

from . import TOO_MANY, Function, Tensor, around, mends


@mends(
    "scaled_softmax_cuda",
    "scaled_masked_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
    "generic_scaled_masked_softmax_cuda",
)
def install(library: Any) -> None:
    around(library, "forward", _in_pieces)
    around(library, "backward", _in_pieces)


def _in_pieces(upstream: Function, *arguments: Any) -> Tensor:
    *tensors, scale = arguments
    scores = tensors[0]
    if scores.numel() < TOO_MANY:
        return upstream(*arguments)
    axis = next((axis for axis in range(scores.dim() - 2) if scores.shape[axis] > 1), None)
    if axis is None:
        raise RuntimeError("apex's softmaxes take fewer than 2^31 scores for each head.")
    length = scores.shape[axis]
    fitting = max(1, TOO_MANY // 2 * length // scores.numel())
    step = 1 << (fitting.bit_length() - 1)  # the causal kernel wants a multiple of its matrices for each block
    result = torch.empty_like(scores, memory_format=torch.contiguous_format)
    for start in range(0, length, step):
        where = (slice(None),) * axis + (slice(start, start + step),)
        piece = [each[where] if each.shape[axis] > 1 else each for each in tensors]  # one mask may serve all
        result[where] = _in_pieces(upstream, *piece, scale)
    return result
