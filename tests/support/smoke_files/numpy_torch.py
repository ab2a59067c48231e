"""Installed as `torch`: as much of it as the probe uses, on numpy, with the GPUs that gpus.json names."""

import contextlib
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

__version__ = "2.9.1+rocm7.2.4"
GPUS = json.loads(Path(__file__).with_name("gpus.json").read_text())
launched = []
sees_gpu = itertools.repeat(True)  # for each trace
describes_graphs = True
broken = False  # as a GPU is after a stray access
clock = 0  # the GPU's milliseconds, which a stand-in op moves on
shortages = 0  # of memory
allocated = 0  # bytes
float32 = "float32"


class Tensor(np.ndarray):
    def to(self, _device, dtype):
        return self.astype(dtype)


def arange(count):
    return np.arange(count).view(Tensor)


def rand(count, device):
    return np.random.rand(count)


def _synchronize():
    if broken:
        raise RuntimeError("an illegal memory access was encountered")


class _Graph:
    def __init__(self, keep_graph=False):
        launched.clear()

    def debug_dump(self, path):
        Path(path).write_text(" ".join(launched) if describes_graphs else "")

    enable_debug_mode = replay = staticmethod(lambda: None)


class _Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = clock

    def elapsed_time(self, end):
        return end.time - self.time

    synchronize = staticmethod(_synchronize)


def manual_seed(_seed):
    """Nothing here is random."""


@contextlib.contextmanager
def _profile(activities):
    launched.clear()
    events = []
    yield SimpleNamespace(events=lambda: events)
    on_host, seen = [name for name in launched if name.startswith("aten::")], next(sees_gpu)
    events += [SimpleNamespace(name=name, device_type="cpu") for name in on_host]
    events += [SimpleNamespace(name=name, device_type="cuda") for name in launched if seen and name not in on_host]


version = SimpleNamespace(hip="7.2.0")
autograd = SimpleNamespace(DeviceType=SimpleNamespace(CUDA="cuda"))
profiler = SimpleNamespace(profile=_profile, ProfilerActivity=SimpleNamespace(CPU="cpu", CUDA="cuda"))
cuda = SimpleNamespace(
    is_available=lambda: bool(GPUS),
    device_count=lambda: len(GPUS),
    get_device_properties=lambda index: SimpleNamespace(name=f"Stand-in {index}", gcnArchName=GPUS[index]),
    set_device=lambda _index: None,
    synchronize=_synchronize,
    empty_cache=lambda: None,
    memory_stats=lambda: {"num_ooms": shortages, "allocated_bytes.all.current": allocated},
    mem_get_info=lambda: (2**30, 2**30),
    CUDAGraph=_Graph,
    graph=contextlib.nullcontext,
    Event=_Event,
    _sleep=lambda _cycles: None,
)
