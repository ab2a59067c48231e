"""What a pipeline in the style of ROCm/TheRock expects of a build: version outputs, and its own kind of manifest."""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from apex_wheels.plan.matrix import Selection
from apex_wheels.plan.setup import Setup
from apex_wheels.projects import TORCH_PROJECT
from apex_wheels.projects.pytorch.triton import TRITON
from apex_wheels.publish.destination import Destination
from apex_wheels.records.channels import OPEN_CHANNEL
from apex_wheels.records.lock import Source
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.public import public_manifest
from apex_wheels.records.result import read_results
from apex_wheels.system.errors import Refused, UsageError

logger = logging.getLogger(__name__)
_ENTRY_NAMES = {"torch": TORCH_PROJECT.name, "torchaudio": "pytorch_audio", "torchvision": "pytorch_vision"}


def version_outputs(manifests: Iterable[Manifest]) -> dict[str, str]:
    """`<distribution>_version` for each audited wheel and its torch. A key that cells disagree on is left out."""
    seen: dict[str, set[str]] = defaultdict(set)
    for members in _by_cell(manifests):
        for distribution, version in _versions(members).items():
            seen[re.sub(r"[-_.]+", "_", distribution.lower()) + "_version"].add(version)
    if unclear := [key for key, versions in seen.items() if len(versions) > 1]:
        logger.info("The cells differ in %s, so GITHUB_OUTPUT does not get that", ", ".join(unclear))
    return {key: min(versions) for key, versions in seen.items() if len(versions) == 1}


def export(setup: Setup, selection: Selection, run_id: str, to: str, *, per_python: bool, dry: bool) -> list[str]:
    """Write TheRock's manifest for each selected cell that has an audited wheel. Return where they go."""
    workspace = setup.workspace
    run_id = _checked_run_id(run_id)
    results = read_results(workspace, setup.replayed_lock(), selection.includes)
    manifests = [public_manifest(result.manifest) for result in results if result.manifest and result.wheel]
    files = _files(manifests, run_id, per_python=per_python)
    if not files:
        raise Refused(f"{workspace.dist} holds no audited wheel of the selected cells.", "Run `invoke build` first.")
    # Acting as the open channel keeps the files out of the root of a protected one.
    destination = Destination.choose(setup.config, workspace, OPEN_CHANNEL, to or str(workspace.root / "therock"))
    if not dry:
        with destination.open() as store:
            for key, content in files.items():
                store.replace(key, content)
    return [f"{destination.root}/{key}" for key in files]


def _checked_run_id(given: str) -> str:
    run_id = (given or os.environ.get("GITHUB_RUN_ID") or os.environ.get("BUILD_BUILDID") or "").strip()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", run_id):
        cause = f"{run_id!r} is not a run's id." if run_id else "Outside GitHub and Azure, a run has no id."
        raise UsageError(cause, "Give --run-id: letters, digits, dots, dashes and underscores.")
    return run_id


def _files(manifests: Iterable[Manifest], run_id: str, *, per_python: bool) -> dict[str, bytes]:
    """Return the content of each file, by its key in the artifacts bucket."""
    files: dict[str, bytes] = {}
    for members in _by_cell(manifests):
        first = members[0]
        variant = f"py{first.python}" if per_python else "linux"
        branch = first.torch.replace("/", "-")
        key = f"{run_id}-linux/manifests/{first.gfx}/therock-manifest_torch_{variant}_{branch}.json"
        content = json.dumps(_document(members), indent=2).encode() + b"\n"
        if files.setdefault(key, content) != content:
            raise Refused(f"Several Pythons would share {key}, and their versions differ.", "Pick one with --python.")
    return files


def _by_cell(manifests: Iterable[Manifest]) -> list[list[Manifest]]:
    cells: dict[str, list[Manifest]] = defaultdict(list)
    for manifest in manifests:
        if manifest.audited:
            cells[manifest.cell].append(manifest)
    for cell, members in cells.items():
        if len({member.lock.packages_of(member.matrix_cell).torch for member in members}) > 1:
            raise Refused(f"The wheels of {cell} were built for different versions of torch.", "Pick one by --project.")
    return list(cells.values())


def _versions(members: Sequence[Manifest]) -> dict[str, str]:
    """A torch that was built here outranks the one that was installed to build with."""
    first = members[0]
    packages = first.lock.packages_of(first.matrix_cell)
    ready_made = {"torch": first.versions.torch if first.versions else packages.torch}
    if packages.triton:
        ready_made[TRITON] = packages.triton
    return ready_made | {each.recipe.distribution: each.wheel.version for each in members if each.wheel}


def _document(members: Sequence[Manifest]) -> dict[str, object]:
    first, versions = members[0], _versions(members)
    sources = {"torch": first.sources[TORCH_PROJECT.name]} if TORCH_PROJECT.name in first.sources else {}
    sources |= {each.recipe.distribution: each.sources[each.project] for each in members}
    if TRITON in versions:
        sources[TRITON] = first.sources[TRITON]
    document: dict[str, object] = {"schema_version": 1}
    for distribution, source in sources.items():
        document[_ENTRY_NAMES.get(distribution, distribution)] = _entry(source, versions[distribution])
    # In TheRock, this entry names the checkout that ran the build, with the version of ROCm.
    rocm = first.versions.rocm if first.versions else first.lock.packages_of(first.matrix_cell).rocm
    return document | {"therock": _entry(first.lock.tool, rocm)}


def _entry(source: Source, version: str | None) -> dict[str, str | None]:
    branch = {"branch": source.branch} if source.branch and source.chosen_by != "pin" else {}
    return {**source.model_dump(include={"commit", "repo"}), **branch, "version": version}
