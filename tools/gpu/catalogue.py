"""The steps which show that the catalogue's projects and apex pass, install with one line and work in one process.

The projects' own requirements, pytest-xdist and einops must lie beside torch, and the default index must have their
sdists.
"""

import contextlib
import html
import json
import re
import shlex
from functools import partial
from pathlib import Path

from apex_wheels.records.smoke import SMOKE_NAME, SmokeRecord
from tools.gpu.bench import CHECKOUT, TODAY, most_of_the_memory, require
from tools.gpu.schedule import Step
from tools.gpu.steps import ANY_OUTCOME, failures, summary

# Each is built in a work folder of its own, with the projects that it needs.
JOBS = {
    "mamba_ssm": ("causal_conv1d", "mamba_ssm"),
    "torch_sparse": ("torch_scatter", "torch_sparse"),
    "torchsort": ("torchsort",),
    "deepspeed": ("deepspeed",),
}
TEAM = "team"


def configure(bench, job):
    """All jobs publish to one index."""
    bench.configure(job, TODAY)
    with (bench.root / f"{job}.toml").open("a") as settings:
        settings.write(f"[channels.dev]\nroot = {json.dumps(str(bench.root / 'index'))}\n")


def build(bench, job):
    configure(bench, job)
    built = json.loads(bench.invoke(job, "build", "--project", job, "--no-smoke", "--json"))
    require([each["project"] for each in built] == list(JOBS[job]), f"it built {built}")
    return "\n".join(Path(each["wheel"]).name for each in built)


def smoke(bench, job, project):
    # Its tests run in eight processes, which would leave too little memory for apex's huge cases.
    with most_of_the_memory if project == "causal_conv1d" else contextlib.nullcontext():
        bench.invoke(job, "smoke", "--project", project, exit_codes=ANY_OUTCOME)
    record = SmokeRecord.read(bench.result(job) / project / SMOKE_NAME)
    require(record.outcome == "passed", failures(record))
    own_tests = [f"{check.group}: {check.detail}" for check in record.checks if check.group.endswith(".py")]
    return "\n".join([f"{summary(record)} on {record.gpu.name}", *own_tests[:3]])


def one_line(bench):
    """Releases what passed, runs the first command of the front page, and trains with all that it installed."""
    configure(bench, TEAM)
    bench.receive(TEAM, bench.result(TODAY))
    projects = []
    for job in [TEAM, *(job for job in JOBS if bench.result(job).exists())]:
        answer = bench.invoke(job, "publish", "--dev", "--json", exit_codes=ANY_OUTCOME)
        projects += [each["project"] for each in json.loads(answer)["published"]]
    require(len(projects) > 3, f"only these were released: {projects}")
    page = (bench.root / "index/index.html").read_text()
    line = html.unescape(re.search(r"<code[^>]*>(pip install .*?)</code>", page)[1])
    bench.install(TEAM, shlex.split(line)[1:])
    # Triton compiles mamba-ssm's other kernels, so this user has a compiler.
    used = bench.run(TEAM, [bench.user(TEAM) / "bin/python", CHECKOUT / "tools/gpu/use_catalogue.py", *projects])
    return f"{line}\n{used.strip()}"


BUILDS = tuple(Step(f"catalogue/build-{job}", partial(build, job=job)) for job in JOBS)
TESTS = tuple(
    Step(f"catalogue/test-{project}", partial(smoke, job=job, project=project), f"catalogue/build-{job}")
    for job, projects in JOBS.items()
    for project in projects
)
ONE_LINE = Step("catalogue/one-line", one_line, f"{TODAY}/gate", alone=True)
