"""FusedNovoGrad takes gradients that are missing in some steps.

Upstream keeps a group's running norms in the order of the parameters that had a gradient in the first step. Here the
norms of idle parameters wait in the group's `idle_norms`, which is saved with it.
Check: "novograd: *, a *gradient that*".
"""

import math
from typing import Any

import torch

from . import Function, Tensor, mends, replace
from ._optimizers import evaluated

_NORMS, _IDLE = "exp_avg_sq", "idle_norms"  # the second is by position, with None for no gradient so far


@mends("apex.optimizers.fused_novograd")
def install(module: Any) -> None:
    replace(getattr(module, "FusedNovoGrad", None), "step", _step)


def _step(upstream: Function) -> Function:
    """Looking at every gradient would take 5% of the step. So a lost one is left to upstream's assertion to find."""

    def step(optimizer: Any, closure: Function | None = None, *arguments: Any, **options: Any) -> Any:
        closure, steps = closure and evaluated(closure), []
        for group in optimizer.param_groups:
            steps.append(group.get("step"))
            if _IDLE not in group or not __debug__ or (group[_IDLE] and _has_woken(group)):
                _line_up(group, optimizer.state)
        try:
            return upstream(optimizer, closure, *arguments, **options)
        except AssertionError:
            return _go_on(lambda: upstream(optimizer, closure, *arguments, **options), optimizer, steps)

    return step


def _has_woken(group: dict[str, Any]) -> bool:
    return any(group["params"][index].grad is not None for index in group[_IDLE])


def _go_on(take_step: Function, optimizer: Any, steps: list[int | None]) -> Any:
    """From the group at which upstream stopped: the last one that has counted this step."""
    groups = optimizer.param_groups
    failed = max((index for index, group in enumerate(groups) if group.get("step") != steps[index]), default=0)
    groups[failed]["step"] = steps[failed]
    for group in groups[failed:]:
        _line_up(group, optimizer.state)
    optimizer.param_groups = groups[failed:]
    try:
        return take_step()
    finally:
        optimizer.param_groups = groups


def _line_up(group: dict[str, Any], state: Any) -> None:
    parameters, kept = group["params"], group.get(_NORMS)
    idle = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
    if not isinstance(kept, list):  # before the first step, or in a source that keeps them in another way
        group[_IDLE] = dict.fromkeys(idle)
        return
    if _IDLE not in group:  # in a checkpoint from an apex without this mend
        group[_IDLE] = {index: None for index, parameter in enumerate(parameters) if not state.get(parameter)}
    norms = dict(group[_IDLE])
    for slot, old in enumerate(kept):  # for 16-bit parameters, then for float32 ones
        members = [index for index, parameter in enumerate(parameters) if (parameter.itemsize > 2) == slot]
        norms.update(zip([index for index in members if index not in group[_IDLE]], old.clone(), strict=False))
        active = [index for index in members if parameters[index].grad is not None]
        new = [_norm_of(parameters[index], norms.get(index), group) for index in active]
        kept[slot] = torch.stack(new) if new else old.new_empty(0)
    group[_IDLE] = {index: norms.get(index) for index in idle}


def _norm_of(parameter: Tensor, earlier: Tensor, group: dict[str, Any]) -> Tensor:
    if earlier is not None:
        return earlier.to(parameter.device)
    if group["init_zero"] or not parameter.numel():
        return parameter.new_zeros((), dtype=torch.float32)
    return torch.linalg.vector_norm(parameter.grad.data, group["norm_type"] or math.inf, dtype=torch.float32)
