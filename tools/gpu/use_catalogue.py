"""Trains one small model whose every part comes from another of the named projects."""

import sys

import torch

NODES, WIDTH, STEPS = 64, 32, 30
named = set(sys.argv[1:])
torch.manual_seed(0)
torch.set_default_device("cuda")
layers = torch.nn.ModuleDict({"first": torch.nn.Linear(WIDTH, WIDTH), "last": torch.nn.Linear(WIDTH, WIDTH)})
parts = [layers["first"]]
first_optimizer = last_optimizer = torch.optim.Adam

if "apex" in named:
    from apex.normalization import FusedLayerNorm
    from apex.optimizers import FusedAdam as first_optimizer

    parts.append(FusedLayerNorm(WIDTH))
if "causal_conv1d" in named:
    from causal_conv1d import causal_conv1d_fn

    taps = torch.rand(WIDTH, 4) / 2
    parts.append(lambda x: causal_conv1d_fn(x.T.contiguous()[None], taps)[0].T)
if "mamba_ssm" in named:
    from mamba_ssm import Mamba

    mamba = Mamba(WIDTH, device="cuda")
    parts.append(lambda x: x + mamba(x[None])[0])
if "torch_scatter" in named:
    from torch_scatter import scatter_mean

    groups = torch.arange(NODES) // 8
    parts.append(lambda x: x + scatter_mean(x, groups, dim=0)[groups])
if "torch_sparse" in named:
    from torch_sparse import SparseTensor

    graph = SparseTensor.from_dense((torch.rand(NODES, NODES) < 0.1) / 10)
    parts.append(lambda x: x + graph @ x)
if "torchsort" in named:
    from torchsort import soft_rank

    parts.append(lambda x: x + soft_rank(x.contiguous()) / WIDTH)
if "deepspeed" in named:
    from deepspeed.ops.adam import FusedAdam as last_optimizer

optimizers = [
    first_optimizer(layers["first"].parameters(), lr=0.02),
    last_optimizer(layers["last"].parameters(), lr=0.02),
]
inputs, losses = torch.randn(NODES, WIDTH), []
for _ in range(STEPS):
    hidden = inputs
    for part in (*parts, layers["last"]):
        hidden = part(hidden)
    loss = torch.nn.functional.mse_loss(hidden, inputs)
    layers.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    losses.append(loss.item())

print(f"{', '.join(sorted(named))} in one process: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
sys.exit(0 if losses[-1] < losses[0] / 2 else 1)
