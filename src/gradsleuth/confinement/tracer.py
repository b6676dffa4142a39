"""Trace a process and all that it starts with ptrace, as a debugger does, and edit the system calls at which it stops.

The kernel kills every traced process when the tracer ends, however it ends.
"""

import contextlib
import os
import signal
from collections.abc import Callable

from gradsleuth.confinement import kernel, syscalls

_CONTINUE, _CONTINUE_TO_RETURN, _SEIZE, _LISTEN = 7, 24, 0x4206, 0x4208
_OPTIONS = 0x10009F  # These are EXITKILL, TRACESYSGOOD, and the tracing of fork, vfork, clone, exec and seccomp.
_SECCOMP_EVENT, _STOP_EVENT, _RETURN_SIGNAL, _ALL_THREADS = 7, 128, 0x80 | 5, 0x40000000
_RED_ZONE_BYTES = 128  # A function may keep its variables this far below the stack pointer.
_MAX_PATH_BYTES = 4096


class SystemCall:
    """A system call that a thread is about to make. Importing torch makes tens of thousands, so this must be quick."""

    def __init__(self, thread: int, machine: syscalls.Architecture) -> None:
        self.thread, self._machine = thread, machine
        registers = self._registers = kernel.get_registers(thread)
        self.number = registers[machine.number]
        self.arguments = [registers[index] for index in machine.arguments]
        self.on_return: Callable[[int], int] | None = None
        """This is given the result of the call, and returns the result that the thread gets."""
        self._free = registers[machine.stack] - _RED_ZONE_BYTES
        self._edited = False

    def read(self, address: int, size: int) -> bytes:
        return kernel.read_memory(self.thread, address, size)

    def text(self, address: int) -> str:
        return os.fsdecode(self.read(address, _MAX_PATH_BYTES).partition(b"\0")[0]) if address else ""

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)  # Unlike `process_vm_writev`, this grows the stack.
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def replace(self, position: int, value: int | bytes) -> None:
        """Replace an argument. Bytes are put on the unused part of the thread's stack, and passed by address."""
        if isinstance(value, bytes):
            self._free = (self._free - len(value) - 1) & ~15
            self.write(self._free, value + b"\0")
            value = self._free
        self._registers[self._machine.arguments[position]], self._edited = value, True

    def answer(self, result: int) -> None:
        """Return `result` in place of making the call. Invalid arguments make the kernel do nothing."""
        for position in range(len(self.arguments)):
            self.replace(position, -1)
        self.on_return = lambda _: result

    def start(self) -> bool:
        """Let the call begin, and return whether the thread will stop again for `finish`."""
        if self._edited:
            kernel.set_registers(self.thread, self._registers)
        stops = self._edited or self.on_return is not None
        kernel.ptrace(_CONTINUE_TO_RETURN if stops else _CONTINUE, self.thread)
        return stops

    def finish(self) -> None:
        """Put the arguments back, since compiled code counts on finding them in their registers."""
        self._registers = kernel.get_registers(self.thread)
        result = self._registers[self._machine.result]
        for index, value in zip(self._machine.arguments, self.arguments, strict=True):
            self._registers[index] = value
        self._registers[self._machine.result] = self.on_return(result) if self.on_return else result
        kernel.set_registers(self.thread, self._registers)
        kernel.ptrace(_CONTINUE, self.thread)


def attach(process: int) -> None:
    kernel.ptrace(_SEIZE, process, 0, _OPTIONS)


def follow(process: int, edit: Callable[[SystemCall], None]) -> int:
    """Pass each stopped call to `edit` until `process` ends. Return its exit status, or minus the fatal signal."""
    machine = syscalls.architecture()
    running: dict[int, SystemCall] = {}
    while True:
        thread, status = os.waitpid(-1, _ALL_THREADS)
        call = running.pop(thread, None)
        if not os.WIFSTOPPED(status):
            if thread == process:
                return os.waitstatus_to_exitcode(status)
            continue
        event, number = status >> 16, os.WSTOPSIG(status)
        with contextlib.suppress(OSError):  # This fails only if the thread has been killed meanwhile.
            if event == _SECCOMP_EVENT:
                edit(call := SystemCall(thread, machine))
                if call.start():
                    running[thread] = call
            elif number == _RETURN_SIGNAL and call is not None:
                call.finish()
            elif event == _STOP_EVENT and number != signal.SIGTRAP:  # Ctrl-Z stops the program until SIGCONT.
                kernel.ptrace(_LISTEN, thread)
            else:
                kernel.ptrace(_CONTINUE, thread, 0, 0 if event else number)
