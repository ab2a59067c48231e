"""What the mends add to an optimizer's step over 300 tensors. Exits with 1 if that is 2% or more.

Run it on a GPU, with a Python that has an apex wheel of ours: python tools/benchmarks/mends.py

The unmended side is the same optimizer, with the same tensors, as a wheel with `mends = false` runs it. The two take
turns in random order, and the figure is the median difference. Small tensors are the worst case, as Python dominates.
"""

import argparse
import contextlib
import inspect
import random
import statistics
import sys
import time

LIMIT = 0.02
OPTIMIZERS = ("FusedAdam", "FusedSGD", "FusedLAMB", "FusedAdagrad", "FusedNovoGrad")
_BLOCK = [(768,), (768,), (2304, 768), (2304,), (768, 768), (768,), (768,), (768,), (3072, 768), (3072,), (768, 3072)]
_BOTTLENECK = [(64, 256, 1, 1), (64,), (64,), (64, 64, 3, 3), (64,), (64,), (256, 64, 1, 1), (256,), (256,)]
MODELS = {
    "tiny tensors": [(256,)] * 300,
    "a transformer": [*_BLOCK, (768,)] * 25,
    "a ResNet": (_BOTTLENECK * 34)[:300],
}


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


def measure(name, shapes, dtype, duration, **options):
    """Seconds for an unmended step, and what the mends add to them."""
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
    pairs, end = [], time.monotonic() + duration
    while time.monotonic() < end:
        # In a fixed order, what recurs every few steps, such as a garbage collection, would always hit one side.
        if random.random() < 0.5:
            plain, ours = seconds(unmended), seconds(mended)
        else:
            ours, plain = seconds(mended), seconds(unmended)
        pairs.append((plain, ours))
    return statistics.median(plain for plain, _ in pairs), statistics.median(ours - plain for plain, ours in pairs)


def show(title, step, added):
    print(f"{title:<58}{step * 1e6:8.0f} us {added * 1e6:+8.1f} us {added / step:+8.2%}", flush=True)
    return added / step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each line")
    duration = parser.parse_args().seconds

    import _apex_runtime
    import torch
    from apex.optimizers import FusedAdam

    if not _apex_runtime.built()["mends"]:
        sys.exit("This wheel has no mends.")
    print(f"{torch.cuda.get_device_name():<58}{'step':>11} {'mends':>11}")
    worst = max(
        show(f"{name}, {model}", *measure(name, shapes, torch.float32, duration))
        for name in OPTIMIZERS
        for model, shapes in MODELS.items()
    )
    if "capturable" in inspect.signature(FusedAdam).parameters:
        print("Where upstream is wrong, and a mend does other work:")
        timing = measure("FusedAdam", MODELS["a transformer"], torch.bfloat16, duration, capturable=True)
        show("FusedAdam, capturable, bfloat16, a transformer", *timing)
    print(f"At most {worst:.2%} of a usual step; the limit is {LIMIT:.0%}.")
    return worst >= LIMIT


if __name__ == "__main__":
    sys.exit(main())
