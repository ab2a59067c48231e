"""Rotary embedding in its four forms, forward and backward."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import SkipTest

import torch

from . import sizes, values
from .bench import Bench, Wrong, from_apex
from .bounded import ROUNDING, Bounded, Tensor
from .memory import Placed, Shape
from .tables import ORDERS, Rows, Table, unusual
from .values import Values

OP = "fused_rotary_positional_embedding"
_DTYPES = ("float32", "float16", "bfloat16")
_KERNELS = (r"(rope|rotary)\w*forward", r"(rope|rotary)\w*backward")


@dataclass(frozen=True)
class _Turn:
    """The cosines and sines for one span of a head's width, shaped to meet the input."""

    cos: Bounded
    sin: Bounded


def run(session: Any) -> None:
    if OP not in session.prebuilt:
        return
    Table("rotary", OP, _DTYPES, check, _rows(session.seed)).run(session)
    for dtype in _DTYPES:
        work = functools.partial(_timed_passes, session.device, getattr(torch, dtype))
        session.launches(f"rotary, {dtype}", functools.partial(work, fused=True, tokens=8), OP, _KERNELS)
        fused, plain = (functools.partial(work, fused=each, tokens=2048) for each in (True, False))
        session.keeps_pace(f"rotary, {dtype}, 4,096 tokens with 32 heads of 128", fused, plain)
        for form in ("_cached", "_thd", "_2d"):
            in_form = functools.partial(_timed_form, session.device, getattr(torch, dtype), form)
            session.keeps_pace(f"rotary, {dtype}, forward{form} and backward{form}", in_form, plain)


def check(
    bench: Bench,
    shapes: Sequence[Shape] = ((19, 3, 5, 72),),
    turned: int | None = None,
    transposed_output: bool = False,
    largest_angle: float = 7,
    angle_layout: str = "plain",
    cached: bool = False,
    cached_in_float32: bool = True,
    **row: Any,
) -> None:
    """A shape is positions, batches, heads and a head's width, of which the first `turned` elements are rotated."""
    for shape in shapes:
        table_shape = (shape[0], 1, 1, turned or shape[3])
        if cached:
            tables = _place_cos_and_sin(bench, table_shape, torch.float32 if cached_in_float32 else bench.dtype)
            turn = _Turn(*(each.exact() for each in tables))
        else:
            angles = bench.uniform(-largest_angle, largest_angle, *table_shape)
            tables = [bench.place(angles, dtype=torch.float32, layout=angle_layout)]
            turn = _turn_by(tables[0].exact().value)
        output = _both_passes(bench, "_cached" * cached, shape, tables, [transposed_output], [turn], **row)
        if transposed_output and not output.transpose(0, 1).is_contiguous():
            raise Wrong("the output's memory is not transposed, as was asked")


def check_packed(bench: Bench, lengths: Sequence[int] = (5, 1, 0, 19, 8), turned: int = 72) -> None:
    """Sequences of several lengths lie end to end, and each begins at position zero."""
    angles = bench.place(bench.uniform(-7, 7, max(lengths) + 2, 1, 1, turned), dtype=torch.float32)
    starts = torch.tensor([0, *itertools.accumulate(lengths)], device=bench.reference_device)
    positions = [position for length in lengths for position in range(length)]
    turn = _turn_by(angles.exact().value[positions, 0])
    _both_passes(bench, "_thd", (sum(lengths), 5, 72), [bench.place(starts, dtype=torch.int32), angles], [], [turn])


def check_image(bench: Bench) -> None:
    """One half of a head turns with the row of a patch, and the other with its column."""
    by_row, by_column = (_place_cos_and_sin(bench, (1, 9, 1, 36), torch.float32) for _ in range(2))
    turns = [
        _Turn(*(each.exact().moved(lambda table: table[:, :4, None]) for each in by_row)),
        _Turn(*(each.exact().moved(lambda table: table[:, None, :7]) for each in by_column)),
    ]
    _both_passes(bench, "_2d", (2, 4, 7, 5, 72), [*by_row, *by_column], [], turns, result_shape=(2, 28, 5, 72))


def _place_cos_and_sin(bench: Bench, shape: Shape, dtype: Any) -> list[Placed]:
    angles = bench.uniform(-7, 7, *shape)
    return [bench.place(table, dtype=dtype, layout="plain") for table in (angles.cos(), angles.sin())]


def _turn_by(angles: Tensor) -> _Turn:
    """A GPU's fast sine and cosine are only as exact as the angle is."""
    error = ROUNDING * (4 + angles.abs())
    return _Turn(Bounded(angles.cos(), error), Bounded(angles.sin(), error))


def _both_passes(
    bench: Bench,
    form: str,
    shape: Shape,
    tables: Sequence[Placed],
    options: Sequence[Any],
    turns: Sequence[_Turn],
    inputs: Values = values.ordinary,
    result_shape: Shape | None = None,
) -> Tensor:
    functions = _functions_of(form)
    placed = {name: bench.place(inputs(bench, *shape)) for name in ("forward", "backward")}
    arguments = [*(table.tensor for table in tables), *options]

    def work() -> list[Tensor]:
        return [function(each.tensor, *arguments) for function, each in zip(functions, placed.values(), strict=True)]

    results = bench.run(work, [*placed.values(), *tables])
    for (name, each), result in zip(placed.items(), results, strict=True):
        expected = _rotated(each.exact(), turns, name == "backward", bench.dtype) if bench.judges else None
        if expected and result_shape:
            expected = expected.moved(lambda tensor: tensor.reshape(result_shape))
        bench.compare(f"the result of {name}{form} for the shape {shape}", result, expected)
    return results[0]


