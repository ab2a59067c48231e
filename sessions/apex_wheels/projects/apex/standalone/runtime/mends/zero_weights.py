"""The fused norms give the right input gradient for weights below eps.

Upstream's backward pass raises each weight to eps, and has no other use for eps. Only `memory_efficient`, which
divides by the weights, needs a floor. A weight that starts at zero could never learn, so that is an error.
Checks: "*_norm: *, *zero weights" and "*_norm: *, layers side by side".
"""

import functools
import weakref
from typing import Any

from . import Function, Tensor, around, is_capturing, mends

_FLOOR = 1e-7  # about the least that float16 tells from zero
# Looking at a weight waits for the GPU, so each is looked at once. A cast one is made anew, but at a few addresses.
_sound_parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_sound_addresses: set[int] = set()


@mends("fused_layer_norm_cuda")
def install(library: Any) -> None:
    for name, weight_at in (("backward_affine", 5), ("rms_backward_affine", 4)):
        around(library, name, functools.partial(_without_eps, weight_at))


def _without_eps(weight_at: int, upstream: Function, *arguments: Any) -> Any:
    """The arguments end with eps and memory_efficient, in each source that has the fault."""
    *others, eps, memory_efficient = arguments
    if not (isinstance(memory_efficient, bool) and isinstance(eps, int | float)):
        return upstream(*arguments)
    if memory_efficient:
        _refuse_zeros(others[weight_at])
    return upstream(*others, min(eps, _FLOOR) if memory_efficient else 0.0, memory_efficient)


def _refuse_zeros(weight: Tensor) -> None:
    is_known = id(weight) in _sound_parameters if weight.is_leaf else weight.data_ptr() in _sound_addresses
    if is_known or is_capturing(weight):
        return
    if (weight.data == 0).any():
        raise RuntimeError("A norm with memory_efficient=True divides by its weights, and one is zero. Turn that off.")
    if weight.is_leaf:
        _sound_parameters[id(weight)] = weight
    else:
        _sound_addresses.add(weight.data_ptr())
