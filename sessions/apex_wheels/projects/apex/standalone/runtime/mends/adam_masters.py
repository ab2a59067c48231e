"""FusedAdam's master weights follow the model's weights, when those are loaded or put in another order.

Upstream copies them when the optimizer is made, never saves them, and pairs them with parameters by their place. So its
next step would overwrite a checkpoint. Checks: "adam: *, master_weights, *resumed*" and "adam: *, *in another order".
"""

import operator
from typing import Any

import torch

from . import Function, around, mends, replace
from ._optimizers import identities

_SEEN = "_mends_versions"  # An optimizer's attribute: the parameters of its last step, and their counts of writes.
_version = operator.attrgetter("_version")


@mends("apex.optimizers.fused_adam")
def install(module: Any) -> None:
    adam = getattr(module, "FusedAdam", None)
    around(adam, "load_state_dict", _load)
    replace(adam, "step", _step)


def _load(upstream: Function, optimizer: Any, *arguments: Any, **options: Any) -> Any:
    result = upstream(optimizer, *arguments, **options)
    _follow_the_model(optimizer)  # A captured graph takes the next step without calling step().
    vars(optimizer).pop(_SEEN, None)
    return result


def _step(upstream: Function) -> Function:
    def step(optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if getattr(optimizer, "master_weights", False):
            is_traced = torch.compiler.is_dynamo_compiling()  # torch.compile cannot set an optimizer's attribute.
            (torch.compiler.disable(_follow_changes) if is_traced else _follow_changes)(optimizer)
        return upstream(optimizer, *arguments, **options)

    return step


def _follow_changes(optimizer: Any) -> None:
    """torch counts each write to a parameter, but not those of apex's kernel."""
    groups = [group["params"] for group in optimizer.param_groups]
    versions = [(identities(parameters), list(map(_version, parameters))) for parameters in groups]
    if versions != getattr(optimizer, _SEEN, None):
        _follow_the_model(optimizer)
        setattr(optimizer, _SEEN, versions)


def _follow_the_model(optimizer: Any) -> None:
    """A master that rounds to its parameter keeps its extra digits."""
    for group, masters in zip(optimizer.param_groups, getattr(optimizer, "param_groups_master", []), strict=False):
        for index, (parameter, master) in enumerate(zip(group["params"], masters["params"], strict=False)):
            if master is None:
                continue
            if (master.shape, master.device) == (parameter.shape, parameter.device):
                agrees = master.data.to(parameter.dtype) == parameter
                master.data.copy_(torch.where(agrees, master.data, parameter.data))
            else:
                masters["params"][index] = parameter.detach().to(torch.float32, copy=True)
