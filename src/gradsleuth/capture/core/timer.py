"""The clocks by which our own work is charged to a budget, and by which budgets grow."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator


class _Waits(threading.local):
    seconds = 0.0
    """The processor time that this thread has spent in `waiting`."""


_waits = _Waits()
_uses_device = False


def now() -> float:
    """Return this thread's processor time, which gives a busy machine the same checks as an idle one."""
    return time.thread_time() - _waits.seconds


def step_time() -> float:
    """Return the time by which steps are timed. Most of a step on an accelerator takes no processor time."""
    return time.perf_counter() if _uses_device else now()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Wait for an accelerator inside this block, which stops `now`.

    CUDA spins while it waits, and the work that it waits for is the program's, which has to be done in any case. What
    a wait costs the program is the time for which the device is idle afterwards, and that is our time on the host.
    """
    global _uses_device
    _uses_device, waited, start = True, _waits.seconds, time.thread_time()
    try:
        yield
    finally:
        _waits.seconds = waited + time.thread_time() - start


class Age:
    """A callable that returns its own age in seconds, without the time that the machine gave to other programs."""

    def __init__(self) -> None:
        self._wall, self._processor = time.monotonic(), time.process_time()

    def __call__(self) -> float:
        wall = time.monotonic() - self._wall
        return wall if _uses_device else min(wall, abs(time.process_time() - self._processor))
