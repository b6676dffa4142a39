"""Create and find the folders of runs. Each run has its own folder, under a common parent."""

import contextlib
import itertools
import time
from pathlib import Path

from gradsleuth.record import RecordError
from gradsleuth.record.entries import RUN_FILE

DEFAULT_PARENT = Path(".gradsleuth")


def create(parent: Path, prefix: str = "") -> Path:
    """Create and return an empty folder that is named by the time. Earlier runs are never overwritten."""
    _create_parent(parent)
    stamp = prefix + time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = parent / (stamp if number == 1 else f"{stamp}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def restore(folder: Path) -> None:
    """Create a run's folder again, if the program has deleted it."""
    _create_parent(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def _create_parent(parent: Path) -> None:
    if not parent.is_dir():
        parent.mkdir(parents=True, exist_ok=True)
        if parent.name == DEFAULT_PARENT.name:
            (parent / ".gitignore").write_text("*\n")


def keep_reproducer(folder: Path, operator: str, text: str) -> Path:
    """Save a reproducer script and return its path, which is unique even if several processes write at once."""
    stem = f"reproduce_{operator.strip('_')}"
    for number in itertools.count(1):
        path = folder / (f"{stem}.py" if number == 1 else f"{stem}_{number}.py")
        with contextlib.suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
            file.write(text)
            break
    return path


def find(path: Path) -> Path:
    """Return a run's folder, given that folder, one of its files, or a parent, whose latest run is taken."""
    if path.is_file() and path.suffix == ".jsonl":
        path = path.parent
    if (path / RUN_FILE).is_file():
        return path
    runs = [file.parent for file in path.glob(f"*/{RUN_FILE}")] if path.is_dir() else []
    if not runs:
        raise RecordError(f"there is no recorded run in {path}" if path.exists() else f"{path} does not exist")
    return max(runs, key=lambda run: (run.name[:15], len(run.name), run.name))
