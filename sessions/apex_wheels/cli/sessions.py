"""The Nox sessions of the matrix. A noxfile needs only `register()`. Listing them imports none of the tasks."""

import contextlib
import gc
import itertools
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import nox

from apex_wheels.plan.config import Config, load_config
from apex_wheels.plan.matrix import exclusion
from apex_wheels.projects import project_named, torch_builder
from apex_wheels.records.cell import Cell, branch_label
from apex_wheels.records.settings import branch_name
from apex_wheels.system.errors import ApexWheelsError, UsageError

_VERBS = {"build": "Build and audit", "smoke": "Test the built wheel of"}
_SESSION_NAME = re.compile(r"(build|smoke)_(.+?)-(3\.\d+)-(nightly|release\d+\.\d+)(?:-(.+))?")


class _Target(NamedTuple):
    """What a session's name selects."""

    project: str
    python: str
    branch: str
    family: str | None  # None stands for the family of this machine.


def register() -> None:
    for chatty in ("invoke", "charset_normalizer", "filelock", "urllib3"):  # Nox shows every logger's debug lines
        logging.getLogger(chatty).setLevel(logging.WARNING)
    try:
        config = load_config(Path.cwd())
    except ApexWheelsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    for target in dict.fromkeys([*_listed(config), *_asked_for(config)]):
        for verb in _VERBS:
            _add_session(config, verb, target)
    gc.freeze()  # all that is loaded stays, so no collection need walk it again, at exit included


def _add_session(config: Config, verb: str, target: _Target) -> None:
    def run(session: nox.Session) -> None:
        from apex_wheels.cli.session_task import run_task

        projects = _built_together(config, target) if verb == "build" else target.project
        run_task(session, verb, projects, target.python, target.branch, target.family)

    subject = config.projects[target.project].distribution
    run.__doc__ = f"{_VERBS[verb]} {subject} for {target.family or 'the GPU family of this machine'}"
    labels = [target.python, branch_label(target.branch)]
    if target.family:
        labels.append(target.family)
    name = "-".join([f"{verb}_{subject}", *labels])
    # Only one form is tagged, or `-t release2.9` would build one family twice.
    is_tagged = verb == "build" and target.family and project_named(target.project).is_default
    # The pipeline finds the interpreter itself, so a missing one fails instead of being skipped.
    nox.session(name=name, python=target.python, venv_backend="none", tags=labels if is_tagged else [], default=False)(
        run
    )


def _listed(config: Config) -> Iterator[_Target]:
    """Only apex is listed for each family, which keeps the list readable."""
    families = [config.family_name(name) for name in config.matrix.families]
    for project in config.projects:
        listed_families = [None, *families] if project_named(project).is_default else [None]
        for branch, python, family in itertools.product(config.matrix.torch, config.matrix.pythons, listed_families):
            if not exclusion(config, Cell(python, branch, family or ""), project):
                yield _Target(project, python, branch, family)


def _asked_for(config: Config, verbs: Collection[str] = _VERBS) -> Iterator[_Target]:
    """Any cell can be named, in the matrix or not. An excluded one then says why it is."""
    for word in [*sys.argv[1:], *os.environ.get("NOXSESSION", "").split(",")]:
        match = _SESSION_NAME.fullmatch(word.rpartition("=")[2])
        if not match or match[1] not in verbs:
            continue
        _, project, python, branch, gfx = match.groups()
        with contextlib.suppress(UsageError):  # Nox then says that there is no such session
            family = config.family_name(gfx) if gfx else None
            yield _Target(config.project_name(project), python, branch_name(branch), family)


def _built_together(config: Config, target: _Target) -> str:
    """Build sessions that are named together with torch's, for one cell, form a set as `--project torch,apex` does."""
    named = _asked_for(config, ["build"])
    together = [other.project for other in named if other._replace(project=target.project) == target]
    if target.project in together and torch_builder(together):
        return ",".join(dict.fromkeys(together))
    return target.project
