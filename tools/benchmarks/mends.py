"""What the mends add to an optimizer's step over 300 tensors. The limit for a mend is 2%.

It exits with 1 if a step that upstream gets right is past the limit.
Run it on a GPU, with a Python that has an apex wheel of ours: python tools/benchmarks/mends.py

The unmended side is the same optimizer, with the same tensors, as a wheel with `mends = false` runs it. The sides take
turns in random order, and each figure is a median of their ratios. Small tensors are the worst case, as Python
dominates. `channels_last` is timed by itself. The other mends are held to the limit together.
"""

import argparse
import contextlib
import inspect
import random
import statistics
import sys
import time
from typing import NamedTuple

LIMIT = 0.02
_NOISE = 0.006  # A line that ends this near the limit, on either side, is measured for four times as long.
OPTIMIZERS = ("FusedAdam", "FusedSGD", "FusedLAMB", "FusedAdagrad", "FusedNovoGrad")
_BLOCK = [(768,), (768,), (2304, 768), (2304,), (768, 768), (768,), (768,), (768,), (3072, 768), (3072,), (768, 3072)]
_BOTTLENECK = [(64, 256, 1, 1), (64,), (64,), (64, 64, 3, 3), (64,), (64,), (256, 64, 1, 1), (256,), (256,)]
MODELS = {
    "tiny tensors": [(256,)] * 300,
    "a transformer": [*_BLOCK, (768,)] * 25,
    "a ResNet": (_BOTTLENECK * 34)[:300],
}


class Shares(NamedTuple):
    """Of an unmended step, which takes `seconds`."""

    seconds: float
    together: float
    channels_last: float
    others: float


@contextlib.contextmanager
def replaced(replacements):
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in replacements]
    for owner, name, value in replacements:
        setattr(owner, name, value)
    yield
    for owner, name, value in before:
        setattr(owner, name, value)


def is_gpu_check(function):
    """Every wheel of ours has this wrapper, with or without mends."""
    return function.__globals__["__name__"] == "_apex_runtime"


def without_mends(optimizer):
    import amp_C

    kind, library = type(optimizer), sys.modules.get("apex.amp_C", amp_C)
    places = [
        (owner, name) for owner in (optimizer, library) for name in vars(owner) if name.startswith("multi_tensor")
    ]
    places += [(kind, "get_momentums")] if hasattr(kind, "get_momentums") else []
    upstream = [(owner, name, inspect.unwrap(getattr(owner, name), stop=is_gpu_check)) for owner, name in places]
    return [*upstream, (kind, "step", kind.profile_hook_step(inspect.unwrap(kind.step)))]


def without_channels_last():
    """The gate then believes that no tensor has a shape with two layouts."""
    from _apex_runtime.mends import _lists

    blind = {key: entry._replace(pick=None) for key, entry in _lists._in_order.items()}
    return [(_lists, "_in_order", blind)]


def measure(name, shapes, dtype, duration, **options):
    import torch
    from apex import optimizers

    parameters = [torch.nn.Parameter(torch.randn(shape, device="cuda", dtype=dtype)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    options |= {"momentum": 0.9} if name == "FusedSGD" else {}
    optimizer = getattr(optimizers, name)(parameters, lr=1e-6, **options)

    def seconds(replacements):
        with replaced(replacements):
            for _ in range(2):  # the first warms the interpreter's caches again
                torch.cuda.synchronize()
                start = time.perf_counter()
                optimizer.step()
                torch.cuda.synchronize()
            return time.perf_counter() - start

    unmended = without_mends(optimizer)
    mended = [(owner, attribute, getattr(owner, attribute)) for owner, attribute, _ in unmended]
    seconds(mended)  # makes the state
    sides = {"unmended": unmended, "others": mended + without_channels_last(), "all": mended}
    rounds = []

    def take_turns(length):
        end = time.monotonic() + length
        while time.monotonic() < end:
            # In a fixed order, what recurs every few steps, such as a garbage collection, would always hit one side.
            rounds.append({side: seconds(sides[side]) for side in random.sample(list(sides), len(sides))})

    def share(side, beyond):
        return statistics.median((each[side] - each[beyond]) / each["unmended"] for each in rounds)

    take_turns(duration)
    if any(abs(each - LIMIT) < _NOISE for each in (share("all", "others"), share("others", "unmended"))):
        take_turns(3 * duration)
    step = statistics.median(each["unmended"] for each in rounds)
    return Shares(step, share("all", "unmended"), share("all", "others"), share("others", "unmended"))


def show(title, shares):
    figures = "".join(f"{share:+15.2%}" for share in shares[1:])
    print(f"{title:<48}{shares.seconds * 1e6:8.0f} us{figures}", flush=True)
    return shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each line")
    duration = parser.parse_args().seconds

    import _apex_runtime
    import torch
    from apex.optimizers import FusedAdam

    if not _apex_runtime.built()["mends"]:
        sys.exit("This wheel has no mends.")
    print(f"{torch.cuda.get_device_name():<48}{'step':>11}{'all mends':>15}{'channels_last':>15}{'the others':>15}")
    usual = [
        show(f"{name}, {model}", measure(name, shapes, torch.float32, duration))
        for name in OPTIMIZERS
        for model, shapes in MODELS.items()
    ]
    if "capturable" in inspect.signature(FusedAdam).parameters:
        options = {"capturable": True, "master_weights": True}
        shares = measure("FusedAdam", MODELS["a transformer"], torch.bfloat16, duration, **options)
        usual.append(show("FusedAdam, master weights, a transformer", shares))
        print("Where upstream is wrong, and a mend does other work:")
        shares = measure("FusedAdam", MODELS["a transformer"], torch.bfloat16, duration, capturable=True)
        show("FusedAdam, capturable, bfloat16, a transformer", shares)
    worst = max(max(each.channels_last, each.others) for each in usual)
    together = max(each.together for each in usual)
    print(
        f"A mend adds at most {worst:.2%} to a usual step, and all together {together:.2%}. The limit is {LIMIT:.0%}."
    )
    return worst >= LIMIT


if __name__ == "__main__":
    sys.exit(main())
