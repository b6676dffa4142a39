"""Create and find the folders of runs. Each run has its own folder, under a common parent.

A record quotes the user's code and command, so only its owner may read what is created here.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from gradsleuth.record import RecordError
from gradsleuth.record.entries import RUN_FILE

DEFAULT_PARENT = Path(".gradsleuth")
FOLDER_MODE, FILE_MODE = 0o700, 0o600


def create(parent: Path, prefix: str = "") -> Path:
    """Create and return an empty folder that is named by the time. Earlier runs are never overwritten."""
    _create_parent(parent)
    stamp = prefix + time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = parent / (stamp if number == 1 else f"{stamp}-{number}")
        with contextlib.suppress(FileExistsError):
            _create_private(folder)
            break
    return folder


def restore(folder: Path) -> None:
    """Create a run's folder again, if the program has deleted it."""
    _create_parent(folder.parent)
    with contextlib.suppress(FileExistsError):
        _create_private(folder)


def _create_parent(parent: Path) -> None:
    if not parent.is_dir():
        parent.parent.mkdir(parents=True, exist_ok=True)
        try:
            _create_private(parent)
        except FileExistsError:
            if not parent.is_dir():  # Otherwise another run has just created it.
                raise
        if parent.name == DEFAULT_PARENT.name:
            with open(parent / ".gitignore", "w", encoding="utf-8", opener=open_private) as file:
                file.write("*\n")


def _create_private(folder: Path) -> None:
    folder.mkdir(FOLDER_MODE)
    _undo_umask(folder, FOLDER_MODE)


def open_private(path: str, flags: int) -> int:
    """Open a file, and let only its owner read it. This is an `opener` for `open`."""
    descriptor = os.open(path, flags, FILE_MODE)
    _undo_umask(Path(path), FILE_MODE)
    return descriptor


def _undo_umask(path: Path, mode: int) -> None:
    """A umask can take away the owner's own rights too."""
    with contextlib.suppress(OSError):  # Some file systems, such as FAT and mounted buckets, have no modes.
        if path.stat().st_mode & mode != mode:
            path.chmod(mode)


def keep_reproducer(folder: Path, operator: str, text: str) -> Path:
    """Save a reproducer script and return its path, which is unique even if several processes write at once."""
    stem = f"reproduce_{operator.strip('_')}"
    for number in itertools.count(1):
        path = folder / (f"{stem}.py" if number == 1 else f"{stem}_{number}.py")
        with contextlib.suppress(FileExistsError), open(path, "x", encoding="utf-8", opener=open_private) as file:
            file.write(text)
            break
    return path


def find(path: Path) -> Path:
    """Return a run's folder, given that folder, one of its files, or a parent, whose latest run is taken."""
    try:
        if path.is_file() and path.suffix == ".jsonl":
            path = path.parent
        if (path / RUN_FILE).is_file():
            return path
        runs = [file.parent for file in path.glob(f"*/{RUN_FILE}")] if path.is_dir() else []
    except PermissionError as error:
        raise RecordError(f"cannot read {path}: only the user who made a record may read it") from error
    if not runs:
        raise RecordError(f"there is no recorded run in {path}" if path.exists() else f"{path} does not exist")
    return max(runs, key=_start_order)


def latest_first(parent: Path) -> Iterator[Path]:
    """Yield the folders of the runs in `parent` that the user may read. Those with a prefix are of other commands."""
    for folder in sorted(parent.glob("[0-9]*"), key=_start_order, reverse=True):
        if os.path.isfile(folder / RUN_FILE):
            yield folder


def _start_order(run: Path) -> tuple[str, int, str]:
    return run.name[:15], len(run.name), run.name
