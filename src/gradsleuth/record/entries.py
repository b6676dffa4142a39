"""The record's format: one JSON object a line, each with a "kind". docs/record.md describes it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import types
import typing
from typing import Any, TypeVar

from gradsleuth.facts.findings import Finding, Place, Severity

FORMAT = 1
RUN_FILE = "run.jsonl"
PROCESS_FILES = "process-*.jsonl"

Entry = dict[str, Any]
T = TypeVar("T")


def encode(value: Any) -> Entry:
    """A dataclass as plain data. JSON has no NaN or infinity, so those become strings."""

    def plain(pairs: list[tuple[str, Any]]) -> Entry:
        return {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs}

    return dataclasses.asdict(value, dict_factory=plain)


def decode(kind: type[T], entry: Entry) -> T:
    """Fields that this version does not know are passed over."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in entry.items() if name in names})


def decode_nested(kind: type[T], entry: Entry) -> T:
    """Likewise, for a dataclass that holds others."""
    hints = hints_of(kind)
    return decode(kind, {name: _rebuild(hints[name], value) for name, value in entry.items() if name in hints})


hints_of: Any = functools.cache(typing.get_type_hints)


def _rebuild(hint: Any, value: Any) -> Any:
    if value is not None and isinstance(hint, types.UnionType):
        return _rebuild(typing.get_args(hint)[0], value)
    if typing.get_origin(hint) is tuple:
        return tuple(_rebuild(typing.get_args(hint)[0], item) for item in value)
    if value is not None and hasattr(hint, "_fields"):  # A named tuple is written as a list.
        return hint(*map(_rebuild, hints_of(hint).values(), value))
    if isinstance(hint, enum.EnumMeta):
        return hint(value)
    return decode_nested(hint, value) if value is not None and hasattr(hint, "__dataclass_fields__") else value


def decode_finding(entry: Entry) -> Finding:
    location = entry.get("location")
    parts = {
        "severity": Severity(entry["severity"]),
        "location": decode(Place, location) if location else None,
        "related": tuple(decode(Place, place) for place in entry.get("related", ())),
        **{name: tuple(entry.get(name, ())) for name in ("subjects", "details", "explains", "ranks")},
    }
    return decode(Finding, entry | parts)
