"""`build --watch`: which flags it goes with, and a loop that no failed build ends."""

import logging
import sys
from collections.abc import Callable

from apex_wheels.cli.common import plain
from apex_wheels.pipeline.planner import Planner
from apex_wheels.plan.config import Config
from apex_wheels.records.lock import Lock
from apex_wheels.system.errors import ApexWheelsError, UsageError, explained
from apex_wheels.system.workspace import typed_path
from apex_wheels.workbench.watch import Watch, folders_in

logger = logging.getLogger(__name__)
_NO_FOLDER = ("--watch needs a folder to watch.", "Name it with --source-dir FOLDER or --project FOLDER.")


def check_can_watch(planner: Planner, source_dir: str, *, json: bool) -> None:
    """Before any upstream is asked."""
    if json:
        raise UsageError(
            "--json prints one document at the end, and --watch has no end.",
            "Leave out --json. `invoke status --json` describes the latest build at any time.",
        )
    if planner.replayed:
        raise UsageError("APEX_WHEELS_LOCK is set, and a lock fixes the sources, so no save would count.", "Unset it.")
    named = source_dir and typed_path(source_dir, planner.setup.workspace.home).is_dir()
    if not named and all(planner.setup.config.projects[name].pin != "folder" for name in planner.projects):
        raise UsageError(*_NO_FOLDER)


def build_on_each_save(planner: Planner, first: Lock, build: Callable[[Lock], None]) -> None:
    if all(first.problem_of(entry.cell) for entry in first.cells.values()):
        build(first)  # it fails and says why: the lock is made once, so no save could mend it
    if not folders_in(first):
        raise UsageError(*_NO_FOLDER)
    cells = [entry.cell for entry in first.cells.values()]

    def replan(config: Config) -> tuple[Lock, Config] | None:
        planner.read_settings()
        if planner.setup.config == config:
            return None
        logger.info("\nThe settings or the recipe have changed, so the lock is made again.")
        lock = planner.lock(cells)
        if not folders_in(lock):
            problem = lock.problem_of(cells[0], planner.project)
            raise problem.error() if problem else UsageError(*_NO_FOLDER)
        return lock, planner.setup.config

    for lock in Watch(first, planner.setup.config, planner.setup.workspace, replan).locks():
        try:
            planner.setup.workspace.create()  # `git clean` may have taken it
            build(lock)
        except BrokenPipeError:
            raise
        except (ApexWheelsError, OSError) as error:
            sys.stdout.flush()
            print(plain(f"error: {explained(error) if isinstance(error, OSError) else error}"), file=sys.stderr)
        sys.stdout.flush()
