"""The compiler cache runs this in place of the compiler when it lacks an object: PLAN ARGUMENTS...

Flags that are added here are hidden from the cache, and are part of the compiler's identity instead.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from . import cached, dependencies, flags, passes, precompile, system, traces

if TYPE_CHECKING:
    from .formats import ExtensionsPlan, LauncherPlan

Outcome = tuple[int, traces.Seen]  # the exit code, and what the compiler saw if that is 0


def main(plan_path: str, *given: str) -> int:
    plan = json.loads(Path(plan_path).read_bytes())  # an ExtensionsPlan, unless the command is CMake's
    compilation = cached.Compilation(**json.loads(os.environ["APEX_WHEELS_STEP"]))
    arguments, header_list = list(given), ""
    if compilation.lists_headers:
        arguments, header_list = dependencies.take_from(arguments)
    file_flags, output = flags.split_command(arguments, compilation.source)

    if compilation.role == "host" and compilation.precompiled:
        _wait_for_header(plan, compilation, file_flags)
    with _job_slot(plan, compilation), tempfile.TemporaryDirectory(dir=Path(plan["scratch"], "tmp")) as name:
        folder, errors = Path(name), Path(name, "errors")
        if compilation.as_given:
            command = [os.environ["APEX_WHEELS_COMPILER"], *arguments]
            code, seen = _run_traced(plan, command, compilation.source, output, errors)
        elif joining := _plan_passes(plan, compilation, file_flags, folder):
            code, seen = _compile_in_passes(plan, compilation, file_flags, output, joining, folder)
        else:
            code, seen = _compile(plan, compilation, file_flags, output, errors)
        if errors.exists():
            sys.stderr.buffer.write(errors.read_bytes())
    if code == 0:
        cached.attach(output, seen)
        if header_list:
            scratch = os.path.relpath(plan["scratch"])
            headers = (os.path.join(scratch, name) for name in traces.files_read(seen))  # noqa: PTH118 - speed
            dependencies.write(Path(header_list), headers)
    return code


@contextlib.contextmanager
def _job_slot(plan: LauncherPlan, compilation: cached.Compilation) -> Iterator[None]:
    """Wait until this machine has room for another compiler. A pass runs in a slot that its file holds."""
    if compilation.only_pass:
        yield
        return
    with system.job_slot(Path(plan["slots"]), plan["jobs"]):
        Path(os.environ["APEX_WHEELS_NOTE"]).write_text(Path(compilation.source).name, encoding="utf-8")
        _note_event(f"began:{time.monotonic()}")
        yield


def _command(plan: LauncherPlan, compilation: cached.Compilation, file_flags: list[str]) -> list[str]:
    compiler = plan["compilers"][compilation.role]
    return [compiler["program"], *file_flags, *compiler["hidden_flags"]]


def _wait_for_header(plan: ExtensionsPlan, compilation: cached.Compilation, file_flags: list[str]) -> None:
    """The first CPU file makes the precompiled header. The others leave their job slots to GPU files meanwhile."""
    command = _command(plan, compilation, file_flags)
    header = precompile.Header(plan, "host", compilation.precompiled, list(compilation.from_variables), command)
    with system.locked(header.replica.with_suffix(".queue")):
        if not header.is_settled():
            with _job_slot(plan, compilation):
                header.provide(Path(os.environ["APEX_WHEELS_NOTE"]), wait=True)


def _plan_passes(
    plan: LauncherPlan, compilation: cached.Compilation, file_flags: list[str], folder: Path
) -> passes.Joining | None:
    """How to join the file's passes. None if it is to be compiled in one piece."""
    compiler = plan["compilers"][compilation.role]
    if compilation.only_pass or compilation.role != "device" or compiler["kind"] != "clang":
        return None
    try:
        return passes.plan(_command(plan, compilation, file_flags), compilation.from_variables, folder)
    except passes.CannotSplit as reason:
        _note_event(f"whole:{reason}")
        return None


def _compile_in_passes(
    plan: ExtensionsPlan,
    compilation: cached.Compilation,
    file_flags: list[str],
    output: str,
    joining: passes.Joining,
    folder: Path,
) -> Outcome:
    """Each pass leaves NAME.o and NAME.log in `folder`."""
    names, pass_flags = passes.names(file_flags), passes.without_targets(file_flags)
    seen_by_pass: dict[str, traces.Seen] = {}
    # Only a cache that takes lists of headers can keep the passes apart.
    make_pass = _fetch_pass if compilation.lists_headers else _compile

    def run(name: str, may_wait: bool) -> int:
        one_pass = compilation._replace(only_pass=name, bitcode=joining.takes_bitcode, may_wait=may_wait)
        pass_output = os.path.relpath(folder / f"{name}.o")
        code, seen_by_pass[name] = make_pass(plan, one_pass, pass_flags, pass_output, folder / f"{name}.log")
        return code

    failure = passes.run_all(names, run, Path(plan["slots"]), plan["jobs"])
    if failure:
        name, code = failure
        sys.stderr.buffer.write((folder / f"{name}.log").read_bytes())
        return code, {}
    for name in names:
        sys.stderr.buffer.write((folder / f"{name}.log").read_bytes())
    return passes.join(joining, plan["objcopy"], folder, output), traces.union(seen_by_pass.values())


