"""How many compilers this machine, or its container, can run at once."""

import math
import os
from pathlib import Path

MEMORY_PER_JOB = 5 * 2**29  # 2.5 GiB: a file that includes torch/extension.h peaks near 2 GiB


def job_budget(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    cpus = [float(len(os.sched_getaffinity(0)))]
    memory = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _control_groups(cgroups, membership):
        first_layout = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        quota = _numbers(folder / "cpu.max") or first_layout  # the time allowed, and the period that it is for
        if len(quota) == 2:
            cpus.append(quota[0] / quota[1])
        memory += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return max(1, min(math.ceil(min(cpus)), min(memory) // MEMORY_PER_JOB))


def _control_groups(root: Path, membership: Path) -> set[Path]:
    """Our control groups and those above them, whose limits hold too, in both of the kernel's layouts."""
    folders = {root}
    lines = membership.read_text(encoding="utf-8").splitlines() if membership.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        folders.update(root / controllers / part for part in (group, *group.parents))
    return folders


def _numbers(path: Path) -> list[int]:
    """Leaves out `max` and `-1`, which mean no limit."""
    return [int(word) for word in path.read_text(encoding="utf-8").split() if word.isdigit()] if path.is_file() else []
