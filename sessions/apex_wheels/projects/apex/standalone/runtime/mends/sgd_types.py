"""FusedSGD updates bfloat16 parameters, and refuses a type that its kernel lacks.

Upstream's class passes over all but float16 and float32 in silence. Check: "sgd: *, bfloat16 parameters".
"""

import functools
from typing import Any

import torch

from . import Function, Tensor, mends, replace
from ._optimizers import evaluated, for_parameters, state_types

_CHUNK_SIZE = 65536


@mends("apex.optimizers.fused_sgd")
def install(module: Any) -> None:
    sgd = getattr(module, "FusedSGD", None)
    replace(sgd, "step", functools.partial(_step, functools.partial(_passed_over, sgd)))


def _passed_over(sgd: Any, groups: list[list[Tensor]]) -> dict[tuple[int, Any], list[Tensor]]:
    """By group and type, the parameters for which upstream's step makes no state."""
    found: dict[tuple[int, Any], list[Tensor]] = {}
    for index, parameters in enumerate(groups):
        for each in parameters:
            if each.dtype not in (torch.float16, torch.float32) and not state_types(sgd, each.dtype, each.device):
                found.setdefault((index, each.dtype), []).append(each)
    return found


def _step(passed_over: Function, upstream: Function) -> Function:
    def step(optimizer: Any, closure: Function | None = None, *arguments: Any, **options: Any) -> Any:
        left = for_parameters(optimizer, passed_over)
        if left:  # these come first, so that a refusal finds the usual ones untouched
            closure = evaluated(closure)
            for (index, dtype), parameters in left.items():
                # One that has been cast since is upstream's to update.
                due = [each for each in parameters if each.grad is not None and each.dtype == dtype]
                _update(optimizer, optimizer.param_groups[index], due)
        return upstream(optimizer, closure, *arguments, **options)

    return step


def _update(optimizer: Any, group: dict[str, Any], parameters: list[Tensor]) -> None:
    if parameters:
        momentums, first_run = optimizer.get_momentums(parameters)
        lists = [[each.grad for each in parameters], parameters, momentums]
        flag = parameters[0].new_zeros(1, dtype=torch.int32)
        settings = [group[name] for name in ("weight_decay", "momentum", "dampening", "lr", "nesterov")]
        more = (first_run, optimizer.wd_after_momentum, 1 / optimizer.most_recent_scale)
        optimizer.multi_tensor_sgd(_CHUNK_SIZE, flag, lists, *settings, *more)
