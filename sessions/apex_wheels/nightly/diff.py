"""What changed between two locks or manifests."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from apex_wheels.audit import AuditReport
from apex_wheels.audit.kernel_diff import kernel_changes, report_in
from apex_wheels.plan.config import Config
from apex_wheels.plan.credentials import restore_withheld
from apex_wheels.plan.torch_sources import locked_source
from apex_wheels.publish.published import Published
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import TOOL, Lock, Packages, Source, Sources
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.system.git import git
from apex_wheels.system.git_cache import GitCache
from apex_wheels.system.model import read_json
from apex_wheels.system.workspace import PACKAGE, fingerprint

MAX_COMMITS = 50
MAX_KERNELS_SHOWN = 50
MAX_DOWNLOAD_BYTES = 2**28  # of an earlier wheel, for its kernels

Facts = dict[tuple[str, str], str]  # (kind, name) -> value


@dataclass(frozen=True)
class Run:
    lock: Lock
    manifest: Manifest | None = None
    folder: Path | None = None  # of the manifest

    @classmethod
    def read(cls, path: Path) -> "Run":
        path = path / "manifest.json" if path.is_dir() else path
        document = read_json(path)
        if isinstance(document, dict) and "lock" in document:
            manifest = Manifest.parse(document, str(path))
            return cls(manifest.lock, manifest, path.parent)
        return cls(Lock.parse(document, str(path)))

    def report(self) -> AuditReport | None:
        wheel = self.manifest and self.manifest.wheel
        return report_in(self.folder, wheel) if self.folder and wheel else None

    @property
    def cells(self) -> list[Cell]:
        return [entry.cell for entry in self.lock.cells.values()]


@dataclass
class Change:
    kind: str  # commit, origin, patch, torch, rocm, package, index, machine, setting, problem, cell, kernel
    name: str
    old: str | None
    new: str | None
    cells: list[str] = field(default_factory=list)
    commits: list[dict[str, str]] = field(default_factory=list)  # gained, newest first
    dropped: list[dict[str, str]] = field(default_factory=list)  # lost, as by a forced push or a pin moved back
    note: str = ""


def compare(old: Run, new: Run, config: Config, cache: Path) -> list[Change]:
    both_built = bool(old.manifest and new.manifest)
    before = _Facts(_as_known_to(new, old), both_built)
    found = _changes([(before, *cells) for cells in _pairs(old, new)], _Facts(new, both_built), config, cache)
    if not old.manifest and not new.manifest:
        if added := [name for name in new.lock.cells if name not in old.lock.cells]:
            found.append(Change("cell", "cells", None, f"{len(added)} added", added))
        if removed := [name for name in old.lock.cells if name not in new.lock.cells]:
            found.append(Change("cell", "cells", f"{len(removed)} removed", None, removed))
    return found + (_kernels(old, new) if _wheels_differ(old.manifest, new) else [])


def compare_by_cell(
    old: Mapping[Cell, Manifest], published: Published, new: Run, config: Config, cache: Path
) -> list[Change]:
    """Each cell against an earlier build of its own, so that one which has long been failing hides no other."""
    built = bool(new.manifest)
    pairs = [(_Facts(_as_known_to(new, Run(each.lock, each)), built), cell, cell) for cell, each in old.items()]
    found = _changes(pairs, _Facts(new, built), config, cache)
    if unseen := [cell.name for cell in new.cells if cell not in old]:
        found.append(Change("cell", "cells", None, f"{len(unseen)} with no earlier wheel", unseen))
    for manifest in old.values():
        if manifest.wheel and _wheels_differ(manifest, new):
            with tempfile.TemporaryDirectory() as folder:
                if manifest.wheel.size <= MAX_DOWNLOAD_BYTES:
                    Path(folder, manifest.wheel.name).write_bytes(published.wheel(manifest.gfx, manifest.wheel.name))
                found += _kernels(Run(manifest.lock, manifest, Path(folder)), new)
    return found


def _as_known_to(new: Run, old: Run) -> Run:
    """A published manifest withholds private values. One that the new run has too has not changed."""
    return replace(old, lock=restore_withheld(old.lock, new.lock, ()))


def _wheels_differ(old: Manifest | None, new: Run) -> bool:
    return bool(old and old.wheel and new.manifest and new.manifest.wheel and old.wheel != new.manifest.wheel)


def _kernels(old: Run, new: Run) -> list[Change]:
    before, after = old.report(), new.report()
    changes = kernel_changes(before, after) if before and after else ()
    return [Change("kernel", *change, [cell.name for cell in new.cells]) for change in changes]


def _changes(pairs: "Iterable[tuple[_Facts, Cell, Cell]]", new: "_Facts", config: Config, cache: Path) -> list[Change]:
    """Each change once, with the cells that it touches."""
    changes: dict[tuple[str | None, ...], Change] = {}
    for old, old_cell, new_cell in pairs:
        before, after = old.of(old_cell), new.of(new_cell)
        unresolved = old.lock.problem_of(old_cell) or new.lock.problem_of(new_cell)
        for kind, name in dict.fromkeys([*after, *before]):
            was, now = before.get((kind, name)), after.get((kind, name))
            if was == now or (unresolved and kind != "problem" and None in (was, now)):
                continue
            if (key := (kind, name, was, now)) not in changes:
                changes[key] = Change(kind, name, was, now)
                if kind == "commit" and was and now:
                    sources = _source(old.lock, old_cell, name), _source(new.lock, new_cell, name)
                    _add_subjects(changes[key], *sources, config, cache)
            changes[key].cells.append(new_cell.name)
    return list(changes.values())


def _pairs(old: Run, new: Run) -> list[tuple[Cell, Cell]]:
    if shared := [(cell, cell) for cell in new.cells if cell.name in old.lock.cells]:
        return shared
    if len(old.cells) == len(new.cells) == 1:
        return [(old.cells[0], new.cells[0])]
    raise UsageError("The two files have no cell in common.", "To compare two different cells, name their manifests.")


class _Facts:
    """Everything that went into a cell, as flat names and values. What cells share is worked out once."""

    def __init__(self, run: Run, with_machine: bool) -> None:
        self.lock = lock = run.lock
        self._sources = {key: dict(_of_sources(sources)) for key, sources in lock.sources.items()}
        self._packages = {key: dict(_of_packages(packages)) for key, packages in lock.packages.items()}
        self._shared: Facts = {("commit", TOOL): _revision(lock.tool), ("package", TOOL): lock.tool_version}
        self._shared |= _flat("setting", "build.", lock.build.model_dump())
        for name, recipe in lock.recipes.items():
            self._shared |= _flat("setting", f"projects.{name}.", recipe.model_dump())
        if with_machine and run.manifest and run.manifest.versions:
            self._shared |= _flat("machine", "", run.manifest.versions.model_dump(exclude={"torch", "rocm"}))

    def of(self, cell: Cell) -> Facts:
        entry, problem = self.lock.entry(cell), self.lock.problem_of(cell)
        return {
            **({("problem", "lock"): problem.cause} if problem else {}),
            **{("problem", name): own.cause for name, own in entry.problems.items() if own != problem},
            **self._sources[entry.sources],
            **self._packages.get(entry.packages or "", {}),
            ("setting", "targets"): ", ".join(self.lock.families[cell.gfx].targets),
            **self._shared,
        }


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


def _source(lock: Lock, cell: Cell, name: str) -> Source:
    return lock.tool if name == TOOL else lock.sources_of(cell).projects[name]


def _add_subjects(change: Change, old: Source, new: Source, config: Config, cache: Path) -> None:
    if not old.commit or not new.commit or old.commit == new.commit or old.sha256 or new.sha256:
        return
    try:
        gained, lost = _gained_and_lost(old, new, config.git_cache(cache))
    except ApexWheelsError as error:
        change.note = f"The commit subjects cannot be fetched: {' '.join(error.cause.split())}"
        return
    change.commits, change.dropped = gained[:MAX_COMMITS], lost[:MAX_COMMITS]
    if max(len(gained), len(lost)) > MAX_COMMITS:
        change.note = f"{len(gained)} commits were gained and {len(lost)} lost; the newest {MAX_COMMITS} are shown."


def _gained_and_lost(old: Source, new: Source, cache: GitCache) -> tuple[list[dict[str, str]], ...]:
    """From the copy that builds use if it has both commits, or else from one that holds commits and no files."""
    commits = str(old.commit), str(new.commit)

    def read(path: Path) -> tuple[list[dict[str, str]], ...]:
        return _log(path, *commits), _log(path, *reversed(commits))

    if new.repo == TOOL:
        return read(PACKAGE.parents[1])
    whole = cache.whole(new.repo)
    repository = whole if all(map(whole.holds, commits)) else cache.commits_only(new.repo)

    def fetch_and_read() -> tuple[list[dict[str, str]], ...]:
        for source in (new, old):
            replace(repository, url=source.repo).fetch(str(source.commit), f"commit {str(source.commit)[:12]}")
        return read(repository.path)

    return repository.use(fetch_and_read)


def _log(repository: Path, after: str, until: str) -> list[dict[str, str]]:
    entries = git(repository, "log", "--no-mailmap", "-z", "--format=%H %s", f"{after}..{until}", "--").split("\0")
    # A subject may hold a lone CR, which arrives here as a newline.
    return [{"commit": entry[:40], "subject": entry[41:].replace("\n", " ")} for entry in entries if entry]


def describe(changes: Sequence[Change], compared: Sequence[Cell]) -> Iterator[list[str]]:
    """Headings, each with the lines under it."""
    yield from (_describe(change, compared) for change in changes if change.kind != "kernel")
    kernels: dict[str, list[str]] = {"appeared": [], "vanished": [], "began to spill": []}
    for change in (change for change in changes if change.kind == "kernel"):
        what = "appeared" if change.old is None else "vanished" if change.new is None else "began to spill"
        kernels[what].append(f"{change.name}: {change.new or change.old}")
    for what, lines in kernels.items():
        more = [f"and {len(lines) - MAX_KERNELS_SHOWN} more, which --json lists"] if lines[MAX_KERNELS_SHOWN:] else []
        if lines:
            yield [f"kernels that {what}: {len(lines)}", *lines[:MAX_KERNELS_SHOWN], *more]


def _describe(change: Change, compared: Sequence[Cell]) -> list[str]:
    name = change.name if change.kind in ("torch", "rocm", "index", "cell") else f"{change.kind} {change.name}"
    old, new = (_abbreviated(value) if change.kind == "commit" else value for value in (change.old, change.new))
    if change.kind == "cell":
        return [f"{name}: {old or new}", *change.cells]
    return [
        f"{name}: {old or 'none'} -> {new or 'none'}{_where(change, compared)}",
        *(f"{each['commit'][:12]} {each['subject']}" for each in change.commits),
        *(f"dropped: {each['commit'][:12]} {each['subject']}" for each in change.dropped),
        *filter(None, [change.note]),
    ]


def _abbreviated(revision: str | None) -> str | None:
    return revision[:12] + revision[40:] if revision and " " not in revision[:40] else revision


def _where(change: Change, compared: Sequence[Cell]) -> str:
    """The axes on which the change leaves out a cell that was compared."""
    names = set(change.cells)
    touched = [cell for cell in compared if cell.name in names]
    parts = []
    for axis in ("torch", "gfx", "python"):
        values = dict.fromkeys(getattr(cell, axis) for cell in touched)
        if len(values) < len({getattr(cell, axis) for cell in compared}):
            parts.append(", ".join(values))
    return f" [{'; '.join(parts)}]" if parts else ""
