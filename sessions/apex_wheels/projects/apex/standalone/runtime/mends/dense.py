"""FusedDense and FusedDenseGeluDense are right with any BLAS library, and for inputs of any layout or rank.

Without hipBLASLt, upstream drops the bias and confuses the sizes; its gradients through the GELU are wrong with any
library. Each function is tried once on a small case, and torch does the work of those that fail. Check: "dense: *".
"""

import functools
from typing import Any

import torch

from . import Function, Tensor, around, is_capturing, mends, packed

_is_right: dict[tuple[Any, ...], bool] = {}


def _forward(inputs: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [torch.nn.functional.linear(inputs, weight, bias)]


def _backward(inputs: Tensor, weight: Tensor, slope: Tensor) -> list[Tensor]:
    return [slope @ weight, slope.t() @ inputs, slope.sum(0)]


def _gelu_forward(inputs: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> list[Tensor]:
    linear = torch.nn.functional.linear(inputs, weight1, bias1)
    hidden = torch.nn.functional.gelu(linear, approximate="tanh")  # as the BLAS libraries define it
    return [hidden, torch.nn.functional.linear(hidden, weight2, bias2), linear]


def _gelu_backward(
    inputs: Tensor, linear: Tensor, hidden: Tensor, weight1: Tensor, weight2: Tensor, slope: Tensor
) -> list[Tensor]:
    hidden_slope, *second = _backward(hidden, weight2, slope)
    return [
        *_backward(inputs, weight1, torch.ops.aten.gelu_backward(hidden_slope, linear, approximate="tanh")),
        *second,
    ]


# Each with the dimensions of its arguments: Batch, In, Hidden and Out.
_FUNCTIONS: dict[str, tuple[Function, str]] = {
    "linear_bias_forward": (_forward, "BI OI O"),
    "linear_bias_backward": (_backward, "BI OI BO"),
    "linear_gelu_linear_forward": (_gelu_forward, "BI HI H OH O"),
    "linear_gelu_linear_backward": (_gelu_backward, "BI BH BH HI OH BO"),
}
_TRIAL_SIZES = {"B": 16, "I": 48, "H": 64, "O": 32}


@mends("fused_dense_cuda")
def install(library: Any) -> None:
    for name in _FUNCTIONS:
        around(library, name, functools.partial(_call, name))


def _call(name: str, upstream: Function, *arguments: Tensor) -> Any:
    (reference, dimensions), inputs = _FUNCTIONS[name], arguments[0]
    if inputs.itemsize == 1 or len(arguments) != len(dimensions.split()):  # 8-bit types are upstream's own affair
        return upstream(*arguments)
    flat = [
        each.detach().reshape(-1, each.shape[-1]) if axes[0] == "B" else each.detach()
        for each, axes in zip(arguments, dimensions.split(), strict=True)
    ]
    with torch.autocast(inputs.device.type, enabled=False):
        by_upstream = inputs.numel() and _passes_trial(name, upstream, inputs)
        results = _listed(upstream(*map(packed, flat))) if by_upstream else reference(*flat)
    for index in range(len(results) if name.endswith("forward") and inputs.dim() != 2 else int(inputs.dim() != 2)):
        results[index] = results[index].view(*inputs.shape[:-1], results[index].shape[-1])
    return results if results[1:] else results[0]


def _listed(results: Any) -> list[Tensor]:
    return [results] if torch.is_tensor(results) else list(results)


def _passes_trial(name: str, upstream: Function, like: Tensor) -> bool:
    key = (name, like.dtype, like.device, torch.backends.cuda.preferred_blas_library())
    if key not in _is_right and not is_capturing(like):
        reference, dimensions = _FUNCTIONS[name]
        # Views of one large buffer, because upstream may read past their ends.
        numbers = torch.arange(2**16, device=like.device).square().remainder(251).div(251).sub(0.5).to(like.dtype)
        shapes = [torch.Size(_TRIAL_SIZES[axis] for axis in axes) for axes in dimensions.split()]
        arguments = [numbers[4096 * index :][: shape.numel()].view(shape) for index, shape in enumerate(shapes)]
        expected = reference(*(each.double() for each in arguments))
        try:
            pairs = zip(_listed(upstream(*arguments)), expected, strict=True)
            _is_right[key] = all((got - wanted).abs().max() < wanted.abs().max() / 50 for got, wanted in pairs)
        except (RuntimeError, ValueError):
            _is_right[key] = False
    return _is_right.get(key, False)
