"""MLP is right for tensors that are not contiguous, and for widths that are no multiple of 4.

Upstream takes every tensor for contiguous, and at such a width adds the wrong bias to all but the first rows. Here the
layers are widened with zeros. Checks: "mlp: *, transposed tensors" and "mlp: *, odd widths and many rows".
"""

from collections.abc import Sequence
from typing import Any

import torch

from . import TOO_MANY, Function, Tensor, around, mends, packed


@mends("mlp_cuda")
def install(library: Any) -> None:
    around(library, "forward", _forward)
    around(library, "backward", _backward)


def _forward(upstream: Function, bias: int, activation: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`tensors` are the input, the weights, and then the biases."""
    widths = [len(weight) for weight in _weights(bias, tensors)]
    if tensors[0].dim() != 2 or len(tensors[0]) * max(sum(widths), tensors[0].shape[1]) >= TOO_MANY:
        raise RuntimeError("apex's MLP takes a matrix, and fewer than 2^31 activations: reshape or split the batch.")
    output, *kept = upstream(bias, activation, _prepared(bias, tensors))
    return [_cut(output, (len(output), widths[-1])), *kept]


def _backward(
    upstream: Function, bias: int, activation: int, slope: Tensor, results: Sequence[Tensor], tensors: Sequence[Tensor]
) -> list[Tensor]:
    prepared = _prepared(bias, tensors)
    prepared[0].requires_grad_(tensors[0].requires_grad)  # the kernel skips this gradient otherwise
    wide = (len(slope), len(_weights(bias, prepared)[-1]))
    slopes = upstream(bias, activation, _widened(slope, wide), [_widened(results[0], wide), *results[1:]], prepared)
    return [_cut(each, tensor.shape) for each, tensor in zip(slopes, tensors, strict=True)]


def _weights(bias: int, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors[1 : 1 + len(tensors) // 2] if bias else tensors[1:]


def _prepared(bias: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    shapes = [list(tensor.shape) for tensor in tensors]
    if bias:
        shapes[1:] = [[size + -size % 4 for size in shape] for shape in shapes[1:]]
        shapes[1][1] = tensors[1].shape[1]  # the input keeps its width
    return [_widened(tensor, shape) for tensor, shape in zip(tensors, shapes, strict=True)]


def _widened(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    padding = [side for old, new in zip(tensor.shape, shape, strict=True) for side in (new - old, 0)][::-1]
    return packed(torch.nn.functional.pad(tensor.detach(), padding) if any(padding) else tensor.detach())


def _cut(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == tuple(shape) else tensor[tuple(map(slice, shape))].clone()
