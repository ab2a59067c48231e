"""The op with which Megatron adds a linear layer's weight gradient to its `main_grad`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import sizes, values
from .bench import Bench, from_apex
from .memory import Shape
from .tables import ORDERS, Rows, Table, given, unusual
from .values import Values

OP = "fused_weight_gradient_mlp_cuda"
_WIDE, _NARROW = "wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"  # main_grad is float32, or has the input's type
_TYPES = {_WIDE: ("float32", "float16", "bfloat16"), _NARROW: ("float16", "bfloat16")}


def run(session: Any) -> None:
    if OP not in session.prebuilt:
        return
    for function, dtypes in _TYPES.items():
        prefix = "16-bit main_grad, " if function == _NARROW else ""
        rows = {prefix + name: row for name, row in _rows(session.seed, function).items()}
        Table("weight_gradient", OP, dtypes, check, given(rows, function=function), repeatable=False).run(session)
        for dtype in dtypes:
            work = functools.partial(_accumulation, function, session.device, getattr(torch, dtype))
            name = f"weight_gradient, {dtype}, {prefix}4,096 tokens of 4,096"
            session.keeps_pace(name, functools.partial(work, fused=True), functools.partial(work, fused=False))


def check(
    bench: Bench,
    function: str,
    shapes: Sequence[Shape] = ((48, 64, 96),),
    inputs: Values = values.ordinary,
    upstream: Values = values.ordinary,
    layouts: Mapping[str, str] | None = None,
) -> None:
    """A shape is the leading dimensions, then the widths of the layer's input and output. Two batches add up."""
    dtype, layouts = torch.float32 if function == _WIDE else bench.dtype, layouts or {}
    for *leading, entering, leaving in shapes:
        total = bench.place(values.ordinary(bench, leaving, entering), dtype=dtype, layout=layouts.get("main_grad"))
        for batch in (1, 2):
            activations = bench.place(inputs(bench, *leading, entering), layout=layouts.get("input"))
            arriving = bench.place(upstream(bench, *leading, leaving), layout=layouts.get("gradient"))
            by_token = [each.exact().moved(lambda tensor: tensor.flatten(0, -2)) for each in (arriving, activations)]
            expected = total.exact() + by_token[0].moved(torch.t).times_matrix(by_token[1], dtype)
            work = functools.partial(from_apex(OP, function), activations.tensor, arriving.tensor, total.tensor)
            bench.run(work, [activations, arriving], [total])
            what = f"main_grad of {leaving:,} by {entering:,} after batch {batch} of the shape {tuple(leading)}"
            bench.compare(what, total.tensor, expected, dtype)


def _rows(seed: str, function: str) -> Rows:
    drawn = sizes.drawn(seed, 12, 1, 2048)
    layers = ((768, 2304), (3072, 768), (1024, 1024), (4096, 1376), (640, 5120), (8192, 128))
    rows: dict[str, Any] = {
        "a small layer": {},
        "sequences of batches": {"shapes": [(16, 3, 64, 96), (2, 3, 4, 40, 40)]},
        "odd sizes": {"shapes": [(19, 33, 65), (1, 7, 1), (1, 64, 64)]},
        "many tokens": {"shapes": [(8192, 64, 32), (70001, 8, 16)]},
        "the layers of well-known models": {"shapes": [(64, 2, *layer) for layer in layers], "once": True},
        "random sizes": {"shapes": list(zip(drawn[:4], drawn[4:8], drawn[8:], strict=True)), "once": True},
        "outliers": {"inputs": values.outliers},
        "zero gradients": {"upstream": values.zeros},
        "inf and NaN in the gradient": {"upstream": values.not_finite},
        **ORDERS,
    }
    if function == _WIDE:
        rows["huge values"] = {"inputs": values.huge, "upstream": values.huge}
    strange: Rows = {
        "an empty batch": {"shapes": [(0, 64, 96)]},
        "misaligned tensors": {"layout": "misaligned"},
        **{f"{name} tensors": {"layouts": {"input": name, "gradient": name}} for name in ("transposed", "sliced")},
        "a transposed main_grad": {"layouts": {"main_grad": "transposed"}},
    }
    return {**rows, **unusual(strange)}


def _accumulation(function: str, device: str, dtype: Any, fused: bool) -> Callable[[], object]:
    activations, upstream = torch.rand(2, 4096, 4096, device=device, dtype=dtype) / 64
    total = torch.zeros_like(upstream, dtype=torch.float32 if function == _WIDE else dtype)
    if fused:
        return functools.partial(from_apex(OP, function), activations, upstream, total)
    return lambda: total.add_(upstream.t() @ activations)
