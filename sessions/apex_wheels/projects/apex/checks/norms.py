"""FusedLayerNorm and FusedRMSNorm: the output and every gradient."""

import importlib
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from unittest import SkipTest

import torch

from . import sizes, values
from .bench import Bench, Wrong, attempt, from_apex, has_option, need_options
from .bounded import Bounded, Tensor
from .memory import Placed, Shape
from .tables import ORDERS, Rows, Table, given
from .values import Values

OP = "fused_layer_norm_cuda"
_MODULE = "apex.normalization.fused_layer_norm"


def run(session: Any) -> None:
    rows, widths = sizes.drawn(session.seed, 16, 1, 300), sizes.drawn(session.seed, 16, 16, 20_000)
    drawn = {"random sizes": _sized(*zip(rows, widths, strict=True)) | {"once": True}}
    for group, centred in kinds(session):
        Table(group, OP, session.spec["norm_dtypes"], check, given({**ROWS, **drawn}, centred=centred)).run(session)


def kinds(session: Any) -> Sequence[tuple[str, bool]]:
    """The group of each norm that the source has, and whether it is centred."""
    return (("layer_norm", True), ("rms_norm", False))[: 1 + session.spec["rms_norm"]]


def standardise(inputs: Bounded, eps: float, centred: bool) -> tuple[Bounded, Bounded]:
    """The normalised rows, and what each was multiplied by. RMSNorm is LayerNorm that is not centred."""
    shifted = inputs - inputs.mean(1) if centred else inputs
    scale = ((shifted * shifted).mean(1) + eps).through(torch.rsqrt, lowest=eps)
    return shifted * scale, scale


def input_gradient(normal: Bounded, scale: Bounded, upstream: Bounded, centred: bool) -> Bounded:
    slope = upstream - normal * (upstream * normal).mean(1)
    return (slope - upstream.mean(1) if centred else slope) * scale


def fused_norm(centred: bool) -> Any:
    return from_apex("apex.normalization", "FusedLayerNorm" if centred else "FusedRMSNorm")


def check(
    bench: Bench,
    centred: bool,
    shapes: Sequence[tuple[Shape, Shape]] = (((19,), (1029,)),),
    affine: Sequence[bool] = (True, False),
    **row: Any,
) -> None:
    """A shape is the leading dimensions, and the normalised ones."""
    for leading, normalised in shapes:
        for each in affine:
            _both_passes(bench, centred, leading, normalised, each, **row)


def _both_passes(
    bench: Bench,
    centred: bool,
    leading: Shape,
    normalised: Shape,
    affine: bool,
    inputs: Values = values.ordinary,
    upstream: Values = values.ordinary,
    weights: Values = values.near_one,
    frozen: Sequence[str] = (),
    interrupted: bool = False,
    training: bool = True,
    layouts: Mapping[str, str] | None = None,
    mixed: bool = False,
    **options: Any,
) -> None:
    """A `mixed` layer takes a float32 input, and gives the type of its weights."""
    need_options(fused_norm(centred), options, optional=["memory_efficient"])
    constructor = optional(f"Mixed{fused_norm(centred).__name__}") if mixed else fused_norm(centred)
    layer = constructor(normalised, **options, **{} if mixed else {"elementwise_affine": affine})
    layer.to(bench.device, bench.dtype)
    rows, width, dtype = math.prod(leading), math.prod(normalised), bench.dtype
    whole, layouts = leading + normalised, layouts or {}
    input_type = torch.float32 if mixed else dtype
    placed = {"input": bench.place(inputs(bench, rows, width), [whole], dtype=input_type, layout=layouts.get("input"))}
    # Keeps the sum over all copies within float16.
    arriving = bench.place(
        upstream(bench, rows, width) / math.sqrt(bench.copies), [whole], layout=layouts.get("gradient")
    )
    leaves = {"input": placed["input"].tensor.detach()}
    for name in ("weight", "bias")[: affine * (1 + centred)]:
        layout = layouts.get(name, "misaligned" if bench.layout == "misaligned" else "plain")
        placed[name] = bench.place(weights(bench, width), [normalised], layout=layout, repeated=False)
        leaves[name] = getattr(layer, name)
        leaves[name].data = placed[name].tensor
    trained = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad_(name not in frozen).requires_grad}

    def work() -> list[Tensor]:
        with torch.set_grad_enabled(bool(trained)):
            output = layer.train(training)(leaves["input"])
        if interrupted:  # by another layer, and by a backward pass that keeps the graph
            other = fused_norm(centred)(5, eps=0.1, elementwise_affine=affine).to(bench.device, dtype)
            other(torch.rand(3, 5, device=bench.device, dtype=dtype))
            layer(leaves["input"] * 2)
            torch.autograd.grad(output, leaves["input"], output.detach(), retain_graph=True)
        return [output, *(torch.autograd.grad(output, list(trained.values()), arriving.tensor) if trained else ())]

    results = dict(zip(["output", *trained], bench.run(work, [*placed.values(), arriving]), strict=True))
    exact = {name: each.exact() for name, each in placed.items()}
    where = f"for {rows * bench.copies:,} rows of {width:,}{'' if affine else ' without weights'}"
    compare(bench, results, exact, arriving, centred, options, where, input_type)


