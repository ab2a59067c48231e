"""Proof that a wheel can compile the ops that it leaves to their first use. No GPU is needed."""

import contextlib
import json
import os
import re
import zipfile
from pathlib import Path
from typing import TypedDict

from apex_wheels.compile.cache import open_cache
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.records.manifest import Manifest
from apex_wheels.system import process
from apex_wheels.system.cores import job_budget
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.scripts import write_alias
from apex_wheels.system.uv import install_wheels
from apex_wheels.system.workspace import fingerprint, write_atomic

_DECIDING_INPUTS = ("targets", "torch", "torch headers", "python", "device compiler", "host compiler")
# An op does not read another op's sources and libraries, nor the wheel's metadata.
_NOT_SHARED_BY_OPS = re.compile(r".*\.(cu|cpp|hip|c|so)|.*\.dist-info/.*")
_QUICKLY = ("-O0", "-g0")  # The library is thrown away, so optimizing it would only cost time.
_FIRST_ERROR = re.compile(r"^\S.*?:\d+(:\d+)?: (fatal )?error: .*", re.MULTILINE)


class TrialReport(TypedDict):
    """The last line that a project's `jit_trial` prints."""

    op: str | None  # None if no op can be compiled here
    sources: list[str]  # as the wheel names them


def compile_one_jit_op(job: Job, tools: Tools, manifest: Manifest, log: Path) -> str:
    """Compile one op from the installed wheel, unless nothing that it reads has changed. Returns what was done."""
    assert manifest.wheel and manifest.ops
    if job.project.jit_trial is None:
        return "no JIT op was compiled, as this project's loader is not known"
    with zipfile.ZipFile(job.result.path / manifest.wheel.name) as wheel:
        checksums = {member.filename: [member.file_size, member.CRC] for member in wheel.infolist()}
    shared = {name: checksum for name, checksum in checksums.items() if not _NOT_SHARED_BY_OPS.fullmatch(name)}
    shared.pop(job.project.build_info_file, None)
    inputs = [manifest.inputs.get(name) for name in _DECIDING_INPUTS]
    proof = job.workspace.cache / "digests" / fingerprint("first use", inputs, manifest.ops.jit, shared)

    with contextlib.suppress(OSError, ValueError):
        op, sources = json.loads(proof.read_bytes())
        if all(checksums.get(name) == checksum for name, checksum in sources.items()):
            return f"JIT op {op} is unchanged since it was compiled from an installed wheel"

    compiled = _install_and_compile(job, tools, manifest, log)
    if compiled["op"] is None:
        return "no JIT op was compiled, as each calls itself incompatible"
    sources = {name: checksums.get(name, "unknown") for name in compiled["sources"]}
    write_atomic(proof, json.dumps([compiled["op"], sources]).encode())
    return f"JIT op {compiled['op']} compiled from the installed wheel"


def _install_and_compile(job: Job, tools: Tools, manifest: Manifest, log: Path) -> TrialReport:
    """The commands are torch's own, as on a user's machine."""
    assert manifest.wheel and manifest.ops and job.project.jit_trial
    with (
        job.workspace.scratch(f"first use {job.title}") as scratch,
        open_cache(job.config.compiler, job.workspace.cache) as cache,
    ):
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
        if cache.name == "ccache":
            # A cell's families, and a new build of torch, then share objects.
            device = [
                f"compiler_type={job.toolchain.compiler_kind}",
                f"compiler_check=string:{manifest.inputs['device compiler']}",
                str(sdk / "bin" / job.toolchain.compiler_name),
            ]
            env |= cache.variables
            env["CXX"] = str(write_alias(scratch / "bin" / "g++", [*cache.command, env.get("CXX", "c++")], _QUICKLY))
            env["PYTORCH_NVCC"] = str(write_alias(scratch / "bin" / "device", [*cache.command, *device]))
        command: process.Command = [python, job.project.jit_trial, site, *manifest.ops.jit]
        result = process.run(command, cwd=scratch, env=env, log=log, check=False)
    if not result.ok:
        error = _FIRST_ERROR.search(result.stdout + result.stderr)
        raise StageFailed(
            "An op that the wheel leaves to its first use does not compile from the installed wheel:\n"
            + (re.sub(r"\S*\bsite/", "", error[0])[:300] if error else result.tail(8)),
            "Correct the source with a patch, or see that the wheel ships every file that the op includes.",
        )
    compiled: TrialReport = json.loads(result.stdout.splitlines()[-1])
    return compiled
