"""What a command costs in time and memory."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Cost:
    seconds: float = 0
    memory: int = 0  # peak, in bytes above the level at the start
    busy_seconds: float = 0  # of all the machine's cores together

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.seconds + other.seconds, max(self.memory, other.memory), self.busy_seconds + other.busy_seconds
        )

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.busy_cores:.1f} busy cores, {self.memory / 1e9:.1f} GB"

    @property
    def busy_cores(self) -> float:
        return self.busy_seconds / self.seconds


def measure(command: Sequence[str | Path], folder: Path, env: Mapping[str, str] | None = None) -> Cost:
    cost, before, ended = Cost(), _memory_in_use(), threading.Event()

    def watch() -> None:
        while not ended.wait(0.2):
            cost.memory = max(cost.memory, _memory_in_use() - before)

    threading.Thread(target=watch, daemon=True).start()
    started, busy_before = time.monotonic(), _busy_seconds()
    result = subprocess.run(command, cwd=folder, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    cost.seconds = time.monotonic() - started
    cost.busy_seconds = _busy_seconds() - busy_before
    ended.set()
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return cost


def median(times: int, run: Callable[[int], Cost]) -> Cost:
    return sorted(map(run, range(times)), key=lambda cost: cost.seconds)[times // 2]


def _busy_seconds() -> float:
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def _memory_in_use() -> int:
    anonymous = next(line for line in Path("/proc/meminfo").read_text().splitlines() if line.startswith("AnonPages"))
    return int(anonymous.split()[1]) * 1024
