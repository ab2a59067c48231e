"""float64 arithmetic that also works out how far a right float32 kernel may be from each element.

A reference is written once, as a formula over these numbers. Its tolerance follows from the formula and the data, so
a small element has a small tolerance, and nobody chooses one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Tensor = Any

ROUNDING = 2**-22  # of one operation: a GPU's fast division and roots may be two units off in the last place
FLUSHED = 2**-126  # a GPU may take anything smaller for zero


@dataclass(frozen=True)
class Bounded:
    value: Tensor
    error: Tensor

    @staticmethod
    def of(number: Any) -> "Bounded":
        """A tensor is exact. A Python number reaches the kernel as a float32."""
        if isinstance(number, Bounded):
            return number
        if torch.is_tensor(number):
            return Bounded(number.double(), torch.full_like(number, FLUSHED, dtype=torch.float64))
        return _constant(number)

    @staticmethod
    def joined(parts: Sequence["Bounded"]) -> "Bounded":
        """Along the last dimension."""
        return Bounded(torch.cat([part.value for part in parts], -1), torch.cat([part.error for part in parts], -1))

    def split(self, widths: list[int]) -> list["Bounded"]:
        """Along the last dimension."""
        return list(map(Bounded, self.value.split(widths, -1), self.error.split(widths, -1)))

    def zeroed(self, where: Tensor) -> "Bounded":
        return self.moved(lambda tensor: tensor.masked_fill(where, 0))

    def __add__(self, other: "Bounded | float") -> "Bounded":
        other = Bounded.of(other)
        return _computed(self.value + other.value, self.error + other.error)

    def __sub__(self, other: "Bounded | float") -> "Bounded":
        other = Bounded.of(other)
        return _computed(self.value - other.value, self.error + other.error)

    def __mul__(self, other: "Bounded | float") -> "Bounded":
        other = Bounded.of(other)
        return _computed(self.value * other.value, self.largest * other.error + other.value.abs() * self.error)

    def __truediv__(self, other: "Bounded | float") -> "Bounded":
        other = Bounded.of(other)
        value, smallest = self.value / other.value, (other.value.abs() - other.error).clamp(min=0)
        return _computed(value, (self.error + value.abs() * other.error) / smallest)

    def __rsub__(self, other: "Bounded | float") -> "Bounded":
        return Bounded.of(other) - self

    @property
    def largest(self) -> Tensor:
        return self.value.abs() + self.error

    def through(self, function: Callable[[Tensor], Tensor], lowest: float = -math.inf) -> "Bounded":
        """For a function that only rises or only falls within the error."""
        value = function(self.value)
        above, below = function(self.value + self.error), function((self.value - self.error).clamp(min=lowest))
        return _computed(value, torch.maximum((above - value).abs(), (below - value).abs()))

    def sqrt(self) -> "Bounded":
        return self.through(torch.sqrt, lowest=0)

    def moved(self, arrange: Callable[[Tensor], Tensor]) -> "Bounded":
        """For what computes nothing, such as a reshape."""
        return Bounded(arrange(self.value), arrange(self.error))

    def rounded(self, dtype: Any) -> "Bounded":
        """As stored in a type. Past its range that is infinite, and at the very edge it may be either."""
        kind, largest = torch.finfo(dtype), self.largest
        error = self.error + largest.clamp(min=kind.tiny) * (kind.eps / 2)
        overflows = self.value.abs() - error > kind.max
        return Bounded(
            torch.where(overflows, self.value * math.inf, self.value), error.masked_fill(largest > kind.max, math.inf)
        )

    def sum(self, axis: int, copies: int = 1) -> "Bounded":
        """Of `copies` repeats of the data."""
        return self.added_by(lambda terms: terms.sum(axis, keepdim=True), self.value.shape[axis], copies)

    def mean(self, axis: int) -> "Bounded":
        return self.sum(axis) / int(self.value.shape[axis])

    def sum_each(self, sizes: Sequence[int], copies: int) -> "Bounded":
        """One sum for each tensor of a flattened list."""
        return self.added_by(lambda terms: torch.stack([part.sum() for part in terms.split(sizes)]), max(sizes), copies)

    def added_by(self, add: Callable[[Tensor], Tensor], count: int, copies: int) -> "Bounded":
        # Threads add in parallel, and their roundings mostly cancel. Those of repeated data cancel less.
        roundings = 4 + min(math.sqrt(count * copies) / (16 if copies == 1 else 1), 1024)
        return _computed(add(self.value) * copies, add(self.error + roundings * ROUNDING * self.value.abs()) * copies)

    def times_matrix(self, other: "Bounded", dtype: Any) -> "Bounded":
        """A BLAS library may add in any order, and may store partial sums in the result's type."""
        roundings = 4 + math.sqrt(self.value.shape[1]) / 2
        error = self.largest @ other.error + (self.error + roundings * ROUNDING * self.largest) @ other.value.abs()
        partial_sums = (self.value.square() @ other.value.square()).sqrt()
        return _computed(self.value @ other.value, error + torch.finfo(dtype).eps * partial_sums).rounded(dtype)


@functools.lru_cache(maxsize=256)
def _constant(number: float) -> Bounded:
    value = torch.tensor(number, dtype=torch.float64)
    return Bounded(value, (value.float() - value).abs())


def _computed(value: Tensor, error: Tensor) -> Bounded:
    # An error of NaN comes from an infinite operand, and what is finite after one, such as 1 / inf, is exact.
    return Bounded(value, (error + ROUNDING * value.abs()).nan_to_num(0, math.inf) + FLUSHED)
