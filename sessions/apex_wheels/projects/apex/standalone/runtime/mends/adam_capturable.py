"""Capturable FusedAdam keeps its moments in float32 for 16-bit parameters.

Upstream's kernel rounds them to the parameter's type, where small ones vanish. Its kernel for master weights does not,
so that one runs, on float32 copies that last for the call. Check: "adam: *16, capturable".
"""

import functools
from typing import Any

import torch

from . import Function, Tensor, around, is_capturing, mends
from ._lists import Lists

_AT_ONCE = 60  # tensors that have a copy: two of the kernel's launches
_rounds: dict[Any, bool] = {}


@mends("amp_C")
def install(library: Any) -> None:
    if hasattr(library, "multi_tensor_adam_capturable_master"):
        around(library, "multi_tensor_adam_capturable", functools.partial(_step, library))


def _step(library: Any, upstream: Function, chunk_size: int, flag: Tensor, lists: Lists, *more: Any) -> None:
    if not all(lists) or lists[1][0].itemsize >= lists[2][0].itemsize or not _is_faulty(upstream, lists[1][0]):
        upstream(chunk_size, flag, lists, *more)
        return
    for start in range(0, len(lists[0]), _AT_ONCE):
        batch = [list(tensors[start : start + _AT_ONCE]) for tensors in lists]
        library.multi_tensor_adam_capturable_master(chunk_size, flag, [*batch, _in_float32(batch[1])], *more)


def _in_float32(parameters: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        if len({parameter.dtype for parameter in parameters}) > 1:  # Some torches take all for the first one's type.
            return [parameter.float() for parameter in parameters]
        copies = [torch.empty_like(parameter, dtype=torch.float32) for parameter in parameters]
        torch._foreach_copy_(copies, parameters)
    return copies


def _is_faulty(upstream: Function, parameter: Tensor) -> bool:
    """Found by one step on a moment that 16 bits cannot hold."""
    if parameter.dtype not in _rounds and not is_capturing(parameter):
        weight, moment = parameter.new_zeros(1), parameter.new_full([1], 1 / 3, dtype=torch.float32)
        flag, step, one = weight.int(), weight.int() + 1, torch.ones_like(moment)
        lists = [[weight.clone()], [weight], [moment], [moment.clone()]]
        upstream(1024, flag, lists, one, 0.5, 0.5, 1.0, step, 1, 1, 0.0, one)
        _rounds[parameter.dtype] = torch.equal(moment, moment.to(parameter.dtype).float())
    return _rounds.get(parameter.dtype, True)
