"""FusedAdam resumes with 16-bit parameters, and when it is capturable.

torch loads all state in the type of its parameter, and the kernel then writes float32 past the end of it. A capturable
optimizer's learning rate and step stay wherever the checkpoint was loaded.
Checks: "adam: *16, saved and resumed" and "adam: *, capturable, saved and resumed".
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from . import Function, around, mends
from ._optimizers import state_types


@mends("apex.optimizers.fused_adam")
def install(module: Any) -> None:
    adam = getattr(module, "FusedAdam", None)
    around(adam, "load_state_dict", functools.partial(_load, adam))


def _load(adam: Any, upstream: Function, optimizer: Any, *arguments: Any, **options: Any) -> Any:
    """Inside the user's own hooks, which may change the checkpoint before, and read the state after."""
    saved: dict[str, Any] = {}

    def restore(_: Any) -> None:
        _restore_moments(adam, optimizer, saved)
        if getattr(optimizer, "capturable", False):
            _restore_capturable(optimizer)

    with (
        optimizer.register_load_state_dict_pre_hook(lambda _, checkpoint: saved.update(checkpoint)),
        optimizer.register_load_state_dict_post_hook(restore, prepend=True),
    ):
        return upstream(optimizer, *arguments, **options)


def _members(groups: list[dict[str, Any]]) -> Iterator[Any]:
    return (member for group in groups for member in group["params"])


def _restore_moments(adam: Any, optimizer: Any, saved: dict[str, Any]) -> None:
    for number, parameter in zip(_members(saved["param_groups"]), _members(optimizer.param_groups), strict=True):
        moments = saved["state"].get(number)
        if moments and parameter.itemsize == 2:
            kernels_device = "cuda" if torch.cuda.is_available() and not parameter.is_cuda else parameter.device
            for name, dtype in state_types(adam, parameter.dtype, kernels_device).items():
                if name in moments and dtype != parameter.dtype:
                    optimizer.state[parameter][name] = moments[name].to(parameter.device, dtype, copy=True)


def _restore_capturable(optimizer: Any) -> None:
    for group in filter(lambda group: group["params"], optimizer.param_groups):
        for name, dtype in (("lr", torch.float32), ("step", torch.int32)):
            if name in group:
                group[name] = torch.as_tensor(group[name], dtype=dtype, device=group["params"][0].device)
        if "step" in group:
            group["step"] = group["step"].view(1)
