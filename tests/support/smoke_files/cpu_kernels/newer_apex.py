"""What ROCm/apex has and the 2021 source lacks, and the other ops, from torch's own functions. See FAULT in amp_C."""

import copy

import amp_C
import torch
from torch.nn import functional


class FusedAdam(torch.optim.Optimizer):
    """With float32 moments and master weights."""

    def __init__(
        self,
        params,
        lr=1e-3,
        adam_w_mode=True,
        amsgrad=False,
        set_grad_none=True,
        capturable=False,
        master_weights=False,
        **more,
    ):
        if amsgrad:
            raise RuntimeError("no amsgrad")
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "bias_correction": True}
        super().__init__(params, defaults | more)
        self.decoupled, self.set_grad_none, self.master_weights = adam_w_mode, set_grad_none, master_weights
        if amp_C.FAULT == "optimizers share an option through their class":
            FusedAdam.decoupled = vars(self).pop("decoupled")

    def load_state_dict(self, saved):
        rates, used = [group["lr"] for group in self.param_groups], copy.copy(self.state)
        eps = self.param_groups[0]["eps"]
        super().load_state_dict(saved)
        if amp_C.FAULT == "adam does not load eps":
            self.param_groups[0]["eps"] = eps
        if amp_C.FAULT == "adam does not load its learning rate":
            self.param_groups[0]["lr"] = rates[0]
        for index, parameter in enumerate(p for group in self.param_groups for p in group["params"]):
            self.state[parameter] = saved["state"].get(index, {})
        if amp_C.FAULT == "adam keeps the state that it has when it loads":
            self.state.update(used)
        if amp_C.FAULT == "adam forgets its step when it resumes":
            self.param_groups[0]["step"] = 0

    def step(self, closure=None):
        loss = closure and closure()
        if amp_C.FAULT == "adam seeds the generator":
            torch.manual_seed(0)
        self.calls = getattr(self, "calls", 0) + 1
        if amp_C.FAULT == "adam skips its thousandth call" and self.calls == 1000:
            return loss
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            rows = []
            for p in (p for p in group["params"] if p.grad is not None):
                if not self.state[p]:
                    self.state[p] = {
                        name: torch.zeros_like(p, dtype=torch.float32) for name in ("exp_avg", "exp_avg_sq")
                    }
                    self.state[p] |= {"master": p.detach().float()} if self.master_weights else {}
                stale = amp_C.FAULT == "adam keeps a parameter's first address"
                rows.append([p.grad, vars(p).setdefault("first", p.data) if stale else p, *self.state[p].values()])
            rows = rows[: 512 if amp_C.FAULT == "adam takes only 512 tensors" else None]
            o = self.param_groups[0] if amp_C.FAULT == "adam uses the first group's settings" else group
            options = (
                o["lr"],
                *o["betas"],
                o["eps"],
                o["step"],
                self.decoupled,
                o["bias_correction"],
                o["weight_decay"],
            )
            amp_C.multi_tensor_adam(65536, None, list(zip(*rows, strict=True)), *options)
        return loss


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight, bias, layer):
        fault, dtype, width = amp_C.FAULT, inputs.dtype, layer.shape.numel()
        if inputs.shape[inputs.dim() - len(layer.shape) :] != layer.shape:
            raise RuntimeError("another shape")
        if fault == "norm raises for an empty batch":
            assert inputs.numel()
        if fault == "norm raises for a sliced input":
            assert inputs.is_contiguous()
        if fault == "norm takes every input for contiguous":
            inputs = inputs.as_strided(inputs.shape, torch.empty(inputs.shape).stride())
        x = inputs.float().reshape(-1, width)
        lanes = torch.arange(width) % 64 < 32 if fault == "norm reduces over half a wave" else slice(None)
        centred = layer.centred or fault == "rms norm subtracts the mean"
        mean = x[:, lanes].mean(1, keepdim=True) if centred else 0
        variance = (x - mean)[:, lanes].square().mean(1, keepdim=True)
        if fault == "norm takes the variance in one pass":
            variance = (x.double().square().mean(1, keepdim=True).float() - mean * mean).clamp(min=0)
        no_eps = fault == "norm ignores eps" or (fault == "norm ignores eps when it evaluates" and not layer.training)
        scale = (variance + (1e-5 if no_eps else layer.eps)).rsqrt()
        normal = (x - mean) * scale
        weight, bias = (neutral if one is None else one.reshape(-1) for one, neutral in ((weight, 1), (bias, 0)))
        output = normal.to(weight.dtype if torch.is_tensor(weight) else dtype) * weight + bias
        if fault == f"norm is wrong at width {width} alone":
            output *= 1.1
        if fault == "one NaN in the output":
            output.view(-1)[-1] = torch.nan
        if fault == "norm flushes small outputs":
            output[output.abs() < 1e-7] = 0
        if fault == "norm stops at the grid's last row":
            output[65535:] = 0
        if layer.memory_efficient and not torch.as_tensor(weight).all():
            if fault != "norm divides by a zero weight":
                raise RuntimeError("a weight is zero")
            normal = (output.float() - bias) / weight.clamp(min=1e-7)
        elif layer.memory_efficient:
            normal = (output.float() - bias) / weight
        ctx.kept = Norm.kept = normal, scale, weight, layer
        return output.view(inputs.shape)

    @staticmethod
    def backward(ctx, upstream):
        fault, (normal, scale, weight, layer) = amp_C.FAULT, ctx.kept
        if fault == "norms share what they keep for the backward pass":
            normal, scale, weight, layer = Norm.kept
        dy = upstream.float().reshape(normal.shape)
        dn = dy if fault == "input gradient ignores the weight" else dy * weight
        dx = dn - normal * (dn * normal).mean(1, keepdim=True) - (dn.mean(1, keepdim=True) if layer.centred else 0)
        dw = (dy * normal).sum(0) * (0.5 if fault == "halved weight gradient" else 1)
        if fault == "the weight gradient is added to new memory":
            dw += torch.empty_like(dw)
        db = None if fault == "no bias gradient" else dy.sum(0).view(layer.shape)
        gradients = [(dx * scale).view(upstream.shape), dw.view(layer.shape), db, None]
        return tuple(each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=True))


