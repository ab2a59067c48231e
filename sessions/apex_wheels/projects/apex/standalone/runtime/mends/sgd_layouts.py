"""FusedSGD takes parameters of any layout, such as a transposed matrix or a channels-last volume.

Upstream ends in an AttributeError about a misspelt name. Here it gets contiguous copies for the step.
Check: "sgd: *, strided tensors".
"""

from typing import Any

import torch

from . import Function, Tensor, around, mends
from ._optimizers import evaluated, for_parameters


@mends("apex.optimizers.fused_sgd")
def install(module: Any) -> None:
    around(getattr(module, "FusedSGD", None), "step", _step)


def _unsupported(parameters: list[Tensor]) -> list[Tensor]:
    layouts = (torch.contiguous_format, torch.channels_last)
    return [each for each in parameters if not any(each.is_contiguous(memory_format=layout) for layout in layouts)]


def _step(upstream: Function, optimizer: Any, closure: Function | None = None) -> Any:
    unsupported = for_parameters(optimizer, _unsupported)
    if not any(unsupported):
        return upstream(optimizer, closure)
    closure = evaluated(closure)
    originals = [(each, each.data, each.grad) for group in unsupported for each in group if each.grad is not None]
    try:
        for parameter, data, gradient in originals:
            parameter.data, parameter.grad = data.contiguous(), gradient.contiguous()
            state = optimizer.state[parameter]
            if "momentum_buffer" in state:  # a checkpoint may hold it in the parameter's layout
                state["momentum_buffer"] = state["momentum_buffer"].contiguous()
        return upstream(optimizer, closure)
    finally:
        for parameter, data, gradient in originals:
            parameter.data, parameter.grad = data.copy_(parameter.data), gradient
