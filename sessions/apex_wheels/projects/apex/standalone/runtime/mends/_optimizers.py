"""What the mends of the optimizers' classes share."""

import array
import ctypes
import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from . import Function, Tensor

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_AT = list.__basicsize__ - 2 * _POINTER  # A list ends with the address of its items, and its capacity.
_pointer_at = ctypes.POINTER(ctypes.c_char).from_address
_parameters_of = operator.itemgetter("params")


def identities(tensors: Sequence[Tensor]) -> bytes:
    """The `id` of each. Copying them out of the list touches no tensor, and is many times as fast as asking."""
    if type(tensors) is not list or not tensors or torch.compiler.is_dynamo_compiling():  # Then it is no real list.
        return array.array("Q", [id(tensor) for tensor in tensors]).tobytes()
    return _pointer_at(id(tensors) + _ITEMS_AT)[: len(tensors) * _POINTER]  # type: ignore[return-value]


def all_in(groups: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group]


def when_cast(parameters: Iterable[Tensor], forget: Function) -> list[Any]:
    """Watchers that call `forget` once a parameter is cast. That keeps its identity, but frees its memory."""
    return [weakref.ref(each.untyped_storage(), forget) for each in parameters if each.layout == torch.strided]


def _seen_from_its_ends(parameters: Sequence[Tensor]) -> object:
    """A cast of the whole model shows in the first and the last, even while a snapshot holds their old memory."""
    if not parameters:
        return None
    first, last = parameters[0], parameters[-1]
    return identities(parameters), first.dtype, last.dtype, torch.nn.parameter.is_lazy(first) or first.stride()


def for_parameters(optimizer: Any, question: Function, glance: Function = _seen_from_its_ends) -> Any:
    """`question(the parameters of each group)`. It is asked again after a cast, or if a `glance` differs."""
    groups = list(map(_parameters_of, optimizer.param_groups))
    key = list(map(glance, groups))
    answers = vars(optimizer).setdefault("_mends_answers", {})
    known = answers.get(question)
    if known is None or known[0] != key:
        # This list keeps the parameters alive, so that no other can take the identity of one.
        parameters = all_in(groups)
        is_lazy = torch.nn.parameter.is_lazy
        if any(map(is_lazy, parameters)):  # It has no shape or memory yet, and can get them at any time.
            return question([[each for each in group if not is_lazy(each)] for group in groups])
        watchers = when_cast(parameters, functools.partial(_forget, weakref.ref(optimizer)))
        known = answers[question] = key, question(groups), parameters, watchers
    return known[1]


def _forget(optimizer: Function, _storage: Any) -> None:
    getattr(optimizer(), "_mends_answers", {}).clear()


def evaluated(closure: Function | None) -> Function | None:
    """Call a step's closure now, for its gradients. What this returns takes its place."""
    if closure is None:
        return None
    loss = closure()
    return lambda: loss


@functools.cache
def state_types(optimizer_class: Any, dtype: Any, device: Any) -> dict[str, Any]:
    """The state that upstream makes for a parameter of this type, found by taking a step."""
    parameter = torch.zeros(4, dtype=dtype, device=device)
    parameter.grad = torch.zeros_like(parameter)
    optimizer = optimizer_class([parameter], lr=0.0)
    step = optimizer_class.step
    while hasattr(step, "__wrapped__"):  # past the mends, and past the user's hooks
        step = step.__wrapped__
    with torch.no_grad():
        step(optimizer)
    return {name: value.dtype for name, value in optimizer.state[parameter].items() if torch.is_tensor(value)}
