"""Asking the compiler cache for an object, and taking it only if a compiler would make the same one now.

A cache compares the headers that were read. It does not notice a new file that hides one of them or satisfies a
`__has_include`, nor the data behind an `.incbin`. So each object enters the cache with an account of every path that
its compiler touched, appended to its bytes, and the account is checked when the object comes out.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from . import system, traces

_MARK = b"\0seen by the compiler\0"  # JSON holds no zero byte
_MOST_TRIES = 8


class Compilation(NamedTuple):  # Importing dataclasses would add a fifth to the start of each launcher.
    """What the launcher tells miss.py. It passes the cache unseen, in the variable APEX_WHEELS_STEP."""

    role: str
    source: str
    as_given: bool = False  # CMake's commands are run as they are
    precompiled: str = ""  # the text of the file's precompiled header, if it gets one
    from_variables: Sequence[str] = ()  # more flags, which the compiler reads itself
    lists_headers: bool = False  # the cache wants a list of the headers
    key: str = ""  # a digest of all that the cache knows of the file, but for its headers and its targets
    only_pass: str = ""  # empty for the whole file
    bitcode: bool = False  # a device pass stops before machine code
    may_wait: bool = True  # for another compiler that is doing the same work

    def as_json(self) -> str:
        return json.dumps(self._asdict())


class Answer(NamedTuple):
    code: int
    peak_kib: int
    events: list[str]  # the words that the cache and the launcher wrote to the file in APEX_WHEELS_EVENTS
    seen: traces.Seen

    @property
    def outcome(self) -> Literal["hit", "miss", "uncached"]:
        if "compiled" not in self.events:
            return "hit"
        return "miss" if "preprocessed" in self.events or "cache_miss" in self.events else "uncached"

    def details(self, prefix: str) -> list[str]:
        """What follows the prefix in each event that has it, such as the target in `pass:gfx942`."""
        return sorted({event.removeprefix(prefix) for event in self.events if event.startswith(prefix)})


def attach(output: str, seen: traces.Seen) -> None:
    with Path(output).open("ab") as stream:
        stream.write(_MARK + json.dumps(seen, sort_keys=True).encode())


def detach(output: str) -> traces.Seen:
    content, _, account = Path(output).read_bytes().rpartition(_MARK)
    Path(output).unlink()  # it may be a hard link into the cache
    Path(output).write_bytes(content)
    return dict(json.loads(account))


def fetch(
    scratch: str,
    cache: list[str],
    command: list[str],
    identity: str,
    env: Mapping[str, str],
    errors: Path | None = None,
) -> Answer:
    """Have `cache`, which may be empty, run `command`. Equal identities must mean compilers that act alike."""
    output = command[command.index("-o") + 1]
    events = Path(scratch, "tmp", f"{system.digest(os.getpid(), output)}.events")
    for tries in range(1, _MOST_TRIES + 1):
        events.write_text("")
        variables = {
            "APEX_WHEELS_EVENTS": str(events),
            "CCACHE_STATSLOG": str(events),
            "CCACHE_COMPILERCHECK": f"string:{identity}",
            "SCCACHE_C_CUSTOM_CACHE_BUSTER": identity,
        }
        code, peak_kib = system.spawn([*cache, *command], errors, {**env, **variables})
        seen = detach(output) if code == 0 else {}
        answer = Answer(code, peak_kib, events.read_text().split(), seen)
        changed = {} if "compiled" in answer.events else traces.differences(scratch, answer.seen)
        if not changed:
            break
        # The present state gets an entry of its own, so that going back to the earlier one is a hit too.
        identity = system.digest(identity, changed)
        was_untraced = "tree" in changed
        if was_untraced or tries == _MOST_TRIES - 1:
            cache = []
    return answer
