"""Precompiled headers. Most of a file's time goes into parsing torch, and a HIP file does that once for each pass.

A precompiled header names its inputs by absolute path, and a build's scratch folder does not last. So each is made in
a *twin* of that folder, which has the same links to the same files and is kept for later builds.
"""

import itertools
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from . import search_path, system, traces
else:
    import search_path
    import system
    import traces

LAST_USED = "inputs.json"  # in a twin; written last, and touched at each use
_ACCOUNT = "account.json"  # in a twin: what its compiler saw, and each name that it searched for
_ONE_INCLUDE = re.compile(rb'\s*#\s*include\s*[<"]([\w/.]+)[>"]')
_RUNTIME = "hip/hip_runtime.h"
_MAKE = {
    "host": ["-x", "c++-header", "../first.h", "-o", "../first.h.gch"],
    "device": [
        "-w",
        "-S",
        "-Xclang",
        "-emit-pch",
        "-fpch-instantiate-templates",
        "../first.hip",
        "-o",
        "../first.h.pch",
    ],
}
_ROLES = {".cpp": "host", ".hip": "device"}
_FILES_THAT_PAY = {"host": 4, "device": 3}
_EXTENSION_NAME = "-DTORCH_EXTENSION_NAME="
# What a header can be shared across: the extension's name, the file's id, and include folders in the tree.
_OWN_FLAG = re.compile(rf"{_EXTENSION_NAME}|-cuid=|-I(?!\.\./|/|$)")
_COMPLAINT = re.compile(r"precompiled|PCH|AST file")


def choose_sources(extensions: Iterable[Any], roles: list[str]) -> dict[str, str]:
    """The header to precompile for each source for which enough others have the same flags and the same beginning."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
    for extension in extensions:
        for source in map(Path, extension.sources):
            role = _ROLES.get(source.suffix, "")
            if role in roles and source.is_file() and (beginning := _beginning(source, role)):
                given = extension.extra_compile_args
                own = given.get("cxx" if role == "host" else "nvcc", []) if isinstance(given, dict) else given
                flags = sorted({flag for flag in own if not flag.startswith(_EXTENSION_NAME)})
                groups[role, repr((flags, extension.define_macros))][source.as_posix()] = beginning
    chosen: dict[str, str] = {}
    for (role, _), beginnings in groups.items():
        if len(beginnings) >= _FILES_THAT_PAY[role]:
            shared = os.path.commonprefix(list(beginnings.values()))  # noqa: RUF071 - of lists
            chosen |= dict.fromkeys(beginnings, "".join(f"#include <{name}>\n" for name in shared))
    return chosen


def _beginning(source: Path, role: str) -> list[str]:
    """The headers of torch that a file starts with. Only for these does including them ahead of it change nothing."""
    code = re.sub(rb"//[^\n]*|/\*.*?\*/", b"", source.read_bytes(), flags=re.DOTALL)
    names, at = [], 0
    while found := _ONE_INCLUDE.match(code, at):
        names.append(found[1].decode())
        at = found.end()
    if role == "host":
        return names[:1] if names[:1] == ["torch/extension.h"] else []
    names = list(itertools.dropwhile(_RUNTIME.__eq__, names))
    return [_RUNTIME, names[0], *itertools.takewhile(_is_read_once, names[1:])] if names[:1] == ["ATen/ATen.h"] else []


def _is_read_once(name: str) -> bool:
    """The rest of torch may include Python.h, and a HIP file's precompiled header serves every Python."""
    header = Path("../torch/include", name)
    return name.startswith(("ATen/", "c10/")) and header.is_file() and b"#pragma once" in header.read_bytes()


def was_refused(errors: str) -> bool:
    return _COMPLAINT.search(errors) is not None


