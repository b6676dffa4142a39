"""Point each system call that names a file at the place where the scratch layer has that file."""

import contextlib
import ctypes
import errno
import functools
import os
import shutil
import stat
import struct
from collections.abc import Callable

from gradsleuth.confinement import commands, syscalls
from gradsleuth.confinement.mirror import Mirror, MirroredPath, RefusedError, has_path
from gradsleuth.confinement.syscalls import FileUse, Operand
from gradsleuth.confinement.tracer import SystemCall

_CURRENT_FOLDER = -100  # This is AT_FDCWD.
_UNIX_FAMILY, _MAX_SOCKET_PATH_BYTES = struct.pack("H", 1), 107
_LENGTH_OFFSET, _TYPE_OFFSET, _UNKNOWN_TYPE, _LINK_TYPE = 16, 18, 0, 10  # These describe an entry from `getdents64`.
_MAX_ARGUMENTS = 128  # No more of a command's arguments are read.
_WRITING_FLAGS = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_CHANGES_NAMES = (FileUse.CREATE, FileUse.REMOVE, FileUse.MOVE)


class Redirection:
    def __init__(self, mirror: Mirror, note: Callable[[str], None], *, may_leave: bool) -> None:
        """`note` is told what was refused. `may_leave` allows commands such as ssh, whose work cannot be confined."""
        self._mirror, self._note, self._may_leave = mirror, note, may_leave
        self._operands = syscalls.operands()

    def edit(self, call: SystemCall) -> None:
        try:
            for operand in self._operands[call.number]:
                self._edit_operand(call, operand)
        except OSError as error:
            if isinstance(error, RefusedError):
                self._note(str(error.strerror))
            call.answer(-(error.errno or errno.EIO))

    def _edit_operand(self, call: SystemCall, operand: Operand) -> None:
        use, position = operand.use, operand.path
        if use is FileUse.BIND or use is FileUse.CONNECT:
            return self._edit_address(call, operand)
        path = "" if position is None else call.text(call.arguments[position])
        if position is None or not path:
            return self._edit_open_file(call, operand)
        flags = 0 if operand.flags is None else call.arguments[operand.flags]
        if use is FileUse.REWRITE:
            use, flags = FileUse.OPEN, os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if use is FileUse.OPEN:
            follow = not (flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL))
        else:
            follow = operand.follows != bool(flags & (syscalls.AT_SYMLINK_NOFOLLOW | syscalls.AT_SYMLINK_FOLLOW))
        only_reads = use is FileUse.READ or (use is FileUse.OPEN and not flags & _WRITING_FLAGS)
        if only_reads and self._mirror.is_untouched(path, follow=follow):
            return None
        given, place = self._find(call, operand, path, follow=follow)
        actual = self._to_open(place, flags) if use is FileUse.OPEN else self._to_use(place, use)
        if use is FileUse.EXECUTE:
            actual = self._to_execute(call, position, given, actual)
        elif use is FileUse.CHANGE and not self._mirror.may_write(actual):
            raise RefusedError(errno.EPERM, f"changing {place.path}, which is not a regular file")
        elif use in _CHANGES_NAMES:
            call.on_return = self._forget
        actual += "/" * (path.endswith("/") and not actual.endswith("/"))
        # The kernel knows best what /proc/self is.
        if actual != given and not (given.startswith("/proc/") and actual.startswith("/proc/")):
            call.replace(position, os.fsencode(actual))
        return None

    def _find(self, call: SystemCall, operand: Operand, path: str, *, follow: bool) -> tuple[str, MirroredPath]:
        """Return the absolute path that the kernel would use, and the place that is meant."""
        given = path if path.startswith("/") else f"{_open_path(call, operand)}/{path}".replace("//", "/", 1)
        if not given.startswith("/"):
            raise NotADirectoryError(errno.ENOTDIR, given)
        # A slash at the end makes the kernel follow a link, unless the call acts on the entry itself.
        meant = given.rstrip("/") if operand.use in (*_CHANGES_NAMES, FileUse.REPLACE) else given
        return given, self._mirror.find(self._mirror.shown(meant), follow=follow, process=call.thread)

    def _to_use(self, place: MirroredPath, use: FileUse) -> str:
        if use is FileUse.CREATE or use is FileUse.BIND:
            return self._mirror.to_create(place)
        if use is FileUse.CHANGE:
            return self._mirror.to_write(place)
        if use is FileUse.MOVE:
            return self._mirror.to_move(place)
        if use is FileUse.REMOVE:
            os.lstat(place.actual)
        return self._mirror.to_remove(place) if use is FileUse.REMOVE or use is FileUse.REPLACE else place.actual

    def _to_open(self, place: MirroredPath, flags: int) -> str:
        if flags & os.O_CREAT and (flags & os.O_EXCL or not os.path.lexists(place.actual)):
            return self._mirror.to_create(place)
        if not flags & (os.O_ACCMODE | os.O_TRUNC) or self._mirror.may_write(place.actual):
            return place.actual
        if stat.S_ISFIFO(os.lstat(place.actual).st_mode):
            raise RefusedError(errno.EACCES, f"writing to the named pipe {place.path}")
        if not os.access(place.actual, os.W_OK, follow_symlinks=False):
            raise PermissionError(errno.EACCES, place.path)
        return self._mirror.to_write(place, keep_content=not flags & os.O_TRUNC)

    def _to_execute(self, call: SystemCall, position: int, given: str, actual: str) -> str:
        os.stat(actual)  # A search of PATH tries many files that do not exist.
        words = [os.path.basename(given)]
        pointers = call.read(call.arguments[position + 1], 8 * _MAX_ARGUMENTS) if call.arguments[position + 1] else b""
        for (address,) in struct.iter_unpack("P", pointers):
            if not address:
                break
            words.append(call.text(address))
        del words[1:2]
        if commands.uploads(words):
            self._note(f"the upload by {words[0]}")
            return shutil.which("true") or "/bin/true"
        if not self._may_leave and commands.leaves(words):
            raise RefusedError(
                errno.EPERM, f"starting {words[0]}, which cannot be confined (--allow-unconfined allows it)"
            )
        with contextlib.suppress(OSError):
            if os.path.samefile(given, actual):  # A script is told the path by which it was started.
                return given
        return actual

    def _edit_address(self, call: SystemCall, operand: Operand) -> None:
        """Redirect the path of a Unix socket. Dataloader workers pass their tensors through one."""
        address = call.read(call.arguments[1], min(call.arguments[2] & 0xFFFF, 2 + _MAX_SOCKET_PATH_BYTES + 1))
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if address[:2] != _UNIX_FAMILY or not path:
            return
        actual = self._to_use(self._find(call, operand, path, follow=operand.follows)[1], operand.use)
        if self._mirror.holds(actual):
            if len(os.fsencode(actual)) > _MAX_SOCKET_PATH_BYTES:
                actual = f"{_short_name(os.path.dirname(actual))}/{os.path.basename(actual)}"
            call.replace(1, address := _UNIX_FAMILY + os.fsencode(actual))
            call.replace(2, len(address))

    def _edit_open_file(self, call: SystemCall, operand: Operand) -> None:
        """Handle a call that has no path, and acts on a descriptor or on the working directory."""
        if operand.use not in (FileUse.CHANGE, FileUse.LIST, FileUse.GET_FOLDER):
            return
        if operand.path is not None and operand.descriptor is None:  # The path is empty, which the kernel refuses.
            return
        actual = _open_path(call, operand)
        if operand.use is FileUse.CHANGE:
            if has_path(actual) and not self._mirror.may_write(actual):
                call.answer(0)  # The descriptor is the real file's, and cannot be pointed at a copy.
        elif self._mirror.holds(actual):
            shown = os.fsencode(self._mirror.shown(actual)) + b"\0"
            listed = functools.partial(_hide_placeholders, call)
            call.on_return = listed if operand.use is FileUse.LIST else functools.partial(_return_text, call, shown)

    def _forget(self, result: int) -> int:
        self._mirror.forget()
        return result


