"""The ops that only some wheels hold: dense layers, cross entropy, SyncBatchNorm and flattening."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import SkipTest

import torch

from . import values
from .bench import Bench, from_apex
from .bounded import Bounded, Tensor
from .lists import SIZES, place_list
from .memory import Placed, Shape
from .norms import input_gradient, standardise
from .tables import IN_EVERY_SOURCE, ORDERS, Rows, Table
from .values import Values

# Each with its derivative. BLAS libraries take GELU from tanh.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "none": (torch.clone, torch.ones_like),
    "relu": (torch.relu, lambda x: (x > 0).double()),
    "sigmoid": (torch.sigmoid, lambda x: x.sigmoid() * (-x).sigmoid()),
    "gelu": (
        lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh"),
    ),
}


def run(session: Any) -> None:
    for table in (
        Table("dense", "fused_dense_cuda", IN_EVERY_SOURCE, check_dense, DENSE_ROWS, repeatable=False),
        Table("mlp", "mlp_cuda", IN_EVERY_SOURCE, check_mlp, MLP_ROWS, repeatable=False),
        Table("xentropy", "xentropy_cuda", IN_EVERY_SOURCE, check_cross_entropy, CROSS_ENTROPY_ROWS),
        Table("syncbn", "syncbn", IN_EVERY_SOURCE, check_batch_norm, BATCH_NORM_ROWS),
        Table("syncbn", "syncbn", ["float32"], check_merged_statistics, {"statistics of three processes": {}}),
        Table("flatten", "apex_C", IN_EVERY_SOURCE, check_flatten, {"a list of tensors": {}, **ORDERS}),
    ):
        if table.op in session.prebuilt:
            table.run(session)


def _wrapper(module: str, name: str) -> Any:
    """Upstream has dropped some Python packages and kept their libraries."""
    for package in itertools.accumulate(module.split("."), "{}.{}".format):
        if importlib.util.find_spec(package) is None:
            raise SkipTest(f"this source has no {package}")
    return from_apex(module, name)


def _both_passes(
    bench: Bench, layer: Any, inputs: Placed, parameters: Mapping[str, Placed], upstream: Placed
) -> Sequence[Tensor]:
    """The output, and the gradients of the input and of each parameter."""
    leaves = [inputs.tensor.detach().requires_grad_()]
    for name, placed in parameters.items():
        leaves.append(getattr(layer, name))
        leaves[-1].data = placed.tensor

    def work() -> list[Tensor]:
        output = layer(leaves[0])
        return [output, *torch.autograd.grad(output, leaves, upstream.tensor)]

    return bench.run(work, [inputs, *parameters.values(), upstream])


def _check_stack(bench: Bench, layer: Any, rows: int, widths: Sequence[int], activations: Sequence[str]) -> None:
    """Linear layers, each followed by an activation."""
    dtype, layer = bench.dtype, layer.to(bench.device, bench.dtype)
    named = dict(layer.named_parameters())
    placed = {name: bench.place(values.near_one(bench, *each.shape) / 8) for name, each in named.items()}
    weights, biases = ([name for name in named if name.startswith(kind)] for kind in ("weight", "bias"))
    inputs, upstream = (bench.place(values.ordinary(bench, rows, width)) for width in (widths[0], widths[-1]))
    output, input_slope, *slopes = _both_passes(bench, layer, inputs, placed, upstream)

    stages, flowing = [], inputs.exact()
    for weight, bias, activation in itertools.zip_longest(weights, biases, activations):
        linear = flowing.times_matrix(placed[weight].exact().moved(torch.t), dtype)
        linear = (linear + placed[bias].exact()).rounded(dtype) if bias else linear
        stages.append((weight, bias, flowing, linear, activation))
        flowing = _activated(linear, activation, 0, dtype)
    bench.compare("the output", output, flowing)
    actual, slope = dict(zip(named, slopes, strict=True)), upstream.exact()
    for weight, bias, entering, linear, activation in reversed(stages):
        slope = (slope * _activated(linear, activation, 1, dtype)).rounded(dtype)
        bench.compare(f"the gradient of {weight}", actual[weight], slope.moved(torch.t).times_matrix(entering, dtype))
        if bias:
            ones = Bounded.of(torch.ones_like(slope.value[:, :1].t()))
            bench.compare(f"the gradient of {bias}", actual[bias], ones.times_matrix(slope, dtype).moved(torch.flatten))
        slope = slope.times_matrix(placed[weight].exact(), dtype)
    bench.compare("the input gradient", input_slope, slope)


def _activated(linear: Bounded, activation: str, derivative: int, dtype: Any) -> Bounded:
    result = linear.through(_ACTIVATIONS[activation][derivative])
    # A GPU's tanh instruction is good to 11 bits, and a sigmoid's slope is taken from its stored output.
    coarse = {"gelu": 2**-11 * linear.largest.clamp(min=1), "sigmoid": derivative * torch.finfo(dtype).eps}
    return Bounded(result.value, result.error + coarse.get(activation, 0)).rounded(dtype)


def check_dense(bench: Bench, rows: int = 48, widths: Sequence[int] = (64, 96), **options: Any) -> None:
    name, activations = ("FusedDense", ["none"]) if len(widths) == 2 else ("FusedDenseGeluDense", ["gelu", "none"])
    _check_stack(bench, _wrapper("apex.fused_dense", name)(*widths, **options), rows, widths, activations)


def check_mlp(
    bench: Bench, rows: int = 48, widths: Sequence[int] = (64, 96, 32), activation: str = "relu", bias: bool = True
) -> None:
    layer = _wrapper("apex.mlp", "MLP")(list(widths), bias=bias, activation=activation)
    _check_stack(bench, layer, rows, widths, [activation] * (len(widths) - 1))


def check_cross_entropy(
    bench: Bench,
    classes: Sequence[int] = (1001,),
    rows: int = 19,
    smoothing: float = 0.1,
    inputs: Values = values.ordinary,
) -> None:
    """Label 0 is padding."""
    loss = _wrapper("apex.contrib.xentropy", "SoftmaxCrossEntropyLoss")
    for count in classes:
        chosen = bench.uniform(0, count, rows).floor()
        chosen[:3] = torch.tensor([count - 1, 0, 1])
        logits, labels = bench.place(inputs(bench, rows, count) * 2), bench.place(chosen, dtype=torch.int64)
        upstream = bench.place(values.near_one(bench, rows), dtype=torch.float32)  # apex zeroes its padding
        exact, counted = logits.exact(), (chosen != 0).view(-1, 1)
        weight = upstream.exact().moved(lambda flat: flat.view(-1, 1)) * counted

        def work(logits: Placed = logits, labels: Placed = labels, upstream: Placed = upstream) -> list[Tensor]:
            leaf = logits.tensor.detach().requires_grad_()
            losses = loss.apply(leaf, labels.tensor, smoothing, 0, bench.dtype != torch.float32)
            return [losses, *torch.autograd.grad(losses, leaf, upstream.tensor)]

        losses, gradient = bench.run(work, [logits, labels], [upstream])
        highest = exact.value.amax(1, keepdim=True)
        total = (exact - highest).through(torch.exp).sum(1).through(torch.log) + highest
        right = torch.nn.functional.one_hot(chosen.long(), count)
        surprise = (total - (exact * right).sum(1)) * (1 - smoothing) + (total - exact.mean(1)) * smoothing
        slope = (exact - total).through(torch.exp) - Bounded.of(right) * (1 - smoothing) - smoothing / count
        where = f"for {count:,} classes"
        bench.compare(f"the loss {where}", losses, (surprise * counted).moved(torch.flatten), torch.float32)
        bench.compare(f"the gradient {where}", gradient, slope * weight)


def check_batch_norm(
    bench: Bench, shapes: Sequence[Shape] = ((6, 5, 7, 9),), inputs: Values = values.ordinary, **options: Any
) -> None:
    """In one process. A shape begins with the channels."""
    for (channels, *others), last in itertools.product(shapes, (False, True)):
        constructor = _wrapper("apex.parallel.optimized_sync_batchnorm", "SyncBatchNorm")
        layer = constructor(channels, eps=0.01, momentum=0.25, channel_last=last, **options).to(bench.device)
        count = math.prod(others)

        def arrange(rows: Tensor, others: list[int] = others, last: bool = last) -> Tensor:
            return rows.unflatten(1, others).movedim(0, -1 if last else 1).contiguous()

        rows, slope = (kind(bench, channels, count).to(bench.dtype) for kind in (inputs, values.ordinary))
        names = ("weight", "bias") if layer.affine else ()
        placed = {name: bench.place(values.near_one(bench, channels), dtype=torch.float32) for name in names}
        results = _both_passes(bench, layer, bench.place(arrange(rows)), placed, bench.place(arrange(slope)))
        weight, bias = [each.exact().moved(lambda flat: flat.view(-1, 1)) for each in placed.values()] or (1, 0)
        rows, slope = Bounded.of(rows), Bounded.of(slope)
        normal, scale = standardise(rows, 0.01, centred=True)
        where = f"for {channels:,} channels of {count:,}{', channels last' if last else ''}"
        bench.compare(f"the output {where}", results[0], (normal * weight + bias).moved(arrange))
        input_slope = input_gradient(normal, scale, slope * weight, centred=True)
        bench.compare(f"the input gradient {where}", results[1], input_slope.moved(arrange))
        shifted = rows - rows.mean(1)
        for_each_channel = [
            ("running mean", layer.running_mean, rows.mean(1) * 0.25),
            ("running variance", layer.running_var, (shifted * shifted).sum(1) / (count - 1) * 0.25 + 0.75),
            *zip(("weight gradient", "bias gradient"), results[2:], ((slope * normal).sum(1), slope.sum(1))),  # noqa: B905
        ]
        for name, actual, expected in for_each_channel:
            bench.compare(f"the {name} {where}", actual, expected.moved(torch.flatten), torch.float32)


def check_huge_batch_norm(bench: Bench, channels: int = 3, length: int = 4099) -> None:
    """Copies of one sample have its statistics."""
    layer = _wrapper("apex.parallel.optimized_sync_batchnorm", "SyncBatchNorm")(channels, eps=0.01, affine=False)
    inputs, upstream = (
        bench.place(values.ordinary(bench, channels, length), [(1, channels, length)]) for _ in range(2)
    )
    results = _both_passes(bench, layer.to(bench.device), inputs, {}, upstream)
    normal, scale = standardise(inputs.exact(), 0.01, centred=True)
    expected = {"output": normal, "input gradient": input_gradient(normal, scale, upstream.exact(), centred=True)}
    for (name, wanted), result in zip(expected.items(), results, strict=True):
        # Sums of 2^31 terms in float32 are only so exact.
        bench.compare(f"the {name}", result, Bounded(wanted.value, wanted.error + 0.01))


def check_merged_statistics(bench: Bench) -> None:
    """What SyncBatchNorm makes of the means and variances of three processes."""
    counts = bench.uniform(2, 99, 3).floor()
    placed = [bench.place(bench.uniform(0.5, 2, 3, 70)), bench.place(bench.uniform(0.5, 2, 3, 70))]
    placed.append(bench.place(counts, dtype=torch.int32))
    merge = from_apex("syncbn", "welford_parallel")
    results = bench.run(lambda: merge(*(each.tensor for each in placed), 0.01), placed)
    mean = (placed[0].exact() * counts.view(-1, 1)).sum(0) / counts.sum()
    apart = placed[0].exact() - mean
    squares = ((placed[1].exact() + apart * apart) * counts.view(-1, 1)).sum(0)
    scale = (squares / counts.sum() + 0.01).through(torch.rsqrt)
    expected = {"mean": mean, "variance": squares / (counts.sum() - 1), "scale": scale}
    for (name, value), result in zip(expected.items(), results, strict=True):
        bench.compare(f"the merged {name}", result, value.moved(torch.flatten))


def check_flatten(bench: Bench) -> None:
    placed = place_list(bench, values.ordinary, SIZES)
    (flat,) = bench.run(lambda: [from_apex("apex_C", "flatten")(placed.tensors)], [placed])
    bench.compare("the flat tensor", flat, placed.exact())
    for index, part in enumerate(from_apex("apex_C", "unflatten")(flat, placed.tensors)):
        bench.compare(f"part {index}", part, Bounded.of(placed.tensors[index].to(bench.reference_device)))


_LINEAR: Rows = {
    "a small layer": {},
    "many rows": {"rows": 4096},
    "transposed tensors": {"layout": "transposed", "unusual": True},
}
DENSE_ROWS: Rows = {**_LINEAR, "no bias": {"bias": False}, "with GELU": {"widths": (64, 96, 32)}, **ORDERS}
MLP_ROWS: Rows = {
    **_LINEAR,
    "odd widths and many rows": {"rows": 20011, "widths": (33, 67, 35)},
    "odd widths": {"rows": 19, "widths": (33, 7, 65)},
    **{
        f"activation {activation}, {'with' if bias else 'no'} bias": {"activation": activation, "bias": bias}
        for activation, bias in itertools.product(("none", "relu", "sigmoid"), (True, False))
    },
    **ORDERS,
}
CROSS_ENTROPY_ROWS: Rows = {
    "vocabularies": {"classes": (128, 1001, 4096, 32003, 50257)},
    "few classes": {"classes": (2, 3, 10, 31, 33), "unusual": True},
    "no smoothing": {"smoothing": 0.0},
    "outliers": {"inputs": values.outliers},
    "more rows than a grid has blocks": {"rows": 65537, "classes": (72,)},
    "misaligned tensors": {"layout": "misaligned"},
    "transposed tensors": {"layout": "transposed", "unusual": True},
    **ORDERS,
}
BATCH_NORM_ROWS: Rows = {
    "shapes": {"shapes": ((1, 2, 1), (33, 19), (3, 4, 1025), (64, 8, 14, 14), (5, 70, 33, 31), (513, 3, 5))},
    "past 2^31 elements": {"check": check_huge_batch_norm, "copies": 174700, "gibibytes": 41, "unusual": True},
    "no weights": {"affine": False},
    "a large mean": {"inputs": values.large_mean},
    **{f"{layout} tensors": {"layout": layout} for layout in ("misaligned", "transposed")},
    "on a side stream": ORDERS["on a side stream"],  # it copies from the host, which a graph cannot
}
