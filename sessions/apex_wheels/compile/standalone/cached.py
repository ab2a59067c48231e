"""Asking the compiler cache for an object, and taking it only if a compiler would make the same one now.

A cache compares the headers that were read. It does not notice a new file that hides one of them or satisfies a
`__has_include`, nor the data behind an `.incbin`. So each object enters the cache with an account of every path that
its compiler touched, appended to its bytes, and the account is checked when the object comes out.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__:
    from . import system, traces
else:
    import system
    import traces

_MARK = b"\0seen by the compiler\0"  # JSON holds no zero byte
_MOST_TRIES = 8


@dataclass(frozen=True)
class Answer:
    code: int
    peak_kib: int
    events: list[str]  # the words that the cache and the launcher wrote to the file in APEX_WHEELS_EVENTS
    seen: traces.Seen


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
        answer = Answer(code, peak_kib, events.read_text().split(), {} if code else detach(output))
        changed = {} if "compiled" in answer.events else traces.differences(scratch, answer.seen)
        if not changed:
            break
        # The present state gets an entry of its own, so that going back to the earlier one is a hit too.
        identity = system.digest(identity, changed)
        if "tree" in changed or tries == _MOST_TRIES - 1:
            cache = []
    return answer
