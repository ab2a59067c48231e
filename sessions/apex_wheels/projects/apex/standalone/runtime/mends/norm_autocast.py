"""FusedLayerNorm runs under autocast.

Older sources hand the kernel a 16-bit input with 32-bit weights, which it refuses.
Check: "training: autocast and loss scaling".
"""

import inspect
from typing import Any

import torch

from . import Function, Tensor, around, mends


@mends("apex.normalization.fused_layer_norm")
def install(module: Any) -> None:
    if "autocast" not in inspect.getsource(module):  # A source that has heard of it casts for itself.
        around(getattr(module, "FusedLayerNorm", None), "forward", _forward)


def _forward(upstream: Function, layer: Any, input: Tensor) -> Tensor:
    if layer.weight is not None and input.is_cuda and torch.is_autocast_enabled():
        input = input.to(layer.weight.dtype)
    return upstream(layer, input)
