"""One cold cell of the default ops on a machine with many cores and nvcc, beside stock with all cores in use.

Needs what `python -m tools.gpu` needs, and `build` beside torch. It uses no GPU.
"""

import os
import resource
import time

from apex_wheels.system.cores import job_budget
from apex_wheels.system.scripts import write_alias
from tools.benchmarks.matrix import SUBJECTS
from tools.gpu.bench import TODAY, open_bench, parser_for
from tools.gpu.steps import build


def timed(title, work):
    """Busy cores are the CPU time of the programs that it started, divided by the time that passed."""
    started, before = time.monotonic(), _seconds_of_children()
    work()
    seconds = time.monotonic() - started
    print(f"{title}: {seconds:.0f} s, {(_seconds_of_children() - before) / seconds:.1f} busy cores", flush=True)


def _seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def stock(bench):
    tree = bench.root / "stock"
    bench.run("stock", ["git", "clone", bench.origin(TODAY), tree])
    script = tree / "setup.py"  # Without ninja, torch compiles on one core.
    script.write_text(script.read_text().replace("use_ninja=False", "use_ninja=True"))
    variables = {
        **SUBJECTS["default"].stock_variables,
        "MAX_JOBS": str(job_budget()),
        "TORCH_CUDA_ARCH_LIST": f"{bench.gfx[2:-1]}.{bench.gfx[-1]}",
        "CXX": str(write_alias(bench.root / "with-ccache" / "g++", ["ccache", "g++"])),
        "PYTORCH_NVCC": "ccache nvcc",
        "CCACHE_DIR": str(bench.root / "stock-ccache"),
    }
    command = [f"python{bench.python}", "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]
    bench.run("stock", command, os.environ | variables, cwd=tree)


def main():
    parser = parser_for("python -m tools.gpu.many_cores", __doc__)
    bench = open_bench(parser, parser.parse_args(), [TODAY])
    timed("Ours", lambda: build(bench, TODAY))
    timed(f"Stock, with MAX_JOBS={job_budget()}", lambda: stock(bench))


if __name__ == "__main__":
    main()
