"""Runs named steps side by side, each after those that it needs."""

import time
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from fnmatch import fnmatchcase

from apex_wheels.system.errors import ApexWheelsError
from tools.gpu.bench import Unproven


@dataclass(frozen=True)
class Step:
    name: str
    work: Callable[..., str]  # takes the bench, and returns what it saw
    needs: str = ""  # an earlier step
    alone: bool = False  # it measures time, or needs what the others make, so it waits for them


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
    """Of the steps that are ready, the earliest starts first. Returns those that failed or could not run."""
    waiting, running, proven, started = list(steps), {}, {}, time.monotonic()
    lone = {step.name for step in steps if step.alone}

    def is_ready(step):
        must_wait = running and (step.alone or lone.intersection(running.values()))
        return (not step.needs or step.needs in proven) and not must_wait

    with ThreadPoolExecutor(jobs) as pool:
        while waiting or running:
            step = min(filter(is_ready, waiting), key=lambda step: step.alone, default=None)
            if step is None or len(running) == jobs:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    proven[running.pop(future)] = future.result()
                continue
            waiting.remove(step)
            if step.needs and not proven[step.needs]:
                print(f"NOT RUN  {step.name}: it needs {step.needs}", flush=True)
                proven[step.name] = False
            else:
                running[pool.submit(_run, step, bench, started)] = step.name
    return [step.name for step in steps if not proven[step.name]]


def _run(step, bench, started):
    begun = time.monotonic()
    try:
        proven, detail = True, step.work(bench)
    except (Unproven, ApexWheelsError) as error:
        proven, detail = False, str(error)
    except Exception:  # the other steps' results are still wanted
        proven, detail = False, traceback.format_exc()
    times = f"from {begun - started:.0f} to {time.monotonic() - started:.0f} s"
    detail = detail.replace("\n", "\n    ")
    print(f"{'ok' if proven else 'FAILED'}  {step.name} ({times})\n    {detail}\n", end="", flush=True)
    return proven
