"""Optimizers and multi-tensor ops take empty tensors.

Upstream launches at a tensor's last chunk, which an empty one lacks, so the tensors before it are skipped. A single
zero stands in for it: that adds nothing to a norm, and keeps the numbering of the others. Check: "*, empty tensors".
"""

from typing import Any

from . import Function, Tensor, mends
from ._lists import Lists, sizes_of, when_odd


@mends("amp_C", "distributed_adam_cuda", "distributed_lamb_cuda", "fused_adam_cuda")
def install(library: Any) -> None:
    when_odd(library, _fill_in)


def _fill_in(_name: str, proceed: Function, chunk_size: int, flag: Tensor, lists: Lists, *more: Any) -> Any:
    if not lists or not all(map(len, lists)):  # upstream would read the first tensor all the same
        raise RuntimeError("A multi-tensor op needs at least one tensor in each list.")
    filled = list(map(list, lists))
    for index, size in enumerate(sizes_of(lists[0])):
        if size == 0 and all(index < len(tensors) and tensors[index].numel() == 0 for tensors in lists):
            for tensors in filled:
                tensors[index] = tensors[index].new_zeros(1)
    return proceed(chunk_size, flag, filled, *more)
