"""Linux's system calls that name a file: their numbers, and what each does with which argument."""

import enum
import os
from typing import NamedTuple

AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x400, 0x1000


class FileUse(enum.Enum):
    READ = enum.auto()
    OPEN = enum.auto()
    """The flags say whether this reads, writes or creates."""
    REWRITE = enum.auto()
    CHANGE = enum.auto()
    """This changes a file's mode, owner, times, attributes, length or number of links."""
    CREATE = enum.auto()
    REMOVE = enum.auto()
    MOVE = enum.auto()
    REPLACE = enum.auto()
    EXECUTE = enum.auto()
    BIND = enum.auto()
    CONNECT = enum.auto()
    LIST = enum.auto()
    GET_FOLDER = enum.auto()


class Operand(NamedTuple):
    """One file that a system call acts on. The numbers are positions of its arguments."""

    use: FileUse
    path: int | None
    descriptor: int | None = None
    """This is the folder that a relative path starts from, or the file itself if there is no path."""
    follows: bool = True
    """This is whether a symbolic link at the end of the path is followed, unless the flags say otherwise."""
    flags: int | None = None


class Architecture(NamedTuple):
    """`audit` names it to seccomp. The next four are positions in the registers that ptrace gives."""

    audit: int
    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int
    column: int
    """This is the column of `_CALLS` that has its numbers."""
    by_handle: int
    """This is the number of `open_by_handle_at`."""


def _entry(use: FileUse, path: int, descriptor: int | None = None) -> Operand:
    return Operand(use, path, descriptor, follows=False)


