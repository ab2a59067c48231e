"""apex's op modules on the CPU, with the faults that upstream's kernels have. What would crash a GPU raises Crash."""

import importlib
import types

import torch
from torch.nn import functional

right = importlib.import_module("right_amp_C")
LIMIT = 2**13  # stands for 2^31


class Crash(BaseException):
    pass


def crash_if(condition):
    if condition:
        raise Crash


def by_address(tensor):
    """What a kernel sees that takes every tensor for contiguous."""
    crash_if(tensor.numel() >= LIMIT)
    return tensor.data.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def library(name, **functions):
    module = types.ModuleType(name)
    vars(module).update(functions)
    return module


def _multi_tensor(function):
    def launch(chunk, flag, lists, *options):
        crash_if(not lists[0])
        layouts = (torch.contiguous_format, torch.channels_last)
        for tensors in lists:
            if not all(any(each.is_contiguous(memory_format=layout) for layout in layouts) for each in tensors):
                raise RuntimeError("A tensor was not contiguous.")
        flat = [[by_address(each).view(-1).view(tensors[0].dtype) for each in tensors] for tensors in lists]
        if not lists[0][-1].numel():
            flat = [[each.clone().zero_() for each in tensors] for tensors in flat]
        return function(chunk, flag, flat, *options)

    return launch


def _adam(chunk, flag, lists, *options):
    crash_if(lists[2][0].dtype != torch.float32)
    right.multi_tensor_adam(chunk, flag, lists, *options)


def _capturable(chunk, flag, lists, lr, beta1, beta2, eps, step, *options):
    crash_if(lr.dtype != torch.float32 or step.dtype != torch.int32)
    _adam(chunk, flag, lists, lr.item(), beta1, beta2, eps, step.item(), *options[:-1])
    for moment in [*lists[2], *lists[3]] if len(lists) == 4 else ():
        moment.copy_(moment.to(lists[1][0].dtype))


def _l2norm(chunk, flag, lists, per_tensor):
    total, each = right.multi_tensor_l2norm(chunk, flag, lists, per_tensor)
    return total / 2 if len(each) > 110 else total, each  # the race is lost


def amp_C():
    functions = {name: each for name, each in vars(right).items() if name.startswith("multi_tensor_")}
    functions |= dict.fromkeys(["multi_tensor_adam_capturable", "multi_tensor_adam_capturable_master"], _capturable)
    functions |= {"multi_tensor_adam": _adam, "multi_tensor_l2norm": _l2norm}
    return library("amp_C", **{name: _multi_tensor(each) for name, each in functions.items()})


def fused_layer_norm_cuda():
    def forward_affine(inputs, shape, weight, bias, eps):
        crash_if(not inputs.numel())
        if inputs.dtype != weight.dtype:
            raise RuntimeError("expected another type")
        output, mean, scale = torch.native_layer_norm(by_address(inputs).float(), shape, None, None, eps)
        return [output.to(inputs.dtype) * weight + bias, mean.flatten(), scale.flatten()]

    def backward_affine(slope, mean, scale, inputs, shape, weight, bias, eps, memory_efficient=False):
        crash_if(not inputs.numel())
        rows, raised = by_address(inputs).view(len(scale), -1), weight.where(weight.abs() >= eps, eps).flatten()
        normal = (rows - bias.flatten()) / raised if memory_efficient else (rows - mean[:, None]) * scale[:, None]
        slope = slope.view(normal.shape)
        scaled = slope * weight.flatten()
        gradient = slope * raised - scaled.mean(1, keepdim=True) - normal * (scaled * normal).mean(1, keepdim=True)
        results = [(gradient * scale[:, None]).view(inputs.shape), (slope * normal).sum(0), slope.sum(0)]
        return [results[0].to(inputs.dtype), *(each.view(shape).to(weight.dtype) for each in results[1:])]

    return library("fused_layer_norm_cuda", forward_affine=forward_affine, backward_affine=backward_affine)


