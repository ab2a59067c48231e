"""What decides a wheel's bytes and is known before its build. The version carries the digest of these inputs.

compile/outside.py has what only the build itself can tell, and package/naming.py adds the wheel's contents.
"""

from collections.abc import Mapping

from packaging.version import Version

from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.plan.version import History, Identity
from apex_wheels.system.digests import folder_digest
from apex_wheels.system.versions import parse_version
from apex_wheels.system.workspace import fingerprint, sha256_of

# Raise this with any change to this tool that can alter a wheel's bytes: it gives every wheel a new name.
# tests/compile/test_build_revision.py notices most such changes.
BUILD_REVISION = 3
EPOCH = "946684800"  # for `__DATE__`, `__TIME__` and the wheel's files; a commit's date would defeat the cache

_NOT_IN_THE_WHEEL = {
    "origin",
    "nightly_origin",
    "cuda_origin",
    "triton_origin",
    "pin",
    "ref",
    "sha256",
    "ready_made_libraries",
    "series",
    "smoke",
    "tests",
}
_STATED_ELSEWHERE = {"ops", "skip_ops", "host_compiler"}


def planned_inputs(job: Job) -> dict[str, str]:
    """The inputs that the lock alone gives."""
    source, build = job.source, job.build
    ops = [sorted(set(map(str.lower, names))) for names in (build.ops, build.skip_ops)]
    return {
        "source": " ".join(filter(None, (source.commit, source.tree if source.dirty else None))),
        "tag": fingerprint(source.tag, source.tag_commit),
        "origin kind": "folder" if source.chosen_by == "folder" else "remote",
        "patches": fingerprint([patch.submodule + patch.sha256 for patch in job.patches]),
        "recipe": fingerprint(job.recipe.model_dump(exclude=_NOT_IN_THE_WHEEL, exclude_defaults=True)),
        "ops": fingerprint(ops),
        "build settings": fingerprint(build.model_dump(exclude=_STATED_ELSEWHERE, exclude_defaults=True)),
        "targets": " ".join(job.family.targets),
        "torch": job.torch.identity,
        "requirements": " ".join(job.torch.wheel_requirements(job.family.chips)),
        "added code": fingerprint(job.project.added_code()),
        "apex-wheels": f"build revision {BUILD_REVISION}",
    }


def machine_inputs(job: Job, tools: Tools) -> dict[str, str]:
    """The inputs that only the installed environment gives."""
    versions = tools.versions
    return {
        "platform": f"{job.toolchain.name} {tools.sdk.version}",
        "device compiler": fingerprint(versions.compiler, tools.sdk.version, sha256_of(tools.sdk.compiler)),
        "host compiler": tools.host.identity,
        "torch headers": tools.torch_headers,
        "python": f"{versions.python} {folder_digest(tools.python.include, job.workspace.cache)}",
        "build tools": " ".join(f"{name}=={version}" for name, version in sorted(versions.tools.items())),
    }


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name, value in now.items() if before.get(name) != value]


def wheel_identity(job: Job, tools: Tools, base: Version, history: History, inputs: Mapping[str, str]) -> Identity:
    build, source = job.build, job.source
    labels = {
        "local": source.chosen_by == "folder",
        "dirty": source.dirty,
        "jit": [name.lower() for name in build.ops] == ["jit"],
    }
    return Identity(
        base=base,
        platform=job.toolchain.name,
        platform_version=parse_version(tools.sdk.version, f"The {job.toolchain.name} version"),
        torch=parse_version(tools.torch.version, "torch's version") if tools.python.torch else None,
        history=history,
        family=job.cell.gfx,
        distribution=job.recipe.distribution,
        digest=fingerprint(dict(inputs)),
        revision=build.revision,
        labels=tuple(label for label, applies in labels.items() if applies),
    )
