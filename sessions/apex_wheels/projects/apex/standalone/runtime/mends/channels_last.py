"""Optimizers and multi-tensor ops pair the right elements when only some tensors are channels-last.

Upstream pairs them by their place in memory. So a tensor that differs from its parameter is copied for the call.
Check: "*, channels-last parameters with plain gradients".
"""

from collections.abc import Sequence
from typing import Any

import torch

from . import Function, Tensor, mends
from ._lists import Lists, when_odd


@mends("amp_C", "distributed_adam_cuda", "distributed_lamb_cuda", "fused_adam_cuda")
def install(library: Any) -> None:
    when_odd(library, _align_layouts)


def _align_layouts(_name: str, proceed: Function, chunk_size: int, flag: Tensor, lists: Lists, *more: Any) -> Any:
    aligned, copies = list(map(list, lists)), []
    for index, partners in enumerate(zip(*lists, strict=False)):
        if _differ_in_layout(partners):
            model = partners[1]
            for tensors, tensor in zip(aligned, partners, strict=True):
                if tensor.is_contiguous() != model.is_contiguous():
                    tensors[index] = torch.empty_like(model, dtype=tensor.dtype, device=tensor.device).copy_(
                        tensor.data
                    )
                    copies.append((tensor.data, tensors[index]))
    result = proceed(chunk_size, flag, aligned, *more)
    for original, copy in copies:  # outputs come last, so they win where one is also an input
        original.copy_(copy)
    return result


def _differ_in_layout(partners: Sequence[Tensor]) -> bool:
    """Among the layouts that upstream takes. It refuses the others by itself."""
    first = partners[0]
    if first.dim() not in (4, 5) or any(each.shape != first.shape or each.is_sparse for each in partners):
        return False
    last = torch.channels_last if first.dim() == 4 else torch.channels_last_3d
    others = [each for each in partners if not each.is_contiguous()]
    return 0 < len(others) < len(partners) and all(each.is_contiguous(memory_format=last) for each in others)
