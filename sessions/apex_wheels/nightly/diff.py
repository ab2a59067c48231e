"""What changed between two locks or manifests."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from apex_wheels.audit import AuditReport
from apex_wheels.audit.kernel_diff import kernel_changes, report_in
from apex_wheels.nightly.facts import RunFacts
from apex_wheels.plan.credentials import restore_withheld
from apex_wheels.plan.setup import Setup
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.published import Published
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import TOOL, Lock, Source
from apex_wheels.records.manifest import Manifest, WheelFile
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.system.git import git
from apex_wheels.system.git_cache import GitCache
from apex_wheels.system.model import read_json
from apex_wheels.system.workspace import PACKAGE, typed_path

MAX_COMMITS = 50
MAX_DOWNLOAD_BYTES = 2**28  # of an earlier wheel, for its kernels

CommitList = list[dict[str, str]]  # each with its "commit" and its "subject"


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

    @property
    def wheel(self) -> WheelFile | None:
        return self.manifest.wheel if self.manifest else None

    def report(self) -> AuditReport | None:
        return report_in(self.folder, self.wheel) if self.folder and self.wheel else None

    @property
    def cells(self) -> list[Cell]:
        return [entry.cell for entry in self.lock.cells.values()]


@dataclass
class Difference:
    kind: str  # commit, origin, patch, torch, rocm, package, index, machine, setting, problem, cell, kernel
    name: str
    old: str | None
    new: str | None
    cells: list[str] = field(default_factory=list)
    commits: CommitList = field(default_factory=list)  # gained, newest first
    dropped: CommitList = field(default_factory=list)  # lost, as by a forced push or a pin moved back
    note: str = ""


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]
    cells: list[Cell]  # those that both sides have
    since: datetime | None  # None if the channel has no wheel of these cells
    until: datetime
    channel: str = ""  # set if the earlier side is a channel


def compare(old: str, new: str, to: str) -> Comparison:
    """`new` is the path of a lock, a manifest or a result folder. `old` is such a path, or a channel's name."""
    setup = Setup.load()
    config = setup.config
    git_cache = config.git_cache(setup.workspace.cache)
    after = Run.read(typed_path(new))
    channel = old.strip().lower()
    if channel in config.channels:
        destination = Destination.choose(config, setup.workspace, channel, to or None)
        with Published.open(destination) as published:
            last_good = published.last_good(after.lock)
            differences = _since_published(last_good, published, after, git_cache)
        since = min((manifest.lock.created for manifest in last_good.values()), default=None)
        cells = [cell for cell in after.cells if cell in last_good]
        return Comparison(differences, cells, since, after.lock.created, channel)
    if to:
        raise UsageError(f"--to needs a channel, and {old} is not one.", f"Name one of {', '.join(config.channels)}.")
    before = Run.read(typed_path(old))
    earlier_cells = set(before.cells)
    cells = [cell for cell in after.cells if cell in earlier_cells]
    return Comparison(_between_runs(before, after, git_cache), cells, before.lock.created, after.lock.created)


def _between_runs(old: Run, new: Run, cache: GitCache) -> list[Difference]:
    both_built = bool(old.manifest and new.manifest)
    before = _earlier_facts(old, new)
    after = RunFacts(new.lock, new.manifest if both_built else None)
    found = _differences([(before, *cells) for cells in _pairs(old, new)], after, cache)
    if not old.manifest and not new.manifest:
        if added := [name for name in new.lock.cells if name not in old.lock.cells]:
            found.append(Difference("cell", "cells", None, f"{len(added)} added", added))
        if removed := [name for name in old.lock.cells if name not in new.lock.cells]:
            found.append(Difference("cell", "cells", f"{len(removed)} removed", None, removed))
    if old.wheel and new.wheel and old.wheel != new.wheel:
        found += _kernels(old, new)
    return found


def _since_published(old: Mapping[Cell, Manifest], published: Published, new: Run, cache: GitCache) -> list[Difference]:
    """Compare each cell with its own last wheel, so that one which has long been failing hides no other."""
    pairs = [(_earlier_facts(Run(manifest.lock, manifest), new), cell, cell) for cell, manifest in old.items()]
    found = _differences(pairs, RunFacts(new.lock, new.manifest), cache)
    if unseen := [cell.name for cell in new.cells if cell not in old]:
        found.append(Difference("cell", "cells", None, f"{len(unseen)} with no earlier wheel", unseen))
    for manifest in old.values():
        wheel = manifest.wheel
        if wheel and new.wheel and wheel != new.wheel:
            with tempfile.TemporaryDirectory() as folder:
                if wheel.size <= MAX_DOWNLOAD_BYTES:
                    Path(folder, wheel.name).write_bytes(published.wheel(manifest.gfx, wheel.name))
                found += _kernels(Run(manifest.lock, manifest, Path(folder)), new)
    return found


