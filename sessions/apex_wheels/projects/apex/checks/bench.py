"""The one comparison. A case places its tensors on a bench, runs an op there, and compares what came out."""

import importlib
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from unittest import SkipTest

import torch

from . import memory
from .bounded import Bounded, Tensor
from .memory import Placed, Shape, same_bits
from .order import Work, in_graph, on_side_stream

_SNAPSHOT_ELEMENTS = 2**28  # of larger inputs, only the guards are watched

T = TypeVar("T")


class Wrong(AssertionError):
    """A check's own finding, as opposed to anything that apex raises."""


class Raised(Exception):
    """apex raised an exception. Only the input decides what that means, and never its type or its words."""


class Result(NamedTuple):
    what: str
    found: Tensor
    repeated: bool  # it held `copies` repeats of its values


@dataclass
class Bench:
    device: str
    reference_device: str
    dtype: Any
    first_run: bool  # every case runs twice, with other contents in the memory around it
    repeats: "Bench | None" = None  # a first run, whose bits this one must give again
    layout: str = "plain"
    order: str = "plain"
    copies: int = 1  # large tensors repeat a few values, which keeps the reference small
    results: list[Result] = field(default_factory=list)
    # The verdicts stay on the GPU until the end, so that a case waits for it only once.
    _misses: list[tuple[str, Tensor]] = field(default_factory=list)
    _demands: list[tuple[str, Tensor]] = field(default_factory=list)
    _placings: int = 0

    @property
    def judges(self) -> bool:
        """Whether results are compared with a reference. A case need not compute one otherwise."""
        return self.repeats is None

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, device=self.reference_device) * (high - low) + low

    def place(
        self,
        values: Tensor,
        shapes: Sequence[Shape] = (),
        *,
        dtype: Any = None,
        layout: str | None = None,
        repeated: bool = True,
    ) -> Placed:
        """One tensor, or with `shapes` a list of them."""
        dtype = dtype or self.dtype
        guard = math.nan if self.first_run and dtype.is_floating_point else 777
        filler = torch.full((1,), guard, dtype=dtype, device=self.device)
        self._placings += 1
        copies = self.copies if repeated else 1
        return memory.place(values, shapes or [values.shape], filler, layout or self.layout, copies, self._placings)

    def run(
        self,
        work: Callable[[], Any],
        reads: Iterable[Placed],
        writes: Iterable[Placed] = (),
        *,
        capturable: bool = True,
    ) -> Sequence[Tensor]:
        """Nothing may change but the tensors of `writes`."""
        reads = list(reads)
        placed = [*reads, *writes]
        watched = [("the memory next to a tensor was written", each.guards) for each in placed]
        watched += [("an input was changed", [each.buffer]) for each in reads if len(each.buffer) < _SNAPSHOT_ELEMENTS]
        if self.order == "fenced":
            watched += [("the memory next to a result was written", memory.fence_free_memory(placed, self.device))]
        before = [torch.cat(parts) for _, parts in watched]
        # In this mode torch fills all new memory with NaN, also that which an extension asks for.
        torch.use_deterministic_algorithms(self.first_run, warn_only=True)
        try:
            results = self._in_order(lambda: attempt(work) or (), [each.buffer for each in placed], capturable)
        except Raised:
            if self.order == "plain":  # an op that refuses must not have written anywhere else either
                self._demand_unchanged(watched, before)
            raise
        finally:
            torch.use_deterministic_algorithms(False)
        self._demand_unchanged(watched, before)
        return results

    def _in_order(self, work: Work, buffers: Sequence[Tensor], capturable: bool) -> Sequence[Tensor]:
        if self.order == "side stream":
            return on_side_stream(work, buffers)
        return in_graph(work, buffers) if self.order == "graph" and capturable else work()

    def _demand_unchanged(self, watched: Sequence[tuple[str, Sequence[Tensor]]], before: Sequence[Tensor]) -> None:
        for (complaint, parts), earlier in zip(watched, before, strict=True):
            self.demand(same_bits(torch.cat(parts), earlier), complaint)

    def demand(self, condition: Tensor, complaint: str) -> None:
        self._demands.append((complaint, condition.to(self.reference_device)))

    def compare(self, what: str, actual: Tensor | list[Tensor], expected: Bounded | None, dtype: Any = None) -> None:
        """A list is compared as one flat tensor. What should be infinite or NaN may be either."""
        dtype, tensors = dtype or self.dtype, actual if isinstance(actual, list) else [actual]
        count = sum(each.numel() for each in tensors)
        if tensors[0].dtype != dtype:
            raise Wrong(f"{what} is {tensors[0].dtype}, not {dtype}")
        if self.repeats:
            repeated = bool(count) and self.repeats.results[len(self.results)].repeated
        else:
            assert expected is not None
            repeated = self.copies > 1 and count == expected.value.numel() * self.copies
            shape = (count,) if actual is tensors else tensors[0].shape
            if not repeated and shape != expected.value.shape:
                raise Wrong(f"{what} has the shape {tuple(shape)}, not {tuple(expected.value.shape)}")
        if not count:
            return
        rows = [each.detach().reshape(self.copies if repeated else 1, -1) for each in tensors if each.numel()]
        if repeated:  # the least and the greatest of all copies
            found = torch.stack([torch.cat([end(each, 0) for each in rows]) for end in (torch.amin, torch.amax)])
        else:
            found = torch.cat(rows, dim=1)
        found = found.to(self.reference_device).double()
        self.results.append(Result(what, found, repeated))
        if expected is not None and self.judges:
            self._misses.append((what, _worst_miss(found, expected.rounded(dtype).moved(torch.flatten))))

    def verdict(self) -> float:
        """The largest error, as a share of its tolerance. Raises on the first thing that is wrong."""
        misses = torch.stack([miss for _, miss in self._misses]).tolist() if self._misses else []
        for (what, _), (share, index, found, wanted) in zip(self._misses, misses, strict=True):
            if share > 1:
                excess = f", {share:,.1f} times the tolerance" if share < 1e6 else ""
                raise Wrong(f"{what} has {found:.9g} and not {wanted:.9g} at element {index:,.0f}{excess}")
        met = torch.stack([condition for _, condition in self._demands]).tolist() if self._demands else []
        for (complaint, _), holds in zip(self._demands, met, strict=True):
            if not holds:
                raise Wrong(complaint)
        return float(max((share for share, *_ in misses), default=0))


