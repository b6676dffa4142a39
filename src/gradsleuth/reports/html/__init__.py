"""Render reports as self-contained HTML pages. The imports are late, so that other commands never load Jinja2."""

from pathlib import Path

from gradsleuth.facts.comparison import Comparisons
from gradsleuth.facts.data.previews import Preview
from gradsleuth.facts.findings import RulePlots
from gradsleuth.facts.sweep import Sweep
from gradsleuth.record.state import Record


def of_run(record: Record, plots: RulePlots, *folders: Path) -> str:
    """Return a run's page. Most plots are drawn from the run traces in `folders`, one folder for each machine."""
    from gradsleuth.reports.html import memory_page, run_page

    return (memory_page.render if record.profiled else run_page.render)(record, plots, folders)


def of_preview(preview: Preview, command: list[str]) -> str:
    from gradsleuth.reports.html import preview_page

    return preview_page.render(preview, command)


def for_notebook(preview: Preview) -> dict[str, str]:
    """Return the batches in each of the forms that a notebook can display."""
    from gradsleuth.reports import preview_text, text
    from gradsleuth.reports.html import preview_page

    return {"text/html": preview_page.fragment(preview), "text/plain": text.plain(preview_text.report(preview))}


def of_sweep(sweep: Sweep) -> str:
    from gradsleuth.reports.html import sweep_page

    return sweep_page.render(sweep)


def of_comparison(result: Comparisons) -> str:
    from gradsleuth.reports.html import comparison_page

    return comparison_page.render(result)