def _earlier_facts(old: Run, new: Run) -> RunFacts:
    # A published manifest withholds private values. One that the new run has too has not changed.
    lock = restore_withheld(old.lock, new.lock, ())
    return RunFacts(lock, old.manifest if new.manifest else None)


def _kernels(old: Run, new: Run) -> list[Difference]:
    before, after = old.report(), new.report()
    changes = kernel_changes(before, after) if before and after else ()
    return [Difference("kernel", *change, [cell.name for cell in new.cells]) for change in changes]


def _differences(pairs: Iterable[tuple[RunFacts, Cell, Cell]], new: RunFacts, cache: GitCache) -> list[Difference]:
    """Return each difference once, with the cells that it touches."""
    found: dict[tuple[str | None, ...], Difference] = {}
    for old, old_cell, new_cell in pairs:
        before, after = old.of(old_cell), new.of(new_cell)
        is_broken = old.lock.problem_of(old_cell) or new.lock.problem_of(new_cell)
        for kind, name in dict.fromkeys([*after, *before]):
            was, now = before.get((kind, name)), after.get((kind, name))
            # A cell that could not be locked lacks facts, which does not mean that they have changed.
            is_unknown = is_broken and kind != "problem" and None in (was, now)
            if was == now or is_unknown:
                continue
            key = (kind, name, was, now)
            if key not in found:
                found[key] = Difference(kind, name, was, now)
                if kind == "commit" and was and now:
                    sources = _source(old.lock, old_cell, name), _source(new.lock, new_cell, name)
                    _add_subjects(found[key], *sources, cache)
            found[key].cells.append(new_cell.name)
    return list(found.values())


def _pairs(old: Run, new: Run) -> list[tuple[Cell, Cell]]:
    if shared := [(cell, cell) for cell in new.cells if cell.name in old.lock.cells]:
        return shared
    if len(old.cells) == len(new.cells) == 1:
        return [(old.cells[0], new.cells[0])]
    raise UsageError("The two files have no cell in common.", "To compare two different cells, name their manifests.")


def _source(lock: Lock, cell: Cell, name: str) -> Source:
    return lock.tool if name == TOOL else lock.sources_of(cell).projects[name]


def _add_subjects(change: Difference, old: Source, new: Source, cache: GitCache) -> None:
    if not old.commit or not new.commit or old.commit == new.commit or old.sha256 or new.sha256:
        return
    try:
        gained, lost = _gained_and_lost(old, new, cache)
    except ApexWheelsError as error:
        change.note = f"The commit subjects cannot be fetched: {' '.join(error.cause.split())}"
        return
    change.commits, change.dropped = gained[:MAX_COMMITS], lost[:MAX_COMMITS]
    if max(len(gained), len(lost)) > MAX_COMMITS:
        change.note = f"{len(gained)} commits were gained and {len(lost)} lost; the newest {MAX_COMMITS} are shown."


def _gained_and_lost(old: Source, new: Source, cache: GitCache) -> tuple[CommitList, CommitList]:
    """Read the copy that builds use if it has both commits, or else one that holds commits and no files."""
    commits = str(old.commit), str(new.commit)

    def read(path: Path) -> tuple[CommitList, CommitList]:
        return _log(path, *commits), _log(path, *reversed(commits))

    if new.repo == TOOL:
        return read(PACKAGE.parents[1])
    whole = cache.whole(new.repo)
    repository = whole if all(map(whole.holds, commits)) else cache.commits_only(new.repo)

    def fetch_and_read() -> tuple[CommitList, CommitList]:
        for source in (new, old):
            replace(repository, url=source.repo).fetch(str(source.commit), f"commit {str(source.commit)[:12]}")
        return read(repository.path)

    return repository.use(fetch_and_read)


def _log(repository: Path, after: str, until: str) -> CommitList:
    entries = git(repository, "log", "--no-mailmap", "-z", "--format=%H %s", f"{after}..{until}", "--").split("\0")
    # A subject may hold a lone CR, which arrives here as a newline.
    return [{"commit": entry[:40], "subject": entry[41:].replace("\n", " ")} for entry in entries if entry]
