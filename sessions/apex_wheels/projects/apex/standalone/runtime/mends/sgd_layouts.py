"""FusedSGD takes parameters of any layout, such as a transposed matrix or a channels-last volume.

Upstream ends in an AttributeError about a misspelt name. Here it gets contiguous copies for the step.
Check: "sgd: *, strided tensors".
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from . import Function, Tensor, mends, replace
from ._optimizers import all_in, evaluated, for_parameters


@mends("apex.optimizers.fused_sgd")
def install(module: Any) -> None:
    replace(getattr(module, "FusedSGD", None), "step", _step)


def _unsupported(groups: list[list[Tensor]]) -> list[Tensor]:
    others = (each for each in all_in(groups) if not each.is_contiguous())
    return [each for each in others if not each.is_contiguous(memory_format=torch.channels_last)]


def _step(upstream: Function) -> Function:
    def step(optimizer: Any, closure: Function | None = None, *arguments: Any, **options: Any) -> Any:
        unsupported = for_parameters(optimizer, _unsupported)
        if not unsupported:
            return upstream(optimizer, closure, *arguments, **options)
        closure = evaluated(closure)
        with _contiguous(optimizer, unsupported):
            return upstream(optimizer, closure, *arguments, **options)

    return step


@contextlib.contextmanager
def _contiguous(optimizer: Any, unsupported: list[Tensor]) -> Iterator[None]:
    originals = [(each, each.data, each.grad) for each in unsupported if each.grad is not None]
    try:
        for parameter, data, gradient in originals:
            parameter.data, parameter.grad = data.contiguous(), gradient.contiguous()
            state = optimizer.state[parameter]
            if "momentum_buffer" in state:  # a checkpoint may hold it in the parameter's layout
                state["momentum_buffer"] = state["momentum_buffer"].contiguous()
        yield
    finally:
        for parameter, data, gradient in originals:
            parameter.data, parameter.grad = data.copy_(parameter.data), gradient
