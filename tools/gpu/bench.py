"""Runs the product's own commands on the stand-ins for apex, each job in a work folder of its own."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.records.manifest import MANIFEST_NAME, Manifest
from apex_wheels.records.smoke import SMOKE_NAME, SmokeRecord
from tools.mirror.origins import git, unpack_apex
from tools.mirror.today_tree import PATCHES, PORTING_PATCHES, adapt_to_nvidia, upstream_setup, write_today_tree

CHECKOUT = Path(__file__).parents[2]
SETTINGS_2021 = Path(__file__).with_name("apex-2021.toml")
# The sources. "Ported" has the patches that it needs to compile and to be free of races, and "patched" has them all.
TODAY, PORTED_2021, PATCHED_2021 = "today", "ported-2021", "patched-2021"
NO_HUGE_CASES = "!*2^31*"
SOME_CHECKS_PASSED = "Only some checks ran, and none failed"
most_of_the_memory = threading.Lock()  # whoever runs the huge cases holds it


class Unproven(Exception):
    """A step did not go as the product promises."""


def require(condition, complaint):
    if not condition:
        raise Unproven(complaint)


def checks_of(groups, names=("*",)):
    """Patterns for `smoke.only`, for a job that shares the GPU."""
    return [*(f"{group}: {name}" for group in groups for name in names), NO_HUGE_CASES]


@dataclass(frozen=True)
class Bench:
    root: Path
    python: str
    torch: str
    gfx: str
    cache: Path

    @property
    def cell(self):
        return f"{self.python}-release{self.torch}-{self.gfx}"

    def origin(self, source):
        return self.root / "origins" / source

    def prepare(self, source):
        """A git origin with the source on master."""
        tree = self.origin(source)
        tree.mkdir(parents=True)
        git(tree, "init", "--initial-branch=master")
        if source == TODAY:
            write_today_tree(tree, upstream_setup())
            adapt_to_nvidia(tree)
        else:
            unpack_apex(tree)
            for patch in PORTING_PATCHES if source == PORTED_2021 else sorted(PATCHES.glob("*.patch")):
                git(tree, "apply", patch)
        git(tree, "add", "--all", "--force")
        git(tree, "commit", "--message", "Import the source")

    def branch(self, source, change):
        tree = self.origin(source)
        git(tree, "switch", "--create", change.name, "master")
        change.apply(tree)
        git(tree, "commit", "--all", "--message", change.name)
        git(tree, "switch", "master")

    def configure(self, job, source, only=(), recipe=""):
        """`recipe` holds more lines for the recipe. The machine's own g++ and ccache need no network."""
        text = '[build]\nhost_compiler = "machine"\n[compiler]\ncache = "ccache"\n'
        text += '[projects.pytorch]\norigin = "absent"\n'  # Its commit would only be recorded.
        text += f'[projects.apex]\ncuda_origin = "{self.origin(source).as_uri()}"\n{recipe}\n'
        smoke = "[projects.apex.smoke]\n" + (f"only = {json.dumps(only)}\n" if only else "")
        if source != TODAY:
            smoke = SETTINGS_2021.read_text().replace("[projects.apex.smoke]\n", smoke)
        (self.root / f"{job}.toml").write_text(text + smoke)

    def invoke(self, job, task, *flags, exit_codes=(0,)):
        cell = ["--python", self.python, "--torch", self.torch, "--gfx", self.gfx] if task != "audit" else []
        variables = {
            "APEX_WHEELS_CONFIG": str(self.root / f"{job}.toml"),
            "APEX_WHEELS_WORKDIR": str(self.root / job),
            "APEX_WHEELS_CACHE": str(self.cache),
            "APEX_WHEELS_INSTALLED": "1",
            "GIT_ALLOW_PROTOCOL": "file",
        }
        command = [sys.executable, "-m", "invoke", task, *cell, *flags]
        return self.run(job, command, os.environ | variables, exit_codes, CHECKOUT)

    def run(self, job, command, env=os.environ, exit_codes=(0,), cwd=None):
        log = self.root / f"{job}.log"
        with log.open("a") as stream:
            print("$", *command, file=stream, flush=True)
            done = subprocess.run(
                command,
                cwd=cwd or self.root,
                env={**env, "PIP_CONFIG_FILE": os.devnull},
                stdout=subprocess.PIPE,
                stderr=stream,
                text=True,
            )
            stream.write(done.stdout)
        require(done.returncode in exit_codes, f"exit code {done.returncode}:\n{log.read_text()[-1500:]}")
        return done.stdout

    def release_and_install(self, job):
        """Publishes the job's wheel, and installs it with the printed line."""
        (published,) = json.loads(self.invoke(job, "publish", "--dev", "--json"))["published"]
        # Ours is the default index too, so that no network is needed.
        self.install(job, [*shlex.split(published["pip"])[1:], "--index-url", published["index_url"]])
        return published["pip"]

    def install(self, job, pip_arguments):
        """Runs pip for a new environment that sees the machine's packages."""
        with_torch = f"python{self.python}"
        self.run(job, [with_torch, "-m", "venv", "--without-pip", self.user(job)])
        folders = self.run(job, [with_torch, "-c", "import sys; print(*filter(None, sys.path), sep='\\n')"])
        (self.packages(job) / "torch.pth").write_text(folders)
        self.run(job, [with_torch, "-m", "pip", "--python", self.user(job) / "bin/python", *pip_arguments])

    def user(self, job):
        return self.root / job / "user"

    def packages(self, job):
        return self.user(job) / f"lib/python{self.python}/site-packages"

    def use(self, job, script, *arguments, **variables):
        """Runs a script with the installed wheel, as a user without a compiler would."""
        kept = {name: value for name, value in os.environ.items() if name in ("HOME", "LD_LIBRARY_PATH")}
        env = {**kept, "PATH": str(self.user(job) / "bin"), **variables}
        return self.run(job, [self.user(job) / "bin/python", CHECKOUT / script, *arguments], env).strip()

    def result(self, job):
        return self.root / job / "dist" / self.cell

    def receive(self, job, result):
        """As a GPU runner does: a work folder that holds nothing but a copy of one result."""
        shutil.copytree(result, self.result(job))

    def manifest(self, job):
        return Manifest.read(self.result(job) / MANIFEST_NAME)

    def record(self, job):
        return SmokeRecord.read(self.result(job) / SMOKE_NAME)


def parser_for(program, description):
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("work", type=Path, help="a new folder for results and logs")
    parser.add_argument("--python", default="3.12")
    parser.add_argument("--torch", default="2.11")
    parser.add_argument("--gfx", default="sm90")
    parser.add_argument(
        "--cache", type=Path, help="a cache to share with other runs; by default the run starts its own"
    )
    parser.add_argument("--jobs", type=int, default=4, help="wheels to build and test at once")
    return parser


def open_bench(parser, options, sources):
    if options.work.exists():
        parser.error(f"{options.work} exists already")
    cache = options.cache or options.work / "cache"
    bench = Bench(options.work.resolve(), options.python, options.torch, options.gfx, cache.resolve())
    for source in sources:
        bench.prepare(source)
    return bench
