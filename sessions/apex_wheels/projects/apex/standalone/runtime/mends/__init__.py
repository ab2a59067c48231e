"""Corrections for upstream's known faults, laid around its public functions when their module is imported.

Each file here is one mend, and the first line of its docstring is its sentence in the manifest. The build finds it,
and the modules that its `@mends(...)` name, without running it. A file whose name begins with `_` only serves others.
Where several mends meet a call, they get it in the order of their names.

To add a mend, write a file like weight_gradient.py. tests/integration/test_mends.py then asks for the check that its
docstring names, for a row in docs/reference/mends.md, and for a program that is wrong without it. Measure its cost with
tools/benchmarks/mends.py. One question to each tensor of a list costs too much, so a mend for lists uses `when_odd`.
"""

import collections
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from .. import built

Tensor = Any
Function = Callable[..., Any]

TOO_MANY = 2**31  # the kernels count elements in an `int`
_installers: dict[tuple[str, str], list[Function]] = collections.defaultdict(list)


def mends(*modules: str) -> Callable[[Function], Function]:
    """Have the function called with each of these, once it is loaded. An op goes by its short name, such as amp_C."""

    def register(install: Function) -> Function:
        for module in modules:
            _installers[install.__module__, module].append(install)
        return install

    return register


def apply(name: str, module: Any) -> None:
    for mend in sorted(built()["mends"][name], reverse=True):
        for install in _installers[importlib.import_module(f".{mend}", __name__).__name__, name]:
            install(module)


def replace(owner: Any, name: str, make: Function) -> None:
    """Put `make(upstream)` in the place of a function or method, if this source has it."""

    def inherited(instance: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(super(owner, instance), name)(*arguments, **options)

    if hasattr(owner, name):
        setattr(owner, name, functools.wraps(getattr(owner, name))(make(vars(owner).get(name, inherited))))


def around(owner: Any, name: str, mend: Function) -> None:
    """Send calls to `mend(upstream, ...)`. That is one call more than `replace`, which shows in an optimizer's step."""

    def make(upstream: Function) -> Function:
        def mended(*arguments: Any, **options: Any) -> Any:
            try:
                return mend(upstream, *arguments, **options)
            except TypeError:
                if _takes(mend, upstream, *arguments, **options):
                    raise
            return upstream(*arguments, **options)  # this source's function is another than the mend knows

        return mended

    replace(owner, name, make)


def _takes(function: Function, /, *arguments: Any, **options: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError:
        return False
    return True


def packed(tensor: Tensor) -> Tensor:
    """Contiguous, and at an address that suits a kernel's widest load."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def is_capturing(tensor: Tensor) -> bool:
    """While a graph is captured, nothing may wait for the GPU."""
    import torch

    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())
