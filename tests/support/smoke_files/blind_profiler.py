"""Traces work on the CPU, where torch's profiler is as blind as in some of ROCm's builds."""

import json
import sys
from types import SimpleNamespace

import torch

sys.path.insert(0, sys.argv[1])
from standalone import kernels
from standalone.report import Wrong


def traced(work):
    try:
        return kernels.check_launched(work, "op", ["kernel"], SimpleNamespace(library_holding=lambda *_: "op.so"))
    except Wrong as finding:
        return str(finding)


torch.cuda.synchronize = lambda: None
kernels._captured = lambda _: {"kernel"}
values = torch.rand(4, 8, requires_grad=True)
values.grad = torch.rand(4, 8)
works = [
    lambda: values.contiguous().clone().backward(torch.empty_like(values).zero_()),
    lambda: torch.nn.LayerNorm(8)(values),
    lambda: torch.nn.RMSNorm(8)(values),
    lambda: values / (values * values).mean() ** 0.5,
    *(torch.optim.AdamW([values], **way).step for way in ({}, {"foreach": True}, {"fused": True})),
]
print(json.dumps(list(map(traced, works))))
