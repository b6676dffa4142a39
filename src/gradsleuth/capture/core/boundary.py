"""Keep an exception in our own code from ever reaching the user's training."""

from __future__ import annotations

import inspect
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

DEAD_DEVICE = "device-side assert"  # CUDA puts this in every error after a kernel's assertion has failed.
_DEBUGGERS = ("bdb", "pdb")  # These quit and restart by raising an exception wherever the program is.


class ErrorBoundary:
    """Runs one component of gradsleuth. Its first exception is reported, and disables that component."""

    def __init__(self, part: str, report: Callable[[str, Exception], None]) -> None:
        self.enabled = True
        self._part, self._report = part, report

    def sibling(self, part: str) -> ErrorBoundary:
        """Return a boundary for another component, which reports to the same place and fails independently."""
        return ErrorBoundary(part, self._report)

    def run(self, function: Callable[..., T], *args: Any) -> T | None:
        """Return the function's result, or None if it raises or the boundary is disabled."""
        if not self.enabled:
            return None
        try:
            return function(*args)
        except Exception as error:  # noqa: BLE001 - it is recorded
            self.absorb(error)
            return None

    def absorb(self, error: Exception) -> None:
        """Handle an exception that our code has caught. One that belongs to the user's program is raised again."""
        if _comes_from_a_signal(error) or type(error).__module__ in _DEBUGGERS:
            raise error
        # A failed device assertion is the program's own fault, and its next use of the device raises it again.
        if not (isinstance(error, RuntimeError) and DEAD_DEVICE in str(error)):
            self.disable(error)

    def disable(self, error: Exception) -> None:
        self.enabled = False
        self._report(self._part, error)


def _comes_from_a_signal(error: Exception) -> bool:
    """A signal handler can run in the middle of our code, and what it raises is for the user's code to catch."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers if callable(handler))
    codes = {getattr(each if inspect.isroutine(each) else type(each).__call__, "__code__", None) for each in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
