"""The fused norms give the right input gradient for weights below eps.

Upstream's backward pass raises each weight to eps, and has no other use for eps. Only `memory_efficient`, which
divides by the weights, needs a floor. Checks: "*_norm: *, zero weights" and "*_norm: *, layers side by side".
"""

from typing import Any

from . import Function, around, mends

_FLOOR = 1e-7  # about the least that float16 tells from zero


@mends("fused_layer_norm_cuda")
def install(library: Any) -> None:
    for name in ("backward_affine", "rms_backward_affine"):
        around(library, name, _without_eps)


def _without_eps(upstream: Function, *arguments: Any) -> Any:
    """The arguments end with eps and memory_efficient, in each source that has the fault."""
    *others, eps, memory_efficient = arguments
    if isinstance(memory_efficient, bool) and isinstance(eps, int | float):
        return upstream(*others, min(eps, _FLOOR) if memory_efficient else 0.0, memory_efficient)
    return upstream(*arguments)
