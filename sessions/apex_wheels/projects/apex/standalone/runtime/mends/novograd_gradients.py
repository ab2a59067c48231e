"""FusedNovoGrad keeps each running norm with its parameter, when gradients are missing or parameters are reordered.

Upstream keeps a group's running norms in the order of the parameters that had a gradient in the first step. Here the
norms of idle parameters wait in the group's `idle_norms`, which is saved with it.
Checks: "novograd: *, a *gradient that*" and "novograd: *, parameters in another order".
"""

import math
from typing import Any

import torch

from . import Function, Tensor, around, mends, replace
from ._optimizers import evaluated, identities

Group = dict[str, Any]
Membership = tuple[Group, list[Tensor]]  # a group, and its parameters in the order of its norms

_NORMS, _IDLE = "exp_avg_sq", "idle_norms"  # the second is by position, with None for no gradient so far
_SEEN = "_mends_groups"  # an attribute of an optimizer: what `_follow_moves` last saw
_SET_ASIDE = "running_norm"  # in the state of a parameter that is in no group


@mends("apex.optimizers.fused_novograd")
def install(module: Any) -> None:
    novograd = getattr(module, "FusedNovoGrad", None)
    replace(novograd, "step", _step)
    around(novograd, "state_dict", _save)
    around(novograd, "load_state_dict", _load)


def _save(upstream: Function, optimizer: Any, *arguments: Any, **options: Any) -> Any:
    _follow_moves(optimizer)
    return upstream(optimizer, *arguments, **options)


def _load(upstream: Function, optimizer: Any, state_dict: dict[str, Any], *arguments: Any, **options: Any) -> Any:
    groups = [dict(group) for group in state_dict["param_groups"]]
    for group in groups:
        if _NORMS not in group:  # It has never stepped, and upstream looks for its norms all the same.
            _make_idle(group, dict.fromkeys(range(len(group["params"]))), "cpu")
    result = upstream(optimizer, {**state_dict, "param_groups": groups}, *arguments, **options)
    vars(optimizer).pop(_SEEN, None)
    _follow_moves(optimizer)
    return result


def _step(upstream: Function) -> Function:
    """Looking at every gradient would take 5% of the step. So a lost one is left to upstream's assertion to find."""

    def step(optimizer: Any, closure: Function | None = None, *arguments: Any, **options: Any) -> Any:
        closure, steps = closure and evaluated(closure), []
        _follow_moves(optimizer)
        for group in optimizer.param_groups:
            steps.append(group.get("step"))
            if _IDLE not in group or not __debug__ or (group[_IDLE] and _has_woken(group)):
                _line_up(group, optimizer.state)
        try:
            return upstream(optimizer, closure, *arguments, **options)
        except AssertionError:
            return _go_on(lambda: upstream(optimizer, closure, *arguments, **options), optimizer, steps)

    return step


def _follow_moves(optimizer: Any) -> None:
    groups, seen = optimizer.param_groups, optimizer.__dict__.get(_SEEN)
    if seen and _is_as_seen(groups, seen):
        return
    if seen:
        _deal_norms_again([(group, parameters) for group, _, parameters in seen], groups, optimizer.state)
    optimizer.__dict__[_SEEN] = [(group, identities(group["params"]), list(group["params"])) for group in groups]


def _is_as_seen(groups: list[Group], seen: list[tuple[Group, bytes, list[Tensor]]]) -> bool:
    for group, (earlier, order, _) in zip(groups, seen):  # noqa: B905  # A keyword makes the call slower.
        if group is not earlier or identities(group["params"]) != order:
            return False
    return len(groups) == len(seen)


def _deal_norms_again(earlier: list[Membership], groups: list[Group], state: Any) -> None:
    """`earlier` has each group with the parameters that it had. All norms become idle, until `_line_up` wakes them."""
    norm_of, vacated = _collect_norms(earlier, groups, state)
    for group in groups:
        norms = {}
        for index, parameter in enumerate(group["params"]):
            own = state.get(parameter)
            inherited = vacated.get((id(group.get(_NORMS)), index))  # for one that was given its predecessor's state
            norms[index] = own.pop(_SET_ASIDE, norm_of.get(id(parameter), inherited)) if own else None
        if _has_started(group) or any(norm is not None for norm in norms.values()):
            _make_idle(group, norms, group["params"][0].device if norms else group[_NORMS][0].device)


