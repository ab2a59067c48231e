"""Installing, or finding, all that builds a cell."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement

from apex_wheels.environment.host import host_compiler, pinned_folder
from apex_wheels.environment.pythons import build_environment
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.records.manifest import Versions
from apex_wheels.system.digests import folder_digest
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import Interpreter


def set_up(job: Job, log: Path | None = None, *, as_a_user: bool = False) -> Tools:
    """`as_a_user` takes the machine's own host compiler, since a user has no other."""
    base = job.torch.find_python(job.cell.python)  # Without it, nothing is worth downloading.
    with ThreadPoolExecutor(1) as pool:  # On a new night, both torch and the SDK are downloads of gigabytes.
        environment = pool.submit(lambda: _able_to_build(build_environment(job, base, log)))
        downloaded = job.torch.sdk_home(job.config, job.workspace.cache, log)
        home = (downloaded or job.toolchain.installed_home(environment.result(), log)).resolve()
        pinned = None if as_a_user else pinned_folder(job, home)
    python = environment.result()
    torch = python.torch
    sdk = job.toolchain.examine(home, python, job.packages.rocm, log)
    host = host_compiler(pinned, log)
    tool_names = [Requirement(line).name for line in job.tools]
    installed = {name: python.installed(name) for name in tool_names}
    versions = Versions(
        python=python.version,
        torch=torch.version if torch else job.packages.torch,
        torch_commit=torch.git_version if torch else job.source.commit,
        compiler=sdk.description,
        host_compiler=host.description,
        tools={name: version for name, version in installed.items() if version},
        **sdk.recorded,
    )
    headers = folder_digest(torch.folder / "include", job.workspace.cache) if torch else "its own"
    return Tools(job.toolchain, python, sdk, host, versions, headers)


def _able_to_build(python: Interpreter) -> Interpreter:
    if not python.has_headers:
        raise StageFailed(
            f"Python {python.version} has no headers in {python.include}.",
            f"Install them (python{python.minor}-dev on Debian), or use `uv python install {python.minor}`.",
        )
    # Without ninja, torch compiles one file at a time and goes around the launcher.
    has_ninja = shutil.which("ninja", path=python.scripts) or shutil.which("ninja")
    if not (has_ninja and python.installed("setuptools")):
        raise StageFailed(f"{python.executable} lacks ninja or setuptools.", "Install both there with pip.")
    return python
