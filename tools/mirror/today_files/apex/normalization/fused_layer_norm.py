"""The norms, with the interface of ROCm/apex's.

As there, the modules and functions reach the kernels through torch's custom ops. The autograd classes are a second way
in, which megatron-core takes.
"""

import importlib
import numbers

import torch


def _kernel(direction, centred, weight, suffix=""):
    name = f"{'' if centred else 'rms_'}{direction}{'' if weight is None else '_affine'}{suffix}"
    return getattr(importlib.import_module("fused_layer_norm_cuda"), name)


def _present(*tensors):
    return [tensor.contiguous() for tensor in tensors if tensor is not None]


def _forward(
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    shape: list[int],
    eps: float,
    memory_efficient: bool,
    centred: bool,
    mixed: bool,
) -> list[torch.Tensor]:
    """The output, then the mean if it is centred, then the inverse deviation."""
    kernel = _kernel("forward", centred, weight, "_mixed_dtypes" if mixed else "")
    return kernel(input.contiguous(), shape, *_present(weight, bias), eps)


def _remember(ctx, inputs, output):
    input, weight, bias, ctx.shape, ctx.eps, ctx.memory_efficient, ctx.centred, _ = inputs
    mean = output[1] if ctx.centred and not ctx.memory_efficient else None
    ctx.save_for_backward(output[0] if ctx.memory_efficient else input.contiguous(), weight, bias, mean, output[-1])


def _gradients(ctx, grad_output):
    """Of the input, the weight and the bias, each None if the norm lacks it."""
    kept, weight, bias, mean, invvar = ctx.saved_tensors
    statistics = [mean, invvar] if ctx.centred else [invvar]
    arguments = [grad_output.contiguous(), *statistics, kept, ctx.shape, *_present(weight, bias)]
    found = _kernel("backward", ctx.centred, weight)(*arguments, ctx.eps, ctx.memory_efficient)
    return (found, None, None) if weight is None else (*found, None)[:3]


_custom_op = torch.library.custom_op("apex::fused_norm_fwd", _forward, mutates_args=())
_custom_op.register_autograd(lambda ctx, grads: (*_gradients(ctx, grads[0]), *[None] * 5), setup_context=_remember)


def _normalize(input, weight, bias, shape, eps, memory_efficient, centred, mixed=False):
    tensors = [input, weight, bias]
    if torch.is_autocast_enabled():
        tensors = [each if each is None else each.to(torch.get_autocast_dtype("cuda")) for each in tensors]
    with torch.amp.autocast("cuda", enabled=False):
        return _custom_op(*tensors, shape, eps, memory_efficient, centred, mixed)[0]


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6, memory_efficient=False):
    return _normalize(input, weight, bias, normalized_shape, eps, memory_efficient, centred=True)


def fused_layer_norm(input, normalized_shape, eps=1e-6, memory_efficient=False):
    return _normalize(input, None, None, normalized_shape, eps, memory_efficient, centred=True)


def mixed_dtype_fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6, memory_efficient=False):
    return _normalize(input, weight, bias, normalized_shape, eps, memory_efficient, centred=True, mixed=True)


def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6, memory_efficient=False):
    return _normalize(input, weight, None, normalized_shape, eps, memory_efficient, centred=False)


def fused_rms_norm(input, normalized_shape, eps=1e-6, memory_efficient=False):
    return _normalize(input, None, None, normalized_shape, eps, memory_efficient, centred=False)


def mixed_dtype_fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6, memory_efficient=False):
    return _normalize(input, weight, None, normalized_shape, eps, memory_efficient, centred=False, mixed=True)


def _run(ctx, *inputs):
    output = _forward(*inputs)
    _remember(ctx, inputs, output)
    return output[0]


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def backward(ctx, grad_output):
        return *_gradients(ctx, grad_output), None, None, None  # autograd drops a surplus of None


class FusedLayerNormAffineFunction(_NormFunction):
    @staticmethod
    def forward(ctx, input, weight, bias, normalized_shape, eps, memory_efficient=False):
        return _run(ctx, input, weight, bias, normalized_shape, eps, memory_efficient, True, False)


class FusedLayerNormAffineMixedDtypesFunction(_NormFunction):
    @staticmethod
    def forward(ctx, input, weight, bias, normalized_shape, eps, memory_efficient=False):
        return _run(ctx, input, weight, bias, normalized_shape, eps, memory_efficient, True, True)


class FusedLayerNormFunction(_NormFunction):
    @staticmethod
    def forward(ctx, input, normalized_shape, eps, memory_efficient=False):
        return _run(ctx, input, None, None, normalized_shape, eps, memory_efficient, True, False)


class FusedRMSNormAffineFunction(_NormFunction):
    @staticmethod
    def forward(ctx, input, weight, normalized_shape, eps, memory_efficient=False):
        return _run(ctx, input, weight, None, normalized_shape, eps, memory_efficient, False, False)


class FusedRMSNormAffineMixedDtypesFunction(_NormFunction):
    @staticmethod
    def forward(ctx, input, weight, normalized_shape, eps, memory_efficient=False):
        return _run(ctx, input, weight, None, normalized_shape, eps, memory_efficient, False, True)


class FusedRMSNormFunction(_NormFunction):
    @staticmethod
    def forward(ctx, input, normalized_shape, eps, memory_efficient=False):
        return _run(ctx, input, None, None, normalized_shape, eps, memory_efficient, False, False)


class _Norm(torch.nn.Module):
    _centred, _mixed = True, False

    def __init__(self, normalized_shape, eps=1e-5, elementwise_affine=True, memory_efficient=False):
        super().__init__()
        importlib.import_module("fused_layer_norm_cuda")
        one_width = isinstance(normalized_shape, numbers.Integral)
        self.normalized_shape = torch.Size([normalized_shape] if one_width else normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in ("weight", "bias") if self._centred else ("weight",):
            values = torch.nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, values)
        self.reset_parameters()

    def reset_parameters(self):
        for name, values in self.named_parameters():
            torch.nn.init.constant_(values, 1 if name == "weight" else 0)

    def forward(self, input):
        shape, bias = self.normalized_shape, self.bias if self._centred else None
        if torch.jit.is_tracing() or torch.compiler.is_compiling() or not input.is_cuda:
            if self._centred:
                return torch.nn.functional.layer_norm(input, shape, self.weight, bias, self.eps)
            return torch.nn.functional.rms_norm(input, shape, self.weight, self.eps)
        return _normalize(input, self.weight, bias, shape, self.eps, self.memory_efficient, self._centred, self._mixed)

    def extra_repr(self):
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    pass


class FusedRMSNorm(_Norm):
    _centred = False


class MixedFusedLayerNorm(FusedLayerNorm):
    _mixed = True

    def __init__(self, normalized_shape, eps=1e-5, *, memory_efficient=False):
        super().__init__(normalized_shape, eps, memory_efficient=memory_efficient)


class MixedFusedRMSNorm(FusedRMSNorm):
    _mixed = True

    def __init__(self, normalized_shape, eps=1e-5, *, memory_efficient=False):
        super().__init__(normalized_shape, eps, memory_efficient=memory_efficient)
