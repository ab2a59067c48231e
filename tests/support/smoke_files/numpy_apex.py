"""Installed as `apex`: one fused op in numpy, with the fault that fault.txt names."""

import importlib
import os  # noqa: F401 - for the code that tests give
import sys  # noqa: F401 - for the code that tests append
import time
from pathlib import Path

import torch

FAULT = Path(__file__).with_name("fault.txt").read_text()


def weight_gradient(upstream):
    importlib.import_module("fused_layer_norm_cuda")
    torch.clock += 9 if FAULT == "slow" else 1
    time.sleep(0.002 * (FAULT == "sleeps"))
    torch.allocated += 512 * (FAULT == "leaks")
    if not len(upstream):
        exec(FAULT.partition("without rows: ")[2])
    if FAULT == "fused_layer_norm_cuda falls back to torch":
        torch.launched.extend(["aten::rsqrt", "at::native::elementwise_kernel"])
    else:
        torch.launched.extend(["aten::empty", "cuApplyLayerNorm", "cuComputeGradInput"])
    torch.launched.extend(["cuComputeGradInput"] * 7 * (FAULT == "one launch for each tensor"))
    return upstream.sum() * (0.5 if FAULT == "halved weight gradient" else 1)
