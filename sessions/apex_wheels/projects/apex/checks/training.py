"""Training with FusedAdam and FusedLayerNorm, beside the same run with torch's own."""

import gc
from functools import partial
from typing import Any

import torch

from .bench import Wrong, from_apex, need_options

_STEPS, _OVERFLOWING_STEP, _SETTLED_STEP = 40, 7, 10
# Differences grow from step to step, so these are measured and not derived.
_TOLERANCES = {None: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.05}
_LONG_RUN = 1200


def run(session: Any) -> None:
    if not (session.spec["adam_dtypes"] and session.spec["norm_dtypes"]):
        return
    train = partial(check, session.device)
    session.check("training", "float32", partial(train, None))
    session.check("training", "autocast and loss scaling", partial(train, torch.float16))
    session.check("training", "capturable, with loss scaling", partial(train, torch.float16, capturable=True))
    if session.spec["rms_norm"]:
        session.check("training", "RMSNorm, with autocast and loss scaling", partial(train, torch.float16, "RMSNorm"))
    if "bfloat16" in session.spec["norm_dtypes"]:
        session.check("training", "autocast to bfloat16", partial(train, torch.bfloat16))
    if not session.under_launcher:
        session.check("training", f"{_LONG_RUN:,} steps", partial(check_long_run, session.device))


def check_long_run(device: str) -> str:
    """For faults that wait for a number of calls. Nothing here feeds back, so differences do not grow."""
    torch.manual_seed(0)
    inputs, upstream = torch.randn(2, 8, 64, device=device)
    layer = from_apex("apex.normalization", "FusedLayerNorm")(64).to(device)
    leaves = [inputs.requires_grad_(), *layer.parameters()]
    ours, theirs = (torch.nn.Parameter(torch.zeros(64, device=device)) for _ in range(2))
    adam = from_apex("apex.optimizers", "FusedAdam")([ours], lr=0.01, weight_decay=1.0)
    plain = torch.optim.AdamW([theirs], lr=0.01, weight_decay=1.0, fused=True)
    passes, gaps = [], []
    for gradient in torch.randn(_LONG_RUN, 64, device=device):
        output = layer(inputs)
        passes.append(torch.vstack([output.detach(), *torch.autograd.grad(output, leaves, upstream)]))
        ours.grad, theirs.grad = gradient, gradient
        adam.step()
        plain.step()
        gaps.append(ours.detach() - theirs.detach())
    for complaint, is_wrong in (
        ("FusedLayerNorm gives other results than at first", (torch.stack(passes) != passes[0]).flatten(1).any(1)),
        ("FusedAdam parts from torch's AdamW", ~(torch.stack(gaps).abs() < 1e-4).all(1)),
    ):
        if is_wrong.any():
            raise Wrong(f"{complaint} in step {int(is_wrong.int().argmax()) + 1:,}")
    return ""


def check(device: str, autocast: Any, norm: str = "LayerNorm", **options: Any) -> str:
    """Under autocast to float16 the loss is scaled, and one step overflows and must be skipped."""
    adam = from_apex("apex.optimizers", "FusedAdam")
    need_options(adam, options, optional=["capturable"])
    fused = _train(from_apex("apex.normalization", f"Fused{norm}"), partial(adam, **options), device, autocast)
    plain = _train(getattr(torch.nn, norm), torch.optim.AdamW, device, autocast)
    worst = float(((fused - plain).abs() / plain).max())
    if not worst <= _TOLERANCES[autocast]:
        raise Wrong(f"the loss ends at {fused[-1]:.4g} and torch's at {plain[-1]:.4g}, up to {worst:.2%} apart")
    return f"the loss fell from {fused[0]:.3g} to {fused[-1]:.3g}, within {worst:.1e} of torch's"


def _train(norm: Any, adam: Any, device: str, autocast: Any) -> Any:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(32, 128), norm(128, eps=1e-5), torch.nn.GELU(), torch.nn.Linear(128, 4)]
    model, kind = torch.nn.Sequential(*layers).to(device), torch.device(device).type
    optimizer = adam(model.parameters(), lr=0.003, eps=1e-4, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    scaler = torch.amp.GradScaler(kind, init_scale=1024, enabled=autocast == torch.float16)
    losses, in_use = torch.zeros(_STEPS, device=device), []
    for step in range(_STEPS):
        optimizer.zero_grad()
        for inputs in torch.randn(2, 4, 16, 32).to(device):  # two batches add to one gradient
            with torch.autocast(kind, autocast, enabled=bool(autocast)):
                loss = (model(inputs).float() - inputs[..., :4]).square().mean()
            scaler.scale(loss * (1e30 if scaler.is_enabled() and step == _OVERFLOWING_STEP else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        losses[step] = loss.detach()
        if step in (_SETTLED_STEP, _STEPS - 1):
            gc.collect()
            in_use.append(torch.cuda.memory_allocated())
    if (growth := in_use[1] - in_use[0]) > 512 * (_STEPS - _SETTLED_STEP) / 2:  # no block is smaller than 512 bytes
        raise Wrong(f"training leaks GPU memory: {growth:,} bytes in {_STEPS - 1 - _SETTLED_STEP} steps")
    return losses
