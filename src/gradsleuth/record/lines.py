"""Take in a record's files a line at a time, so that their size and their damage cost a bounded amount of memory."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from gradsleuth.record import RecordError
from gradsleuth.record.entries import Entry

LONGEST_LINE = 1 << 27  # Bytes. The longest entry is a tape, at about 200 bytes an operator.
MAX_DAMAGE = 20  # Lines that are named, of one run's record and of its trails.

DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error, zlib.error)
"""What is raised by a line that is not what it should be."""


def read(path: Path, offset: int = 0) -> Iterator[bytes]:
    """With their line ends. The last has none if it is still being written, or was cut by a kill."""
    try:
        if path.exists() and not path.is_file():  # A pipe would never end.
            raise RecordError(f"cannot read {path}: it is not a plain file")
        with path.open("rb") as file:
            file.seek(offset)
            while line := file.readline(LONGEST_LINE):
                if len(line) == LONGEST_LINE:
                    raise RecordError(f"{path} has a line of over {LONGEST_LINE >> 20} MiB, which no record has")
                yield line
                if not line.endswith(b"\n"):
                    return  # What its writer adds meanwhile is no line of its own.
    except OSError as error:
        raise RecordError(f"cannot read {path}: {error.strerror}") from error


def parse(line: bytes, path: Path, newest: int) -> Entry:
    """`newest` is the latest format that is understood. NaN and infinity become text, as the writers make them."""
    entry: Entry = json.loads(line, parse_constant=lambda name: str(float(name))) if line.strip() else {"kind": "blank"}
    if entry.get("format", newest) > newest:
        raise RecordError(f"{path} has format {entry['format']}; upgrade gradsleuth to read it")
    return entry


def note_damage(damage: list[str], path: Path, number: int) -> None:
    if len(damage) < MAX_DAMAGE:
        damage.append(f"{path}:{number}")
    elif len(damage) == MAX_DAMAGE:
        damage.append(f"{path}:{number}, and any further ones")
