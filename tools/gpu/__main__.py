"""Shows on an NVIDIA GPU that a right wheel goes from source to pip and trains Megatron, and that broken ones do not.

Needs nvcc, compute-sanitizer, g++, ccache, git, and a `python3.X` on PATH that has torch.

today/* and ported-2021/* take each stand-in through the build, the gate, a release and awkward inputs, and see it
refused without the mends. today/megatron trains a small GPT, and ported-2021/deep runs apex's own tests. sanitizer/*
must find nothing but a planted stray read. Each of broken/* has a fault of variants.py, and must be refused.
"""

import sys
from functools import partial
from pathlib import Path

from tools.gpu.bench import PORTED_2021, TODAY, open_bench, parser_for
from tools.gpu.catalogue import BUILDS, ONE_LINE, TESTS
from tools.gpu.schedule import Step, choose, run_all
from tools.gpu.steps import MEGATRON, STEPS, from_elsewhere
from tools.gpu.variants import OVERRUN, VARIANTS
from tools.mirror.cache import MirrorError
from tools.mirror.downloads import download
from tools.mirror.origins import APEX_SDIST
from tools.mirror.today_tree import ADAM_SDIST, SOFTMAX_SDIST

ALL_STEPS = (*BUILDS, *TESTS, *STEPS, ONE_LINE)  # The longest chain of steps starts first.


def main():
    parser = parser_for("python -m tools.gpu", __doc__)
    parser.epilog = f"The steps: {' '.join(step.name for step in ALL_STEPS)}"
    parser.add_argument(
        "--steps",
        nargs="+",
        default=[step.name for step in STEPS],
        metavar="PATTERN",
        help="only these, and what they need, such as 'today/*'. The default is all but 'catalogue/*'",
    )
    parser.add_argument(
        "--download-only", action="store_true", help="put what it needs into APEX_WHEELS_CACHE, and name the files"
    )
    parser.add_argument("--also-test", type=Path, metavar="RESULT", help="a dist/<cell> from another machine")
    options = parser.parse_args()
    try:
        steps = choose(ALL_STEPS, options.steps)
    except ValueError as error:
        parser.error(str(error))
    files = [download(*each) for each in (APEX_SDIST, ADAM_SDIST, SOFTMAX_SDIST, MEGATRON)]
    if options.download_only:
        print(*files, sep="\n")
        return True
    if options.also_test:
        steps.insert(0, Step("elsewhere", partial(from_elsewhere, result=options.also_test)))
    bench = open_bench(parser, options, (TODAY, PORTED_2021))
    for variant in (*VARIANTS, OVERRUN):
        bench.branch(TODAY, variant)
    failed = run_all(steps, bench, options.jobs)
    print(f"{len(failed)} of {len(steps)} steps failed. {' '.join(failed)}\nLogs: {bench.root}/*.log")
    return not failed


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except MirrorError as error:
        sys.exit(str(error))
