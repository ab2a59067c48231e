"""What the mends of the optimizers' classes share."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import Function, Tensor


def identities(tensors: Sequence[Tensor]) -> bytes:
    """The `id` of each. Copying them out of a tuple is twenty times as fast as asking for them."""
    if torch.compiler.is_compiling():  # then the tuple would not be a real one
        return repr([id(tensor) for tensor in tensors]).encode()
    items = tuple(tensors)
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def for_parameters(optimizer: Any, question: Function) -> list[Any]:
    """`question(parameters)` for each group. It is asked again only when the groups hold other parameters."""
    groups = [group["params"] for group in optimizer.param_groups]
    key, answers = list(map(identities, groups)), vars(optimizer).setdefault("_mends_answers", {})
    if question not in answers or answers[question][0] != key:
        # The copies keep the parameters alive, so that no other can take the identity of one.
        answers[question] = key, list(map(question, groups)), list(map(list, groups))
    return answers[question][1]  # type: ignore[no-any-return]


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
