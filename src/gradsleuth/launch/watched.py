"""Start a program with gradsleuth attached: begin its record, set up its environment, and finish the record."""

import contextlib
import dataclasses
import errno
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from gradsleuth.facts.settings import ENVIRONMENT_VARIABLE, Settings
from gradsleuth.launch import LaunchError, child
from gradsleuth.record import folders, writer

_INJECT_FOLDER = Path(__file__).absolute().parent.parent / "inject"  # This holds our `sitecustomize`.
_FULL_OR_READ_ONLY = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")


def stops_early(settings: Settings) -> bool:
    return bool(settings.steps or settings.stop_on or settings.profile)


def begin_record(
    out: Path, command: list[str], settings: Settings, all_rules: Collection[str], warn: Callable[[str], None]
) -> Path | None:
    """Begin a record in a new folder under `out`, and return that folder.

    A full or read-only disk must not prevent training, so the record then goes to a temporary folder, with a warning.
    If that fails too, the result is None, and the program is to run unwatched. Other failures raise LaunchError.
    """

    def begin(parent: Path) -> Path:
        folder = folders.create(parent)
        skipped = (rule for rule in all_rules if rule not in settings.rules)
        writer.begin_run(folder, command, settings.rules, skipped, settings.profile)
        return folder

    try:
        return begin(out)
    except OSError as error:
        problem = f"cannot keep the record in {out}: {error.strerror}"
        if error.errno not in _FULL_OR_READ_ONLY:
            raise LaunchError(f"{problem}; choose another --out") from error
    try:
        folder = begin(Path(tempfile.mkdtemp(prefix="gradsleuth-")))
    except OSError as error:
        if stops_early(settings):  # An unwatched program would not stop where the user asked.
            raise LaunchError(f"{problem}; choose another --out") from error
        folder = None
    warn(f"{problem}; " + ("the program runs unwatched" if folder is None else f"it goes to {folder}"))
    return folder


def run(
    command: list[str], settings: Settings, folder: Path, poll: Callable[[], bool], warn: Callable[[str], None]
) -> int:
    """Run the command with its record in `folder`, and return its status. `poll` is passed to `child.run`."""
    paths = [str(_INJECT_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
    encoded = dataclasses.replace(settings, folder=str(folder.absolute())).encode()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), ENVIRONMENT_VARIABLE: encoded}
    kills_before = _oom_kills()
    status = child.run(command, environment, poll)
    kills_after = _oom_kills()
    kills = None if kills_before is None or kills_after is None else kills_after - kills_before
    try:
        writer.end_run(folder, status, _peak_resident(), kills)
    except OSError as error:
        warn(f"cannot finish the record in {folder}: {error.strerror}")
    return status


def _peak_resident() -> int | None:
    """Return the peak resident bytes of the largest child process that has been waited for, if they are known."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024) or None


def _oom_kills() -> int | None:
    """Return Linux's count of out-of-memory kills: for our container if there is one, or else for the machine."""
    for path in _OOM_COUNTERS:
        with contextlib.suppress(OSError, ValueError):
            for line in Path(path).read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return None
