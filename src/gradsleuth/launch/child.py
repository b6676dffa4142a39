"""Run the user's command as a child process that behaves as if the shell had started it.

The child shares our terminal, descriptors and process group. A signal that is sent to the group, as Ctrl-C is, reaches
the child directly, and must not reach it twice. A signal that is sent to us alone must be forwarded. To distinguish the
two, a witness process sits in the same group and reports which signals it also received.
"""

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from gradsleuth.launch import LaunchError

POLL_SECONDS = 0.5
WITNESS_SECONDS = 0.2  # A scheduler that signals a job's processes one by one reaches all of them within this time.
REPLY_SECONDS = 5.0  # Even on a busy machine, the witness answers within this time unless it has been stopped.
REPORT_SECONDS = 10.0  # No signal ends us for this long after the child has ended, so that the report is written.
GRACE_SECONDS = 5.0  # A disposable child is killed if it goes on for this long after SIGTERM.


def _named(names: str) -> set[int]:
    return {getattr(signal, name) for name in names.split() if hasattr(signal, name)}


INTERRUPTS = _named("SIGINT SIGTERM SIGHUP SIGQUIT")
_STOPS = _named("SIGTSTP SIGTTIN SIGTTOU")
_FAULTS = _named("SIGSEGV SIGBUS SIGFPE SIGILL")
# Two of these cannot be caught. Python ignores the other two, which would come from our own writes.
_CAUGHT = signal.valid_signals() - _named("SIGKILL SIGSTOP SIGPIPE SIGXFSZ")

_let_pass: list[int] = []
_received: set[int] = set()

# The witness writes the number of each signal to its stdout. It reads the child's id, and then answers each byte on its
# stdin with a zero. Its stdin ends only if we are killed, and it then kills the child.
_WITNESS = """
import os, signal, sys
numbers = [int(number) for number in sys.argv[1].split(",")]
os.set_blocking(1, False)
signal.set_wakeup_fd(1, warn_on_full_buffer=False)
for number in numbers:
    signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
child = int.from_bytes(os.read(0, 8), "big") or sys.exit()
try:
    while os.read(0, 1):
        os.write(1, bytes(1))
finally:
    os.kill(child, signal.SIGKILL)
"""


def run(
    command: list[str],
    environment: Mapping[str, str] = os.environ,
    poll: Callable[[], bool] = lambda: False,
    output: int | None = None,
    *,
    disposable: bool = False,
) -> int:
    """Run the command, and return its exit status, or minus the signal that ended it.

    `poll` is called while the command runs. If it returns True, the command is terminated and the status is 0.
    `output` is a descriptor that takes the place of its stdout and stderr. A `disposable` command is ended by any of
    `INTERRUPTS` that we receive, even if it handles that signal, and is killed if it outlasts SIGTERM.
    """
    if _let_pass:  # This signal came after an earlier command, and would have ended us before this one.
        return -_let_pass.pop(0)
    previous: dict[int, Any] = {number: signal.getsignal(number) or signal.SIG_DFL for number in _CAUGHT}
    ignored = [number for number, handler in previous.items() if handler is signal.SIG_IGN]
    terminated, kill_at = False, math.inf
    interrupts = INTERRUPTS.difference(ignored) if disposable else set()
    _received.clear()

    def ignore_again() -> None:
        """A signal that was ignored for us, as under nohup, is ignored in the child until that handles it."""
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)

    def start() -> subprocess.Popen[bytes]:
        before = ignore_again if ignored and sys.platform != "win32" else None
        try:
            return subprocess.Popen(
                command, env=environment, close_fds=False, stdout=output, stderr=output, preexec_fn=before
            )
        except OSError as error:
            raise LaunchError(f"cannot start {command[0]}: {error.strerror}") from error

    def check(child: subprocess.Popen[bytes]) -> None:
        nonlocal terminated, kill_at
        if (poll() or interrupts & _received) and not terminated:
            terminated, kill_at = True, time.monotonic() + GRACE_SECONDS
            child.terminate()
        elif disposable and time.monotonic() > kill_at:
            child.kill()

    try:
        status = _wait_in_console(start, check) if sys.platform == "win32" else _wait_in_group(command, start, check)
    finally:
        _restore(previous)
    return -min(interrupts & _received) if interrupts & _received else 0 if terminated else status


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


_Start = Callable[[], subprocess.Popen[bytes]]
_Check = Callable[[subprocess.Popen[bytes]], None]


def _wait_in_console(start: _Start, check: _Check) -> int:
    """Wait for the child on Windows, where the console sends its signals to every process."""
    _catch_all()
    child = start()
    while True:
        try:
            return child.wait(POLL_SECONDS)
        except subprocess.TimeoutExpired:
            check(child)


