"""Programs that meet upstream's faults, each named after its mend. Prints what became of each, as JSON.

They run on a GPU with a real wheel, or on the CPU with kernels.py. To need little memory, 2^31 is lowered to LIMIT.
"""

import gc
import hashlib
import importlib
import inspect
import io
import json
import sys
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import SkipTest

import torch
from torch.nn import functional
from torch.testing import assert_close

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMIT = 2**13
if DEVICE == "cpu":
    torch.set_num_threads(1)
    torch.cuda.IntTensor = torch.IntTensor
    torch.cuda.FloatTensor = lambda content, device: torch.FloatTensor(content)

import amp_C  # noqa: E402
from apex import optimizers  # noqa: E402

KINDS = {"FusedAdam": {}, "FusedSGD": {"momentum": 0.9}, "FusedAdagrad": {}, "FusedLAMB": {}, "FusedNovoGrad": {}}

PROGRAMS = {}
CASTING_NORM = """
import torch
from torch.nn import functional

class FusedLayerNorm(torch.nn.Module):
    def forward(self, input):
        return functional.layer_norm(input.float() if torch.is_autocast_enabled() else input, [8])
"""


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def op(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SkipTest(str(error)) from None


def set_limit(limit):
    for name, module in list(sys.modules.items()):
        if name.startswith("_apex_runtime.mends") and hasattr(module, "TOO_MANY"):
            module.TOO_MANY = limit
        if name == "_apex_runtime.mends.huge_batch":
            module._PIECE = limit // 32


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def twins(*tensors):
    """Parameters for apex, and the same in float32 for the reference."""
    return [each.clone().requires_grad_() for each in tensors], [each.float().clone() for each in tensors]


def train(pairs, steps=3, idle=lambda step, index: False):
    """Give the same gradients to each pair of an optimizer and its parameters."""
    for step in range(steps):
        gradients = [random(*each.shape, dtype=each.dtype) for each in pairs[0][1]]
        for optimizer, parameters in pairs:
            for index, (each, gradient) in enumerate(zip(parameters, gradients, strict=False)):
                each.grad = None if idle(step, index) else gradient.to(each.dtype, copy=True).view(each.shape)
            optimizer.step()


def same(ours, theirs, tolerance=1e-4):
    for one, other in zip(ours, theirs, strict=False):
        assert_close(one.detach().float(), other.detach().float().view(one.shape), rtol=tolerance, atol=tolerance)


def fused(kind, parameters, **options):
    return getattr(optimizers, kind)(parameters, **{"lr": 0.1, "weight_decay": 0.1, **KINDS[kind], **options})


def adams(ours, theirs, **options):
    if not options.keys() <= inspect.signature(optimizers.FusedAdam).parameters.keys():
        raise SkipTest("this source has no capturable Adam")
    return fused("FusedAdam", ours, **options), torch.optim.AdamW(theirs, lr=0.1, weight_decay=0.1)


def reloaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@program
def empty_tensors():
    for kind in KINDS:
        ours, theirs = twins(random(5), random(7), random(0))
        train([(fused(kind, ours), ours), (fused(kind, theirs[:2]), theirs[:2])])
        same(ours[:2], theirs)


@program
def empty_tensors__in_place_of_another():
    """The state of the first steps was found in order, and the new state may take its addresses."""
    ours, theirs = twins(random(5), random(7))
    pairs = list(zip(adams(ours, theirs), (ours, theirs), strict=True))
    train(pairs)
    for optimizer, parameters in pairs:
        del optimizer.state[parameters[1]]
        parameters[1].grad, parameters[1].data = None, random(0)
    train(pairs)
    same(ours, theirs)


@program
def empty_tensors__called_directly():
    flag, tensors = torch.zeros(1, dtype=torch.int32, device=DEVICE), [random(0), random(9), random(0)]
    total, each = amp_C.multi_tensor_l2norm(2048, flag, [tensors], True)
    same([total, *each], [tensors[1].norm(), *(one.norm() for one in tensors)])


@program
def channels_last():
    for kind in KINDS:
        ours, theirs = twins(random(4, 3, 2, 5), random(6))
        pairs = [(fused(kind, ours), ours), (fused(kind, theirs), theirs)]
        train(pairs)
        ours[0].data = ours[0].data.contiguous(memory_format=torch.channels_last)
        train(pairs)
        same(ours, theirs)


@program
def huge_tensors():
    for kind in ("FusedAdam", "FusedSGD", "FusedAdagrad"):
        ours, theirs = twins(random(3 * LIMIT + 6))
        pieces = list(theirs[0].chunk(6))
        optimizer, reference = fused(kind, ours), fused(kind, pieces)
        for _ in range(2):
            ours[0].grad = random(len(ours[0]))
            for piece, gradient in zip(pieces, ours[0].grad.chunk(6), strict=True):
                piece.grad = gradient
            optimizer.step(), reference.step()
        same(ours, theirs)
    flag, tensors = torch.zeros(1, dtype=torch.int32, device=DEVICE), [random(3), random(2 * LIMIT + 1), random(4)]
    total, each = amp_C.multi_tensor_l2norm(2048, flag, [tensors], True)
    same([total, *each], [torch.cat(tensors).norm(), *(one.norm() for one in tensors)])


@program
def huge_layers():
    """Against upstream's own result for a tensor that it can still count."""
    variants = [{}, {"norm_type": 0}, {"reg_inside_moment": True}, {"bias_correction": False}]
    for kind, options in [("FusedLAMB", {}), *(("FusedNovoGrad", each) for each in variants)]:
        ours, theirs = twins(random(5), random(LIMIT - 1), random(3))
        for parameters, limit in ((ours, LIMIT // 4), (theirs, LIMIT)):
            set_limit(limit)
            torch.manual_seed(1)
            train([(fused(kind, parameters, **options), parameters)])
        same(ours, theirs)
        train([(fused(kind, huge := [random(LIMIT)], **options), huge)])


@program
def mixed_types():
    ours, theirs = twins(random(8, dtype=torch.float16), random(8, dtype=torch.bfloat16))
    adams(ours, theirs, capturable=False)
    train(list(zip(adams(ours, theirs), (ours, theirs), strict=True)))
    same(ours, theirs, 0.03)


@program
def mixed_types__one_layer_cast_after_a_step():
    ours, theirs = twins(*(random(8, dtype=torch.float16) for _ in range(3)))
    pairs = list(zip(adams(ours, theirs, capturable=False), (ours, theirs), strict=True))
    train(pairs)
    ours[1].grad, ours[1].data = None, ours[1].data.bfloat16()
    train(pairs)
    same(ours, theirs, 0.05)


@program
def mixed_types__called_directly():
    flag, tensors = torch.zeros(1, dtype=torch.int32, device=DEVICE), [half(8), half(2), random(4), half(6)]
    total, each = amp_C.multi_tensor_l2norm(2048, flag, [tensors], True)
    same([total, *each], [torch.cat(tensors).norm(), *(one.float().norm() for one in tensors)])


@program
def l2norm_total():
    flag, tensors = torch.zeros(1, dtype=torch.int32, device=DEVICE), list(random(300, 4))
    same(amp_C.multi_tensor_l2norm(2048, flag, [tensors], True)[:1], [torch.cat(tensors).norm()])


@program
def adam_capturable():
    ours, theirs = twins(*(random(3, dtype=torch.bfloat16) for _ in range(70)), random(3, dtype=torch.float16))
    optimizer, reference = adams(ours, theirs, capturable=True)
    train([(optimizer, ours), (reference, theirs)])
    same(ours, theirs, 0.03)
    same([optimizer.state[each]["exp_avg"] for each in ours], [reference.state[each]["exp_avg"] for each in theirs])


@program
def adam_resume(**options):
    ours = twins(random(64, dtype=torch.float16), random(5))[0]
    first = adams(ours, ours, **options)[0]
    train([(first, ours)])
    resumed = twins(*map(torch.zeros_like, ours))[0]
    second = adams(resumed, resumed, **options)[0]
    for target, source in zip(resumed, ours, strict=True):
        target.data.copy_(source)
    second.load_state_dict(reloaded(first))
    train([(first, ours), (second, resumed)])
    same(ours, resumed, 0.002 if "master_weights" in options else 0)


@program
def adam_masters():
    adam_resume(capturable=True, master_weights=True)


@program
def adam_masters__the_model_loads_last():
    for trains, optimizer_loads in ((False, False), (True, False), (True, True)):
        ours = twins(random(8, dtype=torch.float16))[0]
        optimizer = adams(ours, ours, capturable=True, master_weights=True)[0]
        train([(optimizer, ours)], 3 * trains)
        if optimizer_loads:
            optimizer.load_state_dict(reloaded(optimizer))
        ours[0].detach().fill_(50)  # as load_state_dict does it
        train([(optimizer, ours)], 1)
        same(ours, [torch.full((8,), 49.5, device=DEVICE)], 0.01)


@program
def adam_masters__parameters_in_another_order():
    for sizes in ((8, 8), (8, 3)):
        ours, theirs = twins(*(random(size, dtype=torch.float16) for size in sizes))
        pairs = list(zip(adams(ours, theirs, capturable=True, master_weights=True), (ours, theirs), strict=True))
        train(pairs, 2)
        pairs[0][0].param_groups[0]["params"].reverse()
        train(pairs, 2)
        same(ours, theirs, 0.01)


@program
def adam_masters__reordered_in_every_step():
    ours = [torch.full((8,), start, dtype=torch.bfloat16, device=DEVICE, requires_grad=True) for start in (1.0, 2.0)]
    optimizer = fused("FusedAdam", ours, lr=1e-3, weight_decay=0, capturable=True, master_weights=True)
    for _ in range(100):  # Each step is too small for bfloat16, so only the masters' extra digits hold it.
        for each in ours:
            each.grad = torch.ones_like(each)
        optimizer.step()
        optimizer.param_groups[0]["params"].reverse()
    same(ours, [torch.full((8,), end, device=DEVICE) for end in (0.9, 1.9)], 0.005)


@program
def adam_masters__the_weights_are_replaced():
    def with_other_memory(parameters):
        torch.nn.utils.vector_to_parameters(torch.full_like(parameters[0], 50), parameters)

    def with_other_parameters(parameters):
        for _ in range(2):  # The second may get the identity of the one that the first replaced.
            parameters[0] = torch.full_like(parameters[0], 50).requires_grad_()

    for replace in (with_other_memory, with_other_parameters):
        ours = twins(random(8, dtype=torch.float16))[0]
        optimizer = adams(ours, ours, capturable=True, master_weights=True)[0]
        ours = optimizer.param_groups[0]["params"]
        train([(optimizer, ours)], 2)
        optimizer.state.clear()
        replace(ours)
        train([(optimizer, ours)], 1)
        same(ours, [torch.full((8,), 49.5, device=DEVICE)], 0.01)


@program
def adam_late_group():
    for options in ({}, {"capturable": True, "master_weights": True}):
        ours, theirs = twins(random(4), random(5))
        pairs = list(zip(adams(ours[:1], theirs[:1], **options), (ours, theirs), strict=True))
        for optimizer, parameters in pairs:
            optimizer.add_param_group({"params": parameters[1:], "lr": 0.05})
        train(pairs)
        same(ours, theirs)


def sgds(*tensors, idle=lambda step, index: False, tolerance=1e-4):
    ours, theirs = twins(*tensors)
    reference = torch.optim.SGD(theirs, lr=0.1, weight_decay=0.1, momentum=0.9, dampening=0.5)
    train([(fused("FusedSGD", ours, dampening=0.5), ours), (reference, theirs)], 4, idle)
    same(ours, theirs, tolerance)


@program
def sgd_late_gradient():
    sgds(random(4), random(5), random(6), idle=lambda step, index: step < (2, 0, 1)[index])


@program
def sgd_late_gradient__beside_a_huge_tensor():
    set_limit(LIMIT // 4)
    sgds(random(LIMIT // 2), random(5), random(5), idle=lambda step, index: (step, index) == (0, 2))


@program
def sgd_layouts():
    sgds(random(4, 5).t(), random(2, 3, 2, 2, 2).contiguous(memory_format=torch.channels_last_3d), random(3))


@program
def sgd_late_gradient__state_that_is_dropped_or_loaded():
    ours, theirs = twins(*(random(3) for _ in range(6)))
    pairs = [(fused("FusedSGD", ours, momentum=0.9, dampening=0.5), ours)]
    pairs.append((torch.optim.SGD(theirs, lr=0.1, weight_decay=0.1, momentum=0.9, dampening=0.5), theirs))
    for dropped in (0, 3, 5, 3):
        train(pairs)
        for optimizer, parameters in pairs:
            optimizer.load_state_dict(reloaded(optimizer))
            del optimizer.state[parameters[dropped]]
    train(pairs)
    same(ours, theirs)


@program
def sgd_types():
    try:
        sgds(random(40, dtype=torch.bfloat16), random(3), tolerance=0.03)
    except RuntimeError as error:
        raise SkipTest(f"refused: {error}") from None


@program
def sgd_types__cast_after_a_step():
    model = torch.nn.Linear(4, 1, bias=False, device=DEVICE)
    torch.nn.init.zeros_(model.weight)
    optimizer = fused("FusedSGD", list(model.parameters()), lr=1.0, momentum=0.0, weight_decay=0.0)
    for steps, dtype in enumerate((torch.float32, torch.bfloat16, torch.float32), 1):
        model.to(dtype)
        optimizer.load_state_dict(optimizer.state_dict())
        model.weight.grad = torch.ones_like(model.weight)
        try:
            optimizer.step()
        except RuntimeError as error:
            raise SkipTest(f"refused: {error}") from None
        same([model.weight], [torch.full((1, 4), -steps, device=DEVICE)])


@program
def sgd_types__one_layer_cast_after_a_step():
    model = torch.nn.ModuleList(torch.nn.Linear(4, 1, bias=False, device=DEVICE) for _ in range(3))
    for layer in model:
        torch.nn.init.zeros_(layer.weight)
    optimizer = fused("FusedSGD", list(model.parameters()), lr=1.0, momentum=0.0, weight_decay=0.0)
    for dtype in (torch.float32, torch.bfloat16):
        model[1].to(dtype)
        optimizer.load_state_dict(optimizer.state_dict())
        for layer in model:
            layer.weight.grad = torch.ones_like(layer.weight)
        try:
            optimizer.step()
        except RuntimeError as error:
            raise SkipTest(f"refused: {error}") from None
    same(list(model.parameters()), [torch.full((1, 4), -2, device=DEVICE)] * 3)


@program
def novograd_gradients():
    """Against an optimizer for each parameter, whose steps are counted alike."""
    ours, theirs = twins(random(4), random(5), random(6), random(7))
    groups = [{"params": ours[:1]}, {"params": ours[1:]}]
    optimizer, alone = fused("FusedNovoGrad", groups), [fused("FusedNovoGrad", [each]) for each in theirs]
    for number, idle in enumerate([{3}, {2}, {2}, {1, 2}, set(), {0, 3}, set()]):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            other.grad = random(len(one)) * 3**index
            one.grad = None if index in idle else other.grad.clone()
            if index not in idle:
                alone[index].param_groups[0]["step"] = number
                alone[index].step()
        optimizer.step()
        same(ours, theirs)
        if number == 3:
            saved, optimizer = reloaded(optimizer), fused("FusedNovoGrad", [{"params": g["params"]} for g in groups])
            optimizer.load_state_dict(saved)


@program
def novograd_gradients__saved_before_a_group_has_stepped():
    ours, theirs = twins(random(4), random(5))
    optimizer, twin = fused("FusedNovoGrad", ours[:1]), fused("FusedNovoGrad", theirs[:1])
    for number in range(3):
        if number == 1:
            optimizer.add_param_group({"params": ours[1:]})
            twin.add_param_group({"params": theirs[1:]})
        optimizer.load_state_dict(reloaded(optimizer))
        for one, other in zip(ours, theirs, strict=True):
            other.grad = random(len(one))
            one.grad = other.grad.clone()
        optimizer.step()
        twin.step()
        same(ours, theirs)


@program
def novograd_gradients__in_another_order():
    """Against a twin whose groups stay as they are. The gradients differ in size, and so do the norms."""
    ours, theirs = twins(*(random(4) for _ in range(5)))
    optimizer, twin = (fused("FusedNovoGrad", [{"params": each[:3]}, {"params": each[3:]}]) for each in (ours, theirs))

    def lists():
        return [group["params"] for group in optimizer.param_groups]

    def save_and_load():
        saved = reloaded(optimizer)
        optimizer.load_state_dict(saved)

    def replace_one():
        index = next(index for index, each in enumerate(ours) if each is lists()[0][0])
        old, ours[index] = ours[index], ours[index].detach().clone().requires_grad_()
        lists()[0][0] = ours[index]
        optimizer.state[ours[index]] = optimizer.state.pop(old)

    def reverse():
        lists()[0].reverse()

    def move_one():
        lists()[1].insert(0, lists()[0].pop(0))

    def copy_groups():
        optimizer.param_groups = [dict(group) for group in optimizer.param_groups]

    def copy_groups_reversed():
        optimizer.param_groups = [group | {"params": group["params"][::-1]} for group in optimizer.param_groups]

    def copy_their_norms_too():
        copy_groups_reversed()
        for group in optimizer.param_groups:
            group["exp_avg_sq"] = [norms.clone() for norms in group["exp_avg_sq"]]

    def restore_other_norms_by_hand():
        optimizer.param_groups = [
            group | {"exp_avg_sq": [2 * norms for norms in group["exp_avg_sq"]]} for group in optimizer.param_groups
        ]
        for group in twin.param_groups:
            for norms in group["exp_avg_sq"]:
                norms.mul_(2)

    def take_out():
        outside.append(lists()[1].pop(0))

    def put_back():
        lists()[1].insert(1, outside.pop())

    def move_to_a_new_group():
        steps = optimizer.param_groups[0]["step"]
        optimizer.add_param_group({"params": [lists()[0].pop(0)], "step": steps})

    def take_out_a_group():
        outside.extend(lists()[1])
        spare_groups.append(optimizer.param_groups.pop(1))

    def put_it_back_reversed():
        group = spare_groups.pop()
        group["params"].reverse()
        group["step"] += 1
        optimizer.param_groups.append(group)
        outside.clear()

    outside, spare_groups = [], []
    turns = [[], [reverse], [reverse, save_and_load], [save_and_load, reverse], [move_one], [replace_one]]
    turns += [[copy_groups], [reverse], [copy_groups_reversed], [take_out], [put_back], [move_to_a_new_group]]
    turns += [[take_out_a_group], [put_it_back_reversed], [], [copy_their_norms_too], []]
    turns += [[restore_other_norms_by_hand], []]
    for number, events in enumerate(turns):
        for event in events:
            event()
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            is_idle = (number, index) == (3, 0) or any(one is each for each in outside)
            other.grad = None if is_idle else random(4) * 3**index
            one.grad = None if is_idle else other.grad.clone()
        optimizer.step()
        twin.step()
        same(ours, theirs)


def both_passes(ours, theirs, *tensors, tolerance=1e-3):
    results = []
    for function in (ours, theirs):
        leaves = [each.detach().requires_grad_() for each in tensors]
        output = function(*leaves)
        torch.manual_seed(2)
        results.append([output, *torch.autograd.grad(output, leaves, random(*output.shape, dtype=output.dtype))])
    for one, other in zip(*results, strict=True):
        assert_close(one, other, rtol=tolerance, atol=tolerance)


def layer_norms(inputs):
    from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction

    both_passes(
        lambda *tensors: FusedLayerNormAffineFunction.apply(*tensors, (4, 8), 1e-5),
        lambda inputs, *weights: functional.layer_norm(inputs, (4, 8), *weights),
        *(inputs, random(4, 8), random(4, 8)),
    )


@program
def empty_batch():
    layer_norms(random(3, 0, 4, 8))


@program
def huge_batch():
    layer_norms(random(3, 101, 4, 8))


@program
def zero_weights():
    library, inputs, zeros = op("fused_layer_norm_cuda"), random(3, 8), torch.zeros(8, device=DEVICE)
    _, mean, scale = library.forward_affine(inputs, (8,), zeros, zeros, 0.01)
    try:
        slope = library.backward_affine(inputs, mean, scale, inputs, (8,), zeros, zeros, 0.01, False)[0]
    except TypeError:
        raise SkipTest("this source has no memory_efficient") from None
    assert not slope.any()


@program
def zero_weights__memory_efficient():
    library, inputs, slope, weight = op("fused_layer_norm_cuda"), random(3, 8), random(3, 8), random(8).sign() / 2
    output, _, scale = library.forward_affine(inputs, (8,), weight, weight, 1.0)
    try:
        ours = library.backward_affine(slope, None, scale, output, (8,), weight, weight, 1.0, True)[0]
    except TypeError:
        raise SkipTest("this source has no memory_efficient") from None
    leaf = inputs.clone().requires_grad_()
    same([ours], torch.autograd.grad(functional.layer_norm(leaf, (8,), weight, weight, 1.0), leaf, slope))


@program
def zero_weights__are_refused_where_the_input_is_not_kept():
    library, inputs, weight = op("fused_layer_norm_cuda"), random(3, 8), torch.arange(8.0, device=DEVICE)
    output, _, scale = library.forward_affine(inputs, (8,), weight, weight, 1e-5)
    try:
        library.backward_affine(inputs, None, scale, output, (8,), weight, weight, 1e-5, True)
    except RuntimeError as error:
        assert "memory_efficient=True" in str(error)
    else:
        raise AssertionError("it was not refused")


@program
def norm_autocast():
    from apex.normalization import FusedLayerNorm

    class OnGpu(torch.Tensor):
        is_cuda = True

    inputs = random(3, 8, dtype=torch.float16)
    torch.set_autocast_enabled(True)
    try:
        output = FusedLayerNorm(8).to(DEVICE)(inputs if inputs.is_cuda else inputs.as_subclass(OnGpu))
    finally:
        torch.set_autocast_enabled(False)
    same([output.as_subclass(torch.Tensor)], [functional.layer_norm(inputs.float(), (8,))], 0.01)


@program
def dense():
    op("fused_dense_cuda")
    from apex.fused_dense import fused_dense as layers

    def with_gelu(inputs, *weights):
        hidden = functional.gelu(functional.linear(inputs, *weights[:2]), approximate="tanh")
        return functional.linear(hidden, *weights[2:])

    for inputs in (random(8, 24).t(), random(2, 16, 8)):
        weights = [random(16, 8) / 4, random(16), random(8, 16) / 4, random(8)]
        both_passes(layers.FusedDenseFunc.apply, functional.linear, inputs, *weights[:2], tolerance=0.02)
        both_passes(layers.FusedDenseGeluDenseFunc.apply, with_gelu, inputs, *weights, tolerance=0.02)


@program
def mlp():
    op("mlp_cuda")
    from apex.mlp.mlp import MlpFunction

    def reference(inputs, weight1, weight2, bias1, bias2):
        return functional.linear(functional.linear(inputs, weight1, bias1).relu(), weight2, bias2).relu()

    tensors = [random(5, 19).t(), random(7, 5), random(3, 7), random(7), random(3)]
    both_passes(lambda *leaves: MlpFunction.apply(1, 1, *leaves), reference, *tensors)


@program
def cross_entropy():
    op("xentropy_cuda")
    from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

    for logits in (random(9, 3), random(64, 9).t(), random(131, 64)):
        labels = torch.arange(len(logits), device=DEVICE) % 3
        both_passes(
            lambda leaf: SoftmaxCrossEntropyLoss.apply(leaf, labels, 0.1),  # noqa: B023
            lambda leaf: functional.cross_entropy(leaf, labels, None, None, 0, None, "none", 0.1),  # noqa: B023
            logits,
        )


def softmaxes(name, scores, *masks):
    library, scale = op(name), 0.5
    leaf, slope = scores.detach().float().requires_grad_(), random(*scores.shape, dtype=scores.dtype)
    hidden = torch.ones(scores.shape[1:], device=DEVICE).triu(1).bool() if scores.dim() == 3 else torch.tensor(False)
    expected = (leaf * scale).masked_fill(masks[0].bool() if masks else hidden.to(DEVICE), -10000).softmax(-1)
    expected.backward(slope.float())
    output = library.forward(scores, *masks, scale)
    same([output, library.backward(slope, output, scale)], [expected, leaf.grad], 0.01)


def half(*shape):
    return random(*shape, dtype=torch.float16)


@program
def softmax_layouts():
    set_limit(2**31 if DEVICE == "cuda" else LIMIT)
    for scores in (half(2, 2, 32, 8).mT, half(2, 2, 8, 67), half(0, 2, 8, 8)):
        softmaxes("scaled_softmax_cuda", scores)
        softmaxes("scaled_masked_softmax_cuda", scores, (random(1, 1, *scores.shape[2:]) > 1).long())
    softmaxes("scaled_upper_triang_masked_softmax_cuda", half(8 if DEVICE == "cuda" else 1, 67, 67))


@program
def softmax_sizes():
    for batch, heads, masks in ((5, 2, 5), (2, 9, 1)):
        softmaxes("scaled_masked_softmax_cuda", half(batch, heads, 32, 32), random(masks, 1, 32, 32) > 1)
    softmaxes("scaled_upper_triang_masked_softmax_cuda", half(48, 16, 16))


@program
def weight_gradient():
    inputs, slope, total = half(8, 16).t(), half(24, 16).t(), random(8, 24).t()
    expected = total + slope.t().float() @ inputs.float()
    for rows in (slice(None), slice(0)):
        op("fused_weight_gradient_mlp_cuda").wgrad_gemm_accum_fp32(inputs[rows], slope[rows], total)
    assert_close(total, expected, rtol=0.01, atol=0.01)


@program
def rotary():
    for inputs in (random(67, 2, 8, 8), random(67, 0, 8, 8)):
        angles, (first, second) = random(67, 1, 1, 8), inputs.chunk(2, -1)
        expected = inputs * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
        assert_close(op("fused_rotary_positional_embedding").forward(inputs, angles, True), expected, rtol=0, atol=1e-3)


@program
def huge_refused():
    try:
        op("syncbn").welford_mean_var(random(LIMIT, 2))
    except RuntimeError as error:
        assert "2^31 elements" in str(error)
    else:
        raise AssertionError("it was not refused")


@program
def usual__state_is_freed():
    optimizer = fused("FusedAdam", parameters := twins(random(4), random(5))[0])
    train([(optimizer, parameters)])
    moment = weakref.ref(optimizer.state.pop(parameters[1])["exp_avg"])
    gc.collect()
    assert moment() is None


@program
def usual__identities():
    from _apex_runtime.mends._optimizers import identities

    tensors = list(random(300, 1))
    assert identities(tensors) == identities(tuple(tensors)) != identities(tensors[::-1])
    assert identities([]) == b""


@program
def usual__a_compiled_step():
    for kind in KINDS:
        ours, theirs = twins(random(5), random(7))
        compiled = SimpleNamespace(step=torch.compile(fused(kind, ours).step, backend="eager"))
        train([(compiled, ours), (fused(kind, theirs), theirs)])
        same(ours, theirs)
    ours = twins(random(5))[0]
    with_masters = adams(ours, ours, capturable=True, master_weights=True)[0]
    train([(SimpleNamespace(step=torch.compile(with_masters.step, backend="eager")), ours)])


@program
def usual__a_lazy_layer():
    for kind in ("FusedSGD", "FusedLAMB"):
        model = torch.nn.ModuleList([torch.nn.LazyLinear(2), torch.nn.Linear(3, 2)]).to(DEVICE)
        optimizer = fused(kind, list(model.parameters()))
        for layer in (model[1], model[0]):
            layer(random(4, 3)).sum().backward()
            before = layer.weight.detach().clone()
            optimizer.step()
            assert not torch.equal(before, layer.weight)


@program
def usual__a_source_that_casts_for_itself():
    from _apex_runtime.mends import norm_autocast

    path = Path(__file__).with_name("casting_norm.py")
    path.write_text(CASTING_NORM)
    importlib.invalidate_caches()
    module = importlib.import_module(path.stem)
    norm_autocast.install(module)
    assert torch.jit.script(module.FusedLayerNorm())(random(3, 8)).shape == (3, 8)


@program
def usual__bits():
    results = []
    for kind in KINDS:
        parameters = twins(random(4, 3, 2, 2), random(70))[0]
        train([(fused(kind, parameters), parameters)])
        results += [each.tolist() for each in parameters]
    return hashlib.sha256(str(results).encode()).hexdigest()


def outcome(function):
    torch.manual_seed(0)
    set_limit(LIMIT)
    try:
        return function() or "right"
    except SkipTest as reason:
        return f"skipped: {reason}"
    except BaseException:
        return traceback.format_exc(-3)


if __name__ == "__main__":
    folder = Path(importlib.import_module("_apex_runtime").__file__).with_name("mends")
    for file in folder.glob("[a-z]*.py"):  # so that set_limit() reaches them
        importlib.import_module(f"_apex_runtime.mends.{file.stem}")
    print(json.dumps({name: outcome(each) for name, each in PROGRAMS.items()}, indent=1))
