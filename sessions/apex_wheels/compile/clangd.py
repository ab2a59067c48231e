"""`compile_commands.json`: a build's commands, turned into ones with which clangd can read a person's own files."""

import contextlib
import functools
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

from apex_wheels.compile.originals import Originals, own_folder
from apex_wheels.compile.progress import project_files
from apex_wheels.compile.standalone import cuda_names
from apex_wheels.compile.standalone.formats import CompiledFile
from apex_wheels.plan.job import Job
from apex_wheels.plan.tools import Tools
from apex_wheels.records.cell import branch_label
from apex_wheels.system import process
from apex_wheels.system.environments import shared_environment
from apex_wheels.system.git import git
from apex_wheels.system.redaction import redact
from apex_wheels.system.workspace import fingerprint, sha256_of, write_atomic

DATABASE = "compile_commands.json"
_COPIES = "clangd"  # beside it: the headers that lay in the build's scratch folder
# Only these change what a file means. clangd would refuse many of the others, such as nvcc's.
_WITH_PATH = re.compile(r"(-I|-isystem|-iquote|-idirafter|-include|-imacros)=?(.*)")
_WITH_MACRO = re.compile(r"(-D|-U)(.*)", re.DOTALL)
_PLAIN = re.compile(r"-(-?std=.*|xc|fopenmp|pthread)")
_GPU_CODE = re.compile(rb"__(device|global)__")


class DatabaseEntry(TypedDict):
    directory: str
    file: str
    arguments: list[str]


def write_database(job: Job, tools: Tools, tree: Path, *, finished: bool) -> None:
    """Files that a failed build did not get to keep their entries of the last one."""
    originals, root, database = Originals.of(job.source, tree), _edited_in(job), job.result.path / DATABASE
    lasting = functools.cache(lambda path: _lasting(Path(path), tree, root, job.result.path / _COPIES))
    entries: dict[str, DatabaseEntry] = {}
    if not finished:
        for entry in _read(database):
            if entry["directory"] == str(root) and (tree / os.path.relpath(entry["file"], root)).is_file():
                entries[entry["file"]] = entry

    def add(name: Path, flags: list[str]) -> None:
        arguments = ["clang" if name.suffix == ".c" else "clang++", *flags, "-c", str(root / name)]
        entries[str(root / name)] = {"directory": str(root), "file": str(root / name), "arguments": arguments}

    files = project_files(tree.parent)
    by_folder: dict[Path, list[str]] = {}
    everywhere = _flags_for_all(tools, job.workspace.cache) if files else []
    for file in files:
        if name := originals.name_of(Path(file["directory"], file["source"])):
            for_gpu = job.toolchain.clangd_flags(tools.sdk, job.family.targets) if file["role"] == "device" else []
            flags = [*everywhere, *for_gpu, *_meaningful(file, lasting)]
            add(name, flags)
            if for_gpu:
                by_folder |= dict.fromkeys(name.parents, flags)
    # For a file without an entry, clangd borrows a neighbour's flags but takes the language from the suffix.
    for name in _gpu_sources(tree) if by_folder else ():
        if str(root / name) not in entries:
            add(name, next(by_folder[folder] for folder in name.parents if folder in by_folder))
    if entries:
        _write(database, list(entries.values()))
        offer_database(job)


def offer_database(job: Job, *, moved: bool = False) -> None:
    """Link the job's database into the work folder. With `moved`, a reused wheel's sources now lie elsewhere."""
    own, link = job.result.path / DATABASE, job.workspace.root / DATABASE
    if moved:
        _move_sources(own, str(_edited_in(job)))
    if own.exists() and (link.is_symlink() or not link.exists()):  # a file there is the user's
        partial = link.with_name(f".{uuid.uuid4().hex}.partial")
        with contextlib.suppress(OSError):  # some file systems have no links
            partial.symlink_to(own.relative_to(link.parent))
            partial.replace(link)


def _move_sources(database: Path, now: str) -> None:
    entries = _read(database)
    if not entries:
        return
    before = entries[0]["directory"]

    def move(text: str) -> str:
        return now + text.removeprefix(before) if f"{text}/".startswith(f"{before}/") else text

    for entry in entries:
        entry["directory"] = move(entry["directory"])
        entry["file"] = move(entry["file"])
        entry["arguments"] = [move(word) for word in entry["arguments"]]
    _write(database, entries)


def _gpu_sources(tree: Path) -> Iterator[Path]:
    for name in map(Path, git(tree, "ls-files", "-z", "--", "*.cu", "*.cuh", "*.h", "*.hpp").split("\0")):
        if (tree / name).is_file() and (name.suffix in (".cu", ".cuh") or _GPU_CODE.search((tree / name).read_bytes())):
            yield name


def _edited_in(job: Job) -> Path:
    return own_folder(job.source) or job.workspace.tree(job.project.name, branch_label(job.cell.torch))


def _read(database: Path) -> list[DatabaseEntry]:
    try:
        return [
            DatabaseEntry(directory=entry["directory"], file=entry["file"], arguments=entry["arguments"])
            for entry in json.loads(database.read_bytes())
        ]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _write(database: Path, entries: list[DatabaseEntry]) -> None:
    lines = ",\n".join(json.dumps(entry) for entry in sorted(entries, key=lambda entry: entry["file"]))
    write_atomic(database, f"[\n{redact(lines)}\n]\n".encode())


def _meaningful(file: CompiledFile, lasting: Callable[[str], Path | None]) -> Iterator[str]:
    words = iter(file["command"][1:])
    for word in words:
        if found := _WITH_PATH.fullmatch(word):
            given = found[2] or next(words, "")
            path = lasting(str(Path(file["directory"], given)))
            if path or found[1] == "-include":  # whose file may be one on the include path
                yield from (found[1], str(path or given))
        elif found := _WITH_MACRO.fullmatch(word):
            yield found[1] + (found[2] or next(words, ""))
        elif _PLAIN.fullmatch(word):
            yield word


def _lasting(path: Path, tree: Path, root: Path, copies: Path) -> Path | None:
    """Where the file or folder can be found once the scratch folder is gone. This may copy it."""
    real, tree = path.resolve(), tree.resolve()
    if not real.exists():
        return None
    if real.is_relative_to(tree):
        return root / real.relative_to(tree)
    if not real.is_relative_to(tree.parent) or real == tree.parent:
        return real
    copy = copies / real.relative_to(tree.parent)
    shutil.rmtree(copy, ignore_errors=True)
    copy.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copytree(real, copy, symlinks=True) if real.is_dir() else shutil.copy(real, copy))


def _flags_for_all(tools: Tools, cache: Path) -> list[str]:
    flags = tools.host.flags_for_clang(str(tools.host.pinned_folder))
    if not (tools.toolchain.needs_hipify and tools.python.torch):
        return flags
    script, torch = Path(cuda_names.__file__), tools.python.torch

    def fill(folder: Path) -> Path:
        process.run([tools.python.executable, "-I", "-B", script, torch.folder, folder])
        return folder / cuda_names.NAMES

    names = shared_environment(cache / "headers" / fingerprint(torch.version, sha256_of(script)), fill)
    return [*flags, "-I", str(names.parent), "-include", str(names)]
