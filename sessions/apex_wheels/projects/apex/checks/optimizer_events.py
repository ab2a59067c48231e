"""What may happen to an optimizer between two steps: every way to copy, save and load it, and changes by hand."""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from .optimizers import Training

Event = Callable[[Training], None]

# No row saves an optimizer with these.
_OTHER_OPTIONS = {"weight_decay": 0.6, "eps": 0.7, "betas": (0.3, 0.4), "momentum": 0.1, "dampening": 0.9}
_SWITCHES = ("bias_correction", "nesterov", "grad_averaging")


def resume(training: Training, model_loads_last: bool = False) -> None:
    """As a new process does it: with new parameters, and an optimizer that gets all its settings from the file."""
    file = io.BytesIO()
    torch.save(training.optimizer.state_dict(), file)
    for each in training.tracked:
        each.parameters = [torch.nn.Parameter(tensor) for tensor in each.placed.tensors]
        each.master = each.master.rounded(each.placed.buffer.dtype)  # apex does not save its master weights
    weights = [(tensor, tensor.clone()) for each in training.tracked for tensor in each.placed.tensors]
    for tensor, _ in weights:
        tensor.fill_(1)
    training.optimizer = training.construct(lr=0.5)
    for group in training.optimizer.param_groups:
        group.update({name: _OTHER_OPTIONS[name] for name in group.keys() & _OTHER_OPTIONS})
        group.update({name: not group[name] for name in group.keys() & _SWITCHES})
    loads = [
        lambda: [tensor.copy_(saved) for tensor, saved in weights],
        lambda: training.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu")),
    ]
    for load in reversed(loads) if model_loads_last else loads:
        load()


def hand_over(training: Training) -> None:
    successor = training.construct()
    successor.load_state_dict(training.optimizer.state_dict())
    training.optimizer = successor


def save_and_go_on(training: Training) -> None:
    torch.save(training.optimizer.state_dict(), io.BytesIO())


def roll_back(training: Training) -> None:
    """After a spike of the loss, the same optimizer goes back to a checkpoint."""
    saved = copy.deepcopy(training.optimizer.state_dict())
    parameters = [parameter for each in training.tracked for parameter in each.parameters]
    earlier = [parameter.detach().clone() for parameter in parameters]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 9)
    training.optimizer.step()
    for parameter, content in zip(parameters, earlier, strict=True):
        parameter.data.copy_(content)
    training.optimizer.load_state_dict(saved)


def start_again(training: Training) -> None:
    """A new optimizer over the same parameters knows nothing of the old one."""
    training.optimizer = training.construct()
    for each in training.tracked:
        each.state.clear()
    for own, group in zip(training.wanted, training.groups, strict=True):
        own.update({**training.kind.defaults, **training.options, **group, "step": 0})


def copied_by(duplicate: Callable[[Any], Any]) -> Event:
    """Together with its parameters, which then move to where the bench watches them."""

    def event(training: Training) -> None:
        training.optimizer, lists = duplicate((training.optimizer, [each.parameters for each in training.tracked]))
        for each, parameters in zip(training.tracked, lists, strict=True):
            each.parameters = parameters
            for parameter, tensor in zip(parameters, each.placed.tensors, strict=True):
                parameter.data = tensor.copy_(parameter.data)

    return event


COPIES = {
    "copy.copy": copied_by(lambda pair: (copy.copy(pair[0]), pair[1])),
    "copy.deepcopy": copied_by(copy.deepcopy),
    "pickle": copied_by(lambda pair: pickle.loads(pickle.dumps(pair))),
}


def move_moments(training: Training) -> None:
    """Megatron reads Adam's moments by name for its checkpoints, and puts other tensors in their place."""
    for each in training.tracked:
        states = [training.optimizer.state[parameter] for parameter in each.parameters]
        for name, reference in (("exp_avg", "mean"), ("exp_avg_sq", "square")):
            moments = [state[name] for state in states]
            training.bench.compare(name, moments, each.state.get(reference), torch.float32)
            for state, moment in zip(states, moments, strict=True):
                state[name] = moment.clone()
                moment.fill_(7)


def reverse_parameters(training: Training) -> None:
    """Frameworks filter and sort the lists of `param_groups`. A master weight may lose its extra digits by that."""
    for group in training.optimizer.param_groups:
        group["params"].reverse()
    for each in training.tracked:
        each.master = each.master.rounded(each.placed.buffer.dtype)


def add_groups(training: Training) -> None:
    for index in range(1, len(training.groups)):
        training.optimizer.add_param_group(training.group(index))


def setting(name: str, value: float) -> Event:
    def event(training: Training) -> None:
        training.optimizer.param_groups[0][name] = training.wanted[0][name] = value

    return event
