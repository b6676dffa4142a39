"""Check an entry that was read against the types of its fields, since the reports take those on trust."""

from __future__ import annotations

import dataclasses
import enum
import sys
import types
import typing
from typing import Any

from gradsleuth.facts.findings import Finding, InternalError, NotChecked, Summary
from gradsleuth.record.entries import Entry, hints_of
from gradsleuth.record.state import FIGURES

LARGEST = 1 << 64  # Of a count, a size or a time.
MAX_RANKS = 1 << 20  # The reports go through every rank of a job. The largest jobs have a tenth as many.

_NOT_FINITE = ("nan", "inf", "-inf")
_FIELDS: dict[str, dict[str, Any]] = {
    "run": {
        "command": list[str],
        "directory": str | None,
        "rules": list[str],
        "skipped_rules": list[str],
        "profiled": bool,
    },
    "exit": {"status": int, "peak_resident": int | None, "oom_kills": int | None},
    "rank": {"rank": int, "world": int},
    "status": {"summary": Summary, "not_checked": list[NotChecked]},
    "finding": hints_of(Finding),
    "internal_error": hints_of(InternalError),
    **{kind: hints_of(figures) for kind, figures in FIGURES.items()},
}


def check(entry: Entry) -> None:
    """Raises ValueError. Kinds and fields that this version does not know may hold anything."""
    kind = entry["kind"]
    if not _has_fields(entry, _FIELDS.get(kind, {})):
        raise ValueError(f"a field of this {kind} has the wrong type")
    if kind == "rank" or (kind == "process" and str(entry.get("rank")).isdecimal()):
        check_rank(entry["rank"])
        check_rank(entry.get("world"))


def check_rank(rank: Any) -> int | None:
    if rank is not None and not 0 <= int(rank) <= MAX_RANKS:
        raise ValueError("no job has such a rank")
    return None if rank is None else int(rank)


def whole(value: Any) -> int:
    if not abs(number := int(value)) <= LARGEST:
        raise ValueError("no run counts that far")
    return number


def is_plain(value: Any) -> bool:
    return value is None or type(value) is str or (isinstance(value, int | float) and abs(value) <= sys.float_info.max)


def fits(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(fits(value, part) for part in parts)
    if origin in (tuple, list):
        return type(value) is list and all(fits(item, parts[0]) for item in value)
    if origin is dict:
        return type(value) is dict and all(fits(item, parts[1]) for item in value.values())
    if dataclasses.is_dataclass(hint):
        return type(value) is dict and _has_fields(value, hints_of(hint))
    if hasattr(hint, "_fields"):
        return type(value) is list and all(map(fits, value, hints_of(hint).values()))
    if hint in (int, float):
        return type(value) in (int, hint) and abs(value) <= LARGEST
    return type(value) is (str if isinstance(hint, enum.EnumMeta) else hint)


def _has_fields(entry: Entry, hints: dict[str, Any]) -> bool:
    return all(_field_fits(name, value, hints[name]) for name, value in entry.items() if name in hints)


def _field_fits(name: str, value: Any, hint: Any) -> bool:
    """What was measured of the training can have any size."""
    if name == "evidence":
        return type(value) is dict and all(map(is_plain, value.values()))
    if name.endswith("_loss"):
        return value in _NOT_FINITE or (is_plain(value) and type(value) is not str)
    return fits(value, hint)
