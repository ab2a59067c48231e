"""The ops that Megatron uses, and apex.contrib's Adam, in float32 torch on the CPU. See FAULT in amp_C."""

from types import SimpleNamespace

import amp_C
import torch

static = {}


def softmax(scores, mask, scale, causal=False):
    fault, keys = amp_C.FAULT, scores.shape[-1]
    assert scores.dtype != torch.float32 and keys <= 8192
    if fault == "softmax refuses 1,024 keys":
        assert keys != 1024
    if fault == "softmax takes every input for contiguous":
        scores = scores.as_strided(scores.shape, torch.empty(scores.shape).stride())
    scaled = scores.float() * scale.to(scores.dtype).float()
    if fault == "softmax stops after 256 queries":
        scaled[..., 256:, :] = 0
    if mask is not None:
        scaled = scaled.masked_fill((mask[:1] if fault == "softmax takes the first batch's mask" else mask) != 0, -1e4)
    if causal:
        hidden = torch.ones(keys, keys, dtype=torch.bool).triu(2 if fault == "softmax sees one token ahead" else 1)
        scaled = scaled.masked_fill(hidden, -torch.inf)
    shares = scaled.softmax(-1)
    if fault == "softmax does not subtract the maximum":
        shares = scaled.exp() / scaled.exp().sum(-1, keepdim=True)
    output = (shares.masked_fill(hidden, 0) if causal else shares).to(scores.dtype)
    if fault == "softmax reuses its output":
        return static.setdefault((output.shape, output.dtype), output).copy_(output)
    return output


def softmax_backward(upstream, output, scale, causal=False):
    weighted = (upstream.tril() if causal else upstream).float() * output.float()
    scale = 1 if amp_C.FAULT == "softmax's gradient is not scaled" else scale
    return upstream.contiguous().copy_((weighted - output.float() * weighted.sum(-1, keepdim=True)) * scale)


def accumulate(activations, upstream, total):
    product = upstream.flatten(0, -2).float().t() @ activations.flatten(0, -2).float()
    if amp_C.FAULT == "the weight gradient passes through 16 bits":
        product = product.to(upstream.dtype)
    total.copy_(product if amp_C.FAULT == "the weight gradient overwrites" else total.float() + product)


def rotate(heads, cos, sin, backward, transposed=False):
    cos, sin = cos.to(heads.dtype), sin.to(heads.dtype)
    span, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    if backward and amp_C.FAULT != "rotary turns forward in both passes":
        first, second = (span * sin).chunk(2, -1)
        across = torch.cat([second, -first], -1)
    else:
        first, second = span.chunk(2, -1)
        across = torch.cat([-second, first], -1) * sin
    output = torch.cat([span * cos + across, rest * (amp_C.FAULT != "rotary drops the rest of a head")], -1)
    return output.transpose(0, 1).contiguous().transpose(0, 1) if transposed else output


def rotary(name):
    backward = name == "backward"

    def by_angles(heads, angles, transposed=False):
        angles = angles.half().float() if amp_C.FAULT == "rotary rounds its angles" else angles
        return rotate(heads, angles.cos(), angles.sin(), backward, transposed)

    def packed(heads, starts, angles):
        return torch.cat([by_angles(part, angles[: len(part), 0]) for part in heads.split(starts.diff().tolist())])

    def image(heads, *tables):
        rows, columns = heads.shape[1:3]
        by_row = rotate(heads.chunk(2, -1)[0], *(each[:, :rows, None] for each in tables[:2]), backward)
        by_column = rotate(heads.chunk(2, -1)[1], *(each[:, None, :columns] for each in tables[2:]), backward)
        return torch.cat([by_row, by_column], -1).flatten(1, 2)

    def cached(heads, cos, sin, transposed):
        return rotate(heads, cos, sin, backward, transposed)

    return {name: by_angles, f"{name}_cached": cached, f"{name}_thd": packed, f"{name}_2d": image}


def adam(p, copy, m, v, g, lr, beta1, beta2, eps, scale, step, outside, corrected, decay):
    gradient = g.float() / (1 if amp_C.FAULT == "contrib adam does not unscale" else scale)
    m.mul_(beta1).add_((1 - beta1) * gradient)
    v.mul_(beta2).add_((1 - beta2) * gradient * gradient)
    lr *= (1 - beta2**step) ** 0.5 / (1 - beta1**step) if corrected else 1
    p -= lr * (m / (v.sqrt() + eps if outside else (v + eps).sqrt()) + decay * p)
    if copy.numel():
        copy.copy_(p)


def adam_mt(_chunk, _flag, lists, *options):
    for p, m, v, g, *copy in zip(*lists, strict=True):
        adam(p, copy[0] if copy else g[:0], m, v, g, *options)


LIBRARIES = {
    "scaled_softmax_cuda": SimpleNamespace(
        forward=lambda scores, scale: softmax(scores, None, torch.as_tensor(scale)), backward=softmax_backward
    ),
    "scaled_masked_softmax_cuda": SimpleNamespace(
        forward=lambda scores, mask, scale: softmax(scores, mask, torch.as_tensor(scale)),
        backward=softmax_backward,
        get_batch_per_block=lambda _queries, keys, *_: 8 if keys <= 128 else 4,
    ),
    "scaled_upper_triang_masked_softmax_cuda": SimpleNamespace(
        forward=lambda scores, scale: softmax(scores, None, torch.as_tensor(scale), causal=True),
        backward=lambda *given: softmax_backward(*given, causal=True),
    ),
    "fused_weight_gradient_mlp_cuda": SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
    ),
    "fused_rotary_positional_embedding": SimpleNamespace(**rotary("forward"), **rotary("backward")),
    "fused_adam_cuda": SimpleNamespace(
        adam=adam,
        adam_mt=adam_mt,
        strided_check_finite=lambda flag, tensor, stride, _clear: amp_C.watch(flag, tensor[::stride]),
    ),
}
