"""SyncBatchNorm and the fused SwiGLU refuse a tensor of 2^31 elements or more, where they would be wrong.

Their offsets overflow. Check: "syncbn: *, past 2^31 elements".
"""

import functools
from typing import Any

import torch

from . import TOO_MANY, Function, around, mends


@mends("syncbn", "fused_bias_swiglu")
def install(library: Any) -> None:
    for name, value in list(vars(library).items()):
        if callable(value) and not name.startswith("_"):
            around(library, name, functools.partial(_refuse_huge, f"{library.__name__}.{name}"))


def _refuse_huge(name: str, upstream: Function, *arguments: Any) -> Any:
    if any(torch.is_tensor(each) and each.numel() >= TOO_MANY for each in arguments):
        raise RuntimeError(f"apex's {name} cannot take a tensor of 2^31 elements or more: split the batch.")
    return upstream(*arguments)
