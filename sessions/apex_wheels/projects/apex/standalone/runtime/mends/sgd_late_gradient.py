"""FusedSGD keeps each parameter's momentum right when its first gradient comes late.

Upstream lets the last parameter decide whether this is the first step of all. Here the launch is split in two.
Check: "sgd: *, a first gradient that comes late".
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

from . import Function, Tensor, around, mends
from ._lists import Lists


class _Mixed(NamedTuple):
    """Takes the place of `first_run`, which upstream passes from get_momentums() to the kernel."""

    is_first: list[bool]


@mends("apex.optimizers.fused_sgd")
def install_in_class(module: Any) -> None:
    sgd = getattr(module, "FusedSGD", None)
    if hasattr(sgd, "get_momentums") and sgd.get_momentums(SimpleNamespace(state={}), []) == ([], True):  # type: ignore[union-attr]
        around(sgd, "get_momentums", _get_momentums)


@mends("amp_C")
def install_in_library(library: Any) -> None:
    around(library, "multi_tensor_sgd", _launch)


def _get_momentums(upstream: Function, optimizer: Any, params: list[Tensor]) -> tuple[list[Tensor], Any]:
    state = optimizer.state
    try:  # quicker than upstream's loop, which pays for the other mends of this optimizer
        return [state[parameter]["momentum_buffer"] for parameter in params], not params
    except KeyError:
        is_first = ["momentum_buffer" not in state[parameter] for parameter in params]
    return upstream(optimizer, params)[0], all(is_first) or _Mixed(is_first)


def _launch(upstream: Function, chunk_size: int, flag: Tensor, lists: Lists, *options: Any) -> None:
    before, first_run, after = options[:5], options[5], options[6:]
    if not isinstance(first_run, _Mixed):
        upstream(chunk_size, flag, lists, *options)
        return
    for wanted in (False, True):
        chosen = [index for index, is_first in enumerate(first_run.is_first) if is_first == wanted]
        upstream(chunk_size, flag, [[tensors[index] for index in chosen] for tensors in lists], *before, wanted, *after)
