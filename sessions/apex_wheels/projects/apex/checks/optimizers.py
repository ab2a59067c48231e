"""The fused optimizers, through their Python classes. The parameters are compared after every step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import lists, updates, values
from .bench import Bench, Wrong, attempt, from_apex, has_option, need_options
from .bounded import Bounded, Tensor
from .memory import Placed, Shape
from .values import Values

Options = Mapping[str, Any]

_NEWER_OPTIONS = ("capturable", "master_weights")


@dataclass(frozen=True)
class Optimizer:
    name: str  # in apex.optimizers
    update: Callable[[updates.Step, Bounded, Bounded], Bounded]
    defaults: Options  # of its constructor
    usual: Options  # for most rows. Steps are about a tenth of a parameter, so that even bfloat16 shows a wrong one
    variants: Mapping[str, Options]  # each is laid over the usual options
    groups: Sequence[Options]  # what three parameter groups set for themselves
    elementwise: bool = True  # an element's update depends on no other element
    float32_state: bool = False  # for the types that the recipe declares
    overwrites_gradients: bool = False
    sets_gradients_to_none: bool = True  # by default


@dataclass(frozen=True)
class Part:
    """Parameters that lie in one buffer and are treated alike."""

    sizes: Sequence[int | Shape] = (5, 64, 4099)
    group: int = 0
    dtype: Any = None
    idle: Sequence[int] = ()  # the steps in which they have no gradient


@dataclass
class Tracked:
    part: Part
    shapes: list[Shape]
    placed: Placed
    parameters: list[Tensor]
    master: Bounded  # what the parameters should hold
    state: dict[str, Bounded] = field(default_factory=dict)


@dataclass
class Training:
    """An optimizer at work, beside what the reference knows of it."""

    bench: Bench
    kind: Optimizer
    options: Options
    tracked: list[Tracked]
    groups: Sequence[Options]  # what each sets for itself
    wanted: list[dict[str, Any]]  # each group's options and step, by the reference's count
    optimizer: Any = None

    def group(self, index: int) -> dict[str, Any]:
        parameters = [parameter for each in self.tracked if each.part.group == index for parameter in each.parameters]
        return {**self.groups[index], "params": parameters}

    def construct(self, count: int | None = None, **changes: Any) -> Any:
        """With the first `count` groups."""
        groups = [self.group(index) for index in range(count or len(self.groups))]
        return from_apex("apex.optimizers", self.kind.name)(groups, **{**self.options, **changes})


def check(
    bench: Bench,
    kind: Optimizer,
    sizes: Sequence[int] = lists.SIZES,
    parts: Sequence[Part] = (),
    options: Options | None = None,
    weights: Values = values.ordinary,
    gradients: Values = values.near_one,
    gradient_layout: str | None = None,
    steps: int = 3,
    event: Callable[[Training], None] | None = None,
    first_groups: int | None = None,
    moving: bool = False,
    neighbours: Sequence[Options] = (),
) -> None:
    """`event` happens before the last two steps. Before each step, a new optimizer with one of `neighbours` steps."""
    options = kind.usual if options is None else options
    need_options(from_apex("apex.optimizers", kind.name), options, _NEWER_OPTIONS)
    tracked = [_track(bench, part, weights) for part in parts or [Part(sizes)]]
    count = 1 + max(each.part.group for each in tracked)
    groups = [kind.groups[index % len(kind.groups)] for index in range(count)] if count > 1 else [{}]
    wanted = [{**kind.defaults, **options, **group, "step": 0} for group in groups]
    training = Training(bench, kind, options, tracked, groups, wanted)
    training.optimizer = attempt(lambda: training.construct(first_groups))
    for number in range(1, steps + 1):
        if event and number == steps - 1:
            attempt(lambda: event(training))
        if neighbours:
            _step_a_neighbour(training, neighbours[(number - 1) % len(neighbours)])
        for each in tracked if moving else ():
            _move(bench, each)
        for group, own in zip(training.optimizer.param_groups, wanted, strict=False):
            own["step"] += 1
            for settings in (group, own) if number > 1 else ():
                _schedule(settings)
        active = [each for each in tracked if number not in each.part.idle]
        arrived = [
            bench.place(
                gradients(bench, each.placed.values.numel()), each.shapes, dtype=each.part.dtype, layout=gradient_layout
            )
            for each in active
        ]
        if bench.judges:
            _expect(training, active, [each.exact() for each in arrived])
        _step(training, active, arrived, number)
        for each in tracked:
            bench.compare(f"after step {number}, the parameter list", each.placed.tensors, each.master, each.part.dtype)


def _step_a_neighbour(training: Training, options: Options) -> None:
    fused = from_apex("apex.optimizers", training.kind.name)
    parameters = [torch.nn.Parameter(each.detach().clone()) for each in training.tracked[0].parameters]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 3)
    known = {name: value for name, value in options.items() if name not in _NEWER_OPTIONS or has_option(fused, name)}
    fused(parameters, **known).step()


def _schedule(group: dict[str, Any]) -> None:
    """What schedulers change between steps."""
    for name in group.keys() & {"lr", "weight_decay", "momentum"}:
        group[name] *= 0.875
    if "betas" in group:
        group["betas"] = (group["betas"][0] * 0.96875, group["betas"][1])


def _track(bench: Bench, part: Part, weights: Values) -> Tracked:
    shapes = [(size,) if isinstance(size, int) else size for size in part.sizes]
    placed = bench.place(weights(bench, sum(map(math.prod, shapes))), shapes, dtype=part.dtype)
    return Tracked(part, shapes, placed, [torch.nn.Parameter(each) for each in placed.tensors], placed.exact())


def _move(bench: Bench, tracked: Tracked) -> None:
    """Sharding and offloading give a parameter other memory between steps."""
    tracked.placed = bench.place(tracked.placed.exact().value, tracked.shapes, dtype=tracked.part.dtype)
    for parameter, tensor in zip(tracked.parameters, tracked.placed.tensors, strict=True):
        parameter.data = tensor


def _expect(training: Training, active: Sequence[Tracked], gradients: Sequence[Bounded]) -> None:
    """Each step starts from the GPU's parameters, so that their rounding cannot pile up."""
    bench, kind = training.bench, training.kind
    for each in training.tracked:
        if not training.options.get("master_weights"):
            each.master = each.placed.exact()
    for each, gradient in zip(active, gradients, strict=True):
        own, sizes = training.wanted[each.part.group], list(map(math.prod, each.shapes))
        stored = each.part.dtype or (torch.float32 if kind.float32_state else bench.dtype)
        step = updates.Step(own["step"], own, each.state, stored, sizes, bench.copies, gradients)
        each.master = kind.update(step, each.master, gradient)


def _step(training: Training, active: Sequence[Tracked], arrived: list[Placed], number: int) -> None:
    optimizer, kind = training.optimizer, training.kind

    def backward() -> str:
        if not torch.is_grad_enabled():
            raise Wrong("step() calls its closure with autograd turned off")
        for each, placed in zip(active, arrived, strict=True):
            for parameter, gradient in zip(each.parameters, placed.tensors, strict=True):
                parameter.grad = gradient
        return "the loss"

    def work() -> list[Tensor]:
        if number % 2:
            backward()
            optimizer.step()
        elif optimizer.step(backward) != "the loss":
            raise Wrong("step() did not return what its closure did")
        return []

    reads, writes = arrived, [each.placed for each in training.tracked]
    if kind.overwrites_gradients:
        reads, writes = [], writes + arrived
    training.bench.run(work, reads, writes, capturable=number > 1)  # making the state may wait for the GPU
    optimizer.zero_grad()
    must_be_none = training.options.get("set_grad_none", kind.sets_gradients_to_none)
    for parameter in (parameter for each in active for parameter in each.parameters):
        if parameter.grad is not None and (must_be_none or parameter.grad.any()):
            raise Wrong("zero_grad() left a gradient")
        parameter.grad = None