def compare(
    bench: Bench,
    results: Mapping[str, Tensor],
    exact: Mapping[str, Bounded],
    arriving: Placed,
    centred: bool,
    options: Mapping[str, Any],
    where: str,
    input_type: Any = None,
) -> None:
    """`results` holds the output, and the gradients of some of `exact`, which are the input and the weights."""
    expected = _expect(bench, exact, arriving.exact(), centred, options) if bench.judges else {}
    whole = (len(arriving.tensor) // bench.copies, *arriving.tensor.shape[1:])
    for name, result in results.items():
        what = f"the {name}{'' if name == 'output' else ' gradient'} {where}"
        shape = result.shape if name in ("weight", "bias") else whole  # autograd has checked a gradient's shape
        wanted = expected[name].moved(partial(torch.reshape, shape=shape)) if expected else None
        bench.compare(what, result, wanted, input_type if name == "input" else None)


def _expect(
    bench: Bench, exact: Mapping[str, Bounded], slope: Bounded, centred: bool, options: Mapping[str, Any]
) -> dict[str, Bounded]:
    normal, scale = standardise(exact["input"], options.get("eps", 1e-5), centred)
    if "weight" not in exact:
        normal = normal.rounded(bench.dtype) if options.get("memory_efficient") else normal
        return {"output": normal, "input": input_gradient(normal, scale, slope, centred)}
    weight, bias = exact["weight"], exact.get("bias", 0)
    # apex rounds to the type after normalising, after scaling and after shifting.
    output = (normal.rounded(bench.dtype) * weight).rounded(bench.dtype) + bias
    if options.get("memory_efficient"):  # the backward pass has only the output to go by
        normal = (output.rounded(bench.dtype) - bias) / weight
    return {
        "output": output,
        "input": input_gradient(normal, scale, slope * weight, centred),
        "weight": (slope * normal).sum(0, bench.copies),
        "bias": slope.sum(0, bench.copies),
    }


def optional(name: str) -> Any:
    if not hasattr(importlib.import_module(_MODULE), name):
        raise SkipTest(f"this source has no {name}")
    return from_apex(_MODULE, name)


def check_functions(bench: Bench, centred: bool, as_megatron: bool = False) -> None:
    """A norm without a layer. Sources differ in the order of the functions' arguments, so those are given by name."""
    names = ("weight", "bias")[: 1 + centred]
    placed = {name: bench.place(values.near_one(bench, 33)) for name in names}
    placed["input"] = bench.place(values.ordinary(bench, 5, 33) / 256)  # small enough for the default eps to show
    arriving = bench.place(values.ordinary(bench, 5, 33))
    find = partial(from_apex, _MODULE) if centred else optional
    for wanted in (["input", *names], ["input"]):
        leaves = {name: placed[name].tensor.detach().requires_grad_() for name in wanted}
        affine, options = len(wanted) > 1, {"eps": 1e-4 if as_megatron else 1e-6}
        if as_megatron:
            function = find(f"{fused_norm(centred).__name__}{'Affine' * affine}Function")
            more = [False] if has_option(function.forward, "memory_efficient") else []
            output = function.apply(*leaves.values(), torch.Size([33]), options["eps"], *more)
        else:
            function = find(f"fused_{'layer' if centred else 'rms'}_norm{'_affine' * affine}")
            output = function(**leaves, normalized_shape=(33,))
        gradients = torch.autograd.grad(output, list(leaves.values()), arriving.tensor)
        results = {"output": output, **dict(zip(wanted, gradients, strict=True))}
        exact = {name: placed[name].exact() for name in wanted}
        compare(bench, results, exact, arriving, centred, options, f"of {function.__name__}")


def check_every_width(bench: Bench, centred: bool) -> None:
    """Too many cases for an exact tolerance each, so these are held roughly against torch's own, in float64."""
    widths, rows = range(128, 32768 + 1, 128), 3
    pool = values.near_one(bench, 4, rows * widths[-1]).to(bench.device, bench.dtype)
    plain = torch.nn.functional.layer_norm if centred else torch.nn.functional.rms_norm
    misses = []
    for width in widths:
        layer = fused_norm(centred)(width).to(bench.device, bench.dtype)
        inputs, upstream, *weights = pool[:, : rows * width].view(4, rows, width)
        for parameter, numbers in zip(layer.parameters(), weights, strict=False):
            parameter.data = numbers[0]
        leaves = [inputs.detach().requires_grad_(), *layer.parameters()]
        wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
        output, wanted = layer(leaves[0]), plain(wide[0], (width,), *wide[1:], eps=1e-5)
        found = torch.vstack([output.detach(), *torch.autograd.grad(output, leaves, upstream)])
        right = torch.vstack([wanted.detach(), *torch.autograd.grad(wanted, wide, upstream.double())])
        misses.append(((found - right).abs().amax(1) / right.abs().amax(1)).max())
    for width, miss in zip(widths, torch.stack(misses).tolist(), strict=True):
        if not miss < 4 * torch.finfo(bench.dtype).eps + 2e-5:
            raise Wrong(f"for {rows} rows of {width:,}, a result is off by {miss:.2g} of its largest element")


def check_zero_weights_without_input(bench: Bench, centred: bool) -> None:
    """The output says nothing about the input where a weight is zero, so no tolerance can be derived from it."""
    need_options(fused_norm(centred), ["memory_efficient"], optional=["memory_efficient"])
    layer = fused_norm(centred)(33, memory_efficient=True).to(bench.device, bench.dtype)
    layer.weight.data[5] = 0
    inputs, arriving = (bench.place(values.ordinary(bench, 5, 33)) for _ in range(2))
    (found,) = attempt(lambda: torch.autograd.grad(layer(inputs.tensor), layer.weight, arriving.tensor))
    normal = standardise(inputs.exact(), 1e-5, centred)[0].rounded(bench.dtype)
    wanted = (arriving.exact() * normal).sum(0).moved(lambda gradient: gradient.flatten()[5:6])
    bench.compare("the gradient of a zero weight", found[5:6], wanted)


def _sized(*pairs: tuple[int, int]) -> dict[str, Any]:
    return {"shapes": [((rows,), (width,)) for rows, width in pairs]}


# Around a wave of 32 or 64 lanes, around the 4 and 8 elements that a lane takes at once, and as wide as real models.
_WIDTHS = (1, 2, 3, 7, 8, 9, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257, 512, 513, 768, 1025, 4096, 12287, 12288)
_SEVERAL_DIMENSIONS = {"shapes": [((3, 5), (6, 11)), ((2, 3, 4), (40,)), ((7,), (4, 3, 8))]}
_ODD_AND_EVEN = _sized((19, 1029), (16, 1024))

ROWS: Rows = {
    "widths from 1 to 12,288": _sized(*((19, width) for width in _WIDTHS)) | {"eps": 0.01},
    "1 to 4,099 rows": _sized(*((rows, 65) for rows in (1, 2, 15, 16, 17, 255, 256, 257, 4099))),
    "the widths of well-known models": _sized(*((5, width) for width in sizes.HIDDEN))
    | {"once": True, "affine": [True]},
    "the batches of well-known models": _sized(*((rows, 256) for rows in sizes.TOKENS)) | {"once": True},
    "a large model's batch": _sized((8, 1024), (8, 4096), (8, 5120)) | {"copies": 512, "once": True},
    "every multiple of 128 up to 32,768": {"check": check_every_width, "once": True},
    "several dimensions": _SEVERAL_DIMENSIONS,
    "no leading dimension": {"shapes": [((), (64,))]},
    "an empty batch": {"shapes": [((0,), (64,)), ((3, 0), (5,))], "unusual": True},
    "more rows than a grid has blocks": _sized((61, 33), (13, 520)) | {"copies": 11003},
    "more columns than a grid has blocks": _sized((2, 65536 * 32 + 35)),
    "past 2^31 elements": _sized((13, 8200)) | {"copies": 20201, "gibibytes": 41, "unusual": True},
    "tiny inputs": {"inputs": values.tiny},
    "huge inputs": {"inputs": values.huge},
    "subnormal inputs": {"inputs": values.subnormal},
    "rows of every magnitude": _sized((257, 130)) | {"inputs": values.rows_of_every_magnitude},
    "a tiny eps": _sized((257, 130)) | {"inputs": values.rows_of_every_magnitude, "eps": 1e-12},
    "a large mean": _sized((19, 1029), (64, 64), (19, 8192)) | {"inputs": values.large_mean},
    "outliers": {"inputs": values.outliers},
    "constant rows": _ODD_AND_EVEN | {"inputs": values.constant_rows},
    "zero inputs": {"inputs": values.zeros},
    "inf and NaN in the input": {"inputs": values.not_finite},
    "tiny gradients": {"upstream": values.tiny},
    "huge gradients": {"upstream": values.huge},
    "gradients of every magnitude": {"upstream": values.rows_of_every_magnitude},
    "zero gradients": {"upstream": values.zeros},
    "inf and NaN in the gradient": {"upstream": values.not_finite},
    "huge weights": {"weights": values.huge},
    "zero weights": {"weights": values.zeros},
    **{
        f"{layout} tensors": {"layout": layout, "shapes": _ODD_AND_EVEN["shapes"] + _SEVERAL_DIMENSIONS["shapes"]}
        for layout in ("misaligned", "strided", "sliced", "transposed", "expanded")
    },
    # A kernel may choose its path by one tensor and then take it for all.
    **{
        f"only the {name} {layout}": _sized((16, 1024))
        | {"layouts": {name: layout}, "unusual": name in ("weight", "bias") and layout != "misaligned"}
        for name in ("input", "gradient", "weight", "bias")
        for layout in ("misaligned", "strided", "expanded")
    },
    "channels-last tensors": _SEVERAL_DIMENSIONS | {"layout": "channels last"},
    "between other allocations": _sized((256, 33), (3, 256), (256, 256)) | {"order": "fenced"},
    **ORDERS,
    "frozen weights": {"frozen": ["weight", "bias"]},
    "only the weight frozen": {"frozen": ["weight"]},
    "an input without a gradient": {"frozen": ["input"]},
    "evaluation mode": {"training": False, "eps": 0.25},
    "without autograd": {"frozen": ["input", "weight", "bias"], "eps": 0.25},
    "other calls between the passes": {"interrupted": True},
    "memory_efficient": _ODD_AND_EVEN | {"memory_efficient": True},
    "memory_efficient, with zero weights": {"check": check_zero_weights_without_input, "unusual": True},
    "a float32 input to a mixed layer": _ODD_AND_EVEN | {"mixed": True, "affine": [True]},
    "as a function": {"check": check_functions},
    "as Megatron calls it": {"check": check_functions, "as_megatron": True},
}
