"""Asking a project's build backend what it needs, so that the lock holds that before anything is built."""

import contextlib
import json
import logging
from dataclasses import asdict
from importlib.metadata import PathDistribution
from pathlib import Path

from apex_wheels.compile.backend import requirements_of
from apex_wheels.environment.tools import set_up
from apex_wheels.plan.job import Job
from apex_wheels.plan.metadata import project_name_of
from apex_wheels.plan.project_needs import BackendAnswer
from apex_wheels.source.checkout import check_out
from apex_wheels.source.patch import apply_patches
from apex_wheels.system.errors import ApexWheelsError
from apex_wheels.system.git import git
from apex_wheels.system.workspace import fingerprint, write_atomic

logger = logging.getLogger(__name__)
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".hip", ".h", ".hpp", ".cuh", ".inl")  # editing one changes no answer


def ask_backend(job: Job) -> BackendAnswer | None:
    """Return None if the backend cannot be run. The build then meets the same error, and records it with its logs."""
    try:
        job.torch.find_python(job.cell.python)  # Without its Python, a checkout would be wasted.
        with job.workspace.scratch(f"ask {job.title}") as scratch:
            tree = scratch / "tree"
            check_out(job.project_source, tree)
            apply_patches(tree, job.patches)
            return _recall_or_ask(job, tree)
    except ApexWheelsError as error:
        logger.info("%s: its build backend could not be asked. %s", job.title, error.cause.partition("\n")[0])
        return None


def _recall_or_ask(job: Job, tree: Path) -> BackendAnswer:
    files = [entry for entry in git(tree, "ls-files", "--stage", "-z").split("\0") if not entry.endswith(_COMPILED)]
    question = fingerprint(files, job.recipe.model_dump(), job.cell.name, job.packages.pins, job.lock.tool_version)
    kept = job.workspace.root / "answers" / question
    with contextlib.suppress(OSError, ValueError, TypeError):
        return BackendAnswer(**json.loads(kept.read_bytes()))
    logger.info("%s: asking its build backend what it needs", job.title)
    to_build = requirements_of(job, set_up(job), tree, tree.with_name("ask.log"))
    answer = BackendAnswer(to_build, _in_egg_info(tree, job.recipe.distribution))
    write_atomic(kept, json.dumps(asdict(answer)).encode())
    return answer


def _in_egg_info(tree: Path, distribution: str) -> list[str]:
    """To answer, setuptools runs setup.py, and writes down what the wheel will require."""
    own = [path for path in tree.rglob("*.egg-info") if project_name_of(path.stem) == project_name_of(distribution)]
    return [line for folder in own for line in PathDistribution(folder).requires or ()]
