"""What apex must leave alone: torch's settings for the whole process, and the stream of random numbers."""

from functools import partial
from typing import Any

import torch

from .bench import Wrong, from_apex


def run(session: Any) -> None:
    session.check("side effects", "torch's settings are as they were", check_settings)
    if session.spec["adam_dtypes"] and session.spec["norm_dtypes"]:
        session.check("side effects", "no random numbers are drawn", partial(check_random_numbers, session.device))


def check_settings() -> str:
    """By now every op has been imported and has run."""
    changed = {
        "the default type": torch.get_default_dtype() != torch.float32,
        "the precision of matrix products": torch.get_float32_matmul_precision() != "highest",
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "whether gradients are recorded": not torch.is_grad_enabled(),
        "whether the CPU flushes subnormal numbers": not float(torch.tensor(1e-37) / 1000),
    }
    if names := [name for name, differs in changed.items() if differs]:
        raise Wrong(f"apex has changed {' and '.join(names)}")
    return ""


def check_random_numbers(device: str) -> str:
    def next_numbers() -> list[float]:
        return [float(torch.rand(1)), float(torch.rand(1, device=device))]

    torch.manual_seed(1234)
    expected = next_numbers()
    torch.manual_seed(1234)
    layer = from_apex("apex.normalization", "FusedLayerNorm")(8).to(device)
    layer(torch.ones(2, 8, device=device)).sum().backward()
    from_apex("apex.optimizers", "FusedAdam")(layer.parameters()).step()
    if next_numbers() != expected:
        raise Wrong("a norm or an optimizer's step changes the random numbers that follow it")
    return ""