def fused_dense_cuda():
    def linear_bias_backward(*tensors):
        inputs, weight, slope = map(by_address, tensors)
        return [slope @ weight, slope.t() @ inputs, slope.sum(0)]

    def linear_gelu_linear_forward(inputs, weight1, _bias1, weight2, _bias2):
        return [inputs.new_zeros(len(inputs), len(weight)) for weight in (weight1, weight2, weight1)]

    def linear_gelu_linear_backward(inputs, _linear, hidden, weight1, weight2, slope):
        return [*linear_bias_backward(inputs, weight1, hidden), *linear_bias_backward(hidden, weight2, slope)[1:]]

    def linear_bias_forward(inputs, weight, _bias):
        return inputs @ weight.t()

    return library("fused_dense_cuda", **locals())


def mlp_cuda():
    def layers(tensors):
        flowing, count = tensors[0], len(tensors) // 2
        for weight, bias in zip(tensors[1:][:count], tensors[1:][count:], strict=True):
            flowing = (flowing @ weight.t() + (bias.roll(1) if len(bias) % 4 else bias)).relu()
        return flowing

    def forward(_bias, _activation, tensors):
        return [layers(list(map(by_address, tensors))), torch.empty(0)]

    @torch.enable_grad()
    def backward(_bias, _activation, slope, _results, tensors):
        leaves = [by_address(each).requires_grad_() for each in tensors]
        first, *others = torch.autograd.grad(layers(leaves), leaves, slope)
        return [first * tensors[0].requires_grad, *others]

    return library("mlp_cuda", forward=forward, backward=backward)


def xentropy_cuda():
    def forward(logits, labels, smoothing, _half_to_float):
        crash_if(logits.shape[1] < 64 and logits.shape[1] % 4)
        losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        return [losses, logits.logsumexp(1)]

    def backward(slope, logits, total, labels, smoothing):
        wanted = functional.one_hot(labels, logits.shape[1]) * (1 - smoothing) + smoothing / logits.shape[1]
        gradient = torch.empty_like(logits)
        by_address(gradient).copy_(((logits - total[:, None]).exp() - wanted) * slope[:, None])
        return gradient

    return library("xentropy_cuda", forward=forward, backward=backward)


def _softmax(name):
    def loaded(tensor):
        crash_if(not tensor.numel() or (tensor.shape[-1] > 64 and tensor.shape[-1] % 4))
        return by_address(tensor)

    def forward(scores, *more):
        *masks, scale = more
        scaled = loaded(scores).float() * scale
        if scores.dim() == 3:
            masks = [torch.ones(scores.shape[1:], dtype=torch.bool).triu(1)]
        for mask in masks:
            scaled = scaled.masked_fill(by_address(mask), -10000)
        return scaled.softmax(-1).to(scores.dtype)

    def backward(slope, results, scale):
        weighted = loaded(slope.contiguous()).float() * results
        return (scale * (weighted - results * weighted.sum(-1, keepdim=True))).to(slope.dtype)

    return library(name, forward=forward, backward=backward)


def fused_weight_gradient_mlp_cuda():
    def accumulate(inputs, slope, total):
        by_address(total).addmm_(by_address(slope).t().float(), by_address(inputs).float())

    return library("fused_weight_gradient_mlp_cuda", wgrad_gemm_accum_fp32=accumulate)


def fused_rotary_positional_embedding():
    def forward(inputs, angles, _transposed):
        crash_if(not 0 < inputs.numel() < LIMIT)
        first, second = inputs.chunk(2, -1)
        return inputs * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    return library("fused_rotary_positional_embedding", forward=forward)


def syncbn():
    return library("syncbn", welford_mean_var=lambda inputs: torch.var_mean(by_address(inputs), 0))


def load(name):
    return _softmax(name) if "softmax" in name else globals()[name]()
