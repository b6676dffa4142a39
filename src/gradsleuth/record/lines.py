"""Read, parse and validate a record's files one line at a time, so that a huge or damaged file takes bounded memory."""

import json
import math
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gradsleuth.record import RecordError
from gradsleuth.record.entries import MAX_NUMBER, Entry, T, redacted

MAX_LINE_BYTES = 1 << 27  # The longest entry is a tape, which takes about 200 bytes for each operator.
MAX_DAMAGE = 20  # A report names at most this many damaged lines of a run's record, and as many of its run traces.
MAX_RANKS = 1 << 20  # The reports loop over every rank of a job. The largest jobs have a tenth as many.

DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error, zlib.error)
"""The exceptions that reading a damaged line can raise."""

# These fields hold measurements of the training, which may exceed `MAX_NUMBER`.
_FIELD_LIMITS = {"evidence": sys.float_info.max, "picture": math.inf, "first_loss": math.inf, "last_loss": math.inf}


def read(path: Path, offset: int = 0) -> Iterator[bytes]:
    """Yield the lines with their line ends. The last has none if it is still being written, or was cut by a kill."""
    try:
        if path.exists() and not path.is_file():  # Reading a pipe might never end.
            raise RecordError(f"cannot read {path}: it is not a plain file")
        with path.open("rb") as file:
            file.seek(offset)
            while line := file.readline(MAX_LINE_BYTES):
                if len(line) == MAX_LINE_BYTES:
                    raise RecordError(f"{path} has a line of over {MAX_LINE_BYTES >> 20} MiB, so it is damaged")
                yield line
                if not line.endswith(b"\n"):
                    return  # Whatever the writer appends next is the rest of this line, and not a new one.
    except OSError as error:
        raise RecordError(f"cannot read {path}: {error.strerror}") from error


def parse(line: bytes, path: Path, newest_format: int) -> Entry:
    """Return the line's entry, with NaN and infinity as strings. Raise RecordError if its format is too new.

    The entry is redacted, since an earlier release wrote secrets to the record.
    """
    entry: Entry = json.loads(line, parse_constant=lambda name: str(float(name))) if line.strip() else {"kind": "blank"}
    if entry.get("format", newest_format) > newest_format:
        raise RecordError(f"{path} has format {entry['format']}; upgrade gradsleuth to read it")
    return redacted(entry)


def convert(entry: Entry, kind: type[T]) -> T:
    """Return the entry as an instance of `kind`. Fields that this version does not know are ignored.

    The reports trust what they are given, so a field of the wrong type or of an absurd size raises ValueError.
    """
    try:
        converted = msgspec.convert(entry, kind)
    except msgspec.ValidationError as error:  # Older releases of msgspec do not derive this from ValueError.
        raise ValueError(str(error)) from error
    _check_sizes(msgspec.to_builtins(converted), MAX_NUMBER)
    return converted


def _check_sizes(value: Any, limit: float) -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            _check_sizes(item, _FIELD_LIMITS.get(name, limit))
    elif isinstance(value, list | tuple):
        for item in value:
            _check_sizes(item, limit)
    elif isinstance(value, int | float) and abs(value) > limit:
        raise ValueError("a number is too large")


def check_rank(rank: Any) -> int | None:
    """Return a rank or a world size as an integer. Raise ValueError if no job can have it."""
    if rank is not None and not 0 <= int(rank) <= MAX_RANKS:
        raise ValueError("no job has such a rank")
    return None if rank is None else int(rank)


def note_damage(damage: list[str], path: Path, number: int) -> None:
    """Add the place of a damaged line to `damage`, unless that list is full."""
    if len(damage) <= MAX_DAMAGE:
        damage.append(f"{path}:{number}" + (", and any further ones" if len(damage) == MAX_DAMAGE else ""))
