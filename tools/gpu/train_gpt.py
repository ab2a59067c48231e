"""Trains a small GPT in bfloat16 with megatron-core, and prints its losses as JSON.

`fused` uses apex for the optimizer, the norm, the softmax and the weight gradients. `unfused` hides apex.
"""

import importlib
import json
import shutil
import sys
import tempfile

import torch

STEPS, BATCH, LENGTH, WORDS = 60, 8, 128, 256
COMPILERS = ("nvcc", "hipcc", "cc", "gcc", "c++", "g++", "clang", "ninja")
KERNELS = (
    "AdamFunctor",
    "L2NormFunctor",
    "cuApplyLayerNorm",
    "cuComputeGradInput",
    "scaled_upper_triang_masked_softmax_warp_forward",
    "scaled_upper_triang_masked_softmax_warp_backward",
)


def model_and_optimizer(fused):
    # megatron-core looks for apex as it is imported.
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    in_bfloat16 = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(
        num_layers=2,
        hidden_size=256,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        masked_softmax_fusion=fused,
        gradient_accumulation_fusion=fused,
        **in_bfloat16,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=WORDS, max_sequence_length=LENGTH).cuda()
    sums = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(config, sums, Float16Module(config, gpt))
    return model, get_megatron_optimizer(OptimizerConfig(lr=3e-4, clip_grad=1.0, **in_bfloat16), [model])


def step(model, optimizer, generator):
    """Each text counts upward by one, two or three, which a model can learn."""
    positions = torch.arange(LENGTH + 1).expand(BATCH, -1)
    first = torch.randint(WORDS, (BATCH, 1), generator=generator)
    text = ((first + positions * torch.randint(1, 4, (BATCH, 1), generator=generator)) % WORDS).cuda()
    model.zero_grad_buffer()
    optimizer.zero_grad()
    loss = model(text[:, :-1], positions[:, :-1].cuda(), None, labels=text[:, 1:]).mean()
    loss.backward()
    model.finish_grad_sync()
    updated, *_ = optimizer.step()
    assert updated
    return loss.item()


def counted_weight_gradients():
    """That op has no kernel of its own for the profiler to see."""
    op, calls = importlib.import_module("fused_weight_gradient_mlp_cuda"), []
    accumulate = op.wgrad_gemm_accum_fp32
    op.wgrad_gemm_accum_fp32 = lambda *tensors: calls.append(accumulate(*tensors))
    return calls


def train(fused):
    assert not [name for name in COMPILERS if shutil.which(name)], "a compiler is on PATH"
    if fused:
        assert importlib.import_module("apex").__file__.startswith(sys.prefix)
        calls = counted_weight_gradients()
    else:
        sys.modules.update(dict.fromkeys(("apex", "amp_C", "fused_weight_gradient_mlp_cuda")))
    model, optimizer = model_and_optimizer(fused)
    generator = torch.Generator().manual_seed(0)
    losses = [step(model, optimizer, generator) for _ in range(STEPS - 1)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        losses.append(step(model, optimizer, generator))
    ran = " ".join(event.name for event in profile.events())
    seen = [kernel for kernel in KERNELS if kernel in ran]
    if fused:
        assert seen == list(KERNELS) and calls, f"only {seen} ran, and {len(calls)} fused weight gradients"
    else:
        assert not seen, seen
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        print(json.dumps(train(fused=sys.argv[1] == "fused")))
        torch.distributed.destroy_process_group()
