"""Runs named steps side by side, each after those that it needs."""

import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from fnmatch import fnmatchcase

from apex_wheels.system.errors import ApexWheelsError
from tools.gpu.bench import Unproven


@dataclass(frozen=True)
class Step:
    name: str
    work: Callable[..., str]  # takes the bench, and returns what it saw
    needs: str = ""  # an earlier step
    alone: bool = False  # it measures time, so it waits for all earlier steps


def choose(steps, patterns):
    """The steps that a pattern names, and those that they need."""
    wanted = set()
    for pattern in patterns:
        named = {step.name for step in steps if fnmatchcase(step.name, pattern)}
        if not named:
            raise ValueError(f"no step is called {pattern}. There are: {' '.join(step.name for step in steps)}")
        wanted |= named
    for step in reversed(steps):
        if step.name in wanted:
            wanted.add(step.needs)
    return [step for step in steps if step.name in wanted]


def run_all(steps, bench, jobs):
    """Returns the names of the steps that failed or could not run."""
    slots, futures, started = threading.Semaphore(jobs), {}, time.monotonic()

    def run(step, earlier):
        if step.alone:
            wait(earlier)
        if step.needs and not futures[step.needs].result():
            print(f"NOT RUN  {step.name}: it needs {step.needs}", flush=True)
            return False
        with slots:
            begun = time.monotonic()
            proven, detail = _attempt(step, bench)
        times = f"from {begun - started:.0f} to {time.monotonic() - started:.0f} s"
        detail = detail.replace("\n", "\n    ")
        print(f"{'ok' if proven else 'FAILED'}  {step.name} ({times})\n    {detail}", flush=True)
        return proven

    with ThreadPoolExecutor(len(steps)) as pool:
        for step in steps:
            futures[step.name] = pool.submit(run, step, list(futures.values()))
    return [name for name, future in futures.items() if not future.result()]


def _attempt(step, bench):
    try:
        return True, step.work(bench)
    except (Unproven, ApexWheelsError) as error:
        return False, str(error)
    except Exception:  # the other steps' results are still wanted
        return False, traceback.format_exc()