def _collect_norms(
    earlier: list[Membership], groups: list[Group], state: Any
) -> tuple[dict[int, Tensor], dict[tuple[int, int], Tensor]]:
    """Return the norms of the parameters that are still in a group, and those of the places that the others left."""
    present = {id(parameter) for group in groups for parameter in group["params"]}
    norm_of, vacated = {}, {}
    for group, parameters in _memberships(earlier, groups):
        for index, norm in _norms_by_place(group, parameters, state).items():
            parameter = parameters[index]
            if id(parameter) in present:
                norm_of[id(parameter)] = norm
                continue
            vacated[id(group[_NORMS]), index] = norm
            if state.get(parameter):
                state[parameter][_SET_ASIDE] = norm
    return norm_of, vacated


def _memberships(earlier: list[Membership], groups: list[Group]) -> list[Membership]:
    """Say whose norms each list holds. Where two lists have a norm for one parameter, the later one is right.

    A list that we have not seen is taken to be in its group's order. If it only repeats the values of one that we have
    seen, it is a copy, and the original knows better. Otherwise it comes from a checkpoint, and is right.
    """
    known = [(group, parameters) for group, parameters in earlier if _has_started(group)]
    known_lists = {id(group[_NORMS]) for group, _ in known}
    known_values = [_stored_values(group) for group, _ in known]
    copies: list[Membership] = []
    loaded: list[Membership] = []
    for group in filter(_has_started, groups):
        if id(group[_NORMS]) not in known_lists:
            is_copy = _stored_values(group) in known_values
            (copies if is_copy else loaded).append((group, group["params"]))
    return [*copies, *known, *loaded]


def _stored_values(group: Group) -> list[Any]:
    return [norms.tolist() for norms in (*group[_NORMS], *group.get(_IDLE, {}).values()) if norms is not None]


def _make_idle(group: Group, norms: dict[int, Tensor], device: Any) -> None:
    group[_IDLE] = norms
    group[_NORMS] = [torch.empty(0, dtype=torch.float32, device=device) for _ in range(2)]


def _has_started(group: Group) -> bool:
    """It is false before the group's first step, and in a source that keeps the norms in another way."""
    return isinstance(group.get(_NORMS), list)


def _has_woken(group: Group) -> bool:
    return any(group["params"][index].grad is not None for index in group[_IDLE])


def _go_on(take_step: Function, optimizer: Any, steps: list[int | None]) -> Any:
    """From the group at which upstream stopped: the last one that has counted this step."""
    groups = optimizer.param_groups
    failed = max((index for index, group in enumerate(groups) if group.get("step") != steps[index]), default=0)
    groups[failed]["step"] = steps[failed]
    for group in groups[failed:]:
        _line_up(group, optimizer.state)
    optimizer.param_groups = groups[failed:]
    try:
        return take_step()
    finally:
        optimizer.param_groups = groups


def _line_up(group: Group, state: Any) -> None:
    parameters = group["params"]
    idle = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
    if not _has_started(group):
        group[_IDLE] = dict.fromkeys(idle)
        return
    norms, kept = _norms_by_place(group, parameters, state), group[_NORMS]
    for slot, old in enumerate(kept):
        active = [index for index in _places_in(slot, parameters) if parameters[index].grad is not None]
        new = [_norm_of(parameters[index], norms.get(index), group) for index in active]
        kept[slot] = torch.stack(new) if new else old.new_empty(0)
    group[_IDLE] = {index: norms.get(index) for index in idle}


def _norms_by_place(group: Group, parameters: list[Tensor], state: Any) -> dict[int, Tensor]:
    idle = group.get(_IDLE)
    if idle is None:  # in a checkpoint from an apex without this mend
        idle = {index: None for index, parameter in enumerate(parameters) if not state.get(parameter)}
    norms = dict(idle)
    for slot, kept in enumerate(group[_NORMS]):
        active = [index for index in _places_in(slot, parameters) if index not in idle]
        norms.update(zip(active, kept.clone(), strict=False))
    return norms


def _places_in(slot: int, parameters: list[Tensor]) -> list[int]:
    """Upstream keeps the norms of 16-bit parameters in slot 0, and those of float32 ones in slot 1."""
    return [index for index, parameter in enumerate(parameters) if (parameter.itemsize > 2) == slot]


def _norm_of(parameter: Tensor, earlier: Tensor, group: Group) -> Tensor:
    if earlier is not None:
        return earlier.to(parameter.device)
    if group["init_zero"] or not parameter.numel():
        return parameter.new_zeros((), dtype=torch.float32)
    return torch.linalg.vector_norm(parameter.grad.data, group["norm_type"] or math.inf, dtype=torch.float32)