class FusedLayerNorm(torch.nn.Module):
    centred = True

    def __init__(self, shape, eps=1e-5, elementwise_affine=True, memory_efficient=False):
        super().__init__()
        self.shape, self.eps, self.memory_efficient = torch.empty(shape, device="meta").shape, eps, memory_efficient
        self.weight = torch.nn.Parameter(torch.ones(shape)) if elementwise_affine else None
        self.bias = torch.nn.Parameter(torch.zeros(shape)) if elementwise_affine and self.centred else None

    def reset_parameters(self):
        for parameter, value in zip(self.parameters(), (1, 0), strict=False):
            parameter.data.fill_(value)

    def __setstate__(self, state):
        super().__setstate__(state | {"eps": 1e-5} if amp_C.FAULT == "a copy of a norm loses eps" else state)
        if amp_C.FAULT == "a copy of a norm is no longer frozen":
            self.requires_grad_()

    def _load_from_state_dict(self, *given):
        super()._load_from_state_dict(*given)
        if amp_C.FAULT == "loading a norm loses its bias" and self.bias is not None:
            self.bias.data.zero_()

    def forward(self, inputs):
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            eps = 1e-5 if amp_C.FAULT == "a compiled norm loses eps" else self.eps
            if self.centred:
                return functional.layer_norm(inputs, self.shape, self.weight, self.bias, eps)
            return functional.rms_norm(inputs, self.shape, self.weight, eps)
        return Norm.apply(inputs.float() if torch.is_autocast_enabled("cpu") else inputs, self.weight, self.bias, self)


class FusedRMSNorm(FusedLayerNorm):
    centred = False


MixedFusedLayerNorm, MixedFusedRMSNorm = FusedLayerNorm, FusedRMSNorm


class FusedLayerNormAffineFunction:
    @staticmethod
    def forward(inputs, weight, bias, shape, eps):
        return fused_layer_norm_affine(inputs, weight, bias, shape, eps)

    apply = forward


class FusedLayerNormFunction:
    @staticmethod
    def forward(inputs, shape, eps):
        return fused_layer_norm_affine(inputs, None, None, shape, eps)

    apply = forward


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6):
    return Norm.apply(input, weight, bias, FusedLayerNorm(normalized_shape, eps))


def fused_layer_norm(**given):
    return fused_layer_norm_affine(weight=None, bias=None, **given)


class MLP(torch.nn.Module):
    def __init__(self, widths, bias=True, activation="relu"):
        super().__init__()
        self.activations = activation if isinstance(activation, list) else [activation] * (len(widths) - 1)
        for index in range(len(widths) - 1):
            self.register_parameter(f"weight{index}", torch.nn.Parameter(torch.ones(widths[index + 1], widths[index])))
            self.register_parameter(f"bias{index}", torch.nn.Parameter(torch.ones(widths[index + 1])) if bias else None)

    def forward(self, flowing):
        known = {"relu": torch.relu, "sigmoid": torch.sigmoid, "gelu": torch.nn.GELU("tanh"), "none": torch.clone}
        for index, name in enumerate(self.activations):
            bias = getattr(self, f"bias{index}")
            bias = bias * 0.9 if amp_C.FAULT == "dense layers shrink their bias" else bias
            flowing = known[name](functional.linear(flowing, getattr(self, f"weight{index}"), bias))
        return flowing


def FusedDense(*widths, bias=True):
    return MLP(widths, bias, "none")


def FusedDenseGeluDense(*widths):
    return MLP(widths, True, ["gelu", "none"])


class SoftmaxCrossEntropyLoss:
    @staticmethod
    def apply(logits, labels, smoothing, padding, _half_to_float):
        padding = -1 if amp_C.FAULT == "cross entropy counts padding" else padding
        options = {"ignore_index": padding, "reduction": "none", "label_smoothing": smoothing}
        return functional.cross_entropy(logits.double(), labels, **options).float()


class SyncBatchNorm(torch.nn.BatchNorm1d):
    def __init__(self, channels, channel_last, **options):
        super().__init__(channels, **options)
        self.axis = -1 if channel_last else 1
        self.momentum = 0.1 if amp_C.FAULT == "batch norm ignores its momentum" else self.momentum

    def forward(self, inputs):
        moved = inputs.movedim(self.axis, 0).float()
        return (
            super().forward(moved.reshape(1, len(moved), -1)).view(moved.shape).movedim(0, self.axis).to(inputs.dtype)
        )


def welford_parallel(means, variances, counts, eps):
    shares = (counts / counts.sum()).view(-1, 1)
    mean = (means * shares).sum(0)
    variance = ((variances + (means - mean) ** 2) * shares).sum(0)
    return mean, variance * counts.sum() / (counts.sum() - 1), (variance + eps).rsqrt()


flatten, unflatten = torch._utils._flatten_dense_tensors, torch._utils._unflatten_dense_tensors
