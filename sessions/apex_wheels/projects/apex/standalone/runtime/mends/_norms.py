"""The functions of fused_layer_norm_cuda, seen alike: tensors that have rows, the normalized shape, and the rest."""

import functools
from typing import Any

from . import Function, around

# Where the normalized shape stands among the arguments. The input comes just before it.
_SHAPE_AT = {"forward": 1, "rms_forward": 1, "backward": 4, "rms_backward": 3}


def when_input(library: Any, is_odd: Function, mend: Function) -> None:
    """Send calls with an odd input to `mend(run, tensors, weights, is_backward)`.

    Each of `tensors` has the rows as its first dimension, or is None. `run(tensors, weights)` returns a list.
    """
    for name in list(vars(library)):
        if at := _SHAPE_AT.get(name.partition("_affine")[0]):
            around(library, name, functools.partial(_sort_out, at, is_odd, mend))


def _sort_out(at: int, is_odd: Function, mend: Function, upstream: Function, *arguments: Any) -> Any:
    inputs = arguments[at - 1]
    if not is_odd(inputs):
        return upstream(*arguments)
    shape, rest = tuple(arguments[at]), arguments[at + 1 :]
    leading = inputs.shape[: inputs.dim() - len(shape)]
    if inputs.shape != leading + shape:
        return upstream(*arguments)  # which refuses it
    weights = [each for each in rest if hasattr(each, "dtype")]

    def run(tensors: list[Any], weights: list[Any]) -> list[Any]:
        results = upstream(*tensors, shape, *weights, *rest[len(weights) :])
        return list(results) if isinstance(results, list | tuple) else [results]

    # The first and the last are shaped like the input. Those between hold one number for each row.
    tensors = list(arguments[:at])
    for index in {0, at - 1}:
        tensors[index] = tensors[index].reshape(leading.numel(), *shape)
    first, *others = mend(run, tensors, weights, at > 1)
    return [first.view(inputs.shape), *others] if others else first.view(inputs.shape)
