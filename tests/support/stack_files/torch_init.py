"""The tiny PyTorch's `torch`: one pretended gfx942, and lists for tensors."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

from . import version

try:
    from . import _rocm_init
except ImportError:
    pass
else:
    _rocm_init.initialize()

_LIB = Path(__file__).with_name("lib")
ctypes.CDLL(str(_LIB / "libc10.so"), ctypes.RTLD_GLOBAL)
__version__ = version.__version__
float32 = "float32"
_gpu = SimpleNamespace(name="Pretended", gcnArchName="gfx942:xnack-")
cuda = SimpleNamespace(
    is_available=lambda: True, device_count=lambda: 1, get_device_properties=lambda _: _gpu, set_device=lambda _: None
)
cuda.memory_stats, cuda.synchronize, cuda.empty_cache = dict, lambda *_: None, lambda: None
manual_seed = int


class arange(list):
    def __init__(self, count):
        super().__init__(range(count))

    def to(self, *_):
        return self

    def __mul__(self, other):
        return SimpleNamespace(sum=lambda: sum(a * b for a, b in zip(self, other, strict=True)))


def kernel():
    return ctypes.CDLL(str(_LIB / "libtorch_hip.so")).kernel()
