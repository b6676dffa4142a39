"""Keep an exception in our own code from ever reaching the user's training."""

from __future__ import annotations

import inspect
import re
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

DEAD_DEVICE = "device-side assert"  # CUDA puts this in every error after a kernel's assertion has failed.
# After one of these errors of CUDA, ROCm or XPU, every use of the device raises it again.
_DEVICE_FAULTS = (
    rf"{DEAD_DEVICE}( triggered)?|an illegal (memory access|instruction)|misaligned address|hardware stack error"
    r"|unspecified launch failure|the launch timed out|uncorrectable (ECC|NVLink) error|invalid program counter"
    r"|operation not supported on global/shared address space|Memory access fault|UR_RESULT_ERROR_DEVICE_LOST"
)
_DEBUGGERS = ("bdb", "pdb")  # These quit and restart by raising an exception wherever the program is.


class ErrorBoundary:
    """Runs one component of gradsleuth. Its first exception is reported, and disables that component."""

    def __init__(self, part: str, report: Callable[[str, Exception], None]) -> None:
        self.enabled = True
        self.on_device_fault: list[Callable[[str], None]] = []
        """These get the kind of a device's fault that surfaces in our code. All siblings share the list."""
        self._part, self._report = part, report

    def sibling(self, part: str) -> ErrorBoundary:
        """Return a boundary for another component, which reports to the same place and fails independently."""
        sibling = ErrorBoundary(part, self._report)
        sibling.on_device_fault = self.on_device_fault
        return sibling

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
        if fault := device_fault(error):  # It is the program's own, and its next use of the device raises it again.
            for handle in self.on_device_fault:
                handle(fault)
        else:
            self.disable(error)

    def disable(self, error: Exception) -> None:
        self.enabled = False
        self._report(self._part, error)


def device_fault(error: BaseException) -> str:
    """Return the words that name a lasting fault of the device, or "". The error's `__str__` may be the user's code."""
    parts = error.args if isinstance(error, RuntimeError) else ()
    found = re.search(_DEVICE_FAULTS, " ".join(part for part in parts if isinstance(part, str)))
    return found[0] if found else ""


def _comes_from_a_signal(error: Exception) -> bool:
    """A signal handler can run in the middle of our code, and what it raises is for the user's code to catch."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers if callable(handler))
    codes = {getattr(each if inspect.isroutine(each) else type(each).__call__, "__code__", None) for each in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
