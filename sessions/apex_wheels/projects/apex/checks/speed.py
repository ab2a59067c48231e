"""The proof that the wheel's own kernels do the work of amp_C and of the norms, and about as fast as torch does it."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import lists, norms, sizes
from .bench import from_apex, has_option

Work = Callable[[], object]

_LARGE, _MANY = (32, 2**20), (300, 4099)  # tensors, and the elements of each
_ROWS, _WIDTH = 8192, 4096
_FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)
_ADAM_VARIANTS: dict[str, dict[str, Any]] = {
    "L2 decay": {"adam_w_mode": False},
    "capturable": {"capturable": True},
    "master_weights": {"capturable": True, "master_weights": True},
}
# torch has no LAMB and no NovoGrad. They do about as much as its Adam does when that is not fused.
_PEERS: dict[str, tuple[dict[str, Any], Any]] = {
    "FusedSGD": ({"momentum": 0.9}, torch.optim.SGD),
    "FusedAdagrad": ({}, torch.optim.Adagrad),
    "FusedLAMB": ({}, torch.optim.AdamW),
    "FusedNovoGrad": ({}, torch.optim.AdamW),
}


def run(session: Any) -> None:
    if session.spec["adam_dtypes"]:
        _watch_optimizers(session)
        _watch_lists(session)
    for dtype in session.spec["norm_dtypes"]:
        for norm in ("LayerNorm", "RMSNorm")[: 1 + session.spec["rms_norm"]]:
            _watch_norm(session, norm, dtype)


def _tensors(device: str, size: tuple[int, int], dtype: str = "float32") -> list[Any]:
    count, elements = size
    return [torch.ones(elements, device=device, dtype=getattr(torch, dtype)) for _ in range(count)]


def _watch_optimizers(session: Any) -> None:
    def step(optimizer: Any, size: tuple[int, int], dtype: str = "float32", **options: Any) -> Work:
        parameters = [torch.nn.Parameter(each) for each in _tensors(session.device, size, dtype)]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        constructor = from_apex("apex.optimizers", optimizer) if isinstance(optimizer, str) else optimizer
        work: Work = constructor(parameters, lr=1e-3, weight_decay=0.01, **options).step
        return work

    adam, peer = partial(step, "FusedAdam"), partial(step, _FUSED_ADAMW, _LARGE)
    for dtype in session.spec["adam_dtypes"]:
        session.launches(f"FusedAdam, {dtype}", partial(adam, (8, 1000), dtype), lists.OP, ["AdamFunctor"])
        session.keeps_pace(f"FusedAdam, {dtype}, 32 tensors of 2^20", partial(adam, _LARGE, dtype), peer)
    session.keeps_pace("FusedAdam, 300 tensors of 4,099", partial(adam, _MANY), partial(step, _FUSED_ADAMW, _MANY))
    for (name, variant), dtype in itertools.product(_ADAM_VARIANTS.items(), session.spec["adam_dtypes"]):
        if all(has_option(from_apex("apex.optimizers", "FusedAdam"), option) for option in variant):
            fused = partial(adam, _LARGE, dtype, **variant)
            session.keeps_pace(f"FusedAdam, {dtype}, {name}, 32 tensors of 2^20", fused, peer)
    for name, (options, plain) in _PEERS.items():
        fused, unfused = partial(step, name, _LARGE, **options), partial(step, plain, _LARGE, foreach=True, **options)
        session.keeps_pace(f"{name}, 32 tensors of 2^20", fused, unfused)


def _watch_lists(session: Any) -> None:
    def fused(name: str, count: int, *arguments: Any) -> Work:
        flag = torch.zeros(1, dtype=torch.int32, device=session.device)
        tensors = [_tensors(session.device, _LARGE) for _ in range(count)]
        return partial(from_apex(lists.OP, f"multi_tensor_{name}"), 65536, flag, tensors, *arguments)

    def plain(function: Any, count: int, *arguments: Any) -> Work:
        return partial(function, *(_tensors(session.device, _LARGE) for _ in range(count)), *arguments)

    for name, ours, theirs in (
        ("scale", (2, 0.5), (torch._foreach_mul, 1, 0.5)),
        ("axpby", (3, 0.5, 0.5, -1), (torch._foreach_add, 2)),
        ("l2norm", (1, True), (torch._foreach_norm, 1)),
    ):
        session.keeps_pace(f"{name}, 32 tensors of 2^20", partial(fused, name, *ours), partial(plain, *theirs))


def _watch_norm(session: Any, norm: str, dtype: str) -> None:
    def passes(fused: bool, affine: bool, rows: int, width: int, which: str, **options: Any) -> Work:
        constructor = from_apex("apex.normalization", f"Fused{norm}") if fused else getattr(torch.nn, norm)
        layer = constructor(width, eps=1e-5, elementwise_affine=affine, **options)
        layer.to(session.device, getattr(torch, dtype))
        upstream = torch.rand(rows, width, device=session.device, dtype=getattr(torch, dtype))
        leaves = [upstream.clone().requires_grad_(), *layer.parameters()]
        if which == "forward":
            return partial(layer, leaves[0])
        if which == "backward":
            return partial(torch.autograd.grad, layer(leaves[0]), leaves, upstream, retain_graph=True)
        return lambda: torch.autograd.grad(layer(leaves[0]), leaves, upstream)

    for affine in (True, False):
        name = f"Fused{norm}, {dtype}, {'affine' if affine else 'not affine'}"
        kernels = [f"cuApply{norm}", "cuComputeGradInput", *(["GradGammaBeta"] if affine else [])]
        session.launches(name, partial(passes, True, affine, 8, 768, "both"), norms.OP, kernels)
        fused, plain = (partial(passes, each, affine, 64, 1029, "both") for each in (True, False))
        session.keeps_pace(f"{name}, both passes, 64 rows of 1,029", fused, plain)
        for which in ("forward", "backward"):
            fused, plain = (partial(passes, each, affine, _ROWS, _WIDTH, which) for each in (True, False))
            session.keeps_pace(f"{name}, {which}, {_ROWS:,} rows of {_WIDTH:,}", fused, plain)
    if has_option(from_apex("apex.normalization", f"Fused{norm}"), "memory_efficient"):
        fused = partial(passes, True, True, _ROWS, _WIDTH, "both", memory_efficient=True)
        plain = partial(passes, False, True, _ROWS, _WIDTH, "both")
        session.keeps_pace(f"Fused{norm}, {dtype}, memory_efficient, both passes", fused, plain)
    if dtype == session.spec["norm_dtypes"][-1]:  # A kernel chooses its path by the width, whatever the type.
        for width in (width for width in sizes.HIDDEN if width >= 768):
            fused, plain = (partial(passes, each, True, _ROWS // 2, width, "both") for each in (True, False))
            session.keeps_pace(f"Fused{norm}, {dtype}, both passes, {_ROWS // 2:,} rows of {width:,}", fused, plain)
