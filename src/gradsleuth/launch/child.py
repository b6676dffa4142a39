"""Run the user's command so that it cannot tell that we are its parent.

It shares our terminal, descriptors and process group. A signal sent to the group, as Ctrl-C is, reaches
it without our help, and must not reach it twice. One sent to us alone must be passed on. To tell the two
apart, a witness process sits in the same group and says which signals it also got.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Callable, Mapping
from types import FrameType
from typing import NoReturn

POLL_SECONDS = 0.5
WITNESS_SECONDS = 0.2  # For the witness to be scheduled on a busy machine.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")


def run(command: list[str], environment: Mapping[str, str], poll: Callable[[], bool]) -> int:
    """Returns the exit status, or minus the signal that ended it. `poll` is called while it runs, and may end it."""
    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    # A signal that is ignored, as under nohup, stays ignored for the child.
    numbers = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    arrived: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        arrived.append(number)

    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
        for number in arrived:
            child.send_signal(number)
        with _Witness(child.pid, numbers) as witness:

            def forward(number: int, _: FrameType | None) -> None:
                if not witness.saw(number):
                    child.send_signal(number)

            for number in numbers:
                signal.signal(number, forward)
            ended = False
            while True:
                try:
                    status = child.wait(POLL_SECONDS)
                    return 0 if ended else status
                except subprocess.TimeoutExpired:
                    if poll() and not ended:
                        ended = True
                        child.terminate()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def leave_as(status: int) -> int:
    """Die of the signal that the child died of, since shells and schedulers tell that from a status."""
    if status >= 0:
        return status
    import resource  # POSIX only, as negative statuses are.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the child's.
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status


class _Witness:
    """It also kills the child if we are killed, as would have happened to the program in our place."""

    def __init__(self, child: int, numbers: list[int]) -> None:
        self._pid = 0
        if not hasattr(os, "fork"):
            return
        self._reports, report = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            os.close(self._lifeline)
            _bear_witness(child, numbers, report, lifeline)
        os.close(report)
        os.close(lifeline)

    def saw(self, number: int) -> bool:
        if not self._pid:
            return True  # Without process groups, the console sends its signals to every process.
        while select.select([self._reports], [], [], WITNESS_SECONDS)[0]:
            seen = os.read(self._reports, 1)
            if not seen or seen[0] == number:
                return bool(seen)
        return False

    def __enter__(self) -> _Witness:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pid:
            pid, self._pid = self._pid, 0
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            os.close(self._reports)
            os.close(self._lifeline)


def _bear_witness(child: int, numbers: list[int], report: int, lifeline: int) -> NoReturn:
    try:
        for number in numbers:
            signal.signal(number, lambda number, _: os.write(report, bytes([number])))
        os.read(lifeline, 1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    finally:
        os._exit(0)
