"""Precompiled headers. Most of a file's time goes into parsing torch, and a HIP file does that once for each pass.

A precompiled header names its inputs by absolute path, and a build's scratch folder does not last. So each is made in
a *twin* of that folder, which has the same links to the same files and is kept for later builds.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from . import beginnings, search_path, system, traces
else:
    import beginnings
    import search_path
    import system
    import traces

LAST_USED = "inputs.json"  # in a twin; written last, and touched at each use
_ACCOUNT = "account.json"  # in a twin: what its compiler saw, and each name that it searched for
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


choose_sources = beginnings.choose_sources


def changes_nothing(text: str, command: list[str], source: str, folder: Path) -> bool:
    """Whether a compiler gets the same words with this header ahead of the source as without it."""
    if beginnings.is_certain(Path(source), text):
        return True
    header, words = folder / "ahead.h", []
    header.write_text(text, encoding="utf-8")
    for ahead in ([], ["-include", str(header)]):
        if system.spawn([*command, *ahead, "-E", "-P", source, "-o", str(folder / "words")], folder / "said")[0]:
            return False
        words.append(system.digest(b" ".join((folder / "words").read_bytes().split())))
    return words[0] == words[1]


def was_refused(errors: str) -> bool:
    return _COMPLAINT.search(errors) is not None


class Header:
    """The one that suits `command`, which is a compiler and its flags for one pass, and the `more` of variables."""

    def __init__(self, settings: dict[str, Any], role: str, text: str, more: list[str], command: list[str]) -> None:
        self.role, self.scratch = role, settings["scratch"]
        self.settings = settings
        # A toolchain may have added links of its own, such as the one to NVIDIA's libraries.
        links = {entry.name: str(entry.readlink()) for entry in Path(self.scratch).iterdir() if entry.is_symlink()}
        added = sorted((name, target) for name, target in links.items() if name not in settings["links"])
        self.links: list[str] = [*settings["links"], *dict(added)]
        self.text, self.more, self.command = text, more, command
        self.shared = [word for word in command if not _OWN_FLAG.match(word)]
        words = (*self.shared, *more, *(f"{name}={os.environ.get(name)}" for name in search_path.VARIABLES))
        flags = [word.replace(self.scratch, "") for word in words if "-prefix-map=" not in word]
        order = [list(dict.fromkeys(each)) for each in (flags, flags[::-1])]  # the first or the last of a kind counts
        self.twin = Path(
            settings["twins"], system.digest(text, settings[role]["reads"], settings["own_code"], added, order)
        )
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
