"""FusedAdam updates parameters that were added after it was made.

Upstream pairs each parameter with an entry of `param_groups_master`, which only its constructor fills.
Check: "adam: *, *a group added later".
"""

from typing import Any

import torch

from . import Function, mends, replace


@mends("apex.optimizers.fused_adam")
def install(module: Any) -> None:
    replace(getattr(module, "FusedAdam", None), "step", _step)


def _step(upstream: Function) -> Function:
    """Not in add_param_group(), because frameworks also append to the groups themselves."""

    def step(optimizer: Any, *arguments: Any, **options: Any) -> Any:
        masters = getattr(optimizer, "param_groups_master", None)
        if masters is not None:
            for index, group in enumerate(optimizer.param_groups):
                if index == len(masters):
                    masters.append({"params": []})
                if len(masters[index]["params"]) < len(group["params"]):
                    _catch_up(optimizer, group, masters[index]["params"])
        return upstream(optimizer, *arguments, **options)

    return step


def _catch_up(optimizer: Any, group: dict[str, Any], masters: list[Any]) -> None:
    added = group["params"][len(masters) :]
    masters += [each.detach().to(torch.float32, copy=True) if optimizer.master_weights else None for each in added]
    if optimizer.capturable:  # its kernel reads the learning rate on the GPU
        group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=added[0].device)