def _fetch_pass(
    plan: ExtensionsPlan, compilation: cached.Compilation, file_flags: list[str], output: str, errors: Path
) -> Outcome:
    """Ask the cache for one pass. If the cache lacks that too, it starts this program again."""
    compiler, name = plan["compilers"][compilation.role], compilation.only_pass
    env = dict(os.environ)
    env.pop("CCACHE_DISABLE", None)  # ccache turns itself off for the programs that it starts
    env["APEX_WHEELS_STEP"] = compilation.as_json()
    env["APEX_WHEELS_PREPROCESSING"] += f" {' '.join(passes.choosing(name))}"
    identity = f"{os.environ['APEX_WHEELS_IDENTITY']} {name} {compilation.bitcode}"
    cache_flags = dependencies.for_cache(f"{output.removesuffix('.o')}.d")
    command = [compiler["stand_in"], *file_flags, *cache_flags, "-c", compilation.source, "-o", output]
    turn = Path(plan["turns"], system.digest(compilation.key, name))
    with system.locked(turn, wait=compilation.may_wait) as held:
        if not held:
            return passes.BUSY, {}
        answer = cached.fetch(plan["scratch"], compiler["cache"], command, identity, env, errors)
    _note_event(" ".join(event for event in answer.events if event.startswith(("pass:", "precompiled"))))
    return answer.code, answer.seen


def _compile(
    plan: ExtensionsPlan, compilation: cached.Compilation, file_flags: list[str], output: str, errors: Path
) -> Outcome:
    """Run the compiler on a whole file, or on one pass of it, with precompiled headers where they suit."""
    source, command = compilation.source, _command(plan, compilation, file_flags)
    ending = ["-c", source, "-o", output]
    if compilation.only_pass:
        _note_event(f"pass:{compilation.only_pass}")
        command = [*passes.without_targets(command), *passes.choosing(compilation.only_pass)]
        ending += passes.writing(compilation.only_pass, compilation.bitcode)

    headers = _headers_for(plan, compilation, command, errors.parent)
    if not _provide(list(headers.values()), compilation.may_wait):
        return passes.BUSY, {}
    accounts = [header.account(source) for header in headers.values()]
    if accounts and all(accounts):
        code, seen = _run_traced(plan, [*command, *_flags_to_use(headers), *ending], source, output, errors)
        said = errors.read_text(errors="surrogateescape")
        was_killed = code > 128
        if code == 0 or was_killed or not precompile.was_refused(said):
            _note_event("precompiled")
            for header in headers.values():
                said = header.in_scratch(said)
            errors.write_text(said, errors="surrogateescape")
            return code, traces.union([*accounts, seen])
    return _run_traced(plan, [*command, *ending], source, output, errors)


def _headers_for(
    plan: ExtensionsPlan, compilation: cached.Compilation, command: list[str], folder: Path
) -> dict[str, precompile.Header]:
    """The precompiled headers that the command needs, by pass. The key is empty if the command has only one pass."""
    role, text = compilation.role, compilation.precompiled
    if not text:
        return {}
    if role == "host" and not precompile.changes_nothing(text, command, compilation.source, folder):
        return {}
    commands = {"": command}
    if role == "device" and not compilation.only_pass:
        common = passes.without_targets(command)
        commands = {name: [*common, *passes.choosing(name)] for name in passes.names(command)}
    from_variables = list(compilation.from_variables)
    return {name: precompile.Header(plan, role, text, from_variables, each) for name, each in commands.items()}


def _provide(headers: list[precompile.Header], may_wait: bool) -> bool:
    """Make those that nobody else is making, and only then wait for the others. Returns whether all are done."""
    note = Path(os.environ["APEX_WHEELS_NOTE"])
    busy = [header for header in headers if not header.provide(note, wait=False)]
    return all(header.provide(note, wait=may_wait) for header in busy)


def _flags_to_use(headers: dict[str, precompile.Header]) -> list[str]:
    includes, prefix_maps = [], []
    for pass_name, header in headers.items():
        if pass_name:
            includes.append(f"-Xarch_{pass_name}")
        includes.append(f"--include={header.path}")
        prefix_maps += header.prefix_maps
    return [*includes, *prefix_maps]


def _run_traced(plan: LauncherPlan, command: list[str], source: str, output: str, errors: Path) -> Outcome:
    trace = traces.Trace(plan["scratch"], plan["installed"], plan["scratch"], errors.with_suffix(".trace"))
    code, _ = system.spawn(command, errors, {**os.environ, **trace.environment})
    if code:
        return code, {}
    return 0, trace.seen(source, output)


def _note_event(event: str) -> None:
    system.append_line(Path(os.environ["APEX_WHEELS_EVENTS"]), event)
