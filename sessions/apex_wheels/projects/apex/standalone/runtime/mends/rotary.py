"""Rotary embedding takes an empty batch, and an input that spans 2^31 elements or more.

Upstream launches a grid of no blocks for the first, and its offsets overflow in the second, so it gets the sequence in
pieces. Checks: "rotary: *, an empty batch" and "rotary: *, past 2^31 elements".
"""

import functools
from typing import Any

import torch

from . import TOO_MANY, Function, Tensor, around, mends

_BY_POSITION = ("forward", "backward", "forward_cached", "backward_cached")  # (input, *tables, transpose_output)


@mends("fused_rotary_positional_embedding")
def install(library: Any) -> None:
    for name in list(vars(library)):
        if name.startswith(("forward", "backward")):
            around(library, name, functools.partial(_call, name))


def _span(tensor: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(max(reach + 1, tensor.numel()))


def _call(name: str, upstream: Function, inputs: Tensor, *more: Any) -> Tensor:
    more = tuple(each.contiguous() if torch.is_tensor(each) else each for each in more)
    if not inputs.numel():
        return torch.empty_like(inputs.flatten(1, 2) if name.endswith("_2d") else inputs)
    if _span(inputs) < TOO_MANY:
        return upstream(inputs, *more)
    if name not in _BY_POSITION or inputs[0].numel() >= TOO_MANY:
        raise RuntimeError(f"apex's rotary {name} cannot take an input that spans 2^31 elements: split the batch.")
    *tables, transposed = more
    length, batch, *rest = inputs.shape
    result = inputs.new_empty(batch, length, *rest).transpose(0, 1) if transposed else inputs.new_empty(inputs.shape)
    step = max(1, TOO_MANY // 8 // inputs[0].numel())
    for where in (slice(start, min(start + step, length)) for start in range(0, length, step)):
        result[where] = upstream(inputs[where].contiguous(), *(table[where] for table in tables), False)
    return result
