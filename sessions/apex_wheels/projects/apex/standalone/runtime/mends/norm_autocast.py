"""FusedLayerNorm runs under autocast.

Older sources hand the kernel a 16-bit input with 32-bit weights, which it refuses.
Check: "training: autocast and loss scaling".
"""

from typing import Any

import torch

from . import Function, Tensor, mends, replace


@mends("apex.normalization.fused_layer_norm")
def install(module: Any) -> None:
    replace(getattr(module, "FusedLayerNorm", None), "forward", _forward)


def _forward(upstream: Function) -> Function:
    refused: set[tuple[Any, Any]] = set()  # The types of input and weight that this source does not cast by itself.

    def forward(layer: Any, input: Tensor, *more: Any, **options: Any) -> Tensor:
        if not torch.is_autocast_enabled() or layer.weight is None or not input.is_cuda:
            return upstream(layer, input, *more, **options)
        types = input.dtype, layer.weight.dtype
        if types not in refused:
            try:
                return upstream(layer, input, *more, **options)
            except RuntimeError as error:
                if types[0] == types[1] or isinstance(error, torch.OutOfMemoryError):
                    raise
        output = upstream(layer, input.to(layer.weight.dtype), *more, **options)
        refused.add(types)
        return output

    return forward