def _worst_miss(found: Tensor, expected: Bounded) -> Tensor:
    """Its share of the tolerance, its index, and both values."""
    shares = ((found - expected.value).abs() / expected.error).masked_fill(found.isinf() & expected.error.isinf(), 0)
    shares = torch.where(expected.value.isfinite(), shares, torch.where(found.isfinite(), math.inf, 0.0))
    share, place = shares.nan_to_num(math.inf, math.inf).flatten().max(0)
    index = place % found.shape[1]
    return torch.stack([share, index.double(), found.take(place), expected.value.take(index)])


def from_apex(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def has_option(constructor: Callable[..., Any], option: str) -> bool:
    return option in inspect.signature(constructor).parameters


def need_options(constructor: Callable[..., Any], options: Iterable[str], optional: Iterable[str]) -> None:
    """Only newer sources have the optional ones."""
    for option in set(options) & set(optional):
        if not has_option(constructor, option):
            raise SkipTest(f"this source has no option {option}")


def attempt(call: Callable[[], T]) -> T:
    """For every call of apex that it may refuse."""
    try:
        return call()
    except Wrong:
        raise
    except Exception as error:
        raise Raised(f"{type(error).__name__}: {error}") from error


def must_refuse(what: str, call: Callable[[], object]) -> None:
    try:
        attempt(call)
    except Raised:
        return
    raise Wrong(f"{what} was accepted")
