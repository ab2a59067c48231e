"""Megatron's three softmaxes, forward and backward, called as megatron-core calls them."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import sizes, values
from .bench import Bench, Wrong, from_apex
from .bounded import Bounded, Tensor
from .memory import Placed, Shape
from .tables import ORDERS, Rows, Table, given, unusual
from .values import Values

PLAIN, MASKED, CAUSAL = "scaled_softmax_cuda", "scaled_masked_softmax_cuda", "scaled_upper_triang_masked_softmax_cuda"
_GROUPS = {PLAIN: "softmax", MASKED: "masked_softmax", CAUSAL: "causal_softmax"}
_DTYPES = ("float16", "bfloat16")
_KERNELS = (r"scaled_\w*softmax_warp_forward", r"scaled_\w*softmax_warp_backward")


def run(session: Any) -> None:
    for op, group in _GROUPS.items():
        if op not in session.prebuilt:
            continue
        Table(group, op, _DTYPES, check, given(_rows(op, session.seed), op=op)).run(session)
        Table(group, op, ["float32"], check, unusual({"a type that it has no kernel for": {"op": op}})).run(session)
        for dtype in _DTYPES:
            work = functools.partial(_both_passes, op, session.device, getattr(torch, dtype))
            session.launches(f"{group}, {dtype}", functools.partial(work, fused=True, keys=128), op, _KERNELS)
            fused, plain = (functools.partial(work, fused=each, keys=1024) for each in (True, False))
            session.keeps_pace(f"{group}, {dtype}, 64 heads of 1,024 tokens", fused, plain)


def check(bench: Bench, op: str, shapes: Sequence[Shape] = ((2, 4, 8, 72),), **row: Any) -> None:
    """A shape is batches, heads, queries and keys. The causal op has as many queries as keys, and no heads."""
    for batches, heads, queries, keys in shapes:
        shape = (batches * heads, keys, keys) if op == CAUSAL else (batches, heads, queries, keys)
        _check_shape(bench, op, shape, **row)


def _check_shape(
    bench: Bench,
    op: str,
    shape: Shape,
    inputs: Values = values.ordinary,
    upstream: Values = values.ordinary,
    scale: float = 3.0,
    layouts: Mapping[str, str] | None = None,
    interrupted: bool = False,
    **mask_options: Any,
) -> None:
    library, layouts = importlib.import_module(op), layouts or {}
    scores = bench.place(inputs(bench, *shape), layout=layouts.get("input"))
    arriving = bench.place(upstream(bench, *shape), layout=layouts.get("gradient"))
    masks = [_place_mask(bench, shape, layouts.get("mask"), **mask_options)] if op == MASKED else []
    slope, factor = arriving.exact(), torch.tensor([scale])[0]

    def work() -> list[Tensor]:
        output = library.forward(scores.tensor, *(mask.tensor for mask in masks), factor)
        if interrupted:
            other = library.forward(-scores.tensor, *(~mask.tensor for mask in masks), factor / 2)
            library.backward(scores.tensor.clone(), other, factor / 2)
        return [output, library.backward(arriving.tensor, output, factor)]

    output, gradient = bench.run(work, [scores, *masks], [arriving])  # the backward pass may work in place

    expected = {}
    if bench.judges:
        hidden = _hidden(op, slope.value, masks)
        expected["output"] = _probabilities(scores.exact(), hidden, scale, bench.dtype, op)
        # As in torch, the gradient follows from the output as it was stored.
        stored = Bounded.of(output[: shape[0]].to(bench.reference_device))
        weighted = (slope.zeroed(hidden) if op == CAUSAL else slope) * stored
        expected["gradient"] = (weighted - stored * weighted.sum(-1)) * scale
    for name, result in (("output", output), ("gradient", gradient)):
        bench.compare(f"the {name} for the shape {shape}", result, expected.get(name))


def _place_mask(
    bench: Bench, shape: Shape, layout: str | None, kind: str = "random", shared: bool = False, dtype: Any = torch.bool
) -> Placed:
    batches, _, queries, keys = shape
    mask_shape = (1 if shared else batches, 1, queries, keys)
    chance = bench.uniform(0, 1, *mask_shape)
    if kind == "padding":
        length = bench.uniform(1, keys, mask_shape[0], 1, 1, 1)
        hidden = (torch.arange(keys, device=chance.device) >= length).expand(mask_shape)
    elif kind == "whole rows":
        hidden = (chance[..., :1] < 0.3).expand(mask_shape)
    else:
        hidden = chance < (0 if kind == "nothing" else 0.3)
    return bench.place(hidden.double(), dtype=dtype, layout=layout, repeated=not shared)


def _hidden(op: str, like: Tensor, masks: Sequence[Placed]) -> Tensor:
    if masks:
        return (masks[0].exact().value != 0).expand(like.shape)
    everything = torch.ones_like(like, dtype=torch.bool)
    return everything.triu(1) if op == CAUSAL else ~everything


def _probabilities(scores: Bounded, hidden: Tensor, scale: float, dtype: Any, op: str) -> Bounded:
    rounded_scale = float(torch.tensor(scale).to(dtype))  # which the kernels take in the input's type
    scaled = scores * Bounded(*torch.tensor([scale, abs(rounded_scale - scale)], dtype=torch.float64))
    highest = scaled.value.masked_fill(hidden, -math.inf).amax(-1, keepdim=True)
    weights = (scaled - highest).zeroed(hidden).through(torch.exp).zeroed(hidden)
    shares: Bounded = weights / weights.sum(-1)
    if op == CAUSAL:
        return shares.zeroed(hidden)
    # Where every key is hidden, some sources give zeros, and others equal shares.
    blind, half = hidden.all(-1, keepdim=True), 0.5 / hidden.shape[-1]
    return Bounded(shares.value.masked_fill(blind, half), shares.error.masked_fill(blind, half))


def check_admitted(bench: Bench, op: str) -> None:
    """Megatron asks the library how many rows a block takes, and then trusts it with any multiple of that."""
    for keys in (20, 64, 128, 132, 1024):
        rows = from_apex(op, "get_batch_per_block")(8, keys, 2, 4)
        if rows < 1 or 8 % rows:
            raise Wrong(f"a block is said to take {rows} rows of {keys} keys, so Megatron would leave the op unused")
        check(bench, op, [(1, 4, math.lcm(4, rows), keys)])


def _rows(op: str, seed: str) -> Rows:
    def with_keys(*counts: int) -> dict[str, Any]:
        # The causal op's squares are large, so their batches are copies of one.
        shapes = [(1, 1, 8, keys) if op == CAUSAL else (2, 3, 8, keys) for keys in counts]
        return {"shapes": shapes, "copies": 8 if op == CAUSAL else 1, "once": True}

    rows: dict[str, Any] = {
        "20 to 516 keys": {"shapes": [(2, 4, 8, keys) for keys in (20, 32, 36, 64, 68, 128, 132, 256, 260, 516)]},
        "the lengths of well-known models": with_keys(384, 512, 768, 1024, 1028),
        "up to 4,096 keys": with_keys(2048, 2052, 3072, 4096) | {"gibibytes": 12},
        "random lengths": with_keys(*sizes.drawn(seed, 8, 20, 1024 if op == CAUSAL else 4096, multiple=4)),
        "many batches and heads": {"shapes": [(5, 8, 24, 36), (1, 40, 8, 132), (67, 8, 8, 20)]},
        "more rows than a grid has blocks": {"shapes": [(1, 8, 40, 40)], "copies": 2111},
        **{f"a scale of {scale:g}": {"scale": scale} for scale in (1.0, 0.125, 48.0, 128**-0.5)},
        "outliers": {"inputs": values.outliers, "scale": 1.0},
        "a large mean": {"inputs": values.large_mean, "scale": 1.0},
        "scores far below zero": {"inputs": lambda bench, *shape: values.ordinary(bench, *shape) - 300},
        "tiny inputs": {"inputs": values.tiny},
        "constant rows": {"inputs": values.constant_rows},
        "inf and NaN in the input": {"inputs": values.not_finite},
        "gradients of every magnitude": {"upstream": values.rows_of_every_magnitude},
        "zero gradients": {"upstream": values.zeros},
        "inf and NaN in the gradient": {"upstream": values.not_finite},
        **{f"only the gradient {name}": {"layouts": {"gradient": name}} for name in ("transposed", "expanded")},
        "other calls between the passes": {"interrupted": True},
        "between other allocations": {"shapes": [(2, 4, 8, 32), (2, 4, 8, 132)], "order": "fenced"},
        **ORDERS,
    }
    strange: dict[str, Any] = {
        "an empty batch": {"shapes": [(0, 4, 8, 72)]},
        "few keys": {"shapes": [(16, 8, 128, keys) for keys in (16, 8, 3, 2)]},
        "odd numbers of keys": {"shapes": [(2, 4, 8, keys) for keys in (33, 66, 197)]},
        "odd numbers of rows": {"shapes": [(1, 3, 7, 72)]},
        "past 2^31 elements": {"shapes": [(1, 4, 256, 256)], "copies": 8200, "gibibytes": 60},
        **{f"{layout} tensors": {"layout": layout} for layout in ("misaligned", "transposed", "sliced")},
    }
    if op == CAUSAL:
        strange["8,192 keys"] = with_keys(8192) | {"copies": 4, "gibibytes": 48}
    else:
        strange |= {f"{keys:,} keys": with_keys(keys) for keys in (4100, 8192, 16388)}
        squares = [(2, 2, 512, 512), (1, 1, 1024, 1024), (1, 1, 2048, 512)]
        rows["the queries of well-known models"] = {"shapes": squares, "once": True}
        drawn = [(2, 2, queries, 132) for queries in sizes.drawn(seed, 8, 16, 8192, multiple=8)]
        rows["random numbers of queries"] = {"shapes": drawn, "once": True}
    if op == MASKED:
        rows |= {f"a mask of {kind}": {"kind": kind} for kind in ("padding", "nothing", "whole rows")}
        rows["one mask for all batches"] = {"shared": True, "shapes": [(3, 4, 16, 72), (2, 2, 8, 260)]}
        rows["the fewest rows that Megatron gives it"] = {"check": check_admitted}
        strange["a sliced mask"] = {"layouts": {"mask": "sliced"}}
        strange["an expanded mask"] = {"layouts": {"mask": "expanded"}}
        strange["a mask of integers"] = {"dtype": torch.int64}
    return {**rows, **unusual(strange)}


def _both_passes(op: str, device: str, dtype: Any, fused: bool, keys: int) -> Callable[[], object]:
    library = importlib.import_module(op)
    scores = torch.rand((64, keys, keys) if op == CAUSAL else (4, 16, keys, keys), device=device, dtype=dtype)
    hidden, upstream = torch.ones(1, 1, keys, keys, device=device).triu(1).bool(), scores.clone()
    if fused:
        masks = [hidden] if op == MASKED else []
        return lambda: library.backward(upstream, library.forward(scores, *masks, 0.5), 0.5)

    def plain() -> object:
        scaled = scores.requires_grad_() * 0.5
        masked = scaled if op == PLAIN else scaled.masked_fill(hidden[0, 0], -10000)
        return torch.autograd.grad(masked.softmax(-1), scores, upstream)

    return plain
