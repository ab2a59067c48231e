"""Shows on an NVIDIA GPU that the catalogue's projects and apex pass, install with one line and work in one process.

Needs what `python -m tools.gpu` needs. The projects' own requirements, pytest-xdist and einops must lie beside torch,
and the default index must have their sdists.
"""

import html
import json
import re
import shlex
import sys
from functools import partial
from pathlib import Path

from apex_wheels.records.smoke import SMOKE_NAME, SmokeRecord
from tools.gpu.bench import CHECKOUT, TODAY, open_bench, parser_for, require
from tools.gpu.schedule import Step, choose, run_all
from tools.gpu.steps import summary

# Each is built in a work folder of its own, with the projects that it needs.
JOBS = {
    "mamba_ssm": ("causal_conv1d", "mamba_ssm"),
    "torch_sparse": ("torch_scatter", "torch_sparse"),
    "apex": ("apex",),
    "torchsort": ("torchsort",),
    "deepspeed": ("deepspeed",),
}


def build(bench, job):
    bench.configure(job, TODAY)
    with (bench.root / f"{job}.toml").open("a") as settings:
        settings.write(f"[channels.dev]\nroot = {json.dumps(str(bench.root / 'index'))}\n")
        settings.write('[projects.pytorch]\norigin = "absent"\n')  # its commit would only be recorded
    built = json.loads(bench.invoke(job, "build", "--project", job, "--no-smoke", "--json"))
    require([each["project"] for each in built] == list(JOBS[job]), f"it built {built}")
    return "\n".join(Path(each["wheel"]).name for each in built)


def smoke(bench, job, project):
    bench.invoke(job, "smoke", "--project", project)
    folder = bench.result(job) if project == "apex" else bench.result(job) / project
    record = SmokeRecord.read(folder / SMOKE_NAME)
    require(record.outcome == "passed", record.reason)
    own_tests = [f"{check.group}: {check.detail}" for check in record.checks if check.group.endswith(".py")]
    return "\n".join([f"{summary(record)} on {record.gpu.name}", *own_tests])


def one_line(bench, jobs):
    """Releases what passed, and runs the first command of the front page."""
    for job in jobs:
        bench.invoke(job, "publish", "--dev", exit_codes=(0, 3))
    page = (bench.root / "index/index.html").read_text()
    line = html.unescape(re.search(r"<code[^>]*>(pip install .*?)</code>", page)[1])
    with_torch = f"python{bench.python}"
    bench.run("team", [with_torch, "-m", "venv", "--without-pip", bench.user("team")])
    folders = bench.run("team", [with_torch, "-c", "import sys; print(*filter(None, sys.path), sep='\\n')"])
    (bench.packages("team") / "torch.pth").write_text(folders)
    pip = [with_torch, "-m", "pip", "--python", bench.user("team") / "bin/python"]
    bench.run("team", [*pip, *shlex.split(line)[1:]])
    projects = [project for job in jobs for project in JOBS[job]]
    python = bench.user("team") / "bin/python"
    return f"{line}\n{bench.run('team', [python, CHECKOUT / 'tools/gpu/use_catalogue.py', *projects]).strip()}"


def main():
    parser = parser_for("python -m tools.gpu.catalogue", __doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), help="these, with what they need")
    options = parser.parse_args()
    steps = [Step(f"{job}/build", partial(build, job=job)) for job in JOBS]
    for job, projects in JOBS.items():
        steps += [Step(f"{job}/{each}", partial(smoke, job=job, project=each), f"{job}/build") for each in projects]
    steps = choose(steps, [f"{job}/*" for job in options.only])
    steps.append(Step("one-line", partial(one_line, jobs=options.only), alone=True))
    bench = open_bench(parser, options, (TODAY,))
    failed = run_all(steps, bench, options.jobs)
    print(f"{len(failed)} of {len(steps)} steps failed. {' '.join(failed)}\nLogs: {bench.root}/*.log")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
