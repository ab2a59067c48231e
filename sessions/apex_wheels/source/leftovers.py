"""CUDA names that hipify did not convert, in code that a ROCm build compiles."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from apex_wheels.system.preprocessor import DIRECTIVE, Truth, condition_of, holds

_LIBRARIES = "cuda|cublas|cudnn|curand|cusparse|cusolver|cufft|nvrtc|nvtx"
_CUDA_NAME = re.compile(
    rf"\b(?:(?:{_LIBRARIES})[A-Z]\w*"
    r"|(?:CUBLAS|CUBLASLT|CUDNN|CURAND|CUSPARSE|CUSOLVER|CUFFT|CUDA_[RC]|CUDA_ERROR|CU)_[A-Z0-9_]+"
    r"|CU(?:device|deviceptr|stream|event|context|module|function|result))\b"
)
_CUDA_HEADER = re.compile(rf"#\s*include\s*[<\"]((?:{_LIBRARIES})\w*\.h|cuda/[\w/]+)[>\"]")
_NOT_CODE = re.compile(
    r'^[ \t]*#[ \t]*include[ \t]*"[^"\n]*"|//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL | re.MULTILINE
)
_CONTINUED_IF = re.compile(r"^[ \t]*#[ \t]*(?:if|elif)\b(?:.*\\\n)+.*", re.MULTILINE)
_DEFINED_FOR_ROCM = {
    **dict.fromkeys(("USE_ROCM", "__HIP_PLATFORM_AMD__", "HIP_VERSION", "ROCM_VERSION", "__HIPCC__", "__HIP__"), True),
    **dict.fromkeys(("__NVCC__", "__CUDA_ARCH__", "CUDART_VERSION", "__HIP_PLATFORM_NVIDIA__", "_WIN32"), False),
}


@dataclass(frozen=True)
class Leftover:
    file: str
    line: int
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.name}"


def find_leftovers(file: str, original: str, converted: str) -> list[Leftover]:
    """Lines are the original's, since that is the file to patch."""
    remaining = {name for _, name in _cuda_names(converted)}
    if not remaining:
        return []
    return [Leftover(file, line, name) for line, name in _cuda_names(original) if name in remaining]


def _cuda_names(text: str) -> Iterator[tuple[int, str]]:
    def blank(match: re.Match[str]) -> str:
        return match[0] if match[0].lstrip().startswith("#") else " " + "\n" * match[0].count("\n")

    def join(directive: re.Match[str]) -> str:
        return directive[0].replace("\\\n", " ") + "\n" * directive[0].count("\n")

    for number, line in _live_lines(_CONTINUED_IF.sub(join, _NOT_CODE.sub(blank, text))):
        for name in dict.fromkeys(_CUDA_HEADER.findall(line) or _CUDA_NAME.findall(line)):
            yield number, name


def _live_lines(code: str) -> Iterator[tuple[int, str]]:
    """Lines outside the `#if` branches that ROCm certainly skips."""
    branches: list[list[Truth]] = []  # for each open #if, the conditions of its branches so far
    for number, line in enumerate(code.split("\n"), 1):
        directive = DIRECTIVE.match(line)
        if not directive:
            if all(seen[-1] is not False and True not in seen[:-1] for seen in branches):
                yield number, line
            continue
        word, rest = directive.groups()
        truth = holds(condition_of(word, rest), _DEFINED_FOR_ROCM)
        if word.startswith("if"):
            branches.append([truth])
        elif branches and word == "endif":
            branches.pop()
        elif branches:
            branches[-1].append(truth)
