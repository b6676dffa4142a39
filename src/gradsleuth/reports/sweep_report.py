"""Render the result of `gradsleuth backend` as a table, and as JSON. docs/kernels.md describes the fields."""

import dataclasses
import json
import os

from gradsleuth.facts.sweep import Row, Sweep
from gradsleuth.facts.units import counted
from gradsleuth.reports.text import Line, Span, first_few, headline, indented, remark, table

FORMAT = 1
MAX_NAMED = 3  # One cell of the table names at most this many cases or layouts.

_HEADINGS = ("Operator", "Problem", "Dtypes", "When", "Seen in")


def as_json(sweep: Sweep) -> str:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(sweep)}, indent=2) + "\n"


def lines(sweep: Sweep) -> list[Line]:
    found: list[Line] = []
    if sweep.rows:
        heading, *rows = table(_HEADINGS, [_cells(row) for row in sweep.rows])
        found += [[(heading, "strong")], *([(row, "")] for row in rows), []]
    for row in sweep.rows:
        found.append([(row.operator, "error"), (f": {row.detail}", "")])
        remarks = [f"the result is right {' or '.join(row.workarounds)}"] if row.workarounds else []
        remarks += [f"python {os.path.relpath(row.reproducer)}"] if row.reproducer else []
        found += [remark(words, 1) for words in remarks]
    compared = (
        f"compared {counted(sweep.calls, 'call')} of {counted(len(sweep.operators), 'operator')}, "
        f"from {counted(sweep.cases, 'case')} with {counted(sweep.optimizers, 'optimizer')}, in {sweep.seconds:.0f} s"
    )
    groups = unsupported(sweep).items()
    skipped = (f"not checked in {dtypes}, where they raise: {first_few(cases, MAX_NAMED)}" for dtypes, cases in groups)
    return [*found, *([[]] if found else []), headline(*verdict(sweep)), *indented(compared, *skipped)]


def verdict(sweep: Sweep) -> Span:
    found = counted(len(sweep.rows), "mismatch") if sweep.rows else "no mismatch"
    return f"{found} on {sweep.device} with torch {sweep.torch}", "error" if sweep.rows else "good"


def unsupported(sweep: Sweep) -> dict[str, list[str]]:
    """Return the cases that raised an error, grouped by the dtypes in which they did."""
    groups: dict[str, list[str]] = {}
    for case, dtypes in sweep.refused.items():
        groups.setdefault(" and ".join(dtypes), []).append(case)
    return groups


def _cells(row: Row) -> tuple[str, ...]:
    option = next((each.replace("False", "True") for each in row.workarounds if row.trigger == "option"), "")
    when = first_few(row.layouts, MAX_NAMED) or option or "any layout" * bool(row.trigger)
    return row.operator, row.problem, ", ".join(row.dtypes), when, first_few(row.cases, MAX_NAMED)
