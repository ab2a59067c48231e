"""Whether an extension launches kernels of its own. hipcc leaves no GPU code in one that only calls BLAS or RCCL."""

import re
from pathlib import Path
from typing import Any

_COMMENT_OR_STRING = re.compile(rb'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LAUNCH = re.compile(rb"<<<|Launch(Cooperative)?Kernel")
_INCLUDE = re.compile(rb'#\s*include\s*[<"]([^>"\n]+)')


def device_sources(extension: Any) -> list[Path]:
    return [Path(source) for source in extension.sources if source.endswith((".cu", ".hip"))]


def without_comments(code: bytes) -> bytes:
    """Each line keeps its number."""
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or b" " + b"\n" * match[0].count(b"\n"), code)


def launches_kernels(extension: Any, tree: Path) -> bool:
    """Reads the device sources and the headers that they reach inside the tree."""
    tree = tree.resolve()
    pending, seen = device_sources(extension), set()
    while pending:
        path = pending.pop().resolve()
        if path in seen or not path.is_relative_to(tree) or not path.is_file():
            continue
        seen.add(path)
        code = without_comments(path.read_bytes())
        if _LAUNCH.search(code):
            return True
        folders = [path.parent, *map(Path, extension.include_dirs)]
        pending += [folder / name.decode(errors="replace") for name in _INCLUDE.findall(code) for folder in folders]
    return False


def needs_gpu_code(extension: Any, tree: Path = Path(), *, required: bool) -> bool:
    """With `required`, a device source is enough, even if no launch is found in it."""
    return bool(device_sources(extension)) and (required or launches_kernels(extension, tree))
