"""A team's nightly on the mirror: the catalogue's projects for gfx942, beside one that does not compile.

The others must reach staging, and the front page's line must install them together. It compiles for about an hour.
"""

import argparse
import html
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from packaging.utils import canonicalize_name

from tools.mirror.build import DEFAULT_ROOT, build_mirror, environment
from tools.mirror.downloads import download

REPOSITORY = Path(__file__).parents[2]
# mamba-ssm imports Triton, of which the mirror usually has only placeholders.
TRITON = "3.5.1"
TRITON_SHA256 = {
    "3.11": "61413522a48add32302353fdbaaf92daaaab06f6b5e3229940d21b5207f47579",
    "3.12": "d2c6b915a03888ab931a9fd3e55ba36785e1fe70cbea0b40c6ef93b20fc85232",
    "3.13": "f3f4346b6ebbd4fad18773f5ba839114f4826037c9f2f34e0148894cd5dd3dba",
    "3.14": "d0637b1efb1db599a8e9dc960d53ab6e4637db7d4ab6630a0974705d77b14b60",
}
PROJECTS = ("causal-conv1d", "deepspeed", "mamba-ssm", "torch-scatter", "torch-sparse", "torchsort")
BROKEN = {
    "setup.py": """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
setup(name="broken", version="1", ext_modules=[CUDAExtension("broken", ["broken.cu"])],
      cmdclass={"build_ext": BuildExtension})
""",
    "broken.cu": "#error This project is broken on purpose.\n",
}


def run(home: Path, env: dict[str, str], *command: str | Path, exit_code: int = 0) -> str:
    print(f"\n$ {shlex.join(map(str, command))}", flush=True)
    started = time.monotonic()
    done = subprocess.run(command, cwd=home, env=env, stdout=subprocess.PIPE, text=True, check=False)
    print(f"(exit code {done.returncode} after {time.monotonic() - started:.0f} s)", flush=True)
    if done.returncode != exit_code:
        sys.exit(f"{done.stdout}Expected exit code {exit_code}.")
    return done.stdout


def write_team(home: Path, projects: list[str]) -> None:
    (home / "broken").mkdir(parents=True, exist_ok=True)
    for name, text in BROKEN.items():
        (home / "broken" / name).write_text(text)
    listed = f"[matrix]\nprojects = {json.dumps(['./broken', *projects])}\n"
    real_triton = f'[projects.mamba_ssm]\nadd_requirements = ["triton=={TRITON}"]\n'
    (home / "apex-wheels.toml").write_text(listed + real_triton)


def triton_wheel(python: str) -> Path:
    abi = "cp" + python.replace(".", "")
    name = f"triton-{TRITON}-{abi}-{abi}-manylinux_2_27_x86_64.manylinux_2_28_x86_64.whl"
    return download("triton", name, TRITON_SHA256[python])


def nightly(home: Path, projects: list[str], python: str) -> None:
    env = environment(base={name: value for name, value in os.environ.items() if name != "APEX_WHEELS_WORKDIR"})
    invoke = [sys.executable, "-m", "invoke", "--search-root", REPOSITORY]
    write_team(home, projects)
    built = json.loads(run(home, env, *invoke, "build", "--python", python, "--json", exit_code=1))
    failed = [each["project"] for each in built if each["outcome"] == "failed"]
    if failed != ["broken"]:
        sys.exit(f"Only the broken project should have failed, but these did: {failed}")
    for each in built:
        if each["wheel"]:
            wheel = Path(each["wheel"])
            audit = json.loads(wheel.with_name("audit.json").read_text())
            print(f"{each['project']}: {', '.join(audit['targets'])}, {wheel.stat().st_size / 1e6:.1f} MB")
    run(home, env, *invoke, "publish", "--dev", "--staging", exit_code=3)

    page = (home / ".work/index/dev/index.html").read_text()
    line = html.unescape(re.search(r"<code[^>]*>(pip install .*?)</code>", page)[1])
    run(home, env, f"python{python}", "-m", "venv", "--clear", "--without-pip", "user")
    pip = [sys.executable, "-m", "pip", "--python", home / "user/bin/python"]
    run(home, env, *pip, *shlex.split(line)[1:], "--no-compile")
    listed = json.loads(run(home, env, *pip, "list", "--format=json"))
    ours = {canonicalize_name(each["name"]) for each in listed if "+rocm." in each["version"]}
    if missing := set(projects) - ours:
        sys.exit(f"The line did not install our wheels of {', '.join(sorted(missing))}.")
    print(f"One line installed {', '.join(sorted(ours))}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.extensions", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROJECTS, default=list(PROJECTS))
    parser.add_argument("--python", choices=TRITON_SHA256, default="{}.{}".format(*sys.version_info))
    parser.add_argument("--work", type=Path, help="a folder to keep the results in")
    options = parser.parse_args()
    build_mirror(DEFAULT_ROOT, [options.python], more_copies=[triton_wheel(options.python)])
    with tempfile.TemporaryDirectory() as temporary:
        nightly((options.work or Path(temporary)).resolve(), options.only, options.python)


if __name__ == "__main__":
    main()
