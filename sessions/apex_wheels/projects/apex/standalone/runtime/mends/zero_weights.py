"""The fused norms give the right input gradient for weights below eps.

Upstream's backward pass raises each weight to eps, and has no other use for eps. Only `memory_efficient`, which
divides by the weights, needs that. Check: "*_norm: *, zero weights".
"""

from typing import Any

from . import Function, around, mends


@mends("fused_layer_norm_cuda")
def install(library: Any) -> None:
    for name in ("backward_affine", "rms_backward_affine"):
        around(library, name, _without_eps)


def _without_eps(upstream: Function, *arguments: Any) -> Any:
    """The arguments end with eps and memory_efficient, in each source that has the fault."""
    if arguments[-1] is False and isinstance(arguments[-2], float):
        return upstream(*arguments[:-2], 0.0, False)
    return upstream(*arguments)
