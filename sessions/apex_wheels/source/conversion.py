"""Running torch's hipify. The last result for each project and torch is kept, as every cell of a matrix needs it."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.source import leftovers
from apex_wheels.system import preprocessor, process
from apex_wheels.system.git import git
from apex_wheels.system.interpreters import Interpreter
from apex_wheels.system.workspace import exclusive, fingerprint, sha256_of, write_atomic

_SCRIPT = Path(__file__).with_name("standalone") / "run_hipify.py"
_OWN_CODE = (_SCRIPT, Path(leftovers.__file__), Path(preprocessor.__file__))  # which decides what is kept
_LINK_MODE = "120000"


@dataclass(frozen=True)
class Conversion:
    of: str  # a digest of the sources and of the converter
    outputs: dict[str, str]  # original -> generated
    texts: dict[str, str]  # of the files that hipify wrote
    leftovers: list[tuple[str, int, str]]


def convert(tree: Path, sources: dict[str, str], python: Interpreter, kept: Path, log: Path | None) -> Conversion:
    """Convert `sources`, a map from path to text, or repeat the conversion in the file `kept` if that is the same."""
    assert python.torch is not None
    scripts = [*_OWN_CODE, *(python.torch.folder / "utils" / "hipify").glob("*.py")]
    files = git(tree, "ls-files", "--stage", "-z")
    links = [tree / row.partition("\t")[2] for row in files.split("\0") if row.startswith(_LINK_MODE)]
    key = fingerprint(sorted(map(sha256_of, scripts)), files)
    key_covers_all = all(link.resolve().is_relative_to(tree.resolve()) for link in links)
    with exclusive(kept, quietly=True):
        earlier = _read(kept)
        if earlier and earlier.of == key and key_covers_all:
            for name, text in earlier.texts.items():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).write_bytes(os.fsencode(text))
            return earlier
        outputs = _run_hipify(tree, list(sources), python.executable, python.torch.folder, log)
        written = git(tree, "ls-files", "-z", "--others", "--modified").split("\0")
        texts = {name: os.fsdecode((tree / name).read_bytes()) for name in written if (tree / name).is_file()}
        conversion = Conversion(key, outputs, texts, _leftovers(tree, sources, outputs))
        write_atomic(kept, json.dumps(vars(conversion)).encode())
        return conversion


def _read(kept: Path) -> Conversion | None:
    try:
        return Conversion(**json.loads(kept.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _leftovers(tree: Path, sources: dict[str, str], outputs: dict[str, str]) -> list[tuple[str, int, str]]:
    places = []
    for name, original in sources.items():
        if name in outputs:
            converted = (tree / outputs[name]).read_text(encoding="utf-8")
            left = leftovers.find_leftovers(name, original, converted)
            places += [(found.file, found.line, found.name) for found in left]
    return places


def _run_hipify(tree: Path, names: list[str], python: Path, torch: Path, log: Path | None) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        files, result = Path(scratch, "files.json"), Path(scratch, "result.json")
        files.write_text(json.dumps(names), encoding="utf-8")
        process.run([python, "-I", "-B", "-Xutf8", _SCRIPT, torch, files, result], cwd=tree, log=log)
        return dict(json.loads(result.read_text(encoding="utf-8")))
