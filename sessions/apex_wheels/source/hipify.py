"""CUDA to HIP with the target torch's own hipify, or with the tree's own script, as a commit of its own."""

import json
import logging
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.source.leftovers import Leftover, find_leftovers
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import git
from apex_wheels.system.interpreters import Interpreter
from apex_wheels.system.workspace import fingerprint

logger = logging.getLogger(__name__)
HIPIFY_SUBJECT = "Hipify (generated: patch the originals)"
_SCRIPT = Path(__file__).with_name("standalone") / "run_hipify.py"
_SUFFIXES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp")


@dataclass(frozen=True)
class HipifyReport:
    converted: dict[str, str]  # original -> generated
    leftovers: list[Leftover]
    commit: str
    by_script: str = ""  # what a script did; it does not say which file came from which

    def summary(self) -> str:
        if self.by_script:
            return self.by_script
        return f"{len(self.converted)} files converted"

    def lines(self) -> list[str]:
        converted = [f"converted {original} -> {generated}" for original, generated in self.converted.items()]
        return converted + [f"left over {found}" for found in self.leftovers]


def hipify(tree: Path, python: Interpreter, log: Path | None = None) -> HipifyReport:
    sources = _read_sources(tree)
    outputs = _run_torchs_hipify(tree, list(sources), python, log)
    leftovers = []
    for name, original in sources.items():
        if name in outputs:
            leftovers += find_leftovers(name, original, (tree / outputs[name]).read_text(encoding="utf-8"))
    converted = {original: new for original, new in sorted(outputs.items()) if new != original}
    if not converted:
        _refuse_if_cuda(tree, "Hipify")
    report = HipifyReport(converted, leftovers, _commit(tree, log))
    if log:
        with log.open("a", encoding="utf-8") as stream:
            stream.writelines(f"{line}\n" for line in report.lines())
    return report


def hipify_by_script(tree: Path, script: str, log: Path | None = None) -> HipifyReport:
    """PyTorch's script needs only the standard library, so this tool's own Python runs it."""
    if not (tree / script).is_file():
        raise StageFailed(f"The tree has no {script}.", "Check `hipify` and `hipify_script` in the project's recipe.")
    process.run([sys.executable, "-E", "-B", "-Xutf8", tree / script], cwd=tree, log=log)
    commit = _commit(tree, log)
    kinds = [line[0] for line in git(tree, "diff-tree", "--no-commit-id", "--name-status", "-r", commit).splitlines()]
    if not kinds:
        _refuse_if_cuda(tree, script)
        logger.warning("%s changed no file", script)
    return HipifyReport({}, [], commit, f"{script} changed {kinds.count('M')} files and added {kinds.count('A')}")


def _run_torchs_hipify(tree: Path, names: list[str], python: Interpreter, log: Path | None) -> dict[str, str]:
    """Returns the file that each was converted to."""
    assert python.torch is not None
    with tempfile.TemporaryDirectory() as scratch:
        files, result = Path(scratch, "files.json"), Path(scratch, "result.json")
        files.write_text(json.dumps(names), encoding="utf-8")
        arguments = [python.torch.folder, files, result]
        process.run([python.executable, "-I", "-B", "-Xutf8", _SCRIPT, *arguments], cwd=tree, log=log)
        return dict(json.loads(result.read_bytes()))


def _refuse_if_cuda(tree: Path, converter: str) -> None:
    if example := git(tree, "ls-files", "-z", "--", "*.cu").partition("\0")[0]:
        raise StageFailed(
            f"{converter} converted no file, though the tree has CUDA sources such as {example}.",
            'If they are converted already, or the build converts them itself, set `hipify = "none"` in the recipe.',
        )


def _commit(tree: Path, log: Path | None) -> str:
    git(tree, "add", "--all", "--force", log=log)  # .gitignore hides generated files
    message = f"{HIPIFY_SUBJECT}\n\n{_seal(tree, 'HEAD', git(tree, 'write-tree'))}"
    git(tree, "commit", "--quiet", "--allow-empty", "--message", message, log=log)
    return git(tree, "rev-parse", "HEAD")


def is_as_generated(tree: Path, commit: str) -> bool:
    """Whether nobody has amended hipify's commit. It may have been rebased."""
    return _seal(tree, f"{commit}^", commit) in git(tree, "show", "--no-patch", "--format=%b", commit)


def _seal(tree: Path, before: str, after: str) -> str:
    """A line for the commit message, with a digest of the changes that a rebase leaves as it is."""
    lines = git(tree, "diff-tree", "--patch", "--unified=0", before, after).split("\n")
    return f"Changes: {fingerprint([line for line in lines if not line.startswith(('@@ ', 'index '))])}"


def _read_sources(tree: Path) -> dict[str, str]:
    sources = {}
    for name in git(tree, "ls-files", "-z").split("\0"):
        if name.endswith(_SUFFIXES) and not (tree / name).is_symlink():
            try:
                sources[name] = (tree / name).read_text(encoding="utf-8")
            except UnicodeDecodeError:
                logger.warning("%s is not UTF-8, which hipify cannot read; it is not converted", name)
    return sources