class Header:
    """The one that suits `command`, which is a compiler and its flags for one pass, and the `more` of variables."""

    def __init__(self, settings: dict[str, Any], role: str, text: str, more: list[str], command: list[str]) -> None:
        self.role, self.scratch = role, settings["scratch"]
        self.settings = settings
        self.links: list[str] = settings["links"]
        self.text, self.more, self.command = text, more, command
        self.shared = [word for word in command if not _OWN_FLAG.match(word)]
        words = (*self.shared, *more, *(f"{name}={os.environ.get(name)}" for name in search_path.VARIABLES))
        flags = [word.replace(self.scratch, "") for word in words if "-prefix-map=" not in word]
        order = [list(dict.fromkeys(each)) for each in (flags, flags[::-1])]  # the first or the last of a kind counts
        self.twin = Path(settings["twins"], system.digest(text, settings[role]["reads"], settings["own_code"], order))
        self._failure_mark = Path(self.scratch, "tmp", f"{self.twin.name}.failed")

    @property
    def path(self) -> str:
        return str(self.twin / "first.h")

    @property
    def prefix_maps(self) -> list[str]:
        return [self._in_twin(word) for word in self.command if f"-prefix-map={self.scratch}" in word]

    def account(self, source: str) -> traces.Seen:
        """What a compiler would have seen in its place. Empty if it could not be made, or does not suit the project."""
        if self._failure_mark.exists():
            return {}
        kept = json.loads((self.twin / _ACCOUNT).read_bytes())
        tree = f"{self.scratch}/tree"
        searches = [
            (folder, kept["names"]) for folder in search_path.folders_in_tree([*self.command, *self.more], tree)
        ]
        own_first = [
            name for name in kept["names"] if f"<{name}>" in self.text
        ]  # only these are sought beside the file
        searches.append((os.path.relpath(Path(source).parent, self.scratch), own_first))
        accounts = [search_path.search(self.scratch, folder, names) for folder, names in searches]
        return {} if None in accounts else traces.union([kept["seen"], *filter(None, accounts)])

    def provide(self, note: Path, *, wait: bool) -> bool:
        """Make it, unless it is there and up to date. False if another compiler is doing so and we may not wait."""
        if self._is_current():
            return True
        with system.locked(self.twin.with_suffix(".lock"), wait=wait) as held:
            if held and not self._failure_mark.exists() and not self._is_current():
                doing = note.read_text(encoding="utf-8")
                note.write_text(f"torch's headers for {self.role} code", encoding="utf-8")
                self._make()
                note.write_text(doing, encoding="utf-8")
        return held

    def in_scratch(self, text: str) -> str:
        """A compiler's output, as if it had read all headers itself."""
        text = re.sub(rf"{re.escape(str(self.twin))}/(tree/\.\./)?first\.h\S*", "", text)
        return text.replace(f"{self.twin}/tree/", "").replace(str(self.twin), self.scratch)

    def _in_twin(self, text: str) -> str:
        return text.replace(self.scratch, str(self.twin))

    def _make(self) -> None:
        tree, log = self.twin / "tree", self.twin / "first.log"
        shutil.rmtree(self.twin, ignore_errors=True)
        tree.mkdir(parents=True)
        for name in self.links:
            if (entry := Path(self.scratch, name)).is_dir() and not entry.is_symlink():
                shutil.copytree(entry, self.twin / name, symlinks=True)
            elif os.path.lexists(entry):
                shutil.copy2(entry, self.twin / name, follow_symlinks=False)
        for name in ("first.h", "first.hip"):
            (self.twin / name).write_text(self.text, encoding="utf-8")
        command = [*map(self._in_twin, self.shared), "-v", *_MAKE[self.role]]
        trace = traces.Trace(self.settings, str(self.twin), self.twin / "first.trace")
        env = {name: self._in_twin(value) for name, value in os.environ.items()} | trace.environment
        if system.spawn(["/usr/bin/env", "-C", str(tree), *command], log, env | {"TMPDIR": str(tree)})[0] == 0:
            self._keep_account(trace, log.read_text(errors="surrogateescape"))
            log.unlink()  # it repeats the flags, which may hold a password
            trace.path.unlink()
        else:
            shutil.rmtree(self.twin, ignore_errors=True)
            self._failure_mark.touch()

    def _keep_account(self, trace: traces.Trace, verbose_output: str) -> None:
        records = traces.read(trace.path)

        def names(letter: str) -> set[str]:
            paths = (path for each, path in records if each == letter)
            return set(search_path.names_as_included(paths, verbose_output, self.twin / "tree"))

        found = names(traces.READ)
        folders = {str(folder) for name in found for folder in Path(name).parents}
        missed = {name for name in names(traces.MISSED) - folders - found if not name.endswith(".gch")}
        missed |= {f"{name}/" for name in missed}  # clang gives up at a header's folder if that is absent
        first = "first.h" if self.role == "host" else "first.hip"
        seen = trace.seen(first, self.path)
        seen = {name: state for name, state in seen.items() if not name.startswith(("tree/", "first."))}
        (self.twin / _ACCOUNT).write_text(json.dumps({"names": sorted(found | missed), "seen": seen}), encoding="utf-8")
        inputs = [str((Path(self.scratch) if name.startswith("../") else self.twin) / name) for name in seen]
        inputs = [os.path.normpath(path) if path.startswith(f"{self.scratch}/../") else path for path in inputs]
        inputs += [self.path, str(self.twin / _ACCOUNT), *map(str, self.twin.glob("first.h.?ch"))]
        states = {path: _state(path) for path in inputs}
        if traces.UNKNOWN in seen.values():
            self._failure_mark.touch()
        else:
            (self.twin / LAST_USED).write_text(json.dumps(states), encoding="utf-8")

    def _inputs(self) -> dict[str, list[int]]:
        try:
            return dict(json.loads((self.twin / LAST_USED).read_bytes()))
        except (OSError, ValueError):
            return {}

    def _is_current(self) -> bool:
        inputs = self._inputs()
        if current := bool(inputs) and all(_state(path) == state for path, state in inputs.items()):
            (self.twin / LAST_USED).touch()
        return current


def _state(path: str) -> list[int]:
    try:
        status = os.stat(path)  # noqa: PTH116 - thousands of calls
    except OSError:
        return []
    return [status.st_ino, *traces.signature(status)]
