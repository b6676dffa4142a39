"""Render the page of `gradsleuth backend`."""

import os
import shlex

from gradsleuth.facts.sweep import Sweep
from gradsleuth.facts.units import counted
from gradsleuth.reports import sweep_report
from gradsleuth.reports.html import page
from gradsleuth.reports.html.page import Tile


def render(sweep: Sweep) -> str:
    failing = {row.operator for row in sweep.rows}
    return page.render(
        "sweep.html",
        *sweep_report.verdict(sweep),
        sweep=sweep,
        failing=failing,
        commands=[row.reproducer and shlex.join(["python", os.path.relpath(row.reproducer)]) for row in sweep.rows],
        reasons={f"these cases raise in {dtypes}": cases for dtypes, cases in sweep_report.unsupported(sweep).items()},
        tiles=[
            Tile("Calls compared", f"{sweep.calls:,}", f"in {sweep.seconds:.0f} s"),
            Tile("Operators", f"{len(sweep.operators):,}", f"{len(failing)} with a mismatch"),
            Tile("Cases", f"{sweep.cases:,}", f"with {counted(sweep.optimizers, 'optimizer')}"),
        ],
    )
