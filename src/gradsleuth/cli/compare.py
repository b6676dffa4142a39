"""`gradsleuth compare`: say where two runs first diverge, and why."""

from pathlib import Path
from typing import Any

import click

from gradsleuth.cli import outputs
from gradsleuth.comparison import runs
from gradsleuth.reports import comparison, html, terminal


@click.command()
@click.argument("first", type=click.Path(path_type=Path), metavar="RUN")
@click.argument("second", type=click.Path(path_type=Path), metavar="RUN")
@outputs.json_option
@outputs.html_option
def compare(first: Path, second: Path, **reports: Any) -> int:
    """Say where two runs of one script first diverge, and why.

    Each RUN is a run's folder, or a folder of runs, in which case the latest run is used. The exit status is 0 if the
    runs differ by no more than rounding, and 1 if they diverge.
    """
    files = outputs.Files(**reports)
    files.check()
    with outputs.showing(first, second):
        result = runs.compare(first, second)
        terminal.show(comparison.text(result), stderr=False)
        outputs.write(files.json, lambda: comparison.as_json(result))
        outputs.write(files.html, lambda: html.of_comparison(result))
    return outputs.FAILED if result.diverged else 0
