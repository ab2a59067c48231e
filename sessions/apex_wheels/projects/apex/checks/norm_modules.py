"""The norms as modules: every way to copy, save, load or call one, and layers that live side by side."""

import copy
import io
import pickle
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint

from . import norms, values
from .bench import Bench, Wrong, attempt, has_option, must_refuse, need_options
from .bounded import Bounded, Tensor
from .memory import same_bits
from .tables import Rows, Table, given

Layer = Any
Construct = Callable[[], Layer]  # gives a new layer with the same options

_SHAPE, _ROWS, _EPS = (3, 11), 5, 0.25  # this eps is large, so that any type shows when it is lost


def run(session: Any) -> None:
    for group, centred in norms.kinds(session):
        Table(group, norms.OP, session.spec["norm_dtypes"], check_copy, given(ROWS, centred=centred)).run(session)


class _Case:
    """A layer with random weights, an input for it, and the results that any true copy of it gives."""

    def __init__(self, bench: Bench, centred: bool, affine: bool, eps: float = _EPS, **options: Any) -> None:
        self._bench, self._centred, self._options = bench, centred, {"eps": eps, **options}
        self._constructor = partial(norms.fused_norm(centred), _SHAPE, elementwise_affine=affine, **self._options)
        self.layer = self.construct()
        self.renew()

    def construct(self) -> Layer:
        return self._constructor().to(self._bench.device, self._bench.dtype)

    def renew(self) -> None:
        """New weights in the same memory, as after an optimizer's step, and a new input."""
        bench, width = self._bench, _SHAPE[0] * _SHAPE[1]
        self._exact: dict[str, Bounded] = {}
        for name, parameter in self.layer.named_parameters():
            placed = bench.place(values.near_one(bench, width), [_SHAPE])
            parameter.data.copy_(placed.tensor)
            self._exact[name] = placed.exact()
        inputs, upstream = (bench.place(values.ordinary(bench, _ROWS, width), [(_ROWS, *_SHAPE)]) for _ in range(2))
        self.inputs, self._upstream = inputs.tensor.detach().requires_grad_(), upstream
        self._exact["input"] = inputs.exact()

    def compare(self, layer: Layer, output: Tensor, what: str) -> None:
        """The output, and with it each gradient if it has any."""
        results = {"output": output}
        if output.requires_grad:
            layer.zero_grad()
            output.backward(self._upstream.tensor)
            leaves = {"input": self.inputs, **dict(layer.named_parameters())}
            results |= {name: leaves[name].grad for name in self._exact}
        if missing := [name for name, result in results.items() if result is None]:
            raise Wrong(f"the {missing[0]} of {what} gets no gradient")
        norms.compare(self._bench, results, self._exact, self._upstream, self._centred, self._options, f"of {what}")


def check_copy(bench: Bench, centred: bool, way: Callable[[Layer, Construct], Layer], shares: bool = False) -> None:
    """Unless it `shares` them by design, what happens to the original's weights afterwards must not reach the copy."""
    for affine in (True, False):
        case = _Case(bench, centred, affine)
        case.layer(case.inputs)  # whatever a layer remembers of a call is now there to be copied
        duplicate = way(case.layer, case.construct)
        if not shares:
            case.layer.eps = 9.0
            for parameter in case.layer.parameters():
                parameter.data.fill_(7)
        case.compare(duplicate, duplicate(case.inputs), "the copy")


def check_settings(bench: Bench, centred: bool, mixed: bool = False, **options: Any) -> None:
    """A copy of a frozen layer in evaluation mode is such a layer too, and gives the same bits."""
    plain = norms.fused_norm(centred)
    need_options(plain, options, optional=options)
    constructor = norms.optional(f"Mixed{plain.__name__}") if mixed else plain
    layer = constructor(33, eps=_EPS, **options).to(bench.device, bench.dtype).eval().requires_grad_(False)
    for parameter in layer.parameters():
        parameter.copy_(bench.place(values.near_one(bench, 33)).tensor)
    inputs = bench.place(values.ordinary(bench, 5, 33), dtype=torch.float32 if mixed else None).tensor
    for name, way in _WHOLE_COPIES.items():
        duplicate = way(layer, None)
        if _settings_of(duplicate) != _settings_of(layer):
            raise Wrong(f"{name} turns {_settings_of(layer)} into {_settings_of(duplicate)}")
        bench.demand(same_bits(duplicate(inputs), layer(inputs)), f"after {name}, the layer gives another output")


