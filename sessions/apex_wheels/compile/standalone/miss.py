"""The cache missed. Flags added here are hidden from it, and are part of the compiler's identity instead."""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from . import cached, dependencies, passes, precompile, system, traces
else:
    import cached
    import dependencies
    import passes
    import precompile
    import system
    import traces

Settings = dict[str, Any]
Outcome = tuple[int, traces.Seen]  # the exit code, and what was seen if that is 0


@dataclass(frozen=True)
class Step:
    role: str
    source: str
    as_given: bool = False  # CMake's commands are run as they are
    precompiled: str = ""  # the text of its header, if it gets one
    from_variables: tuple[str, ...] = ()  # more flags, which the compiler reads itself
    listed: bool = False  # the cache wants a list of the headers
    key: str = ""  # all that the cache knows of it, but for its headers and its targets
    only: str = ""  # the one pass to compile
    bitcode: bool = False  # a device pass stops before machine code
    wait: bool = True


def compile_for_real(settings: Settings, arguments: list[str]) -> int:
    step = Step(**json.loads(os.environ["APEX_WHEELS_STEP"]))
    arguments, header_list = dependencies.take_from(arguments) if step.listed else (arguments, "")
    at = arguments.index("-o")
    output = arguments[at + 1]
    flags = [word for word in arguments[:at] + arguments[at + 2 :] if word not in ("-c", step.source)]
    with _job_slot(settings, step), tempfile.TemporaryDirectory(dir=Path(settings["scratch"], "tmp")) as name:
        errors = Path(name, "errors")
        if step.as_given:
            code, seen = _traced(settings, step, [os.environ["APEX_WHEELS_COMPILER"], *arguments], output, errors)
        elif joining := _plan_passes(settings, step, flags, Path(name)):
            code, seen = _compile_in_passes(settings, step, flags, output, joining, Path(name))
        else:
            code, seen = _compile(settings, step, flags, output, errors)
        sys.stderr.buffer.write(errors.read_bytes() if errors.exists() else b"")
    if code == 0:
        cached.attach(output, seen)
        if header_list:
            paths = (os.path.join(os.path.relpath(settings["scratch"]), name) for name in traces.files_read(seen))  # noqa: PTH118
            dependencies.write(Path(header_list), paths)
    return code


@contextlib.contextmanager
def _job_slot(settings: Settings, step: Step) -> Iterator[None]:
    """Only a miss waits for one. A pass runs in a slot that its file holds."""
    if step.only:
        yield
        return
    with system.job_slot(Path(settings["slots"]), settings["jobs"]):
        Path(os.environ["APEX_WHEELS_NOTE"]).write_text(Path(step.source).name, encoding="utf-8")
        _tell(f"began:{time.monotonic()}")
        yield


def _plan_passes(settings: Settings, step: Step, flags: list[str], folder: Path) -> passes.Joining | None:
    compiler = settings[step.role]
    if step.only or step.role != "device" or compiler["type"] != "clang":
        return None
    try:
        return passes.plan([compiler["compiler"], *flags, *compiler["hidden_flags"]], step.from_variables, folder)
    except passes.CannotSplit as reason:
        _tell(f"whole:{reason}")
        return None


