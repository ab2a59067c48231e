"""One quick look at the lists of each multi-tensor call. Only an odd call reaches the mends that ask for it.

Asking each of 300 tensors a single question takes 3% of an optimizer's step. But an optimizer passes the same state
tensors in every step, and the kernels demand that gradients and parameters have their sizes. So a list of state that
was found in order is known again by the identity of its tensors.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import TOO_MANY, Function, Tensor, mends, replace
from ._optimizers import all_in, for_parameters, identities, when_cast

Lists = Sequence[Sequence[Tensor]]

# How many of a function's first options hold one number for each tensor.
NUMBERS_FOR_EACH = {"lamb_stage1_cuda": 1, "lamb_stage2_cuda": 2, "lars": 2, "novograd": 1}
_STATE = 2  # an optimizer's lists are the gradients, the parameters, and then its state
_OPTIMIZERS = ("adam", "adam_capturable", "adam_capturable_master", "sgd", "adagrad", "lamb", "lamb_mp", "novograd")


class _InOrder(NamedTuple):
    state: bytes  # its identities
    pick: Function | None  # takes from a list the few tensors whose shape allows more than one layout
    ends: Function | None  # takes the first and the last of those
    contiguous: list[bool]  # what they should say: the picked gradients, and then the parameters at the ends
    watchers: list[Any]  # forget this entry when a parameter is cast, or a state tensor dies and frees its identity


_dtype = operator.attrgetter("dtype")
_in_order: dict[int, _InOrder] = {}  # by the identity of the first state tensor
_careful: dict[tuple[str, str], Function] = {}  # by library and function: upstream's, inside the mends


def when_odd(library: Any, mend: Function) -> None:
    """Send odd calls to `mend(name, proceed, chunk_size, flag, lists, ...)`. The name lacks `multi_tensor_`."""
    for key in add_gates(library):
        _careful[key] = functools.partial(mend, key[1].removeprefix("multi_tensor_"), _careful[key])


def add_gates(library: Any) -> list[tuple[str, str]]:
    """Returns their keys. A mend that wraps a function after this gets the lists as their caller made them."""
    functions = [name for name in vars(library) if name.startswith("multi_tensor_") or name.endswith("_mt")]
    keys = [(library.__name__, function) for function in functions]
    for key, function in zip(keys, functions, strict=True):
        if key not in _careful:
            _careful[key] = getattr(library, function)
            gate = _step_gate if function.removeprefix("multi_tensor_") in _OPTIMIZERS else _gate
            replace(library, function, functools.partial(gate, key))
    return keys


def sizes_of(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(torch.Tensor.numel, tensors))


def in_pieces(lists: Lists) -> tuple[list[list[Tensor]], list[int]]:
    """The lists with views of a size that the kernels can count, and how many views each tensor became."""
    if len({tuple(sizes_of(tensors)) for tensors in lists}) > 1:
        raise RuntimeError("The lists of a multi-tensor op must hold tensors of the same sizes.")
    split = [list(map(_pieces, tensors)) for tensors in lists]
    return [[piece for pieces in each for piece in pieces] for each in split], list(map(len, split[0]))


def repeated(numbers: Tensor, counts: list[int]) -> Tensor:
    """One number for each tensor becomes one for each piece. An index would need a copy that no graph can hold."""
    return torch.cat([numbers[index].expand(count) for index, count in enumerate(counts)])


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.numel() < TOO_MANY:
        return [tensor]
    layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if not any(tensor.is_contiguous(memory_format=layout) for layout in layouts):
        raise RuntimeError("A tensor was not contiguous.")
    return tensor.data.as_strided([tensor.numel()], [1]).split(TOO_MANY // 2)  # type: ignore[no-any-return]


def _gate(key: tuple[str, str], upstream: Function, *, has_state: bool = False) -> Function:
    def gate(chunk_size: int, flag: Tensor, lists: Lists, *more: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # tracing this would take long, and stop at the kernel all the same
            return torch.compiler.disable(gate)(chunk_size, flag, lists, *more)
        if not _is_usual(lists):
            return _careful[key](chunk_size, flag, lists, *more)
        if has_state and len(lists) > _STATE:
            _remember(lists[1], lists[_STATE])
        return upstream(chunk_size, flag, lists, *more)

    gate.past_the_gate = upstream  # type: ignore[attr-defined]
    return gate


def _step_gate(key: tuple[str, str], upstream: Function) -> Function:
    slow_gate = _gate(key, upstream, has_state=True)

    def gate(chunk_size: int, flag: Tensor, lists: Lists, *more: Any) -> Any:
        try:
            state, pick, ends, contiguous, _ = _in_order[id(lists[_STATE][0])]
            is_known = identities(lists[_STATE]) == state
            if is_known and pick and ends:
                is_known = list(map(torch.Tensor.is_contiguous, pick(lists[0]) + ends(lists[1]))) == contiguous
        except LookupError:
            is_known = False
        return (upstream if is_known else slow_gate)(chunk_size, flag, lists, *more)

    return gate


def _have_usual_sizes(tensors: Sequence[Tensor]) -> bool:
    sizes = sizes_of(tensors)
    return min(sizes, default=0) > 0 and max(sizes) < TOO_MANY


def _is_usual(lists: Lists) -> bool:
    if not lists or not _have_usual_sizes(lists[0]):
        return False
    if any(len(set(map(_dtype, tensors))) > 1 for tensors in lists):
        return False
    return len(lists) == 1 or len({tuple(map(torch.Tensor.is_contiguous, tensors)) for tensors in lists}) == 1


def _remember(parameters: Sequence[Tensor], state: Sequence[Tensor]) -> None:
    key = id(state[0])

    def forget(_: Any, entries: dict[int, _InOrder] = _in_order) -> None:
        entries.pop(key, None)

    watched = [index for index, tensor in enumerate(state) if _has_two_layouts(tensor.shape)]
    watched *= 2 if len(watched) == 1 else 1  # or itemgetter would give no tuple
    # A parameter that gets another layout frees its old memory, and autograd gives its gradient that layout too.
    at_the_ends = watched[:1] + watched[-1:]
    pick, ends = (operator.itemgetter(*places) if places else None for places in (watched, at_the_ends))
    contiguous = [state[index].is_contiguous() for index in watched + at_the_ends]
    watchers = [weakref.ref(each, forget) for each in state] + when_cast(parameters, forget)
    _in_order[key] = _InOrder(identities(state), pick, ends, contiguous, watchers)


def _has_two_layouts(shape: Any) -> bool:
    """Whether channels-last differs from contiguous. The kernels refuse every other layout."""
    return len(shape) in (4, 5) and shape[1] > 1 and shape[2:].numel() > 1


@mends("apex.optimizers.fused_lamb")
def spare_lambs_norm(module: Any) -> None:
    replace(getattr(module, "FusedLAMB", None), "step", _lamb_step)


def _give_usual_lists(groups: Lists) -> bool:
    parameters = all_in(groups)
    return _have_usual_sizes(parameters) and len({each.dtype for each in parameters if each.itemsize == 2}) < 2


def _lamb_step(upstream: Function) -> Function:
    """Its norm of all gradients comes with no state to be known by, but they are like the parameters.

    A cast of the whole model leaves those of one type, so their identities are glance enough.
    """

    def step(optimizer: Any, *arguments: Any, **options: Any) -> Any:
        norm: Any = getattr(optimizer, "multi_tensor_l2norm", None)
        if not hasattr(norm, "past_the_gate") or not for_parameters(optimizer, _give_usual_lists, identities):
            return upstream(optimizer, *arguments, **options)
        optimizer.multi_tensor_l2norm = norm.past_the_gate
        try:
            return upstream(optimizer, *arguments, **options)
        finally:
            optimizer.multi_tensor_l2norm = norm

    return step