# Each row has the number on x86-64, the number on ARM64, and the operands.
_CALLS: dict[str, tuple[int, int | None, list[Operand]]] = {
    "open": (2, None, [Operand(FileUse.OPEN, 0, flags=1)]),
    "openat": (257, 56, [Operand(FileUse.OPEN, 1, 0, flags=2)]),
    "creat": (85, None, [Operand(FileUse.REWRITE, 0)]),
    "stat": (4, None, [Operand(FileUse.READ, 0)]),
    "lstat": (6, None, [_entry(FileUse.READ, 0)]),
    "newfstatat": (262, 79, [Operand(FileUse.READ, 1, 0, flags=3)]),
    "statx": (332, 291, [Operand(FileUse.READ, 1, 0, flags=2)]),
    "statfs": (137, 43, [Operand(FileUse.READ, 0)]),
    "access": (21, None, [Operand(FileUse.READ, 0)]),
    "faccessat": (269, 48, [Operand(FileUse.READ, 1, 0)]),
    "faccessat2": (439, 439, [Operand(FileUse.READ, 1, 0, flags=3)]),
    "readlink": (89, None, [_entry(FileUse.READ, 0)]),
    "readlinkat": (267, 78, [_entry(FileUse.READ, 1, 0)]),
    "getxattr": (191, 8, [Operand(FileUse.READ, 0)]),
    "lgetxattr": (192, 9, [_entry(FileUse.READ, 0)]),
    "listxattr": (194, 11, [Operand(FileUse.READ, 0)]),
    "llistxattr": (195, 12, [_entry(FileUse.READ, 0)]),
    "inotify_add_watch": (254, 27, [Operand(FileUse.READ, 1)]),
    "chdir": (80, 49, [Operand(FileUse.READ, 0)]),
    "getcwd": (79, 17, [Operand(FileUse.GET_FOLDER, None)]),
    "getdents64": (217, 61, [Operand(FileUse.LIST, None, 0)]),
    "execve": (59, 221, [Operand(FileUse.EXECUTE, 0)]),
    "execveat": (322, 281, [Operand(FileUse.EXECUTE, 1, 0, flags=4)]),
    "bind": (49, 200, [_entry(FileUse.BIND, 1)]),
    "connect": (42, 203, [Operand(FileUse.CONNECT, 1)]),
    "mkdir": (83, None, [_entry(FileUse.CREATE, 0)]),
    "mkdirat": (258, 34, [_entry(FileUse.CREATE, 1, 0)]),
    "mknod": (133, None, [_entry(FileUse.CREATE, 0)]),
    "mknodat": (259, 33, [_entry(FileUse.CREATE, 1, 0)]),
    "symlink": (88, None, [_entry(FileUse.CREATE, 1)]),
    "symlinkat": (266, 36, [_entry(FileUse.CREATE, 2, 1)]),
    "link": (86, None, [_entry(FileUse.CHANGE, 0), _entry(FileUse.CREATE, 1)]),
    "linkat": (265, 37, [Operand(FileUse.CHANGE, 1, 0, follows=False, flags=4), _entry(FileUse.CREATE, 3, 2)]),
    "unlink": (87, None, [_entry(FileUse.REMOVE, 0)]),
    "unlinkat": (263, 35, [_entry(FileUse.REMOVE, 1, 0)]),
    "rmdir": (84, None, [_entry(FileUse.REMOVE, 0)]),
    "rename": (82, None, [_entry(FileUse.MOVE, 0), _entry(FileUse.REPLACE, 1)]),
    "renameat": (264, 38, [_entry(FileUse.MOVE, 1, 0), _entry(FileUse.REPLACE, 3, 2)]),
    "renameat2": (316, 276, [_entry(FileUse.MOVE, 1, 0), _entry(FileUse.REPLACE, 3, 2)]),
    "truncate": (76, 45, [Operand(FileUse.CHANGE, 0)]),
    "chmod": (90, None, [Operand(FileUse.CHANGE, 0)]),
    "fchmod": (91, 52, [Operand(FileUse.CHANGE, None, 0)]),
    "fchmodat": (268, 53, [Operand(FileUse.CHANGE, 1, 0)]),
    "chown": (92, None, [Operand(FileUse.CHANGE, 0)]),
    "lchown": (94, None, [_entry(FileUse.CHANGE, 0)]),
    "fchown": (93, 55, [Operand(FileUse.CHANGE, None, 0)]),
    "fchownat": (260, 54, [Operand(FileUse.CHANGE, 1, 0, flags=4)]),
    "utime": (132, None, [Operand(FileUse.CHANGE, 0)]),
    "utimes": (235, None, [Operand(FileUse.CHANGE, 0)]),
    "futimesat": (261, None, [Operand(FileUse.CHANGE, 1, 0)]),
    "utimensat": (280, 88, [Operand(FileUse.CHANGE, 1, 0, flags=3)]),
    "setxattr": (188, 5, [Operand(FileUse.CHANGE, 0)]),
    "lsetxattr": (189, 6, [_entry(FileUse.CHANGE, 0)]),
    "fsetxattr": (190, 7, [Operand(FileUse.CHANGE, None, 0)]),
    "removexattr": (197, 14, [Operand(FileUse.CHANGE, 0)]),
    "lremovexattr": (198, 15, [_entry(FileUse.CHANGE, 0)]),
    "fremovexattr": (199, 16, [Operand(FileUse.CHANGE, None, 0)]),
}
_ARCHITECTURES = {
    "x86_64": Architecture(0xC000003E, 15, (14, 13, 12, 7, 9, 8), result=10, stack=19, column=0, by_handle=304),
    "aarch64": Architecture(0xC00000B7, 8, (0, 1, 2, 3, 4, 5), result=0, stack=31, column=1, by_handle=265),
}
# Other ways to reach a file seem not to exist, as on an older kernel, so that libraries use the calls above.
IO_URING_SETUP, OPENAT2, FIRST_UNKNOWN = 425, 437, 452


def architecture() -> Architecture:
    machine = os.uname().machine
    if machine not in _ARCHITECTURES:
        raise OSError(0, f"the system calls of {machine} are not known")
    return _ARCHITECTURES[machine]


def operands() -> dict[int, list[Operand]]:
    """Return the operands of each system call on this machine, by its number."""
    column = architecture().column
    return {number: each for *numbers, each in _CALLS.values() if isinstance(number := numbers[column], int)}