def _settings_of(layer: Layer) -> dict[str, object]:
    options = {name: getattr(layer, name, None) for name in ("training", "eps", "memory_efficient")}
    return options | {name: parameter.requires_grad for name, parameter in layer.named_parameters()}


def check_without_kernel(bench: Bench, centred: bool, call: Callable[[Layer, Tensor], Tensor]) -> None:
    """Sources have a formula of their own for these calls. Its backward pass is autograd's."""
    case = _Case(bench, centred, affine=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        output = attempt(lambda: call(case.layer, case.inputs.detach()))
    case.compare(case.layer, output.to(bench.device, bench.dtype), "the layer")


def _compiled(layer: Layer, inputs: Tensor) -> Tensor:
    torch.compiler.reset()  # After eight kinds of layer, torch would stop compiling in silence.
    return torch.compile(layer, backend="eager")(inputs)  # The other backends need a compiler.


def check_call(bench: Bench, centred: bool, call: Callable[[Layer, Tensor], Tensor]) -> None:
    for affine in (True, False):
        case = _Case(bench, centred, affine)
        case.compare(case.layer, call(case.layer, case.inputs), "the layer")


def check_side_by_side(bench: Bench, centred: bool) -> None:
    """All are made, then all run forward, and then all backward. The second round has new weights."""
    options: list[Mapping[str, Any]] = [{"affine": True}, {"affine": False, "eps": 2.0}, {"affine": True, "eps": 1e-5}]
    if has_option(norms.fused_norm(centred), "memory_efficient"):
        options.insert(1, {"affine": True, "eps": 1.0, "memory_efficient": True})
    cases = [_Case(bench, centred, **each) for each in options]
    for order in (cases, cases[::-1]):
        norms.fused_norm(centred)(7, eps=5.0).eval().requires_grad_(False)
        outputs = [case.layer(case.inputs) for case in order]
        for case, output in zip(order, outputs, strict=True):
            case.compare(case.layer, output, f"layer {cases.index(case) + 1} of {len(cases)}")
        for case in cases:
            case.renew()


def check_new(bench: Bench, centred: bool) -> None:
    """What a new layer holds, and the inputs that never reach a kernel."""
    constructor = norms.fused_norm(centred)
    layer, other = (constructor(33).to(bench.device, bench.dtype) for _ in range(2))
    if list(layer.state_dict()) != ["weight", "bias"][: 1 + centred]:
        raise Wrong(f"a layer saves {list(layer.state_dict())}")
    if constructor([3, 11], elementwise_affine=False).state_dict():
        raise Wrong("a layer without weights saves some")
    for parameter in other.parameters():
        parameter.data.fill_(7)
    inputs = bench.place(values.ordinary(bench, 5, 33) / 256)  # small enough for the default eps to show
    normal = norms.standardise(inputs.exact(), 1e-5, centred)[0]
    bench.compare("the output of a new layer", layer(inputs.tensor), normal)
    other.reset_parameters()
    bench.compare("the output of a layer that was reset", other(inputs.tensor), normal)
    for width in (32, 66):
        must_refuse(f"an input of width {width} for a layer of 33", partial(layer, inputs.tensor.new_ones(33, width)))
    must_refuse("a state without weights", partial(layer.load_state_dict, {}))
    weight = bench.place(values.near_one(bench, 33))
    layer.weight.data.copy_(weight.tensor)
    on_cpu = layer.to("cpu", torch.float32)(inputs.tensor.to("cpu", torch.float32))
    bench.compare("the output on the CPU", on_cpu, normal * weight.exact(), torch.float32)


def _through_a_file(saved: Any, **options: Any) -> Any:
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def _loaded(layer: Layer, state: Mapping[str, Tensor], **options: Any) -> Layer:
    layer.load_state_dict(state, **options)
    return layer


def _inside_a_model(layer: Layer, construct: Construct) -> Layer:
    """The neighbour's weights have the same names, under another prefix."""
    saved, model = (torch.nn.Sequential(construct(), each, construct()) for each in (layer, construct()))
    return _loaded(model, _through_a_file(saved.state_dict(), map_location="cpu"))[1]


def _by_way_of_torch(layer: Layer, construct: Construct) -> Layer:
    is_centred, affine = "LayerNorm" in type(layer).__name__, bool(layer.state_dict())
    plain = (torch.nn.LayerNorm if is_centred else torch.nn.RMSNorm)(_SHAPE, elementwise_affine=affine)
    return _loaded(construct(), _loaded(plain, layer.state_dict()).state_dict())


def _used_before(layer: Layer, construct: Construct) -> Layer:
    used = construct()
    for parameter in used.parameters():
        used(parameter.data.fill_(3).expand(2, *_SHAPE))
    return _loaded(used, layer.state_dict(), strict=False)


def _from_the_meta_device(layer: Layer, construct: Construct) -> Layer:
    empty = construct().to("meta")
    for parameter in layer.parameters():
        empty.to_empty(device=parameter.device)
    return _loaded(empty, layer.state_dict())


def _there_and_back(layer: Layer, _: Construct) -> Layer:
    places = [(parameter.device, parameter.dtype) for parameter in layer.parameters()]
    layer.cpu().double()
    return layer.to(*places[0]) if places else layer


def _with_other_weights(layer: Layer, inputs: Tensor) -> Tensor:
    blank = copy.deepcopy(layer)
    blank.reset_parameters()
    return torch.func.functional_call(blank, dict(layer.named_parameters()), inputs)


def _in_inference_mode(layer: Layer, inputs: Tensor) -> Tensor:
    with torch.inference_mode():
        return layer.eval()(inputs.clone())


_WHOLE_COPIES: Mapping[str, Callable[[Layer, Any], Layer]] = {
    "copy.deepcopy": lambda layer, _: copy.deepcopy(layer),
    "pickle": lambda layer, _: pickle.loads(pickle.dumps(layer)),
    "torch.save of the layer": lambda layer, _: _through_a_file(layer, weights_only=False),
}
_WAYS: Mapping[str, Callable[[Layer, Construct], Layer]] = {
    **_WHOLE_COPIES,
    "copied twice, in evaluation mode": lambda layer, _: copy.deepcopy(copy.deepcopy(layer).eval()),
    "load_state_dict": lambda layer, construct: _loaded(construct(), layer.state_dict()),
    "load_state_dict with assign": lambda layer, construct: _loaded(
        construct(), _through_a_file(layer.state_dict()), assign=True
    ),
    "load_state_dict inside a model": _inside_a_model,
    "load_state_dict into a used layer": _used_before,
    "load_state_dict from the meta device": _from_the_meta_device,
    "saved and loaded by torch's own layer": _by_way_of_torch,
}
_CALLS: Mapping[str, Callable[[Layer, Tensor], Tensor]] = {
    "recomputed by a checkpoint": partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "recomputed by a reentrant checkpoint": partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "torch.func.functional_call": _with_other_weights,
    "inference mode": _in_inference_mode,
}
_WITHOUT_KERNEL: Mapping[str, Callable[[Layer, Tensor], Tensor]] = {
    "on the CPU": lambda layer, inputs: copy.deepcopy(layer).to("cpu", torch.float32)(inputs.to("cpu", torch.float32)),
    "torch.compile": _compiled,
    "torch.jit.trace": lambda layer, inputs: torch.jit.trace(layer, inputs * 2, check_trace=False)(inputs),
}
ROWS: Rows = given(
    {
        "new layers": {"check": check_new},
        "layers side by side": {"check": check_side_by_side},
        **{name: {"way": way} for name, way in _WAYS.items()},
        "copies of a frozen layer": {"check": check_settings},
        "copies of a memory_efficient layer": {"check": check_settings, "memory_efficient": True},
        "copies of a mixed layer": {"check": check_settings, "mixed": True},
        **{
            name: {"check": check_without_kernel, "call": call, "unusual": True}
            for name, call in _WITHOUT_KERNEL.items()
        },
        "copy.copy": {"way": lambda layer, _: copy.copy(layer), "shares": True},
        "moved to the CPU and back": {"way": _there_and_back, "shares": True},
        **{name: {"check": check_call, "call": call} for name, call in _CALLS.items()},
    },
    once=True,
)
