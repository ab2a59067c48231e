"""`build --watch`: a loop of builds that no failed build ends."""

import logging
from collections.abc import Callable

from apex_wheels.pipeline.planner import Planner
from apex_wheels.plan.config import Config
from apex_wheels.records.lock import Lock
from apex_wheels.system.errors import ApexWheelsError, UsageError, explained
from apex_wheels.system.workspace import typed_path
from apex_wheels.workbench.watch import Watch, folders_in

logger = logging.getLogger(__name__)
_NO_FOLDER = ("--watch needs a folder to watch.", "Name it with --source-dir FOLDER or --project FOLDER.")


def require_watchable(planner: Planner, source_dir: str) -> None:
    """Refuse what cannot be watched, before any upstream is asked."""
    if planner.replayed:
        raise UsageError("APEX_WHEELS_LOCK is set, and a lock fixes the sources, so no save would count.", "Unset it.")
    names_folder = source_dir and typed_path(source_dir, planner.setup.workspace.home).is_dir()
    pins_folder = any(planner.setup.config.projects[name].pin == "folder" for name in planner.projects)
    if not names_folder and not pins_folder:
        raise UsageError(*_NO_FOLDER)


def build_on_each_save(planner: Planner, first: Lock, build: Callable[[Lock], None]) -> None:
    cells = [entry.cell for entry in first.cells.values()]
    if all(map(first.problem_of, cells)):
        build(first)  # This fails and says why. The lock is made only once, so no save could mend it.
    if not folders_in(first):
        raise UsageError(*_NO_FOLDER)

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
        except OSError as error:
            logger.error("%s", explained(error))
        except ApexWheelsError as error:
            logger.error("%s", error)
