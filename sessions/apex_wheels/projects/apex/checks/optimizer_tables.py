"""The five fused optimizers, and the cases that each goes through."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from . import lists, updates, values
from . import optimizer_events as events
from .bench import Bench, from_apex, must_refuse
from .optimizers import Optimizer, Options, Part, check
from .tables import Rows, Table, given, unusual

_LATE_GROUP = {"parts": [Part(), Part(group=1, idle=[1])], "first_groups": 1, "event": events.add_groups}
_REORDERED = {"steps": 4, "event": events.reverse_parameters}


def run(session: Any) -> None:
    for kind in (ADAM, SGD, LAMB, ADAGRAD, NOVOGRAD) if session.spec["adam_dtypes"] else ():
        group = kind.name.removeprefix("Fused").lower()
        dtypes = session.spec["adam_dtypes"] if kind is ADAM else ["float32"]
        rows = {**_options(kind, session.seed), **_lives(kind), **_tensors(kind, session.seed), **_numbers(kind)}
        Table(group, lists.OP, dtypes, check, given(rows, kind=kind)).run(session)
        Table(group, lists.OP, ["float32"], check, given(_OTHER_TYPES, kind=kind)).run(session)


def check_refusals(bench: Bench, kind: Optimizer) -> None:
    fused = from_apex("apex.optimizers", kind.name)
    parameter = torch.nn.Parameter(torch.ones(4, 4, device=bench.device, dtype=bench.dtype))
    if kind is SGD:
        for wrong in ({"lr": -1}, {"momentum": -1}, {"weight_decay": -1}, {"nesterov": True}):
            must_refuse(str(wrong), partial(fused, [parameter], **{"lr": 0.1, **wrong}))
        return
    if kind is not ADAGRAD:
        must_refuse("amsgrad=True, which has no kernel,", lambda: fused([parameter], amsgrad=True))
    parameter.grad = torch.ones_like(parameter).to_sparse()
    must_refuse("a sparse gradient", fused([parameter]).step)


def _options(kind: Optimizer, seed: str) -> Rows:
    """Each variant works beside an optimizer with the usual options, and the other way round."""
    variants = {name: {**kind.usual, **options} for name, options in kind.variants.items()}
    variants["set_grad_none changed"] = {**kind.usual, "set_grad_none": not kind.sets_gradients_to_none}
    draw = random.Random(seed).uniform
    drawn = {"lr": draw(0.05, 0.5), "weight_decay": draw(0, 0.5), "eps": 10 ** draw(-10, -1), "momentum": draw(0.1, 1)}
    drawn_options = {**drawn, "betas": (draw(0.1, 0.99), draw(0.5, 0.999))}
    for_language = {"lr": 0.03, "weight_decay": 0.1, "eps": 1e-5, "momentum": 0.95, "betas": (0.9, 0.95)}
    accepted = {"lr", *kind.defaults}
    return {
        "the usual options": {"steps": 12},
        "the default options": {"options": {"lr": 0.1} if kind is SGD else {}, "neighbours": [kind.usual]},
        **{name: {"options": options, "neighbours": [kind.usual]} for name, options in variants.items()},
        "beside optimizers with other options": {
            "neighbours": [*variants.values()],
            "steps": len(variants),
            "once": True,
        },
        **{
            name: {"options": {key: options[key] for key in options.keys() & accepted}, "once": True}
            for name, options in (("a language model's options", for_language), ("random options", drawn_options))
        },
        "three groups": {"parts": [Part(group=index) for index in range(3)]},
        "a group for each layer": {"parts": [Part([9], group) for group in range(33)], "steps": 1, "once": True},
        "what it cannot do": {"check": check_refusals},
    }


def _lives(kind: Optimizer) -> Rows:
    """What happens to an optimizer in the course of a training."""
    two_groups = {"parts": [Part(), Part(group=1)], "steps": 4, "once": True}
    rows: dict[str, Any] = {
        "a group added later": _LATE_GROUP,
        "a frozen parameter": {"parts": [Part(idle=range(9)), Part(), Part(idle=range(9))]},
        # NovoGrad keeps one list of norms for a group, and cannot tell whose is missing.
        "a gradient that is missing once": {"parts": [Part(), Part(idle=[2]), Part()], "unusual": kind is NOVOGRAD},
        "a first gradient that comes late": {"parts": [Part(), Part(idle=[1])], "unusual": kind is NOVOGRAD},
        "saved and resumed": {**two_groups, "event": events.resume},
        "saved before its first step": {**two_groups, "event": events.resume, "steps": 2, "unusual": True},
        "saved while it goes on": {**two_groups, "event": events.save_and_go_on},
        "its state handed to another": {**two_groups, "event": events.hand_over},
        "rolled back": {**two_groups, "event": events.roll_back},
        "replaced by a new one": {**two_groups, "event": events.start_again},
        # torch copies only the state and the groups, which is too little for apex's classes.
        **{name: {**two_groups, "event": event, "unusual": True} for name, event in events.COPIES.items()},
        "a warm-up from a learning rate of zero": {
            "options": {**kind.usual, "lr": 0.0},
            "event": events.setting("lr", 0.1),
        },
        "parameters that move in memory": {"moving": True},
        "parameters in another order": {**_REORDERED, "once": True, "unusual": True},
    }
    if kind is SGD:
        rows["momentum turned on later"] = {"options": {"lr": 0.1}, "event": events.setting("momentum", 0.9)}
    if kind is ADAM:
        rows["moments that move in memory"] = {"event": events.move_moments, "steps": 4, "once": True}
        for name in ("capturable", "master_weights"):
            options = {"options": {**kind.usual, **kind.variants[name]}}
            rows[f"{name}, saved and resumed"] = {**options, "steps": 4, "event": events.resume}
            rows[f"{name}, a group added later"] = {**options, **_LATE_GROUP, "unusual": True}
            rows[f"{name}, parameters in another order"] = {**options, **_REORDERED, "unusual": True}
            rows[f"{name}, in a graph"] = {**options, "order": "graph"}
        model_last = partial(events.resume, model_loads_last=True)
        rows["master_weights, resumed before the model"] = {
            **rows["master_weights, saved and resumed"],
            "event": model_last,
        }
    if "betas" in kind.defaults:
        steps = (255, 999, 65535, 2**24)
        rows |= {f"step {step + 1:,}": {"event": events.setting("step", step), "once": True} for step in steps}
    return rows


def _tensors(kind: Optimizer, seed: str) -> Rows:
    shaped = {"parts": [Part([(4, 3, 2, 5), (2, 8, 3, 3)])]}
    unlike = {
        "channels-last parameters with plain gradients": {"layout": "channels last", "gradient_layout": "plain"},
        "plain parameters with channels-last gradients": {"gradient_layout": "channels last"},
        **{f"{name} gradients": {"gradient_layout": name} for name in ("transposed", "expanded")},
    }
    rows: dict[str, Any] = {
        **{name: {"steps": 2, **row} for name, row in {**lists.SHAPES, **lists.random_sizes(seed)}.items()},
        "scalars and matrices": {"parts": [Part([(), (33, 65), (2, 3, 4)])]},
        "channels-last tensors": {**shaped, "layout": "channels last"},
        **unusual(given(unlike, **shaped)),
    }
    if kind is ADAM:  # the others pass their lists on in the same way
        rows["as many tensors as a large model has"] = {"sizes": [3, 8] * 550, "steps": 1}
        for width, heights in ((768, (768, 2304, 3072, 50257)), (1024, (1024, 4096)), (4096, (4096,)), (5120, (5120,))):
            matrices = {"parts": [Part([(1, height) for height in heights])], "copies": width}
            rows[f"the matrices of a model of width {width:,}"] = {**matrices, "steps": 2, "gibibytes": 2}
    return rows


def _numbers(kind: Optimizer) -> Rows:
    rows: dict[str, Any] = {
        "the default eps": {"options": {"lr": 0.1}, "weights": values.zeros, "gradients": values.every_magnitude},
        "tiny values": {"weights": values.tiny, "gradients": values.tiny},
        "huge values": {"weights": values.huge, "gradients": values.huge, "options": {**kind.usual, "lr": 0.01}},
        "gradients of every magnitude": {"weights": values.zeros, "gradients": values.every_magnitude},
        "parameters of every magnitude": {"weights": values.every_magnitude},
        "zero gradients": {"gradients": values.zeros},
        "zeros": {"weights": values.zeros, "gradients": values.zeros},
    }
    if "eps" in kind.defaults:
        small = {"lr": 1e-9, "eps": 1e-15}
        rows["a tiny eps and learning rate"] = {"options": small, "weights": values.zeros, "gradients": values.tiny}
    if kind.elementwise:
        rows["inf and NaN in the gradient"] = {"gradients": values.not_finite}
        rows["the edges of the type"] = {"weights": values.largest, "gradients": values.subnormal}
        rows["the edges of the type"]["options"] = {**kind.usual, "weight_decay": 0}
    return rows


_OTHER_TYPES: Rows = {
    # Every source takes these, though not every one keeps their state in float32.
    "with float16 parameters": {"parts": [Part(), Part(dtype=torch.float16), Part(group=1, dtype=torch.float16)]},
    "with float16 parameters, saved and resumed": {
        "parts": [Part(), Part(dtype=torch.float16)],
        "event": events.resume,
        "steps": 4,
    },
    **unusual(
        {
            "a late first gradient among other types": {
                "parts": [Part(dtype=torch.float16), Part(dtype=torch.float16, idle=[1]), Part([0]), Part()]
            },
            "bfloat16 parameters": {"parts": [Part(), Part(dtype=torch.bfloat16)]},
            "float64 parameters": {"parts": [Part(), Part(dtype=torch.float64)]},
            "float16 and bfloat16 in one group": {"parts": [Part(dtype=torch.float16), Part(dtype=torch.bfloat16)]},
        }
    ),
}

_MOMENTS = {"bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "lr": 1e-3}
_MOMENT_GROUPS: Sequence[Options] = (
    {},
    {"lr": 0.15, "betas": (0.7, 0.9), "eps": 0.05, "weight_decay": 0.0},
    {"lr": 0.08, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.125, "bias_correction": False},
)
_MOMENT_VARIANTS: Mapping[str, Options] = {
    "other betas and eps": {"betas": (0.5, 0.75), "eps": 0.3},
    "no first moment": {"betas": (0.0, 0.9)},
    "no bias correction": {"bias_correction": False},
    "no decay": {"weight_decay": 0.0},
    "a learning rate of zero": {"lr": 0.0},
}
_USUAL = {"lr": 0.1, "weight_decay": 0.25}

ADAM = Optimizer(
    "FusedAdam",
    updates.adam,
    defaults={**_MOMENTS, "adam_w_mode": True},
    usual=_USUAL,
    variants={
        **_MOMENT_VARIANTS,
        "L2 decay": {"adam_w_mode": False},
        "L2 decay with other betas and eps": {"adam_w_mode": False, "betas": (0.5, 0.75), "eps": 0.3},
        "capturable": {"capturable": True, "betas": (0.8, 0.9)},
        "master_weights": {"capturable": True, "master_weights": True, "betas": (0.8, 0.9)},
    },
    groups=_MOMENT_GROUPS,
    float32_state=True,
)
LAMB = Optimizer(
    "FusedLAMB",
    updates.lamb,
    defaults={**_MOMENTS, "eps": 1e-6, "weight_decay": 0.01, "max_grad_norm": 1.0}
    | {"adam_w_mode": True, "grad_averaging": True, "use_nvlamb": False},
    usual={**_USUAL, "max_grad_norm": 80.0},
    variants={
        **_MOMENT_VARIANTS,
        "L2 decay": {"adam_w_mode": False, "eps": 0.3},
        "no gradient averaging": {"grad_averaging": False},
        "no clipping": {"max_grad_norm": 1e6, "eps": 0.3},
        "use_nvlamb": {"use_nvlamb": True, "weight_decay": 0.0},
    },
    overwrites_gradients=True,  # with its update, by design
    groups=_MOMENT_GROUPS,
    elementwise=False,
)
NOVOGRAD = Optimizer(
    "FusedNovoGrad",
    updates.novograd,
    defaults={**_MOMENTS, "reg_inside_moment": False, "grad_averaging": True, "norm_type": 2, "init_zero": False},
    usual=_USUAL,
    variants={
        **_MOMENT_VARIANTS,
        "reg_inside_moment": {"reg_inside_moment": True, "eps": 0.3},
        "no gradient averaging": {"grad_averaging": False},
        "init_zero": {"init_zero": True},
        "the maximum norm": {"norm_type": 0, "betas": (0.5, 0.75)},
    },
    groups=_MOMENT_GROUPS,
    elementwise=False,
)
SGD = Optimizer(
    "FusedSGD",
    updates.sgd,
    defaults={"momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False, "wd_after_momentum": False},
    usual={**_USUAL, "momentum": 0.9, "dampening": 0.2},
    variants={
        "no momentum": {"momentum": 0},
        "no decay": {"weight_decay": 0},
        "nesterov": {"nesterov": True, "dampening": 0},
        "wd_after_momentum": {"wd_after_momentum": True},
    },
    groups=({}, {"lr": 0.15, "momentum": 0.5, "dampening": 0, "nesterov": True}, {"weight_decay": 0.125}),
    sets_gradients_to_none=False,
)
ADAGRAD = Optimizer(
    "FusedAdagrad",
    updates.adagrad,
    defaults={"lr": 1e-2, "eps": 1e-10, "weight_decay": 0.0, "adagrad_w_mode": False},
    usual={"lr": 0.1, "weight_decay": 0.125},
    variants={
        "a large eps": {"eps": 0.3},
        "no decay": {"weight_decay": 0.0},
        "adagrad_w_mode": {"adagrad_w_mode": True, "eps": 0.3},
    },
    groups=({}, {"lr": 0.15, "eps": 0.05}, {"weight_decay": 0.0}),
)
