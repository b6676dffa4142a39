"""Pass dataclasses between the processes of `gradsleuth check`, through files in its scratch space."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from gradsleuth.record.entries import T, decode

PLAN_FILE = "plan.json"
SAVES_SEEN = "watched"


def write(path: Path, notes: Any) -> None:
    """Replace the file in one go, so that a reader never finds half of it."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(dataclasses.asdict(notes)))
    draft.replace(path)


def read(path: Path, kind: type[T]) -> T:
    return decode(kind, json.loads(path.read_text()))


def own_file(folder: Path, start: str) -> Path:
    return folder / f"{start}-{os.getpid()}.json"


def read_all(folder: Path, start: str, kind: type[T]) -> dict[Path, T]:
    """Return the notes of each process of one start."""
    return {path: read(path, kind) for path in sorted(folder.glob(f"{start}-*.json"))}


def request_file(folder: Path) -> Path:
    """Return the file that a process creates to have the program's files copied. It is deleted once they are."""
    return folder / "copy-requested"
