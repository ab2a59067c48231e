"""The scaled softmaxes take tensors of any layout, masks of any type, an empty batch, and any number of keys.

Upstream takes every tensor for contiguous, and loads four keys at once from a long row, wherever that ends.
Checks: "*softmax: *, transposed tensors", "*softmax: *, an empty batch" and "*softmax: *, odd numbers of keys".
"""

import functools
import math
from typing import Any

import torch

from . import Function, Tensor, around, mends, packed

_LOADED_SINGLY = 64  # keys


@mends("scaled_softmax_cuda", "scaled_masked_softmax_cuda", "scaled_upper_triang_masked_softmax_cuda")
def install(library: Any) -> None:
    around(library, "forward", functools.partial(_call, True))
    around(library, "backward", functools.partial(_call, False))


def _call(is_forward: bool, upstream: Function, *arguments: Any) -> Tensor:
    *tensors, scale = arguments
    scores = tensors[0]
    if not scores.numel():
        return torch.empty_like(scores)
    if is_forward:  # a mask is read as bytes
        tensors[1:] = [mask if mask.itemsize == 1 else mask != 0 for mask in tensors[1:]]
    keys = scores.shape[-1]
    extra = -keys % 4 if keys > _LOADED_SINGLY else 0
    if not extra:
        return upstream(*map(packed, tensors), scale)
    is_causal = scores.dim() == 3  # its matrices must stay square, and it never looks at the later keys
    padding = (0, extra, 0, extra * is_causal)
    unseen = math.copysign(math.inf, -scale) if is_forward and not is_causal else 0
    padded = [
        torch.nn.functional.pad(each, padding, value=0 if index else unseen) for index, each in enumerate(tensors)
    ]
    return upstream(*map(packed, padded), scale)[..., : scores.shape[-2], :keys].contiguous()
