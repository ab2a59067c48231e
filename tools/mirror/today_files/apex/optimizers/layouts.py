import torch


def gradient_like(parameter):
    """The gradient in its parameter's layout. Fault: torch has no `channel_last_3d`, as ROCm/apex spells it."""
    if parameter.is_contiguous():
        return parameter.grad
    if parameter.is_contiguous(memory_format=torch.channels_last):
        return parameter.grad.to(memory_format=torch.channels_last)
    assert parameter.is_contiguous(memory_format=torch.channel_last_3d)
    return parameter.grad.to(memory_format=torch.channel_last_3d)
