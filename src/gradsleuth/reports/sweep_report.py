"""The sweep's result as a table, and as JSON. docs/kernels.md describes the fields."""

from __future__ import annotations

import dataclasses
import json
import os

from gradsleuth.facts.sweep import Row, Sweep
from gradsleuth.reports.text import Line, count

FORMAT = 1
MAX_NAMED = 3  # Cases or layouts in one cell.

_HEADINGS = ("Operator", "Problem", "Dtypes", "When", "Met in")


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
        remarks = [f"right {' or '.join(row.workarounds)}"] if row.workarounds else []
        remarks += [f"python {os.path.relpath(row.reproducer)}"] if row.reproducer else []
        found += [[("  = ", "margin"), (remark, "")] for remark in remarks]
    place = f"on {sweep.device} with torch {sweep.torch}"
    verdict = (f"{count(len(cells), 'mismatch', 'es')} {place}", "error") if cells else (f"no mismatch {place}", "good")
    found += [*([[]] if cells else []), [("gradsleuth: ", "strong"), verdict]]
    return found + [[(f"  {text}", "")] for text in _summary(sweep)]


def _cells(row: Row) -> tuple[str, ...]:
    when = _some(row.layouts) or next(
        (w.replace("False", "True") for w in row.workarounds if row.trigger == "option"), ""
    )
    return row.operator, row.problem, ", ".join(row.dtypes), when or "any layout" * bool(row.trigger), _some(row.cases)


def _some(names: list[str]) -> str:
    return ", ".join(names[:MAX_NAMED]) + (f" and {len(names) - MAX_NAMED} more" if names[MAX_NAMED:] else "")


def _summary(sweep: Sweep) -> list[str]:
    texts = [
        f"compared {count(sweep.calls, 'call')} of {count(len(sweep.operators), 'operator')}, "
        f"from {count(sweep.cases, 'case')} with {count(sweep.optimizers, 'optimizer')}, in {sweep.seconds:.0f} s"
    ]
    refusals: dict[str, list[str]] = {}
    for case, dtypes in sweep.refused.items():
        refusals.setdefault(" and ".join(dtypes), []).append(case)
    return texts + [f"not checked in {dtypes}, where they raise: {_some(cases)}" for dtypes, cases in refusals.items()]
