"""Start a program with gradsleuth attached: begin its record, set up its environment, and finish the record."""

import dataclasses
import errno
import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from gradsleuth.facts.settings import ENVIRONMENT_VARIABLE, Settings
from gradsleuth.launch import LaunchError, child, memory_usage
from gradsleuth.record import folders, writer

_INJECT_FOLDER = Path(__file__).absolute().parent.parent / "inject"
_FULL_OR_READ_ONLY = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)


def stops_early(settings: Settings) -> bool:
    """Return whether these settings ask gradsleuth to stop the program before its own end."""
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
    kills_before = memory_usage.oom_kills()
    status = _run(command, _environment(settings, folder), poll)
    kills_after = memory_usage.oom_kills()
    kills = None if kills_before is None or kills_after is None else kills_after - kills_before
    try:
        writer.end_run(folder, status, memory_usage.peak_resident(), kills)
    except OSError as error:
        warn(f"cannot finish the record in {folder}: {error.strerror}")
    return status


def run_unwatched(command: list[str]) -> int:
    """Run the command without gradsleuth attached, and return its status."""
    return _run(command, os.environ, lambda: False)


def _run(command: list[str], environment: Mapping[str, str], poll: Callable[[], bool]) -> int:
    try:
        return child.run(command, environment, poll)
    except OSError as error:
        raise LaunchError(f"cannot start {command[0]}: {error.strerror}") from error


def _environment(settings: Settings, folder: Path) -> dict[str, str]:
    """Return our environment, with the settings added and with our `sitecustomize` first on PYTHONPATH."""
    paths = [str(_INJECT_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
    encoded = dataclasses.replace(settings, folder=str(folder.absolute())).encode()
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), ENVIRONMENT_VARIABLE: encoded}
