"""Run the user's command as a child process that behaves as if the shell had started it.

The child shares our terminal, descriptors and process group. A signal that is sent to the group, as Ctrl-C is, reaches
the child directly, and must not reach it twice. A signal that is sent to us alone must be forwarded. To distinguish the
two, a witness process sits in the same group and reports which signals it also received.
"""

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Callable, Mapping
from types import FrameType
from typing import NoReturn

from gradsleuth.launch import LaunchError

POLL_SECONDS = 0.5
WITNESS_SECONDS = 0.2  # The witness gets this long to report a signal, which allows for a busy machine.
_FORWARDED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")


def run(
    command: list[str],
    environment: Mapping[str, str] = os.environ,
    poll: Callable[[], bool] = lambda: False,
    output: int | None = None,
) -> int:
    """Run the command, and return its exit status, or minus the signal that ended it.

    `poll` is called while the command runs. If it returns True, the command is terminated and the status is 0.
    `output` is a descriptor that takes the place of its stdout and stderr.
    """
    numbers = [getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
    # A signal that is ignored, as under nohup, stays ignored for the child.
    numbers = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    arrived: list[int] = []
    previous = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in numbers}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, stdout=output, stderr=output)
        for number in arrived:
            child.send_signal(number)
        with contextlib.closing(_Witness(child.pid, numbers)) as witness:

            def forward(number: int, _: FrameType | None) -> None:
                if not witness.saw(number):
                    child.send_signal(number)

            for number in numbers:
                signal.signal(number, forward)
            terminated = False
            while True:
                try:
                    status = child.wait(POLL_SECONDS)
                    return 0 if terminated else status
                except subprocess.TimeoutExpired:
                    if poll() and not terminated:
                        terminated = True
                        child.terminate()
    except OSError as error:
        raise LaunchError(f"cannot start {command[0]}: {error.strerror}") from error
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def exit_like(status: int) -> int:
    """Return the child's exit status, or die of the signal that killed it: shells and schedulers distinguish them."""
    if status >= 0:
        return status
    import resource  # This module exists only on POSIX, but so do negative statuses.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump would overwrite the child's.
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status


class _Witness:
    """A forked process that reports the signals it receives. If we are killed, it kills the child in turn."""

    def __init__(self, child: int, numbers: list[int]) -> None:
        self._pid = 0
        if not hasattr(os, "fork"):
            return
        self._reports, report = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            os.close(self._lifeline)
            _run_witness(child, numbers, report, lifeline)
        os.close(report)
        os.close(lifeline)

    def saw(self, number: int) -> bool:
        """Return whether the witness also received this signal, which means that it was sent to the whole group."""
        if not self._pid:
            return True  # Without process groups, the console sends its signals to every process.
        while select.select([self._reports], [], [], WITNESS_SECONDS)[0]:
            seen = os.read(self._reports, 1)
            if not seen or seen[0] == number:
                return bool(seen)
        return False

    def close(self) -> None:
        if self._pid:
            pid, self._pid = self._pid, 0
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            os.close(self._reports)
            os.close(self._lifeline)


def _run_witness(child: int, numbers: list[int], report: int, lifeline: int) -> NoReturn:
    try:
        for number in numbers:
            signal.signal(number, lambda number, _: os.write(report, bytes([number])))
        os.read(lifeline, 1)  # This returns only when the parent has died, and so has closed the pipe.
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    finally:
        os._exit(0)
