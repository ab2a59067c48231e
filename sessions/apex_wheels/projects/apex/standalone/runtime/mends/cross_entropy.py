"""The fused cross entropy is right for transposed logits, for few classes, and for 2^31 logits or more.

Upstream writes the gradient as if it were contiguous. In a misaligned row that is shorter than a wave, it takes in the
next row too, so torch does that small case. Checks: "xentropy: *, transposed tensors" and "xentropy: *, few classes".
"""

from typing import Any

import torch

from . import TOO_MANY, Function, Tensor, around, mends

_WAVE = 64


@mends("xentropy_cuda")
def install(library: Any) -> None:
    around(library, "forward", _forward)
    around(library, "backward", _backward)


def _has_short_rows(logits: Tensor) -> bool:
    if logits.dim() != 2 or not 0 < logits.shape[1] < _WAVE:
        return False
    return bool(logits.data_ptr() % 16 or logits.shape[1] * logits.itemsize % 16)


def _forward(upstream: Function, logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> Any:
    logits, labels = logits.contiguous(), labels.contiguous()
    if not _has_short_rows(logits):
        return upstream(logits, labels, smoothing, half_to_float)
    wide = logits.detach().float()
    total = wide.logsumexp(1)
    chosen = wide.gather(1, labels.clamp(0, wide.shape[1] - 1)[:, None])[:, 0]  # the caller masks the padding label
    losses = (total - chosen) * (1 - smoothing) + (total - wide.mean(1)) * smoothing
    return [losses, total if half_to_float else total.to(logits.dtype)]


def _backward(
    upstream: Function, slope: Tensor, logits: Tensor, total: Tensor, labels: Tensor, smoothing: float
) -> Any:
    logits, labels = logits.detach().contiguous(), labels.contiguous()
    if _has_short_rows(logits):
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
        wanted = is_label * (1 - smoothing) + smoothing / logits.shape[1]
        return (((logits.float() - total[:, None]).exp() - wanted) * slope.reshape(-1, 1)).to(logits.dtype)
    if logits.numel() < TOO_MANY:
        return upstream(slope, logits, total, labels, smoothing)
    gradient, step = torch.empty_like(logits), max(1, TOO_MANY // 8 // logits.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(logits), step)):
        gradient[rows] = upstream(slope[rows], logits[rows], total[rows], labels[rows], smoothing)
    return gradient
