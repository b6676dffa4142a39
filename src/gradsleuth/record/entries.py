"""The record's format, and the conversion of dataclasses to and from plain data.

An entry is one line of a record: a JSON object with a "kind".
"""

import dataclasses
import enum
import functools
import math
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from gradsleuth.facts.findings import Finding
from gradsleuth.redaction import redact

FORMAT = 1
RUN_FILE = "run.jsonl"
PROCESS_FILES = "process-*.jsonl"
EXPERIMENT_FILES = "experiments-*.jsonl"
EARLIER_FILE = "earlier.jsonl"
PROGRESS_PREFIX = "progress-"
STOPPED_PREFIX = "stopped-"  # A process that can no longer write leaves an empty file, such as `stopped-ENOSPC`.
MAX_NUMBER = 1 << 64  # A count, a size or a time that is larger than this can only come from damage.

Entry = dict[str, Any]
T = TypeVar("T")

_type_hints: Any = functools.cache(typing.get_type_hints)

# These fields of a run trace hold numbers in Base64, which look like tokens.
_PACKED = {
    "readings": ("loss", "rate", "batch", "line"),
    "weights": ("sketches",),
    "layers": ("gradient", "update"),
}
# These columns of a tape's tables hold text. The last column of a tensor is packed too.
_TEXT_COLUMNS = {
    "places": {0: "file", 2: "source", 3: "module"},
    "tensors": {2: "name"},
    "operations": {4: "arguments"},
}


def progress_file(process_file: Path) -> Path:
    """Return the file in which a running process keeps its latest step."""
    return process_file.with_name(f"{PROGRESS_PREFIX}{process_file.stem.partition('-')[2]}.json")


def redacted(entry: Entry) -> Entry:
    """Return the entry without secrets. Every entry passes through here when it is written, and when it is read."""
    kept = {name: entry[name] for name in _PACKED.get(entry["kind"], ()) if name in entry}
    for table in _TEXT_COLUMNS.keys() & entry.keys():
        kept[table] = rows = [list(row) for row in entry[table]]
        for column, field in _TEXT_COLUMNS[table].items():
            for row, text in zip(rows, redact([row[column] for row in rows], field), strict=True):
                row[column] = text
    return redact(entry | dict.fromkeys(kept)) | kept


def json_safe(value: T) -> T | str:
    """Return NaN and infinity as strings, since JSON has neither, and any other value as it is."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def encode(value: Any) -> Entry:
    """Return a dataclass as plain data, with its non-finite fields as strings."""
    entry: Entry = dataclasses.asdict(value, dict_factory=lambda pairs: {name: json_safe(each) for name, each in pairs})
    if isinstance(value, Finding) and value.picture is not None:
        entry["picture"]["values"] = [*map(json_safe, value.picture.values)]
    return entry


def decode(kind: type[T], entry: Entry) -> T:
    """Rebuild a dataclass that another rank has encoded. Unknown fields are ignored, and no type is checked.

    This function serves the watched process, which cannot import msgspec. Files are read with `lines.convert`.
    """
    hints = _type_hints(kind)
    return kind(**{name: _rebuild(hints[name], value) for name, value in entry.items() if name in hints})


def _rebuild(hint: Any, value: Any) -> Any:
    if value is not None and isinstance(hint, types.UnionType):
        return _rebuild(typing.get_args(hint)[0], value)
    if (container := typing.get_origin(hint)) in (tuple, list):
        return container(_rebuild(typing.get_args(hint)[0], item) for item in value)
    if value is not None and hasattr(hint, "_fields"):  # A named tuple is written as a list.
        return hint(*map(_rebuild, _type_hints(hint).values(), value))
    if isinstance(hint, enum.EnumMeta):
        return hint(value)
    return decode(hint, value) if value is not None and hasattr(hint, "__dataclass_fields__") else value
