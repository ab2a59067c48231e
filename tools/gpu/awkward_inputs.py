"""Seven programs that unmended apex gets wrong. Each must be right, or get a clear error and leave the GPU usable."""

import sys

import apex
import torch
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam, FusedSGD

HUGE = 2**31 + 2**20


def follows_torch(ours, theirs, values, *, late=(), **options):
    """Three steps with plain gradients. The tensors numbered in `late` get none in the first."""
    lists = [[torch.nn.Parameter(each.cuda()) for each in values] for _ in range(2)]
    optimizers = [ours(lists[0], **options), theirs(lists[1], **options)]
    for step in range(3):
        for number, pair in enumerate(zip(*lists, strict=True)):
            gradient = torch.randn(pair[0].shape, device="cuda")
            for parameter in pair:
                parameter.grad = None if step == 0 and number in late else gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(*lists, rtol=1e-4, atol=1e-5)


def adam_with_an_empty_last_tensor():
    follows_torch(FusedAdam, torch.optim.Adam, [torch.randn(100), torch.randn(0)], lr=0.1)


def sgd_with_an_empty_last_tensor():
    follows_torch(FusedSGD, torch.optim.SGD, [torch.randn(100), torch.randn(0)], lr=0.1, momentum=0.9)


def adam_with_a_channels_last_parameter():
    follows_torch(FusedAdam, torch.optim.Adam, [torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last)], lr=0.1)


def sgd_with_a_late_first_gradient():
    follows_torch(FusedSGD, torch.optim.SGD, [torch.randn(100), torch.randn(100)], late=[1], lr=0.1, momentum=0.9)


def layer_norm_of_an_empty_batch():
    norm, batch = FusedLayerNorm(64).cuda(), torch.empty(0, 64, device="cuda", requires_grad=True)
    norm(batch).sum().backward()
    assert batch.grad.shape == batch.shape and not norm.weight.grad.any() and not norm.bias.grad.any()


def adam_past_2_31_elements():
    parameter = torch.nn.Parameter(torch.ones(HUGE, device="cuda"))
    parameter.grad = torch.ones_like(parameter)
    FusedAdam([parameter], lr=0.1).step()
    torch.testing.assert_close([each.item() for each in parameter.detach().aminmax()], [0.9, 0.9], rtol=1e-5, atol=0)


def layer_norm_past_2_31_elements():
    batch = torch.randn(HUGE // 1024, 1024, device="cuda", requires_grad=True)
    gradient = torch.randn_like(batch)
    output = FusedLayerNorm(1024).cuda()(batch)
    output.backward(gradient)
    for rows in (slice(0, 64), slice(-2048, None)):
        part = batch.detach()[rows].double().requires_grad_()
        expected = torch.nn.functional.layer_norm(part, [1024])
        expected.backward(gradient[rows].double())
        found = [output.detach()[rows].double(), batch.grad[rows].double()]
        torch.testing.assert_close(found, [expected.detach(), part.grad], rtol=1e-4, atol=1e-4)


PROGRAMS = (
    adam_with_an_empty_last_tensor,
    sgd_with_an_empty_last_tensor,
    adam_with_a_channels_last_parameter,
    sgd_with_a_late_first_gradient,
    layer_norm_of_an_empty_batch,
    adam_past_2_31_elements,
    layer_norm_past_2_31_elements,
)


def outcome_of(program):
    try:
        program()
        torch.cuda.synchronize()
    except (AssertionError, torch.OutOfMemoryError) as error:
        return f"WRONG: {error!r:.200}"
    except Exception as error:
        return f"{'WRONG' if 'CUDA error' in str(error) else 'refused'}: {error!r:.200}"
    return "right"


if __name__ == "__main__":
    assert apex.__file__.startswith(sys.prefix), apex.__file__
    torch.manual_seed(0)
    outcomes = {program.__name__: outcome_of(program) for program in PROGRAMS}
    print("\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()), flush=True)
    torch.cuda.synchronize()
    sys.exit(any(outcome.startswith("WRONG") for outcome in outcomes.values()))
