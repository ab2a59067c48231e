"""amp_C's functions over lists of tensors, called as loss scaling, clipping and optimizers call them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from . import sizes as known_sizes
from . import values
from .bench import Bench, from_apex
from .bounded import Bounded, Tensor
from .memory import Placed
from .tables import IN_EVERY_SOURCE, ORDERS, Rows, Table, unusual
from .values import Values

OP = "amp_C"
# Multiples of four take the kernels' vector path, and the others their scalar one.
SIZES = (1, 3, 4, 100, 4100, 4099, 65540, 7)
# A block's pass covers 2,048 or 4,096 elements. A chunk is 8,192 in ROCm/apex and 65,536 in NVIDIA's.
_EDGES = [edge + offset for edge in (2048, 4096, 8192, 65536, 2 * 65536) for offset in (-1, 0, 1)]

# One launch takes 24 to 110 tensors, and 320 chunks, or 2,560 in ROCm/apex.
SHAPES: Rows = {
    "sizes around a block and a chunk": {"sizes": _EDGES},
    "the sizes of well-known models": {
        "sizes": [*known_sizes.HIDDEN, *known_sizes.FEED_FORWARD, *known_sizes.VOCABULARIES],
        "once": True,
    },
    "the longest tensor first": {"sizes": [2 * 65536 + 5, 7, 4100], "once": True},
    "a single element": {"sizes": [1]},
    "empty tensors": {"sizes": [0, 5, *[0, 8] * 20, *[0] * 120, 9, 0], "unusual": True},
    "more tensors than a launch takes": {"sizes": range(1, 301)},
    "more chunks than a launch takes": {"sizes": [7, 17011, 12, 301], "copies": 2111},
    "more chunks than a launch takes, in many tensors": {"sizes": [41, 83, 90] * 39, "copies": 1601},
    "more chunks than a launch takes, ending with a tensor": {"sizes": [512] * 23, "copies": 2048},
    "past 2^31 elements": {"sizes": [7, 10007, 12], "copies": 214700, "gibibytes": 50, "unusual": True},
    "misaligned tensors": {"sizes": [*range(4, 76, 4), 4100, 65540], "layout": "misaligned"},
    "views of one buffer": {"sizes": [*SIZES, 1, 64, 2, 128], "layout": "packed"},
    "strided tensors": {"layout": "strided", "unusual": True},
    "between other allocations": {"sizes": [128] * 128, "order": "fenced"},
    **ORDERS,
}


def run(session: Any) -> None:
    if not session.spec["adam_dtypes"]:
        return
    drawn = random_sizes(session.seed)
    for group, check, rows in (
        ("scale", check_scale, SCALE_ROWS),
        ("axpby", check_axpby, AXPBY_ROWS),
        ("l2norm", check_l2norm, ROWS),
    ):
        Table(group, OP, IN_EVERY_SOURCE, check, {**rows, **drawn}).run(session)
        # Megatron keeps the gradients that it scales and clips in float32.
        Table(group, OP, ["bfloat16"], check, unusual({"a list of tensors": {}, **OVERFLOWS})).run(session)
    Table("master_sgd", OP, IN_EVERY_SOURCE, check_master_sgd, {**ANY_CHUNK, **FLAGGED, **drawn}).run(session)
    Table("lamb_stages", OP, ["float32"], check_lamb_stages, {**ANY_CHUNK, **drawn}).run(session)


def random_sizes(seed: str) -> Rows:
    return {"random sizes": {"sizes": known_sizes.drawn(seed, 40, 1, 300_000), "once": True}}


def norm_of_each(flat: Bounded, sizes: Sequence[int], copies: int) -> Bounded:
    return (flat * flat).sum_each(list(sizes), copies).sqrt()


def spread(each: Bounded, sizes: Sequence[int]) -> Bounded:
    """One number for each tensor becomes one for each element."""
    return each.moved(lambda numbers: torch.cat([one.expand(size) for one, size in zip(numbers, sizes, strict=True)]))


def place_list(bench: Bench, kind: Values, sizes: Sequence[int], dtype: Any = None) -> Placed:
    return bench.place(kind(bench, sum(sizes)), [(size,) for size in sizes], dtype=dtype)


def _apply(
    bench: Bench,
    name: str,
    lists: Sequence[Placed],
    written: Sequence[Placed],
    *arguments: Any,
    chunk: int = 65536,
    flagged: bool = False,
    overflow: Tensor = None,
) -> Sequence[Tensor]:
    """The flag must end up set if it was, or if one of `overflow` is not finite."""
    applier, function = from_apex("apex.multi_tensor_apply", "MultiTensorApply")(chunk), from_apex(OP, name)
    flag = bench.place(values.zeros(bench, 1) + flagged, dtype=torch.int32, layout="plain", repeated=False)
    reads = [each for each in lists if not any(each is other for other in written)]
    results = bench.run(
        lambda: applier(function, flag.tensor, [each.tensors for each in lists], *arguments),
        reads,
        [*written, flag],
    )
    wanted = flagged if overflow is None else ~overflow.isfinite().all() | flagged
    bench.demand((flag.exact().value == wanted).all(), "the overflow flag is wrong")
    return results


def _types(bench: Bench, count: int, mixed: bool) -> list[tuple[Any, ...]]:
    return list(itertools.product([torch.float32, torch.float16] if mixed else [bench.dtype], repeat=count))


def check_scale(
    bench: Bench,
    sizes: Sequence[int] = SIZES,
    inputs: Values = values.ordinary,
    mixed: bool = False,
    in_place: bool = False,
    factor: float = 1.7,
    **call: Any,
) -> None:
    for (dtype,) in _types(bench, 1, mixed):
        source = place_list(bench, inputs, sizes)
        target, exact = source if in_place else place_list(bench, values.not_finite, sizes, dtype), source.exact()
        _apply(bench, "multi_tensor_scale", [source, target], [target], factor, overflow=exact.value, **call)
        bench.compare("the scaled list", target.tensors, exact * factor, dtype)


def check_axpby(
    bench: Bench,
    sizes: Sequence[int] = SIZES,
    inputs: Values = values.ordinary,
    mixed: bool = False,
    in_place: bool = False,
    factor: float = 1.7,
    watched: Sequence[tuple[int, int]] = ((0, -1),),
    **call: Any,
) -> None:
    """`watched` pairs the list that gets `inputs` with the list whose overflow counts; -1 stands for both."""
    for (y_type, dtype), (special, checked) in itertools.product(_types(bench, 2, mixed), watched):
        x = place_list(bench, values.ordinary if special else inputs, sizes)
        y = place_list(bench, inputs if special else values.ordinary, sizes, y_type)
        target, exact = y if in_place else place_list(bench, values.not_finite, sizes, dtype), (x.exact(), y.exact())
        overflow = exact[0].value + exact[1].value if checked < 0 else exact[checked].value
        _apply(bench, "multi_tensor_axpby", [x, y, target], [target], factor, -0.3, checked, overflow=overflow, **call)
        bench.compare("the sum", target.tensors, exact[0] * factor - exact[1] * 0.3, dtype)


def check_l2norm(
    bench: Bench, sizes: Sequence[int] = SIZES, inputs: Values = values.near_one, mixed: bool = False, **call: Any
) -> None:
    """Alone, and while it scales the list. The ends of tensors and of blocks stand out, so that a lost one shows."""
    numbers = inputs(bench, sum(sizes))
    for part in numbers.split(list(sizes)) if inputs is values.near_one else ():
        for ends in (part[-1:], part[2047::2048], part[::2048]):
            ends.mul_(8)
    source = bench.place(numbers, [(size,) for size in sizes])
    exact = source.exact()
    each, total = norm_of_each(exact, sizes, bench.copies), (exact * exact).sum(0, bench.copies).sqrt()
    for per_tensor, (dtype,) in itertools.product((True, False), [(None,), *_types(bench, 1, mixed)]):
        target = [place_list(bench, values.not_finite, sizes, dtype)] if dtype else []
        name, scale = ("multi_tensor_l2norm_scale", [1.7]) if dtype else ("multi_tensor_l2norm", [])
        norms = _apply(bench, name, [source, *target], target, *scale, per_tensor, overflow=exact.value, **call)
        bench.compare(f"the norm from {name}", norms[0], total, torch.float32)
        if per_tensor:
            bench.compare(f"each tensor's norm from {name}", norms[1], each, torch.float32)
        if dtype:
            bench.compare(f"the list from {name}", target[0].tensors, exact * 1.7, dtype)


def check_master_sgd(bench: Bench, sizes: Sequence[int] = SIZES, flagged: bool = False, **call: Any) -> None:
    """Scaled gradients update float32 weights and their float16 copy, unless the flag tells of an overflow."""
    gradient = place_list(bench, values.near_one, sizes)
    types = (torch.float32, torch.float32, torch.float16)
    written = [place_list(bench, values.ordinary, sizes, dtype) for dtype in types]
    weight, momentum, copy = (each.exact() for each in written)
    if not flagged:
        momentum = momentum * 0.9 + (gradient.exact() * 0.3 + weight * 0.25) * 0.8
        weight = copy = weight - momentum * 0.1
    options = (0.25, 0.9, 0.2, 0.1, False, False, False, 0.3)
    _apply(bench, "multi_tensor_sgd", [gradient, *written], written, *options, flagged=flagged, **call)
    names = ("the weights", "the momentum", "the float16 weights")
    for name, placed, expected, dtype in zip(names, written, (weight, momentum, copy), types, strict=True):
        bench.compare(name, placed.tensors, expected, dtype)


def check_lamb_stages(bench: Bench, sizes: Sequence[int] = SIZES, **call: Any) -> None:
    """The two halves of LAMB that can be called one by one."""
    lists = [place_list(bench, values.near_one, sizes) for _ in range(5)]
    gradient, weights, mean, square, update = lists
    square.buffer.abs_()
    decay, weight_norm, update_norm = (
        bench.place(bench.uniform(0.1, 1, len(sizes)), layout="plain", repeated=False) for _ in range(3)
    )
    norm = torch.full((1,), 6.0, pin_memory=bench.device != "cpu")  # the host reads it
    clipped, weight = gradient.exact() / 3, weights.exact()
    new_mean, new_square = mean.exact() * 0.75 + clipped * 0.25, square.exact() * 0.875 + clipped * clipped * 0.125
    change = new_mean / (1 - 0.75**3) / ((new_square / (1 - 0.875**3)).sqrt() + 0.01)
    options = (decay.tensor, 2, 0.75, 0.875, 0.01, norm, 2.0)
    _apply(bench, "multi_tensor_lamb_stage1_cuda", lists, [mean, square, update], *options, **call)
    bench.compare("the first moment", mean.tensors, new_mean)
    bench.compare("the second moment", square.tensors, new_square)
    bench.compare("the update", update.tensors, change + spread(decay.exact(), sizes) * weight)
    trust = spread(weight_norm.exact() / update_norm.exact(), sizes)
    for weight_decay, always_trust in ((0.1, False), (0, False), (0, True)):
        expected = weights.exact() - update.exact() * (trust if weight_decay or always_trust else 1) * 0.1
        options = (weight_norm.tensor, update_norm.tensor, 0.1, weight_decay, always_trust)  # type: ignore[assignment]
        _apply(bench, "multi_tensor_lamb_stage2_cuda", [weights, update], [weights], *options, **call)
        bench.compare("the weights", weights.tensors, expected)


def _one(special: float, index: int) -> Values:
    def numbers(bench: Bench, count: int) -> Tensor:
        found = values.near_one(bench, count)
        found[index] = special
        return found

    return numbers


ANY_CHUNK: Rows = {**SHAPES, "an odd chunk size": {"sizes": [3, 4100, 2002, 1001], "chunk": 1001}}
FLAGGED: Rows = {"an overflow flag that is already set": {"flagged": True}}
# The first tensor takes the vector path, the second has two chunks, and the last takes the scalar path.
OVERFLOWS: Rows = {
    f"{special} at element {index}": {"sizes": [4100, 65544, 4099], "inputs": _one(special, index)}
    for special, index in ((math.inf, 0), (math.nan, 1), (-math.inf, 69643), (math.nan, -4099), (math.inf, -1))
}
ROWS: Rows = {
    **ANY_CHUNK,
    **FLAGGED,
    **OVERFLOWS,
    "mixed types": {"mixed": True},
    "every magnitude": {"inputs": values.every_magnitude, "mixed": True},
    "tiny values": {"inputs": values.tiny},
    "huge values": {"inputs": values.huge, "mixed": True},
    "zeros": {"inputs": values.zeros},
}
SCALE_ROWS: Rows = {
    **ROWS,
    "in place": {"in_place": True},
    "in place, by one": {"in_place": True, "factor": 1, "inputs": values.not_finite},
    **{
        f"by {factor:g}": {"factor": factor, "inputs": values.not_finite, "mixed": True}
        for factor in (0, 2**-30, 1, 65536)
    },
}
AXPBY_ROWS: Rows = {
    **SCALE_ROWS,
    **{name: {**row, "watched": list(itertools.product((0, 1), (-1, 0, 1)))} for name, row in OVERFLOWS.items()},
}