def _compile_in_passes(
    settings: Settings, step: Step, flags: list[str], output: str, joining: passes.Joining, folder: Path
) -> Outcome:
    compiler, names, flags = settings[step.role], passes.names(flags), passes.without_targets(flags)
    seen_by_pass: dict[str, traces.Seen] = {}

    def run(name: str, wait: bool) -> int:
        one = replace(step, only=name, bitcode=joining.takes_bitcode, wait=wait)
        part, errors = os.path.relpath(folder / name), folder / f"{name}.log"
        if not step.listed:
            code, seen_by_pass[name] = _compile(settings, one, flags, f"{part}.o", errors)
            return code
        # ccache turns itself off for the programs that it starts.
        env = {variable: value for variable, value in os.environ.items() if variable != "CCACHE_DISABLE"}
        env["APEX_WHEELS_STEP"] = json.dumps(asdict(one))
        env["APEX_WHEELS_PREPROCESSING"] += f" {' '.join(passes.choosing(name))}"
        identity = f"{os.environ['APEX_WHEELS_IDENTITY']} {name} {one.bitcode}"
        command = [compiler["step"], *flags, *dependencies.for_cache(f"{part}.d"), "-c", step.source, "-o", f"{part}.o"]
        with system.locked(Path(settings["turns"], system.digest(step.key, name)), wait=wait) as held:
            if not held:
                return passes.BUSY
            answer = cached.fetch(settings["scratch"], compiler["cache"], command, identity, env, errors)
        _tell(" ".join(event for event in answer.events if event.startswith(("pass:", "precompiled"))))
        seen_by_pass[name] = answer.seen
        return answer.code

    failure = passes.run_all(names, run, Path(settings["slots"]), settings["jobs"])
    for name in failure[:1] if failure else names:
        sys.stderr.buffer.write((folder / f"{name}.log").read_bytes())
    if failure:
        return failure[1], {}
    return passes.join(joining, settings["objcopy"], folder, output), traces.union(seen_by_pass.values())


def _compile(settings: Settings, step: Step, flags: list[str], output: str, errors: Path) -> Outcome:
    """A whole file, or one pass of it."""
    compiler = settings[step.role]
    command = [compiler["compiler"], *flags, *compiler["hidden_flags"]]
    tail = ["-c", step.source, "-o", output]
    if step.only:
        _tell(f"pass:{step.only}")
        command = [*passes.without_targets(command), *passes.choosing(step.only)]
        tail += passes.writing(step.only, step.bitcode)

    headers = _headers_for(settings, step, command, errors.parent)
    note = Path(os.environ["APEX_WHEELS_NOTE"])
    busy = [header for header in headers.values() if not header.provide(note, wait=False)]
    if not all(header.provide(note, wait=step.wait) for header in busy):
        return passes.BUSY, {}
    accounts = [header.account(step.source) for header in headers.values()]
    if accounts and all(accounts):
        using = [word for limit, each in headers.items() for word in (limit, f"--include={each.path}") if word]
        maps = [flag for header in headers.values() for flag in header.prefix_maps]
        code, seen = _traced(settings, step, [*command, *using, *maps, *tail], output, errors)
        said = errors.read_text(errors="surrogateescape")
        if code == 0 or code > 128 or not precompile.was_refused(said):
            _tell("precompiled")
            for header in headers.values():
                said = header.in_scratch(said)
            errors.write_text(said, errors="surrogateescape")
            return code, traces.union([*accounts, seen])
    return _traced(settings, step, [*command, *tail], output, errors)


def _headers_for(settings: Settings, step: Step, command: list[str], folder: Path) -> dict[str, precompile.Header]:
    """Each precompiled header that the command needs, under the flag that limits it to its pass."""
    if not step.precompiled:
        return {}
    if step.role == "host" and not precompile.changes_nothing(step.precompiled, command, step.source, folder):
        return {}
    commands = {"": command}
    if step.role == "device" and not step.only:
        common = passes.without_targets(command)
        commands = {f"-Xarch_{name}": [*common, *passes.choosing(name)] for name in passes.names(command)}
    more = list(step.from_variables)
    return {
        limit: precompile.Header(settings, step.role, step.precompiled, more, each) for limit, each in commands.items()
    }


def _traced(settings: Settings, step: Step, command: list[str], output: str, errors: Path) -> Outcome:
    trace = traces.Trace(settings, settings["scratch"], errors.with_suffix(".trace"))
    code, _ = system.spawn(command, errors, {**os.environ, **trace.environment})
    return code, {} if code else trace.seen(step.source, output)


def _tell(event: str) -> None:
    system.append_line(Path(os.environ["APEX_WHEELS_EVENTS"]), event)