def _rotated(heads: Bounded, turns: Sequence[_Turn], backward: bool, dtype: Any) -> Bounded:
    """apex rounds the sines, the cosines and each product to the input's type."""
    widths = [turn.cos.value.shape[-1] for turn in turns]
    *spans, rest = heads.split([*widths, heads.value.shape[-1] - sum(widths)])
    turned = []
    for span, turn in zip(spans, turns, strict=True):
        cos, sin = turn.cos.rounded(dtype), turn.sin.rounded(dtype)
        across = _quarter_turn(span * sin) * -1 if backward else _quarter_turn(span) * sin
        turned.append((span * cos).rounded(dtype) + across.rounded(dtype))
    return Bounded.joined([*turned, rest])


def _quarter_turn(span: Bounded) -> Bounded:
    first, second = span.split([span.value.shape[-1] // 2] * 2)
    return Bounded.joined([Bounded(-second.value, second.error), first])


def _rows(seed: str) -> Rows:
    counts, widths = sizes.drawn(seed, 12, 1, 48), sizes.drawn(seed, 4, 2, 512, multiple=2)
    drawn = list(zip(counts[:4], [count % 5 + 1 for count in counts[4:8]], counts[8:], widths, strict=True))
    return {
        "head widths from 2 to 514": {"shapes": [(7, 2, 3, width) for width in (2, 6, 32, 62, 64, 66, 130, 514)]},
        "the heads of well-known models": {"shapes": [(16, 2, *heads) for heads in sizes.HEADS], "once": True},
        "random sizes": {"shapes": drawn, "once": True},
        "a single token": {"shapes": [(1, 1, 1, 64)]},
        "a long context": {"shapes": [(257, 1, 2, 64)], "copies": 512, "largest_angle": 2**17},
        "only a part of each head": {"turned": 18},
        "a transposed output": {"transposed_output": True, "turned": 64},
        "values of every magnitude": {"inputs": values.rows_of_every_magnitude},
        "inf and NaN": {"inputs": values.not_finite},
        **{
            f"{name} tensors": {"layout": name}
            for name in ("misaligned", "strided", "sliced", "transposed", "expanded")
        },
        "cached": {"cached": True},
        "cached in the input's type": {"cached": True, "cached_in_float32": False, "turned": 18},
        "cached, transposed": {"cached": True, "layout": "transposed", "transposed_output": True},
        "packed sequences": {"check": check_packed},
        "packed sequences, only a part of each head": {"check": check_packed, "turned": 18},
        "images": {"check": check_image},
        "between other allocations": {"shapes": [(8, 2, 4, 32)], "order": "fenced"},
        **ORDERS,
        **unusual(
            {
                "an empty batch": {"shapes": [(19, 0, 5, 72), (0, 3, 5, 72)]},
                "strided frequencies": {"angle_layout": "strided"},
                "more batches than a grid has blocks": {"shapes": [(2, 65537, 1, 4)]},
                "past 2^31 elements": {"shapes": [(61, 2, 8, 128)], "copies": 17200, "gibibytes": 48},
            }
        ),
    }


def _timed_passes(device: str, dtype: Any, fused: bool, tokens: int) -> Callable[[], object]:
    heads = torch.rand(tokens, 2, 32, 128, device=device, dtype=dtype)
    angles = torch.rand(tokens, 1, 1, 128, device=device)
    if fused:
        return lambda: [from_apex(OP, name)(heads, angles, False) for name in ("forward", "backward")]

    def one_pass() -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * angles.cos().to(dtype) + torch.cat([-second, first], -1) * angles.sin().to(dtype)

    return lambda: [one_pass(), one_pass()]


def _timed_form(device: str, dtype: Any, form: str) -> Callable[[], object]:
    """As many tokens as the plain form is timed with."""
    passes = _functions_of(form)
    heads = torch.rand(2048, 2, 32, 128, device=device, dtype=dtype)
    table = torch.rand(2048, 1, 1, 128, device=device)
    arguments = {
        "_cached": (heads, table, table, False),
        "_thd": (heads.flatten(0, 1), torch.tensor([0, 2048, 4096], dtype=torch.int32, device=device), table),
        "_2d": (heads.view(1, 64, 64, 32, 128), *[torch.rand(1, 64, 1, 64, device=device)] * 4),
    }[form]
    return lambda: [each(*arguments) for each in passes]


def _functions_of(form: str) -> list[Callable[..., Tensor]]:
    """Forward and backward."""
    library = importlib.import_module(OP)
    if form and not hasattr(library, f"forward{form}"):
        raise SkipTest(f"this source has no forward{form}")
    return [getattr(library, name + form) for name in ("forward", "backward")]
