"""Name files as a code host does: from the root of the repository."""

import os
from pathlib import Path

from gradsleuth.facts.findings import Place
from gradsleuth.record.state import Record


def root(record: Record) -> Path:
    """Return the root of the git repository that the program was started in, or else its working directory."""
    start = Path(record.directory or "").absolute()
    return next((folder for folder in (start, *start.parents) if os.path.exists(folder / ".git")), start)


def path(place: Place, record: Record, root: Path) -> Path:
    """Return the path of a place's file relative to `root`, or its absolute path if it lies outside `root`."""
    absolute = Path(os.path.normpath(Path(record.directory or "", place.file).absolute()))
    return absolute.relative_to(root) if absolute.is_relative_to(root) else absolute
