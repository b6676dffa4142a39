"""Render the result of `gradsleuth backend` as a table, and as JSON. docs/kernels.md describes the fields."""

import dataclasses
import json
import os
from collections.abc import Iterator

from gradsleuth.facts.sweep import Row, Sweep
from gradsleuth.reports.text import Line, Span, count

FORMAT = 1
MAX_NAMED = 3  # One cell of the table names at most this many cases or layouts.

_HEADINGS = ("Operator", "Problem", "Dtypes", "When", "Seen in")


def as_json(sweep: Sweep) -> str:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(sweep)}, indent=2) + "\n"


def lines(sweep: Sweep) -> list[Line]:
    found: list[Line] = []
    cells = [_cells(row) for row in sweep.rows]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *cells, strict=True)]

    def aligned(texts: tuple[str, ...]) -> str:
        return "  ".join(text.ljust(width) for text, width in zip(texts, widths, strict=True)).rstrip()

    if cells:
        found += [[(aligned(_HEADINGS), "strong")], *([(aligned(each), "")] for each in cells), []]
    for row in sweep.rows:
        found.append([(row.operator, "error"), (f": {row.detail}", "")])
        remarks = [f"the result is right {' or '.join(row.workarounds)}"] if row.workarounds else []
        remarks += [f"python {os.path.relpath(row.reproducer)}"] if row.reproducer else []
        found += [[("  = ", "margin"), (remark, "")] for remark in remarks]
    found += [*([[]] if cells else []), [("gradsleuth: ", "strong"), verdict(sweep)]]
    return found + [[(f"  {text}", "")] for text in _summary(sweep)]


def verdict(sweep: Sweep) -> Span:
    found = count(len(sweep.rows), "mismatch", "es") if sweep.rows else "no mismatch"
    return f"{found} on {sweep.device} with torch {sweep.torch}", "error" if sweep.rows else "good"


def unsupported(sweep: Sweep) -> dict[str, list[str]]:
    """Return the cases that raised an error, grouped by the dtypes in which they did."""
    groups: dict[str, list[str]] = {}
    for case, dtypes in sweep.refused.items():
        groups.setdefault(" and ".join(dtypes), []).append(case)
    return groups


def _cells(row: Row) -> tuple[str, ...]:
    option = next((each.replace("False", "True") for each in row.workarounds if row.trigger == "option"), "")
    when = _first_few(row.layouts) or option or "any layout" * bool(row.trigger)
    return row.operator, row.problem, ", ".join(row.dtypes), when, _first_few(row.cases)


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:MAX_NAMED]) + (f" and {len(names) - MAX_NAMED} more" if names[MAX_NAMED:] else "")


def _summary(sweep: Sweep) -> Iterator[str]:
    yield (
        f"compared {count(sweep.calls, 'call')} of {count(len(sweep.operators), 'operator')}, "
        f"from {count(sweep.cases, 'case')} with {count(sweep.optimizers, 'optimizer')}, in {sweep.seconds:.0f} s"
    )
    for dtypes, cases in unsupported(sweep).items():
        yield f"not checked in {dtypes}, where they raise: {_first_few(cases)}"
