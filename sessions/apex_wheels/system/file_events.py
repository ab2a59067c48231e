"""Waiting for something to happen in some folders."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import watchfiles

logger = logging.getLogger(__name__)
_TICK_MILLISECONDS = 200


def folder_events(
    folders: Sequence[Path], matters: Callable[[Path], bool], polled: Callable[[], object] = tuple
) -> Generator[None]:
    """Yields once as soon as the folders are watched, and then after each burst of events that may have changed them.

    A folder may vanish, come back or be replaced. It also yields when `polled` gives a new answer.
    """
    polling = None
    while True:
        watched, answer = _inodes(folders), polled()
        try:
            with contextlib.closing(_bursts(list(watched), polling)) as bursts:
                next(bursts)
                yield
                for paths in bursts:
                    if paths & set(folders) or _inodes(folders) != watched:
                        break  # the kernel watches the folder that was there, not its name
                    before, answer = answer, polled()
                    if answer != before or any(map(matters, paths)):
                        yield
        except (OSError, RuntimeError) as error:
            if polling or isinstance(error, FileNotFoundError):  # something went away while it was being listed
                yield
                time.sleep(1)
            else:
                logger.warning("The system cannot report saves, so the files are polled: %s", error)
                polling = True


def _inodes(folders: Sequence[Path]) -> dict[Path, int]:
    found = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            found[folder] = folder.stat().st_ino
    return found


def _bursts(folders: Sequence[Path], polling: bool | None) -> Generator[set[Path]]:
    """The paths of each burst of events. An empty set marks a quiet moment."""
    stop = threading.Event()
    changes = watchfiles.watch(
        *folders,
        watch_filter=None,
        debounce=500,
        stop_event=stop,
        rust_timeout=_TICK_MILLISECONDS,
        yield_on_timeout=True,
        force_polling=polling,
        ignore_permission_denied=True,
    )
    # In the main thread, watchfiles would swallow the exception that tells which signal came.
    with contextlib.closing(changes), ThreadPoolExecutor(1) as thread:
        try:
            while True:
                yield {Path(path) for _, path in thread.submit(next, changes).result()}
        finally:
            stop.set()
