"""The L2 norm of a whole list is right when the norm of each tensor is asked for too.

Upstream's kernel takes both sums in the same shared memory, without waiting between them. That can spoil only the
total, so it is taken from the others. Check: "l2norm: *, more tensors than a launch takes".
"""

from typing import Any

from . import Function, mends, replace


@mends("amp_C")
def install(library: Any) -> None:
    for name in list(vars(library)):
        if "l2norm" in name:
            replace(library, name, _total_from_each)


def _total_from_each(upstream: Function) -> Function:
    def l2norm(*arguments: Any) -> Any:
        total, each = upstream(*arguments)
        return (each.norm().view(1) if each.numel() else total), each

    return l2norm
