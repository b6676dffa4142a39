"""Temporary folders that are deleted however gradsleuth ends. Run as a script, this file deletes them."""

import contextlib
import glob
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable

ATTEMPTS, PAUSE_SECONDS = 10, 0.2  # A program that is being killed may still create a file while we delete.
MIN_AGE_SECONDS = 60  # A younger folder may be one that its owner has not locked yet.


class TemporaryFolders:
    """A new folder in each parent. A process in a session of its own deletes them when its pipe from us closes."""

    def __init__(self, parents: Iterable[str]) -> None:
        prefix = f"gradsleuth-scratch-{platform.node()}-"  # Locks do not reach the other machines that share a disk.
        self.paths = [os.path.realpath(tempfile.mkdtemp(prefix=prefix, dir=parent)) for parent in parents]
        command = [sys.executable, "-I", "-S", __file__, *self.paths]
        quiet = subprocess.DEVNULL
        self._cleaner = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )
        self._locks = [_lock(path) for path in self.paths] if sys.platform == "linux" else []
        # A scheduler kills the cleaner too, and so does a power cut. What is left then is no longer locked.
        for path in self.paths[: len(self._locks)]:
            for other in glob.glob(glob.escape(os.path.join(os.path.dirname(path), prefix)) + "*"):
                with contextlib.suppress(OSError):
                    status = os.lstat(other)
                    if status.st_uid == os.geteuid() and time.time() - status.st_mtime > MIN_AGE_SECONDS:
                        os.close(_lock(other))
                        delete(other)

    def close(self) -> None:
        self._cleaner.communicate(b"!")
        while self._locks:
            os.close(self._locks.pop())


def _lock(folder: str) -> int:
    import fcntl  # Windows does not have this module.

    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def delete(folder: str) -> None:
    """Delete a folder, even if the program has made parts of it read-only. No link is followed."""
    for _ in range(ATTEMPTS):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                with contextlib.suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    os.read(0, 1)
    for each in sys.argv[1:]:
        delete(each)
