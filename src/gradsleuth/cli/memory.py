"""`gradsleuth memory`: run a few steps of the user's program, and show where their memory goes."""

from pathlib import Path
from typing import Any

import click

from gradsleuth.cli import outputs, run, target
from gradsleuth.facts import units
from gradsleuth.facts.settings import Settings
from gradsleuth.launch import child
from gradsleuth.rules import catalogue

MIN_BUDGET_BYTES = 1000  # A smaller budget is taken for a number whose unit was forgotten.


@click.command(cls=target.TargetCommand)
@outputs.json_option
@outputs.html_option
@outputs.record_option
@click.option("--budget", metavar="SIZE", help="Find the batch size that fits in SIZE, such as 8GB or 512MiB.")
@click.option("--steps", type=int, metavar="N", help="Measure N backward passes.  [default: six optimizer steps]")
@click.pass_context
def memory(context: click.Context, /, out: Path, budget: str | None, steps: int | None, **reports: Any) -> int:
    """Run a few steps of a training program, and show where their memory goes and how to cut it."""
    try:
        settings = Settings(catalogue.choose(["memory"], []), steps=steps, profile=True, budget=_parse_budget(budget))
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    status, _ = run.watch(context, settings, out, outputs.Files(**reports), fail_on=None)
    return child.exit_like(status)


def _parse_budget(budget: str | None) -> int | None:
    count = None if budget is None else units.parse_size(budget)
    if budget is not None and (count is None or count < MIN_BUDGET_BYTES):
        raise ValueError(f"--budget takes a size with its unit, such as 8GB or 512MiB, not '{budget}'")
    return count
