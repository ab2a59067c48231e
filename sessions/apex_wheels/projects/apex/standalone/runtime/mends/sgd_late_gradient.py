"""FusedSGD keeps each parameter's momentum right when its first gradient comes late.

Upstream lets the last parameter decide whether this is the first step of all. Here the launch is split in two.
Check: "sgd: *, a first gradient that comes late".
"""

import operator
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

from . import Function, Tensor, mends, replace
from ._lists import Lists, add_gates
from ._optimizers import identities

_FIRST_RUN = 8  # its place among the arguments of multi_tensor_sgd
_buffer_of = operator.itemgetter("momentum_buffer")


class _Mixed(NamedTuple):
    """Takes the place of `first_run`, which upstream passes from get_momentums() to the kernel."""

    is_first: list[bool]


@mends("apex.optimizers.fused_sgd")
def install_in_class(module: Any) -> None:
    sgd = getattr(module, "FusedSGD", None)
    if hasattr(sgd, "get_momentums") and sgd.get_momentums(SimpleNamespace(state={}), []) == ([], True):  # type: ignore[union-attr]
        replace(sgd, "get_momentums", _get_momentums)


@mends("amp_C")
def install_in_library(library: Any) -> None:
    add_gates(library)  # Their mends cut the lists up, after which `is_first` would no longer match.
    replace(library, "multi_tensor_sgd", _launch)


def _get_momentums(upstream: Function) -> Function:
    def get_momentums(optimizer: Any, params: list[Tensor]) -> tuple[list[Tensor], Any]:
        try:  # quicker than upstream's loop, which pays for the other mends of this optimizer
            return list(map(_buffer_of, _states_of(optimizer, params))), not params
        except KeyError:
            is_first = ["momentum_buffer" not in optimizer.state[parameter] for parameter in params]
        return upstream(optimizer, params)[0], all(is_first) or _Mixed(is_first)

    return get_momentums


def _states_of(optimizer: Any, params: list[Tensor]) -> Iterable[Any]:
    """Hashing a tensor runs Python code, so a large share of them is looked up by their places in the state."""
    state = optimizer.state
    if not params or 4 * len(params) < len(state):
        return map(state.__getitem__, params)
    owners, places = list(state), vars(optimizer).setdefault("_mends_places", {})
    key, known = (identities(params), identities(owners)), places.get(id(params[0]))
    if known is None or known[0] != key:
        place_of = {id(owner): place for place, owner in enumerate(owners)}
        # The owners are kept alive, so that no other tensor can take the identity of one.
        known = places[id(params[0])] = key, [place_of[id(each)] for each in params], owners
    return map(list(state.values()).__getitem__, known[1])


def _launch(upstream: Function) -> Function:
    def launch(*arguments: Any) -> Any:
        is_mixed = len(arguments) > _FIRST_RUN and isinstance(arguments[_FIRST_RUN], _Mixed)
        return _launch_in_two(upstream, *arguments) if is_mixed else upstream(*arguments)

    return launch


def _launch_in_two(upstream: Function, chunk_size: int, flag: Tensor, lists: Lists, *options: Any) -> None:
    before, first_run, after = options[:5], options[5], options[6:]
    for wanted in (False, True):
        chosen = [index for index, is_first in enumerate(first_run.is_first) if is_first == wanted]
        upstream(chunk_size, flag, [[tensors[index] for index in chosen] for tensors in lists], *before, wanted, *after)
