"""FusedAdam's master weights follow the model's weights, when those are loaded or put in another order.

Upstream copies them when the optimizer is made, never saves them, and pairs them with parameters by their place. So its
next step would overwrite a checkpoint. Checks: "adam: *, master_weights, *resumed*" and "adam: *, *in another order".
"""

import operator
from typing import Any

import torch

from . import Function, Tensor, around, mends, replace
from ._optimizers import all_in, for_parameters

# Attributes of an optimizer.
_SEEN = "_mends_versions"  # the parameters of its last step, and how often they had been written to
_PAIRS = "_mends_pairs"  # each parameter with its master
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
    parameters = for_parameters(optimizer, all_in)  # This is another list once they move, or get other memory.
    writes = sum(map(_version, parameters))
    seen_parameters, seen_writes = getattr(optimizer, _SEEN, (None, None))
    if parameters is not seen_parameters or writes != seen_writes:
        _follow_the_model(optimizer)
        setattr(optimizer, _SEEN, (parameters, writes))


def _follow_the_model(optimizer: Any) -> None:
    earlier = getattr(optimizer, _PAIRS, [])
    master_of = {id(parameter): master for parameter, master in earlier}
    paired = set(map(id, master_of.values()))
    pairs = []
    for group, masters in zip(optimizer.param_groups, getattr(optimizer, "param_groups_master", []), strict=False):
        for index, (parameter, in_its_place) in enumerate(zip(group["params"], masters["params"], strict=False)):
            if in_its_place is not None:
                its_own = master_of.get(id(parameter)) if id(in_its_place) in paired else in_its_place
                masters["params"][index] = _brought_up_to(parameter, its_own)
                pairs.append((parameter, masters["params"][index]))
    setattr(optimizer, _PAIRS, pairs)


def _brought_up_to(parameter: Tensor, master: Tensor | None) -> Tensor:
    """A master that rounds to its parameter keeps its extra digits."""
    if master is None or (master.shape, master.device) != (parameter.shape, parameter.device):
        return parameter.detach().to(torch.float32, copy=True)
    agrees = master.data.to(parameter.dtype) == parameter
    master.data.copy_(torch.where(agrees, master.data, parameter.data))
    return master
