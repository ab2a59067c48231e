"""Proof that a wheel can compile the ops that it leaves to their first use. No GPU is needed."""

import os
import re
from pathlib import Path

from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.records.manifest import Manifest
from apex_wheels.system import process
from apex_wheels.system.cores import job_budget
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.uv import install_wheels
from apex_wheels.system.workspace import fingerprint

_DECIDING_INPUTS = ("targets", "torch", "torch headers", "python", "device compiler", "host compiler")
_FIRST_ERROR = re.compile(r"^\S.*?:\d+(:\d+)?: (fatal )?error: .*", re.MULTILINE)


def compile_one_jit_op(job: Job, tools: Tools, manifest: Manifest, log: Path) -> str:
    """Install the wheel, and compile one op from it with torch's own commands. Returns what was done."""
    assert manifest.wheel and manifest.ops
    if job.project.jit_trial is None:
        return "no JIT op was compiled, as this project's loader is not known"
    with job.workspace.scratch(f"first use {job.title}") as scratch:
        site, sdk, python = scratch / "site", scratch / "sdk", tools.python.executable
        install_wheels(python, [job.result.path / manifest.wheel.name], "--target", site, log=log)
        # torch and the compilers break on a path with a space, which the cache's may have.
        job.toolchain.link_sdk(tools.sdk.home, sdk)
        (scratch / "packages").symlink_to(tools.torch.folder.parent)
        env = {
            **{name: os.environ[name] for name in ("HOME", "LD_LIBRARY_PATH") if name in os.environ},
            **tools.variables(sdk),
            **job.toolchain.target_variables(job.family.targets[:1]),
            "MAX_JOBS": str(job.config.compiler.jobs or job_budget()),
            "PYTHONPATH": str(scratch / "packages"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUTF8": "1",
            "TORCH_EXTENSIONS_DIR": str(scratch / "compiled"),
        }
        digest = fingerprint([manifest.inputs.get(name) for name in _DECIDING_INPUTS])
        arguments = [str(site), str(job.workspace.cache / "digests"), digest, *manifest.ops.jit]
        result = process.run([python, job.project.jit_trial, *arguments], cwd=scratch, env=env, log=log, check=False)
    if not result.ok:
        error = _FIRST_ERROR.search(result.stdout + result.stderr)
        raise StageFailed(
            "An op that the wheel leaves to its first use does not compile from the installed wheel:\n"
            + (error[0].replace(f"{site}/", "")[:300] if error else result.tail(8)),
            "Correct the source with a patch, or see that the wheel ships every file that the op includes.",
        )
    return result.stdout.splitlines()[-1]
