"""What every task and session shares: settings, messages, JSON output and exit codes."""

import contextlib
import functools
import inspect
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import invoke

from apex_wheels.system import process
from apex_wheels.system.errors import ApexWheelsError, UsageError, explained, redact

_REPEATABLE = ("python", "torch", "gfx", "ops", "skip_ops")
_SHARED_HELP = {
    "python": "Python versions, such as 3.12. Give several with commas, or say 'all'",
    "torch": "torch branches, such as 2.9 or nightly. Give several with commas, or say 'all'",
    "gfx": "GPU families, such as gfx94X-dcgpu. Give several with commas, or say 'all'",
    "json": "Print one JSON document, and nothing else, on standard output",
    "project": "NAME, NAME==VERSION, a folder, sdist or git URL; several with commas. Source flags apply to the first",
    "repo_hashtag": "A commit, tag or branch of the project, in place of the pinned one",
    "gitrepo_origin": "Fetch the project from this repository",
    "torch_dir": "Read related_commits from this PyTorch checkout",
    "require_related_commit": "Fail unless the commit is the one in related_commits, on nightly too",
    "source_dir": "Take this folder or sdist as the project's source, uncommitted edits included",
    "installed": "Use the torch and ROCm that are already installed",
    "slurm": "Run the cells as Slurm jobs, and wait for them",
    "dry": "Print the plan and change nothing",
    "ops": "Ops to prebuild: default, all, jit (none), or names with commas",
    "skip_ops": "Ops to leave out of those",
    "jobs": "Compilers to run at once, over all cells",
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CI_COMMANDS = re.compile(r"^([^\S\n]*:)(?=:)|(#)(?=#(?:vso)?\[)", re.MULTILINE)


def command(*, name: str | None = None, repeatable: Sequence[str] = (), **flag_help: str) -> Callable[..., Any]:
    """Make an Invoke task of a function that takes its flags and no context, and raises `ApexWheelsError`.

    Its keyword-only parameters are no flags: they are for a Nox session, which calls the same function.
    """

    def decorate(function: Callable[..., None]) -> Any:
        signature = inspect.signature(function)
        flags = {name: flag for name, flag in signature.parameters.items() if flag.kind is not flag.KEYWORD_ONLY}

        @functools.wraps(function)
        def body(context: invoke.Context, *arguments: Any, **options: Any) -> None:
            with exit_codes():
                # Invoke takes --dry for itself, and would let the task run for real.
                if context.config.run.dry:
                    if "dry" not in flags:
                        raise UsageError("This task has no dry run.", "Leave out --dry.")
                    options["dry"] = True
                function(*arguments, **options)

        lists = [flag for flag in (*_REPEATABLE, *repeatable) if flag in flags]
        # Invoke takes a flag's type from its default, and would split a value into a tuple of characters.
        parameters = [flag.replace(default=None) if flag.name in lists else flag for flag in flags.values()]
        context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        body.__signature__ = signature.replace(parameters=[context, *parameters])  # type: ignore[attr-defined]
        return invoke.Task(
            body,
            name=name,
            auto_shortflags=False,
            iterable=lists,
            help={flag: text for flag, text in (_SHARED_HELP | flag_help).items() if flag in flags},
        )

    return decorate


@contextlib.contextmanager
def exit_codes() -> Iterator[None]:
    """Show progress, stop on signals, and end an expected failure with its message and exit code."""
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
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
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
    """Text that holds no credential, and that neither a terminal nor a CI runner takes for a command."""
    return _CI_COMMANDS.sub(r"\g<0> ", _CONTROL_CHARACTERS.sub("?", _as_typed(redact(text))))


def _as_typed(text: str) -> str:
    """Messages name commands as a checkout has them. The installed program has another name."""
    return text.replace("`invoke ", "`apex-wheels ") if Path(sys.argv[0]).name == "apex-wheels" else text


def say(text: str) -> None:
    print(plain(text))


def print_json(document: object) -> None:
    """Azure acts on `##vso[` wherever it stands in a line. Escaped, it is the same text to a JSON reader."""
    print(re.sub(r"#(?=#(vso)?\[)", r"\\u0023", redact(json.dumps(document, indent=2, default=str))))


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
