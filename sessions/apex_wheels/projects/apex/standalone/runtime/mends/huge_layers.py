"""FusedLAMB and FusedNovoGrad take parameters of 2^31 elements or more.

Their kernels must get such a tensor in pieces, but would then take the norm of each piece. So the norms are taken
first. Checks: "lamb: *, past 2^31 elements" and "novograd: *, past 2^31 elements".
"""

import functools
import math
from typing import Any

import torch

from . import TOO_MANY, Function, Tensor, mends
from ._lists import Lists, in_pieces, repeated, sizes_of, when_odd


@mends("amp_C")
def install(library: Any) -> None:
    when_odd(library, functools.partial(_sort_out, library))


def _sort_out(library: Any, name: str, proceed: Function, chunk: int, flag: Tensor, lists: Lists, *more: Any) -> Any:
    if name not in ("lamb", "novograd") or max(sizes_of(lists[0])) < TOO_MANY:
        return proceed(chunk, flag, lists, *more)
    return (_lamb if name == "lamb" else _novograd)(library, proceed, chunk, flag, lists, *more)


def _lamb(library: Any, proceed: Function, chunk: int, flag: Tensor, lists: Lists, lr: float, *more: Any) -> None:
    """With a learning rate of zero, LAMB only updates its moments, and leaves its update in the gradients."""
    updates, parameters = lists[:2]
    weight_decay, use_nvlamb = more[5], more[10]
    proceed(chunk, flag, in_pieces(lists)[0], 0.0, *more)
    norms = [library.multi_tensor_l2norm(chunk, flag, [tensors], True)[1] for tensors in (parameters, updates)]
    library.multi_tensor_lamb_stage2_cuda(chunk, flag, [parameters, updates], *norms, lr, weight_decay, use_nvlamb)


def _novograd(library: Any, proceed: Function, chunk: int, flag: Tensor, lists: Lists, *options: Any) -> None:
    """With beta2 = 1 it keeps the norms that it is given. Bias correction cannot take that, so it is done here."""
    norms, lr, beta1, beta2, eps, step, corrected, weight_decay, averaged, decoupled, norm_type = options
    pieces, counts = in_pieces(lists)
    if norm_type == 2:
        latest = library.multi_tensor_l2norm(chunk, flag, lists[:1], True)[1]
        norms.copy_((beta2 * norms**2 + (1 - beta2) * latest**2).sqrt())
    else:
        latest = torch.stack([torch.linalg.vector_norm(gradient, math.inf).float() for gradient in lists[0]])
        norms.copy_(beta2 * norms + (1 - beta2) * latest)
    first, second = (1 - beta1**step, math.sqrt(1 - beta2**step)) if corrected else (1.0, 1.0)
    if decoupled:  # this decay is multiplied by the learning rate, but not corrected
        weight_decay *= first
    scaled = repeated(norms / second, counts)
    proceed(
        chunk, flag, pieces, scaled, lr / first, beta1, 1.0, eps, step, 0, weight_decay, averaged, decoupled, norm_type
    )
