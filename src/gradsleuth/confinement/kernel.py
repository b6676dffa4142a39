"""The calls of Linux that trace and restrict processes, for which Python has no functions. None needs a privilege."""

import array
import contextlib
import ctypes
import errno
import os
import signal
import stat
import struct
from collections.abc import Iterable

from gradsleuth.confinement import syscalls

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
_libc.process_vm_readv.argtypes = [ctypes.c_long] * 6

MAX_READ_BYTES = 1 << 20  # A folder is listed in pieces that are far smaller.
_GET_REGISTERS, _SET_REGISTERS, _GENERAL_REGISTERS, _MAX_REGISTERS = 0x4204, 0x4205, 1, 34
# These buffers, and the `struct iovec` for each, are made once, since ctypes is slow at making them.
_registers, _memory = array.array("q", [0] * _MAX_REGISTERS), array.array("B", bytes(MAX_READ_BYTES))
_vectors = array.array("q", [_registers.buffer_info()[0], 8 * _MAX_REGISTERS, _memory.buffer_info()[0], 0, 0, 0])
_REGISTERS, _OUR_MEMORY, _THEIR_MEMORY = (_vectors.buffer_info()[0] + offset for offset in (0, 16, 32))

_SET_PARENT_DEATH_SIGNAL, _SET_SECCOMP, _SET_NO_NEW_PRIVILEGES, _SECCOMP_FILTER = 1, 22, 38, 2
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06  # These are BPF instructions.
_ALLOW, _TRACE, _MISSING = 0x7FFF0000, 0x7FF00000, 0x50000 | errno.ENOSYS  # These are the answers of a filter.
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _CHANGE_FOLDER, _TRUNCATE, _SCOPE_SIGNALS = 0x2, 0x3FF0, 0x4000, 0x2
# These versions of Landlock first let a file move between folders, refused truncation, and refused signals.
MIN_LANDLOCK, _LANDLOCK_TRUNCATE, _LANDLOCK_SIGNALS = 2, 3, 6


def _checked(name: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _call(name: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return _checked(name, getattr(_libc, name)(*words))


def ptrace(request: int, process: int, address: int = 0, data: int = 0) -> None:
    _checked("ptrace", _libc.ptrace(request, process, address, data))


def get_registers(thread: int) -> "array.array[int]":
    ptrace(_GET_REGISTERS, thread, _GENERAL_REGISTERS, _REGISTERS)
    return _registers[:]


def set_registers(thread: int, registers: "array.array[int]") -> None:
    _registers[:] = registers
    ptrace(_SET_REGISTERS, thread, _GENERAL_REGISTERS, _REGISTERS)


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Return `size` bytes of a traced thread's memory, or fewer if they run into a page that is not mapped."""
    _vectors[3] = _vectors[5] = min(size, MAX_READ_BYTES)
    _vectors[4] = address
    count = _checked("process_vm_readv", _libc.process_vm_readv(thread, _OUR_MEMORY, 1, _THEIR_MEMORY, 1, 0))
    return _memory[:count].tobytes()


def die_with_parent() -> None:
    _call("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def landlock_version() -> int:
    try:
        return _call("syscall", _CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def allow_writes_only(anything: Iterable[str], existing_files: Iterable[str]) -> None:
    """Use Landlock to refuse every write outside these paths, and every signal to a process that we did not start."""
    version = landlock_version()
    write = _WRITE_FILE | (_TRUNCATE if version >= _LANDLOCK_TRUNCATE else 0)
    handled = struct.pack("QQQ", write | _CHANGE_FOLDER, 0, _SCOPE_SIGNALS if version >= _LANDLOCK_SIGNALS else 0)
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for paths, in_folder in ((anything, write | _CHANGE_FOLDER), (existing_files, write)):
        for path in paths:
            with contextlib.suppress(OSError):  # A path that is missing, or is a pipe, needs no rule.
                file = os.open(path, os.O_PATH)
                rights = in_folder if stat.S_ISDIR(os.fstat(file).st_mode) else write
                _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, file), 0)
                os.close(file)
    _call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def stop_at_file_calls() -> None:
    """Use seccomp to stop for the tracer at each system call that names a file. Without a tracer, these calls fail."""
    machine = syscalls.architecture()
    missing, trace, allow = ((_RETURN, 0, 0, answer) for answer in (_MISSING, _TRACE, _ALLOW))
    program = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_IF_EQUAL, 1, 0, machine.audit), missing]
    program += [(_LOAD, 0, 0, _NUMBER_OFFSET), (_IF_AT_LEAST, 0, 1, syscalls.FIRST_UNKNOWN), missing]
    for number in (syscalls.IO_URING_SETUP, syscalls.OPENAT2, machine.by_handle):
        program += [(_IF_EQUAL, 0, 1, number), missing]
    for number, (operand, *_) in syscalls.operands().items():
        answer = [trace]
        if operand.use is syscalls.FileUse.READ and operand.flags is not None:
            # With this flag the call is an `fstat`, which is frequent and names no file.
            flags = _ARGUMENTS_OFFSET + 8 * operand.flags
            answer = [(_LOAD, 0, 0, flags), (_IF_ANY_BIT, 0, 1, syscalls.AT_EMPTY_PATH), allow, trace]
        program += [(_IF_EQUAL, 0, len(answer), number), *answer]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    _call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("prctl", _SET_SECCOMP, _SECCOMP_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
