"""What every task and session shares: settings, messages, JSON output and exit codes."""

import contextlib
import functools
import inspect
import io
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import invoke

from apex_wheels.cli.flags import SHARED_HELP, call_with_flags, flags_of
from apex_wheels.system import process
from apex_wheels.system.errors import ApexWheelsError, UsageError, explained
from apex_wheels.system.model import Model
from apex_wheels.system.redaction import redact

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CI_COMMANDS = re.compile(r"^([^\S\n]*:)(?=:)|(#)(?=#(?:vso)?\[)", re.MULTILINE)


def command(*, name: str | None = None, without: Sequence[str] = (), **flag_help: str) -> Callable[..., Any]:
    """Make an Invoke task of a function that takes its flags and no context, and raises `ApexWheelsError`.

    `without` names the flags of its groups that the task does not offer.
    """

    def decorate(function: Callable[..., None]) -> Any:
        flags = {flag: parameter for flag, parameter in flags_of(function).items() if flag not in without}

        @functools.wraps(function)
        def body(context: invoke.Context, *arguments: Any, **options: Any) -> None:
            with exit_codes():
                # Invoke would take a request for help for the value of a task's argument.
                if any(options.get(flag) in ("--help", "-h") for flag in task.positional):
                    invoke.Program(namespace=invoke.Collection(task)).run([sys.argv[0], "--help", task.name])
                # Invoke takes --dry for itself, and would let the task run for real.
                if context.config.run.dry:
                    if "dry" not in flags:
                        raise UsageError("This task has no dry run.", "Leave out --dry.")
                    options["dry"] = True
                call_with_flags(function, dict(zip(flags, arguments, strict=False)) | options)

        repeatable = [flag for flag, parameter in flags.items() if parameter.default == ()]
        # Invoke takes a flag's type from its default, and would split a value into a tuple of characters.
        parameters = [each.replace(default=None) if each.name in repeatable else each for each in flags.values()]
        context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        body.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
        help_texts = {flag: text for flag, text in (SHARED_HELP | flag_help).items() if flag in flags}
        task: Any = invoke.Task(body, name=name, auto_shortflags=False, iterable=repeatable, help=help_texts)
        return task

    return decorate


@contextlib.contextmanager
def exit_codes() -> Iterator[None]:
    """Show progress, stop on signals, and end an expected failure with its message and exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # In a pipe it would hold lines back, until after later errors.
        sys.stdout.reconfigure(line_buffering=True)
    try:
        with narrated(), process.stop_on_signals():
            yield
    except ApexWheelsError as error:
        raise invoke.Exit(plain(f"error: {error}"), code=error.exit_code) from None
    except BrokenPipeError:  # as in `invoke matrix | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise invoke.Exit(code=141) from None
    except OSError as error:
        raise invoke.Exit(plain(f"error: {explained(error)}"), code=1) from None
    except process.Interrupted as interruption:
        raise invoke.Exit("Interrupted.", code=interruption.exit_code) from None


@contextlib.contextmanager
def narrated() -> Iterator[None]:
    """Send the package's log messages to standard error."""

    class Narrator(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            print(plain(prefix + record.getMessage()) + "\n", end="", file=sys.stderr, flush=True)

    logger, narrator = logging.getLogger("apex_wheels"), Narrator()
    logger.setLevel(logging.INFO)
    logger.addHandler(narrator)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(narrator)
        logger.propagate = True


def plain(text: str) -> str:
    """Return the text without credentials, and so that neither a terminal nor a CI runner takes it for a command."""
    text = _with_program_name(redact(text))
    text = _CONTROL_CHARACTERS.sub("?", text)
    return _CI_COMMANDS.sub(r"\g<0> ", text)


def _with_program_name(text: str) -> str:
    """Messages name commands as a checkout has them. The installed program has another name."""
    return text.replace("`invoke ", "`apex-wheels ") if Path(sys.argv[0]).name == "apex-wheels" else text


def say(text: str) -> None:
    print(plain(text))


def print_json(document: object) -> None:
    """Azure acts on `##vso[` wherever it stands in a line. Escaped, it is the same text to a JSON reader."""
    if isinstance(document, Model):  # An audit's report may have 27 MB, which pydantic writes many times as fast.
        text = document.model_dump_json(indent=2, ensure_ascii=True)
    else:
        text = json.dumps(document, indent=2, default=str)
    print(re.sub(r"#(?=#(vso)?\[)", r"\\u0023", redact(text)))


def readable_size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(value)) for value in row))
    # In a pipe or a log, a row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 10_000, highlight=False)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
