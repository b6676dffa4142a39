"""The reports as self-contained pages. Each imports its parts when called, so other commands never load Jinja2."""

from __future__ import annotations

from pathlib import Path

from gradsleuth.facts.comparison import Comparisons
from gradsleuth.facts.findings import RulePlots
from gradsleuth.facts.sweep import Sweep
from gradsleuth.record.state import Record


def of_run(record: Record, plots: RulePlots, *folders: Path) -> str:
    """The folders hold the trails, from which most plots are drawn. A job on several machines has several."""
    from gradsleuth.reports.html import memory_page, run_page

    return (memory_page.render if record.profiled else run_page.render)(record, plots, folders)


def of_sweep(sweep: Sweep) -> str:
    from gradsleuth.reports.html import sweep_page

    return sweep_page.render(sweep)


def of_comparison(result: Comparisons) -> str:
    from gradsleuth.reports.html import comparison_page

    return comparison_page.render(result)
