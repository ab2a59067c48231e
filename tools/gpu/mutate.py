"""Measures the smoke test: builds mutants of the 2021 source, and counts those that it refuses on an NVIDIA GPU.

Needs what `python -m tools.gpu` needs, and ccache. Exits with 1 unless survivors.toml explains every survivor.
"""

import collections
import contextlib
import json
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from apex_wheels.system.errors import ApexWheelsError
from tools.gpu.bench import (
    NO_HUGE_CASES,
    PATCHED_2021,
    SOME_CHECKS_PASSED,
    Unproven,
    most_of_the_memory,
    open_bench,
    parser_for,
)
from tools.gpu.mutations import choose

EXPLAINED = Path(__file__).with_name("survivors.toml")
SOUND = "sound"
HUNG_SECONDS = 100


def judge(bench, mutant):
    """To share the GPU, a mutant meets only the checks that reach its file. The whole test could only kill more."""
    huge = mutant.kind == "types" and "int64_t" in mutant.before
    only = [f"{group}: *" for group in mutant.groups] + ([] if huge else [NO_HUGE_CASES])
    bench.configure(mutant.name, PATCHED_2021, only)
    with contextlib.suppress(Unproven):
        bench.invoke(mutant.name, "build", "--no-smoke", "--repo-hashtag", mutant.name)
    try:
        if not (manifest := bench.manifest(mutant.name)).audited:
            stage = next(reversed(manifest.stages))
            return "does not compile" if stage == "compile" else "not tested", manifest.stages[stage].detail[:200]
        with most_of_the_memory if huge else contextlib.nullcontext(), contextlib.suppress(Unproven):
            bench.invoke(mutant.name, "smoke", "--timeout", str(HUNG_SECONDS))
        record = bench.record(mutant.name)
    except ApexWheelsError as error:
        return "not tested", error.cause
    if record.reason.startswith(SOME_CHECKS_PASSED):
        return "survived", ""
    return "killed" if record.outcome == "failed" else record.outcome, record.reason[:300]


def control(bench):
    """The sound source must pass on the same crowded GPU, or a kill would mean nothing."""
    with most_of_the_memory:
        bench.invoke(SOUND, "smoke")
    print(json.dumps({"name": "the sound source", "outcome": bench.record(SOUND).outcome}), flush=True)


def main():
    parser = parser_for("python -m tools.gpu.mutate", __doc__)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--count", type=int, default=50, help="about how many mutants to make")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of those, the ones to run")
    options = parser.parse_args()
    bench = open_bench(parser, options, [PATCHED_2021])
    mutants = choose(bench.origin(PATCHED_2021), options.count, options.seed)
    mutants = [mutant for mutant in mutants if not options.only or mutant.name in options.only]
    for mutant in mutants:
        bench.branch(PATCHED_2021, mutant)

    bench.configure(SOUND, PATCHED_2021)
    bench.invoke(SOUND, "build", "--no-smoke")  # which fills the compiler cache
    explained = tomllib.loads(EXPLAINED.read_text())

    def report(mutant):
        outcome, detail = judge(bench, mutant)
        detail = explained.get(mutant.name, "") if outcome == "survived" else detail
        facts = {"name": mutant.name, "kind": mutant.kind, "outcome": outcome, "detail": detail}
        facts |= {"before": mutant.before.strip(), "after": mutant.after.strip()}
        print(json.dumps(facts), flush=True)
        return facts

    with ThreadPoolExecutor(options.jobs) as pool:
        sound = pool.submit(control, bench)
        # Headers come first, as they take longest.
        results = list(pool.map(report, sorted(mutants, key=lambda mutant: not mutant.path.endswith(".cuh"))))
    sound.result()
    count = collections.Counter(each["outcome"] for each in results)
    unexplained = [each["name"] for each in results if each["outcome"] == "survived" and not each["detail"]]
    print(f"Killed {count['killed']} of {count['killed'] + count['survived']} that compile, with seed {options.seed}.")
    print(f"Not tested: {count['not tested']}. Unexplained survivors: {' '.join(unexplained) or 'none'}")
    return not unexplained and not count["not tested"]


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except Unproven as error:
        sys.exit(str(error))
