"""Whether a wheel holds all that its JIT ops compile from."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from apex_wheels.audit.archive import Archive
from apex_wheels.audit.policy import is_external_header
from apex_wheels.binary.budget import Budget
from apex_wheels.projects.base import JitOp
from apex_wheels.system.findings import Findings, listing

# Strings are matched too, so that `//` inside one starts no comment.
_COMMENT = re.compile(r'"[^"\n]{0,4096}"|(//[^\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w+)[ \t]*(.*)", re.MULTILINE)
_HEADER = re.compile(r'"([^"]+)"|<([^>]+)>')


class _Include(NamedTuple):
    header: str
    quoted: bool  # "header" and not <header>
    unconditional: bool  # outside every #if but the include guard


def check_jit_sources(archive: Archive, ops: Iterable[JitOp], findings: Findings) -> None:
    graph = _IncludeGraph(archive)
    for op, sources, folders in ops:
        archive.budget.add_records(len(sources) + len(folders))
        absent = [path for path in sources if path not in archive.members]
        if absent:
            findings.problems.append(f"The JIT op {op} lacks its sources {listing(absent)}.")
        lacking, doubtful = graph.missing([path for path in sources if path in archive.members], folders)
        if lacking:
            findings.problems.append(f"The JIT op {op} lacks the headers {listing(lacking)}.")
        if doubtful:
            findings.not_checked.append(f"Whether the JIT op {op} needs {listing(doubtful)}, included under an #if.")


class _IncludeGraph:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._parsed: dict[str, list[_Include]] = {}
        self._by_base_name = defaultdict(list)
        for name in archive.members:
            self._by_base_name[posixpath.basename(name)].append(name)

    def missing(self, sources: list[str], folders: list[str]) -> tuple[list[str], list[str]]:
        """The headers that are surely needed and absent, and those that are absent and perhaps needed."""
        surely: dict[str, str] = {}
        perhaps: dict[str, str] = {}
        pending = [(path, True) for path in sources]
        seen = set()
        while pending:
            path, is_compiled = pending.pop()  # False where only an #if or a guess leads to the file
            if (path, is_compiled) in seen:
                continue
            seen.add((path, is_compiled))
            for header, quoted, unconditional in self._includes_of(path):
                is_needed = is_compiled and unconditional
                search_path = [posixpath.dirname(path), *folders] if quoted else folders
                if found := self._find(header, search_path):
                    pending.append((found, is_needed))
                elif quoted and not is_external_header(header):
                    # Flags can add folders that `include_paths` does not name.
                    candidates = self._find_anywhere(header)
                    pending += [(name, False) for name in candidates]
                    if not candidates:
                        absent = surely if is_needed else perhaps
                        absent.setdefault(header, f"{header} (for {path})")
        return list(surely.values()), [text for header, text in perhaps.items() if header not in surely]

    def _includes_of(self, path: str) -> list[_Include]:
        if path not in self._parsed:
            self._parsed[path] = list(_include_lines(self._archive.text(path), self._archive.budget))
        return self._parsed[path]

    def _find_anywhere(self, header: str) -> list[str]:
        namesakes = self._by_base_name[posixpath.basename(header)]
        self._archive.budget.add_records(len(namesakes))
        return [name for name in namesakes if name.endswith(f"/{header}")]

    def _find(self, header: str, folders: list[str]) -> str | None:
        self._archive.budget.add_records(1 + len(folders))
        candidates = (posixpath.normpath(posixpath.join(folder, header)) for folder in folders)
        return next((path for path in candidates if path in self._archive.members), None)


def _include_lines(text: str, budget: Budget) -> Iterator[_Include]:
    code = _COMMENT.sub(lambda match: " " if match[1] else match[0], text)
    directives = []
    for match in _DIRECTIVE.finditer(code):
        budget.add_records(1)
        if match[1] != "pragma":
            directives.append((match[1], match[2].strip()))
    guarded = len(directives) > 1 and directives[0][0] == "ifndef" and directives[1] == ("define", directives[0][1])
    depth = -1 if guarded else 0
    for keyword, argument in directives:
        if keyword in ("if", "ifdef", "ifndef"):
            depth += 1
        elif keyword == "endif":
            depth = max(depth - 1, 0)
        elif keyword == "include":
            header = _HEADER.match(argument)
            if header:
                yield _Include(header[1] or header[2], quoted=bool(header[1]), unconditional=depth == 0)
