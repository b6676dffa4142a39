"""The process that stands between gradsleuth and a confined command. It ends as the command does."""

import contextlib
import fcntl
import json
import os
import resource
import signal
import sys
import threading
from typing import NoReturn

from gradsleuth.confinement import kernel, tracer
from gradsleuth.confinement.mirror import Mirror
from gradsleuth.confinement.redirection import Redirection

CANNOT_START = 127  # A shell uses this status too.
# Ctrl-Z stops this process along with the command. The kernel sends SIGCHLD at each system call that is traced.
_FORWARDED = signal.valid_signals() - {signal.SIGCHLD, signal.SIGCONT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def main(encoded: str, *command: str) -> NoReturn:
    layer = json.loads(encoded)

    def note(refusal: str) -> None:
        with open(layer["refusals"], "a", errors="replace") as file:
            file.write(f"{refusal}\n")

    try:
        kernel.die_with_parent()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The kernel would write a core dump to the real folder.
        _disconnect_inherited_files()
        mirror = Mirror(layer["roots"], [*layer["real"], "/proc"])
        if kernel.landlock_version() >= kernel.MIN_LANDLOCK:  # Otherwise the user has agreed to go without it.
            devices = [each.path for each in os.scandir("/dev") if each.name != "shm" and not each.is_symlink()]
            outputs = ["/proc", "/proc/self/fd/1", "/proc/self/fd/2"]
            kernel.allow_writes_only([*layer["roots"].values(), *layer["real"]], devices + outputs)
        redirection = Redirection(mirror, note, may_leave=layer["may_leave"])
        process = _start(command)
    except OSError as error:
        print(error.strerror, file=sys.stderr)
        os._exit(CANNOT_START)
    threading.Thread(target=_forward_signals, args=(process,), daemon=True).start()
    status = tracer.follow(process, redirection.edit)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status)


def _disconnect_inherited_files() -> None:
    """Point each descriptor that was opened for writing at /dev/null, except the standard ones.

    Stdin is no exception if it is a file that has a name.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {1, 2, null}:
        with contextlib.suppress(OSError):  # The listing had a descriptor of its own.
            is_input = number == 0 and not (os.path.isfile("/proc/self/fd/0") and os.fstat(0).st_nlink)
            if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY and not is_input:
                os.dup2(null, number)


def _start(command: tuple[str, ...]) -> int:
    """Start the command, but only once it is traced."""
    wait, release = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    if process := os.fork():
        tracer.attach(process)
        os.write(release, b"!")
        return process
    try:
        os.close(release)
        if os.read(wait, 1):
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a command would inherit that.
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            kernel.stop_at_file_calls()
            os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
    finally:
        os._exit(CANNOT_START)


def _forward_signals(process: int) -> None:
    """Pass on the signals that gradsleuth sends. One from elsewhere went to the whole group, and so to the command."""
    while True:
        received = signal.sigwaitinfo(_FORWARDED)
        if received.si_pid == os.getppid():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, received.si_signo)
