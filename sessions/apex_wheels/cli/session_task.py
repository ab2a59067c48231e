"""Doing what an Invoke task does, for the one cell that a Nox session names."""

import contextlib
import functools
import inspect
from collections.abc import Callable

import invoke
import nox

from apex_wheels.cli.common import exit_codes
from apex_wheels.cli.flags import call_with_flags
from apex_wheels.cli.tasks.build import build, smoke
from apex_wheels.pipeline.planner import Planner
from apex_wheels.plan.setup import Setup
from apex_wheels.plan.this_machine import machine_family
from apex_wheels.system.errors import UsageError
from apex_wheels.system.memo import Memo

Task = invoke.Task[Callable[..., None]]
_one_planner_for = functools.cache(Planner)  # the sessions of one `nox` run all get the same commits and torch
_done = Memo()  # so that a set of projects is built once, and not by each of its sessions


def run_task(session: nox.Session, verb: str, projects: str, python: str, branch: str, family: str | None) -> None:
    """The task's flags may follow `--`."""
    task = build if verb == "build" else smoke
    try:
        with contextlib.chdir(session.invoked_from), exit_codes():
            if session.python and session.python != python:
                raise UsageError(f"{session.name} is for Python {python}, not {session.python}.")
            family = family or machine_family(Setup.load().config)
            values = _parse(task, session.posargs)
            values |= {"python": [python], "torch": [branch], "gfx": [family], "project": projects}
            if task is build:
                values["planner_for"] = _one_planner_for
            function = inspect.unwrap(task.body)
            _done((verb, projects, python, branch, family), lambda: call_with_flags(function, values))
    except invoke.Exit as ending:
        if ending.code > 128:
            raise KeyboardInterrupt from None  # so that Nox starts no further session
        session.error(ending.message)


def _parse(task: Task, arguments: list[str]) -> dict[str, object]:
    try:
        (parsed,) = invoke.Parser(invoke.Collection(task).to_contexts()).parse_argv([task.name, *arguments])
    except invoke.ParseError as error:
        raise UsageError(f"{error}", f"After `--` come the flags of `invoke {task.name}`.") from None
    options: dict[str, object] = parsed.as_kwargs
    if any(options[name] for name in ("python", "torch", "gfx", "project")):
        raise UsageError("The session's name selects the cell and the project.", "Leave those flags out after `--`.")
    return options
