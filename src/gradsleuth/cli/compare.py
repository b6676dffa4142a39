"""`gradsleuth compare`: say where two runs first diverge, and why."""

from pathlib import Path

import click

from gradsleuth.cli import outputs
from gradsleuth.comparison import runs
from gradsleuth.reports import comparison, html, terminal


@click.command()
@click.argument("first", type=click.Path(path_type=Path), metavar="RUN")
@click.argument("second", type=click.Path(path_type=Path), metavar="RUN")
@outputs.json_option
@outputs.html_option
def compare(first: Path, second: Path, json_path: Path | None, html_path: Path | None) -> int:
    """Say where two runs of one script first diverge, and why.

    Each RUN is a run's folder, or a folder of runs, in which case the latest run is used. The exit status is 0 if the
    runs differ by no more than rounding, and 1 if they diverge.
    """
    outputs.Files(json_path, html=html_path).check()
    with outputs.showing(first, second):
        result = runs.compare(first, second)
        terminal.show(comparison.text(result), stderr=False)
        if json_path is not None:
            outputs.write(comparison.as_json(result), json_path)
        if html_path is not None:
            outputs.write(html.of_comparison(result), html_path)
    return outputs.FAILED if result.diverged else 0
