"""What the GPU really ran, and how long it took."""

import collections
import contextlib
import gc
import itertools
import math
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import gpu
from .installed import Installed
from .report import Untestable, Wrong

Work = Callable[[], object]

_SLOWEST = 4  # times torch's own
# Neither Adam, a norm nor a softmax can be computed without one of these.
_DOES_THE_WORK = re.compile(r"aten::.*(sqrt|pow|std|norm|adam|softmax|exp$)")
_TRACES = 3  # ROCm's tracers are known to drop events
_TRACED_CALLS = 3
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_SECONDS = 15, 1000, 8
_LONGEST_HOLD_MS, _CYCLES_IN_A_MS = 8, 2_000_000


def check_launched(work: Work, op: str, wanted: Sequence[str], installed: Installed) -> str:
    """Right numbers prove nothing about the wheel if torch computed them."""
    work()
    on_gpu, on_host = _traced(work, wanted)
    witness = "torch.profiler"
    if not on_gpu:  # some ROCm builds of torch record no GPU events at all
        if used := sorted(filter(_DOES_THE_WORK.match, on_host)):
            raise Wrong(f"torch did the work itself, with {', '.join(used)}")
        on_gpu, witness = _captured(work), "a captured graph"
        if _missing(wanted, on_gpu):
            raise Untestable("Neither torch.profiler nor a captured graph shows that the wheel's kernels ran.")
    if missing := _missing(wanted, on_gpu):
        others = "; ".join(name[:80] for name in sorted(on_gpu)[:5])
        raise Wrong(f"{', '.join(missing)} never ran. The GPU ran: {others}")
    held = ", ".join(f"{kernel} from {installed.library_holding(op, kernel)}" for kernel in wanted)
    return f"{witness} shows {held}"


def _missing(wanted: Sequence[str], names: set[str]) -> list[str]:
    return [kernel for kernel in wanted if not any(re.search(kernel, name) for name in names)]


def _traced(work: Work, wanted: Sequence[str]) -> tuple[set[str], set[str]]:
    """The names of the GPU's kernels, and of torch's ops on the host."""
    on_gpu: set[str] = set()
    on_host: set[str] = set()
    for _ in range(_TRACES):
        launched: collections.Counter[str] = collections.Counter()
        for event in _trace(work):
            if event.device_type == torch.autograd.DeviceType.CUDA:
                launched[event.name] += 1
            else:
                on_host.add(event.name)
        for name, count in launched.items():
            if count > 2 * _TRACED_CALLS and any(re.search(kernel, name) for kernel in wanted):
                raise Wrong(f"{name[:80]} was launched {count // _TRACED_CALLS} times for work that fits one launch")
        on_gpu |= launched.keys()
        if not _missing(wanted, on_gpu):
            break
    return on_gpu, on_host


def _trace(work: Work) -> Any:
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as trace:
        for _ in range(_TRACED_CALLS):
            work()
        torch.cuda.synchronize()
    return trace.events()


def _captured(work: Work) -> set[str]:
    """The words of the driver's description of a graph, which names each kernel that the work launches."""
    graph = torch.cuda.CUDAGraph()
    with contextlib.suppress(TypeError):  # torch has had this option since 2.8
        graph = torch.cuda.CUDAGraph(keep_graph=True)
    graph.enable_debug_mode()
    with torch.cuda.graph(graph):
        work()
    graph.replay()
    with tempfile.NamedTemporaryFile(suffix=".dot") as description:
        graph.debug_dump(description.name)
        return set(Path(description.name).read_text(errors="replace").split())


def check_no_leak(work: Work) -> None:
    """The first call may make state. After it, memory must not grow with every call."""
    work()
    for collect in (False, True):  # collecting garbage is slow, so that is only the second opinion
        held = []
        for _ in range(4):
            work()
            if collect:
                gc.collect()
            held.append(gpu.allocated_bytes())
        if any(later <= earlier for earlier, later in itertools.pairwise(held)):
            return
    raise Wrong(f"each call leaks {held[-1] - held[-2]:,} bytes of GPU memory")


class Pace(NamedTuple):
    """The milliseconds that one call takes."""

    on_gpu: float = math.inf
    on_host: float = math.inf

    def complaint(self, torchs: "Pace") -> str:
        """The allowances are for work so small that a launch or some Python more would multiply its time."""
        for place, ours, theirs, allowance in zip(("GPU", "host"), self, torchs, (0.05, 1.0), strict=True):
            if ours > _SLOWEST * theirs + allowance:
                return f"it takes {ours:.3g} ms on the {place}, over {_SLOWEST} times torch's {theirs:.3g} ms"
        return ""


def race(fused: Work, plain: Work) -> tuple[Pace, Pace]:
    """The best times of each.

    Other programs on the GPU or the CPU can only add to a time, and leave some calls alone. So the best call counts,
    and work that seems too slow gets many more chances.
    """
    ours = torchs = Pace()
    deadline = time.monotonic() + _MOST_SECONDS
    for count in range(1, _MOST_ROUNDS + 1):
        ours, torchs = _improved(ours, fused), _improved(torchs, plain)
        if count >= _FEWEST_ROUNDS and (not ours.complaint(torchs) or time.monotonic() > deadline):
            break
    return ours, torchs


def _improved(best: Pace, work: Work) -> Pace:
    """The GPU is held back until the host has queued the whole call, so that it never waits within it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(min(0.3 + 2 * best.on_host, _LONGEST_HOLD_MS) * _CYCLES_IN_A_MS))
    start.record()
    called = time.perf_counter()
    work()
    on_host = (time.perf_counter() - called) * 1000
    end.record()
    end.synchronize()
    return Pace(min(best.on_gpu, start.elapsed_time(end)), min(best.on_host, on_host))
