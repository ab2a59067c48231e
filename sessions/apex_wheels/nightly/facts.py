"""Everything that went into a cell, as flat names and values that two runs can be compared by."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from apex_wheels.plan.torch_sources import locked_source
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import TOOL, Lock, Packages, Source, Sources
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.workspace import fingerprint

Facts = dict[tuple[str, str], str]  # (kind, name) -> value


class RunFacts:
    """What a run's cells share is worked out once. With a manifest, the facts of its machine count too."""

    def __init__(self, lock: Lock, manifest: Manifest | None) -> None:
        self.lock = lock
        self._sources = {key: dict(_of_sources(sources)) for key, sources in lock.sources.items()}
        self._packages = {key: dict(_of_packages(packages)) for key, packages in lock.packages.items()}
        self._shared: Facts = {("commit", TOOL): _revision(lock.tool), ("package", TOOL): lock.tool_version}
        self._shared |= _flat("setting", "build.", lock.build.model_dump())
        for name, recipe in lock.recipes.items():
            self._shared |= _flat("setting", f"projects.{name}.", recipe.model_dump())
        if manifest and manifest.versions:
            self._shared |= _flat("machine", "", manifest.versions.model_dump(exclude={"torch", "rocm"}))

    def of(self, cell: Cell) -> Facts:
        entry, problem = self.lock.entry(cell), self.lock.problem_of(cell)
        facts = {("problem", "lock"): problem.cause} if problem else {}
        facts |= {("problem", name): own.cause for name, own in entry.problems.items() if own != problem}
        facts |= self._sources[entry.sources]
        facts |= self._packages.get(entry.packages or "", {})
        facts["setting", "targets"] = ", ".join(self.lock.families[cell.gfx].targets)
        return facts | self._shared


def _of_sources(sources: Sources) -> Iterator[tuple[tuple[str, str], str]]:
    for project, source in sources.projects.items():
        yield ("commit", project), _revision(source)
        yield ("origin", project), source.repo
    for patches in sources.patches.values():
        for patch in patches:
            yield ("patch", f"{patch.series}/{patch.name}"), patch.sha256[:12]


def _of_packages(packages: Packages) -> Iterator[tuple[tuple[str, str], str]]:
    yield ("torch", "torch"), packages.torch
    if packages.rocm:
        yield ("rocm", "ROCm"), packages.rocm
    yield ("index", "index"), locked_source(packages).location
    pinned: dict[str, list[str]] = {}
    for pin in packages.pins:
        line, *hashes = pin.split(" --hash=")
        name, _, version = line.split()[0].rstrip(";").partition("==")
        # The files' digest shows a wheel that was replaced or added under an unchanged version.
        pinned.setdefault(name, []).append(f"{version} (files {fingerprint(sorted(hashes))[:8]})")
    for name, versions in pinned.items():
        yield ("package", name), ", ".join(versions)


def _flat(kind: str, prefix: str, table: Mapping[str, Any]) -> Facts:
    facts: Facts = {}
    for key, value in table.items():
        if isinstance(value, dict):
            facts |= _flat(kind, f"{prefix}{key}.", value)
        elif value is not None:
            facts[kind, prefix + key] = value if isinstance(value, str) else json.dumps(value, default=str)
    return facts


def _revision(source: Source) -> str:
    edits = f" with edits {(source.tree or '')[:12]}".rstrip() if source.dirty else ""
    return (source.version or source.commit or "not recorded") + edits
