"""Precompiled headers. Most of a file's time goes into parsing torch, and a HIP file does that once for each pass.

A precompiled header names its inputs by absolute path, and a build's scratch folder does not last. So each is made in
a *replica* of that folder, which has the same links to the same files and is kept for later builds.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from . import beginnings, search_path, system, traces

if TYPE_CHECKING:
    from .formats import ExtensionsPlan

LAST_USED = "inputs.json"  # in a replica; written last, and touched at each use
_ACCOUNT = "account.json"  # in a replica: what its compiler saw, and each name that it searched for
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
# What a header can be shared across: the extension's name, the file's id, and include folders in the tree.
_OWN_FLAG = re.compile(rf"{beginnings.EXTENSION_NAME}|-cuid=|-I(?!\.\./|/|$)")
_COMPLAINT = re.compile(r"precompiled|PCH|AST file")


def changes_nothing(text: str, command: list[str], source: str, folder: Path) -> bool:
    """Whether a compiler gets the same words with this header ahead of the source as without it."""
    if beginnings.is_certain(Path(source), text):
        return True
    header, preprocessed = folder / "ahead.h", folder / "words"
    header.write_text(text, encoding="utf-8")
    words = []
    for ahead in ([], ["-include", str(header)]):
        code, _ = system.spawn([*command, *ahead, "-E", "-P", source, "-o", str(preprocessed)], folder / "said")
        if code:
            return False
        words.append(system.digest(b" ".join(preprocessed.read_bytes().split())))
    return words[0] == words[1]


def was_refused(errors: str) -> bool:
    return _COMPLAINT.search(errors) is not None


class Header:
    """The precompiled form of `text` that suits `command`, which is a compiler and its flags for one pass."""

    def __init__(
        self, plan: ExtensionsPlan, role: str, text: str, from_variables: list[str], command: list[str]
    ) -> None:
        self.role = role
        self.text = text
        self.from_variables = from_variables
        self.command = command
        self.scratch = plan["scratch"]
        self._installed = plan["installed"]
        self._shared_command = [word for word in command if not _OWN_FLAG.match(word)]
        # A toolchain may have added links of its own, such as the one to NVIDIA's libraries.
        links = {entry.name: str(entry.readlink()) for entry in Path(self.scratch).iterdir() if entry.is_symlink()}
        added = sorted((name, target) for name, target in links.items() if name not in plan["links"])
        self._links = [*plan["links"], *dict(added)]
        key = system.digest(text, plan["header_inputs"][role], plan["own_code"], added, self._deciding_flags())
        self.replica = Path(plan["replicas"], key)
        self._failure_mark = Path(self.scratch, "tmp", f"{key}.failed")

    def _deciding_flags(self) -> list[list[str]]:
        """The flags that shape the header. Of a repeated flag, only its first and its last place can matter."""
        search_paths = [f"{name}={os.environ.get(name)}" for name in search_path.VARIABLES]
        words = [*self._shared_command, *self.from_variables, *search_paths]
        flags = [word.replace(self.scratch, "") for word in words if "-prefix-map=" not in word]
        return [list(dict.fromkeys(flags)), list(dict.fromkeys(reversed(flags)))]

    @property
    def path(self) -> str:
        return str(self.replica / "first.h")

    @property
    def prefix_maps(self) -> list[str]:
        return [self._in_replica(word) for word in self.command if f"-prefix-map={self.scratch}" in word]

    def account(self, source: str) -> traces.Seen:
        """What a compiler would have seen in its place. Empty if it could not be made, or does not suit the project."""
        if self._failure_mark.exists():
            return {}
        kept = json.loads((self.replica / _ACCOUNT).read_bytes())
        folders = search_path.folders_in_tree([*self.command, *self.from_variables], f"{self.scratch}/tree")
        searches = [(folder, kept["names"]) for folder in folders]
        # Only the names that the source itself includes are sought in its own folder.
        included_directly = [name for name in kept["names"] if f"<{name}>" in self.text]
        searches.append((os.path.relpath(Path(source).parent, self.scratch), included_directly))
        accounts = [search_path.search(self.scratch, folder, names) for folder, names in searches]
        return {} if None in accounts else traces.union([kept["seen"], *filter(None, accounts)])

    def provide(self, note: Path, *, wait: bool) -> bool:
        """Make it, unless it is there and up to date. False if another compiler is doing so and we may not wait."""
        if self.is_settled():
            return True
        with system.locked(self.replica.with_suffix(".lock"), wait=wait) as held:
            if held and not self.is_settled():
                doing = note.read_text(encoding="utf-8")
                note.write_text(f"torch's headers for {self.role} code", encoding="utf-8")
                self._make()
                note.write_text(doing, encoding="utf-8")
        return held

    def is_settled(self) -> bool:
        """Whether it is up to date, or this build has found that it cannot be made."""
        return self._failure_mark.exists() or self._is_current()

    def in_scratch(self, text: str) -> str:
        """A compiler's output, as if it had read all headers itself."""
        text = re.sub(rf"{re.escape(str(self.replica))}/(tree/\.\./)?first\.h\S*", "", text)
        return text.replace(f"{self.replica}/tree/", "").replace(str(self.replica), self.scratch)

    def _in_replica(self, text: str) -> str:
        return text.replace(self.scratch, str(self.replica))

    def _make(self) -> None:
        tree, log = self.replica / "tree", self.replica / "first.log"
        shutil.rmtree(self.replica, ignore_errors=True)
        tree.mkdir(parents=True)
        for name in self._links:
            entry = Path(self.scratch, name)
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, self.replica / name, symlinks=True)
            elif os.path.lexists(entry):
                shutil.copy2(entry, self.replica / name, follow_symlinks=False)
        for name in ("first.h", "first.hip"):
            (self.replica / name).write_text(self.text, encoding="utf-8")
        command = [*map(self._in_replica, self._shared_command), "-v", *_MAKE[self.role]]
        trace = traces.Trace(self.scratch, self._installed, str(self.replica), self.replica / "first.trace")
        env = {name: self._in_replica(value) for name, value in os.environ.items()}
        env |= {**trace.environment, "TMPDIR": str(tree)}
        code, _ = system.spawn(["/usr/bin/env", "-C", str(tree), *command], log, env)
        if code == 0:
            self._keep_account(trace, log.read_text(errors="surrogateescape"))
            log.unlink()  # it repeats the flags, which may hold a password
            trace.path.unlink()
        else:
            shutil.rmtree(self.replica, ignore_errors=True)
            self._failure_mark.touch()

    def _keep_account(self, trace: traces.Trace, verbose_output: str) -> None:
        records = traces.read(trace.path)

        def names(letter: str) -> set[str]:
            paths = (path for each, path in records if each == letter)
            return set(search_path.names_as_included(paths, verbose_output, self.replica / "tree"))

        found = names(traces.READ)
        folders = {str(folder) for name in found for folder in Path(name).parents}
        missed = {name for name in names(traces.MISSED) - folders - found if not name.endswith(".gch")}
        missed |= {f"{name}/" for name in missed}  # clang gives up at a header's folder if that is absent
        first = "first.h" if self.role == "host" else "first.hip"
        seen = trace.seen(first, self.path)
        was_traced = traces.UNKNOWN not in seen.values()
        # The replica lacks the rest of the scratch folder, such as PATH, of which each file gives its own account.
        shared = ("", "..", *self._links)
        seen = {name: state for name, state in seen.items() if name.partition("/")[0] in shared}
        account = {"names": sorted(found | missed), "seen": seen}
        (self.replica / _ACCOUNT).write_text(json.dumps(account), encoding="utf-8")
        if not was_traced:
            self._failure_mark.touch()
            return
        inputs = [self._lasting_path(name) for name in seen]
        inputs += [self.path, str(self.replica / _ACCOUNT), *map(str, self.replica.glob("first.h.?ch"))]
        states = {path: _state(path) for path in inputs}
        (self.replica / LAST_USED).write_text(json.dumps(states), encoding="utf-8")

    def _lasting_path(self, name: str) -> str:
        """A path to a file of an account that does not lead through the scratch folder."""
        if name.startswith("../"):
            return os.path.normpath(Path(self.scratch, name))
        return str(self.replica / name)

    def _is_current(self) -> bool:
        try:
            states = dict(json.loads((self.replica / LAST_USED).read_bytes()))
        except (OSError, ValueError):
            return False
        if not states or any(_state(path) != state for path, state in states.items()):
            return False
        (self.replica / LAST_USED).touch()
        return True


def _state(path: str) -> list[int]:
    try:
        status = os.stat(path)  # noqa: PTH116 - thousands of calls
    except OSError:
        return []
    return [status.st_ino, *traces.signature(status)]