def _wait_in_group(command: list[str], start: _Start, check: _Check) -> int:
    """Wait for the child, forward the signals that it did not get, and stop when it stops for a Ctrl-Z."""
    with _signal_pipe() as arrivals:
        _catch_all()
        with contextlib.closing(_Witness(command)) as witness:
            early = list(_read(arrivals, 0))
            child = start()
            witness.guard(child.pid)
            witness.missed(early)  # These came before the child, so it has missed them whoever else received them.
            for number in early:
                os.kill(child.pid, number)
            stop_wanted, stopped, due = False, False, time.monotonic() + POLL_SECONDS
            while child.returncode is None:
                numbers = [number for number in _read(arrivals, due - time.monotonic()) if number != signal.SIGCHLD]
                for number in witness.missed(numbers):
                    os.kill(child.pid, number)
                for number in numbers:
                    stop_wanted = number in _STOPS or (stop_wanted and number != signal.SIGCONT)
                ended, status = os.waitpid(child.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
                if ended:
                    stopped = os.WIFSTOPPED(status)
                if ended and not (stopped or os.WIFCONTINUED(status)):
                    child.returncode = os.waitstatus_to_exitcode(status)
                elif stopped and stop_wanted and not select.select([arrivals], [], [], 0)[0]:
                    os.kill(os.getpid(), signal.SIGSTOP)  # The shell waits for us, not for the child.
                elif time.monotonic() >= due:
                    # With a handler, a true fault of ours or a refused write to the terminal would repeat for ever.
                    with _blocked(_FAULTS | _STOPS):
                        check(child)
                    witness.forget_old()
                    due = time.monotonic() + POLL_SECONDS
            return child.returncode


def _catch_all() -> None:
    for number in _CAUGHT:
        signal.signal(number, lambda received, _: _received.add(received))


def _restore(previous: dict[int, Any]) -> None:
    """Put the handlers back, but let the signals that would end us pass for `REPORT_SECONDS`."""
    deadline = time.monotonic() + REPORT_SECONDS

    def late(number: int, _: FrameType | None) -> None:
        if time.monotonic() > deadline:
            signal.signal(number, previous[number])
            signal.raise_signal(number)
        else:
            _let_pass.append(number)

    harmless = _STOPS | _named("SIGCHLD SIGCONT SIGWINCH SIGURG")
    for number, handler in previous.items():
        signal.signal(number, handler if handler is signal.SIG_IGN or number in harmless | _FAULTS else late)


@contextlib.contextmanager
def _signal_pipe() -> Iterator[int]:
    """Yield a pipe that gets a byte for each caught signal. Python's handlers would merge those that come together."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    try:
        yield reading
    finally:
        signal.set_wakeup_fd(previous)
        os.close(reading)
        os.close(writing)


@contextlib.contextmanager
def _blocked(numbers: Iterable[int]) -> Iterator[None]:
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _read(pipe: int, seconds: float) -> bytes:
    return os.read(pipe, 4096) if select.select([pipe], [], [], max(seconds, 0))[0] else b""


class _Witness:
    """A process that reports the signals it receives. If we are killed, it kills the child in turn."""

    def __init__(self, command: list[str]) -> None:
        self._child = 0
        self._seen, self._old = Counter[int](), Counter[int]()
        # The child's command is among the arguments, so that `pkill -f` matches the witness if it matches the child.
        arguments = [",".join(str(int(number)) for number in _CAUGHT), *command]
        with _blocked(_CAUGHT):  # The witness inherits this, and so misses no signal while it starts.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS, *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        self._questions: Any = self._process.stdin
        self._reports: Any = self._process.stdout

    def guard(self, child: int) -> None:
        self._child = child
        with contextlib.suppress(BrokenPipeError):
            self._questions.write(child.to_bytes(8, "big"))

    def missed(self, numbers: list[int]) -> list[int]:
        """Return those of the signals that we received which did not also reach the child."""
        wanted = Counter(numbers)
        self._listen(wanted, WITNESS_SECONDS)
        if wanted - self._seen:
            with contextlib.suppress(BrokenPipeError):
                self._questions.write(b"?")  # The answer comes after any signal that the witness has yet to report.
                self._listen(Counter([0]), REPLY_SECONDS)
                del self._seen[0]
        alone = []
        for number in numbers:
            if not self._seen[number] or self._has_left_our_group():
                alone.append(number)
            self._seen -= Counter([number])
        self._old &= self._seen
        return alone

    def forget_old(self) -> None:
        """Forget the signals that only the witness has received, so that they do not match later ones."""
        self._seen -= self._old
        self._seen.update(_read(self._reports.fileno(), 0))
        self._old = self._seen.copy()

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _listen(self, wanted: Counter[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while wanted - self._seen and (heard := _read(self._reports.fileno(), deadline - time.monotonic())):
            self._seen.update(heard)

    def _has_left_our_group(self) -> bool:
        """Return whether the child has made its own group. In our place it would lead the group, and stay in it."""
        with contextlib.suppress(ProcessLookupError):
            return os.getpgid(self._child) != os.getpgrp() == os.getpid()
        return False
