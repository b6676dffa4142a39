"""The files as a confined program sees them: the real ones, with the program's own changes on top.

The changes are kept in a scratch folder that mirrors `/`. Before anything in a real folder changes, the folder is
mirrored by one that holds a placeholder for each of its entries. A placeholder is a symbolic link to the real entry.
To delete or rename a file is then to delete or rename its placeholder, and to write it is to replace the placeholder
with a copy. The kernel does the operation itself, so this module only has to say on which path.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_PLACEHOLDER = "/././."  # A placeholder's target starts with this, which tells it from a link that the program made.
MAX_LINKS = 40  # Linux follows as many symbolic links in one path.
MAX_REMEMBERED_FOLDERS = 10_000  # A dataset may have any number of folders.
MAX_SHARE_OF_FREE_SPACE = 0.5  # No copy of one file may take more than this, so that it cannot fill the disk.


class MirroredPath(NamedTuple):
    path: str
    """The name that the program knows, without symbolic links. It is empty for `/`."""
    actual: str
    """Where the file is, or where the kernel will find that it is missing."""


class RefusedError(OSError):
    """An operation fails that would have worked without gradsleuth. `strerror` says what it was."""


class Mirror:
    def __init__(self, roots: Mapping[str, str], real: Iterable[str] = ()) -> None:
        """`roots` gives the scratch folder for "" and for other folders. Writes to the `real` paths are real."""
        self._roots, self._real = roots, tuple(f"{path}/" for path in real)
        self._fixed = {**roots, **{path[:-1]: path[:-1] for path in self._real}}
        self._scratch = tuple(f"{root}/" for root in roots.values())
        self._folders: dict[str, MirroredPath] = {}
        for path, root in roots.items():
            if not os.path.isdir(root):
                _mirror_folder(path, root)

    def holds(self, actual: str) -> bool:
        return f"{actual}/".startswith(self._scratch)

    def may_write(self, actual: str) -> bool:
        return f"{actual}/".startswith(self._scratch + self._real)

    def shown(self, actual: str) -> str:
        """Return the name under which the program knows a file."""
        if self.holds(actual):
            path, root = next(pair for pair in self._roots.items() if f"{actual}/".startswith(f"{pair[1]}/"))
            return path + actual[len(root) :] or "/"
        return actual

    def forget(self) -> None:
        """Call this when a folder or a link may have been created, moved or deleted."""
        self._folders.clear()

    def is_untouched(self, path: str, *, follow: bool) -> bool:
        """Say quickly that a path is a real file in a real folder, as most are. False means that `find` must tell."""
        folder, _, name = path.rpartition("/")
        parent = self._folders.get(folder)
        if parent is None or parent.actual != folder or name == ".." or path in self._fixed:
            return False
        return not (follow and _link_target(path))

    def find(self, path: str, *, follow: bool = True, process: int = 0, links: int = 0) -> MirroredPath:
        """Look up an absolute path as the kernel would for `process`, if its changes were real."""
        if not path:
            return MirroredPath("", self._roots[""])
        folder, _, name = path.rpartition("/")
        if (parent := self._folders.get(folder)) is None:
            parent = self.find(folder, process=process, links=links)
            if parent.path == folder and len(self._folders) < MAX_REMEMBERED_FOLDERS:
                self._folders[folder] = parent
        if name in ("", "."):
            return parent
        if name == "..":
            return self._parent(parent)
        if follow and parent.path == "/proc" and name in ("self", "thread-self"):
            name = str(process)
        place = self._child(parent, name)
        target = _link_target(place.actual) if follow else ""
        # Some links in /proc lead to a pipe or to a deleted file, which have no path.
        if not target or (parent.path.startswith("/proc/") and not has_path(target)):
            return place
        if links == MAX_LINKS:
            raise OSError(errno.ELOOP, path)
        return self.find(os.path.join(f"{parent.path}/", self.shown(target)), process=process, links=links + 1)

    def to_create(self, place: MirroredPath) -> str:
        """Return the path at which to create a file. If there is one already, the kernel is left to say so."""
        if os.path.lexists(place.actual):
            return place.actual
        entry = self._entry(place)
        if _link_target(entry).startswith(_PLACEHOLDER):  # Someone else has deleted the real file meanwhile.
            os.unlink(entry)
        return entry

    def to_remove(self, place: MirroredPath) -> str:
        """Return the path of the entry to delete or to replace."""
        if os.path.isdir(place.actual) and not os.path.islink(place.actual) and not self._is_in_real(place):
            self._own_folder(place)
        return self._entry(place)

    def to_move(self, place: MirroredPath) -> str:
        """Return the path of the entry to rename. All folders in it are mirrored, since their names will change."""
        if stat.S_ISDIR(os.lstat(place.actual).st_mode) and not self._is_in_real(place):
            for name in os.listdir(self._own_folder(place)):
                self.to_move(self._child(self.find(place.path), name))
        return self._entry(place)

    def to_write(self, place: MirroredPath, *, keep_content: bool = True) -> str:
        """Return the path of a copy of the file. A device, a pipe or a socket cannot be copied, and keeps its path."""
        if self.may_write(place.actual):
            return place.actual
        status = os.lstat(place.actual)
        if stat.S_ISDIR(status.st_mode):
            return self._own_folder(place)
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return place.actual
        folder = self._own_folder(self._parent(place))
        if keep_content and status.st_size > MAX_SHARE_OF_FREE_SPACE * shutil.disk_usage(folder).free:
            raise RefusedError(errno.ENOSPC, f"writing to {place.path}, which is too large to copy to TMPDIR")
        copy = f"{folder}/.gradsleuth-copy"
        if keep_content or stat.S_ISLNK(status.st_mode):
            shutil.copy2(place.actual, copy, follow_symlinks=False)
        else:
            os.mknod(copy)
            shutil.copymode(place.actual, copy)
        os.replace(copy, entry := f"{folder}/{os.path.basename(place.path)}")
        return entry

    def _parent(self, place: MirroredPath) -> MirroredPath:
        return self.find(place.path.rpartition("/")[0])

    def _is_in_real(self, place: MirroredPath) -> bool:
        return place.path.startswith(self._real)

    def _child(self, parent: MirroredPath, name: str) -> MirroredPath:
        path, entry = f"{parent.path}/{name}", f"{parent.actual}/{name}"
        if path in self._fixed:
            return MirroredPath(path, self._fixed[path])
        if self.holds(parent.actual):
            target = _link_target(entry)
            if target.startswith(_PLACEHOLDER):
                return MirroredPath(path, target[len(_PLACEHOLDER) :])
            # A folder such as /home may not list all that it holds, and the program cannot have deleted from it.
            if not os.path.lexists(entry) and _is_read_only(parent.path):
                return MirroredPath(path, path)
        return MirroredPath(path, entry)

    def _entry(self, place: MirroredPath) -> str:
        if self._is_in_real(place):
            return place.actual
        parent = self._parent(place)
        if _is_read_only(parent.path):
            raise PermissionError(errno.EACCES, parent.path)
        return f"{self._own_folder(parent)}/{os.path.basename(place.path)}"

    def _own_folder(self, place: MirroredPath) -> str:
        if self.holds(place.actual):
            return place.actual
        os.stat(f"{place.actual}/")  # This raises the right error for anything but a folder.
        entry = f"{self._own_folder(self._parent(place))}/{os.path.basename(place.path)}"
        if os.path.islink(entry):
            os.unlink(entry)
        if not os.path.isdir(entry):
            _mirror_folder(place.actual, entry)
        self.forget()
        return entry


def has_path(target: str) -> bool:
    """Return whether the target of a link in /proc is a file that can be reached by its path."""
    return target.startswith("/") and not target.endswith(" (deleted)")


def _mirror_folder(real: str, mirror: str) -> None:
    os.mkdir(mirror)
    with contextlib.suppress(PermissionError, FileNotFoundError):
        status = os.stat(f"{real}/")
        os.chmod(mirror, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        for name in os.listdir(f"{real}/"):
            os.symlink(f"{_PLACEHOLDER}{real}/{name}", f"{mirror}/{name}")
        os.utime(mirror, ns=(status.st_atime_ns, status.st_mtime_ns))


def _link_target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _is_read_only(folder: str) -> bool:
    """Return whether a real folder belongs to someone else, who does not let us change it."""
    try:
        return os.stat(f"{folder}/").st_uid != os.geteuid() and not os.access(f"{folder}/", os.W_OK)
    except OSError:
        return False
