"""FusedAdam's master weights follow the weights that a model has loaded.

Upstream copies them when the optimizer is made and never saves them, so its next step would overwrite a checkpoint.
The model may load at any time. Check: "adam: *, master_weights, *resumed*".
"""

from typing import Any

import torch

from . import Function, around, mends, replace

_SEEN = "_mends_versions"  # An optimizer's attribute: how often each parameter had been written to at its last step.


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
    versions = [parameter._version for group in optimizer.param_groups for parameter in group["params"]]
    if versions != getattr(optimizer, _SEEN, None):
        _follow_the_model(optimizer)
        setattr(optimizer, _SEEN, versions)


def _follow_the_model(optimizer: Any) -> None:
    """A master that rounds to its parameter keeps its extra digits."""
    for group, masters in zip(optimizer.param_groups, getattr(optimizer, "param_groups_master", []), strict=False):
        for parameter, master in zip(group["params"], masters["params"], strict=False):
            if master is not None:
                agrees = master.data.to(parameter.dtype) == parameter
                master.data.copy_(torch.where(agrees, master.data, parameter.data))
