"""Watch a whole process, from its import of torch to its exit, and each process forked from it."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradsleuth.capture.core import frames
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.watcher import Watcher

_settings: Settings | None = None
_watcher: Watcher | None = None
_block: Watcher | None = None


def start(encoded_settings: str) -> None:
    global _settings
    _settings = Settings.decode(encoded_settings)
    resume()
    frames.hide_in_final_traceback()
    atexit.register(_finish)
    # The children of `multiprocessing` exit without running `atexit`, and drop the finalisers registered earlier.
    multiprocessing.util.register_after_fork(_settings, _finish_with_child)
    _finish_with_child(None)
    _finish_with_run(Patches(ErrorBoundary("ending", note_error)))


def suspend(block: Watcher) -> Path | None:
    """Finish the process's watcher to make way for a `watch()` block, and return the folder for the block's record."""
    global _block
    _block = block
    if _watcher is None:
        return None
    _watcher.finish(Ending.COMPLETED)
    return _watcher.writer.folder


def resume() -> None:
    """Start a new watcher for the process, if it was launched with settings."""
    global _watcher, _block
    _block = None
    if _settings is not None:
        _watcher = Watcher(_settings, Writer(Path(_settings.folder) if _settings.folder else None))
        _watcher.writer.begin()
        _watcher.start()


def current() -> Watcher | None:
    return _block or _watcher


def note_error(part: str, error: Exception) -> None:
    """Record an error of a component that lives as long as the process, and not as long as one watcher."""
    if (watcher := current()) is not None:
        watcher.note_error(part, error)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Hide the code in this block from the current watcher, which keeps what it knows."""
    watcher = current()
    with contextlib.nullcontext() if watcher is None else watcher.paused():
        yield


def _finish_with_child(_: object) -> None:
    multiprocessing.util.Finalize(None, _finish, exitpriority=0)


def _finish_with_run(patches: Patches) -> None:
    """Finish a child of `multiprocessing` while its error is in sight. From Python 3.12, finalisers run after that."""

    def enter(args: list[Any], _: dict[str, Any]) -> None:
        process = args[0]
        patches.observe_method(type(process), "run", lambda given, _: leave if given[0] is process else None)

    def leave(_: object) -> None:
        _finish()

    patches.observe(multiprocessing.process.BaseProcess, "_bootstrap", enter)


def _forked() -> None:
    if (watcher := current()) is not None:
        watcher.forked()


def _finish() -> None:
    if (watcher := current()) is not None:
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if isinstance(error, SystemExit):
            # `mp.spawn` catches a rank's error, and exits from the handler.
            error = (error.__context__ or error) if error.code else None
        ending = Ending.STOPPED if isinstance(error, KeyboardInterrupt) else Ending.CRASHED
        watcher.finish(Ending.COMPLETED if error is None else ending, error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