def _open_path(call: SystemCall, operand: Operand) -> str:
    number = _CURRENT_FOLDER if operand.descriptor is None else ctypes.c_int(call.arguments[operand.descriptor]).value
    try:
        return os.readlink(f"/proc/{call.thread}/" + ("cwd" if number == _CURRENT_FOLDER else f"fd/{number}"))
    except FileNotFoundError:
        raise OSError(errno.EBADF, "no such descriptor") from None


@functools.cache
def _short_name(folder: str) -> str:
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}"


def _return_text(call: SystemCall, text: bytes, result: int) -> int:
    if result < 0:
        return result
    call.write(call.arguments[0], text)
    return len(text)


def _hide_placeholders(call: SystemCall, size: int) -> int:
    """Give each link in a folder's listing an unknown type. The program then asks `lstat`, which is redirected."""
    if size > 0:
        entries, start = bytearray(call.read(call.arguments[1], size)), 0
        while start + _TYPE_OFFSET < len(entries):
            if entries[start + _TYPE_OFFSET] == _LINK_TYPE:
                entries[start + _TYPE_OFFSET] = _UNKNOWN_TYPE
            start += struct.unpack_from("H", entries, start + _LENGTH_OFFSET)[0]
        call.write(call.arguments[1], bytes(entries))
    return size
