"""`gradsleuth report`: show a recorded run again."""

from pathlib import Path
from typing import Any

import click

from gradsleuth.cli import outputs
from gradsleuth.record import folders, state
from gradsleuth.record.reader import Reader
from gradsleuth.reports import terminal, text


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[RUN]...")
@click.option("--coverage", is_flag=True, help="Also list every rule, with its status and its evidence.")
@outputs.json_option
@outputs.html_option
@outputs.sarif_option
@outputs.github_option
@outputs.fail_on_option
def report(paths: tuple[Path, ...], coverage: bool, fail_on: str | None, **reports: Any) -> int:
    """Show a finished, running or killed run. RUN is its folder, and defaults to the latest in .gradsleuth.

    Several runs are merged, as the parts of one job that ran on several machines.
    """
    if not paths and not folders.DEFAULT_PARENT.exists():
        raise click.UsageError("no run has been recorded here; name its folder, or start one with `gradsleuth run`")
    files = outputs.Files(**reports)
    files.check()
    runs = list({run.resolve(): run for run in map(folders.find, paths or [folders.DEFAULT_PARENT])}.values())
    records = []
    for run in runs:
        reader = Reader(run)
        records.append(reader.read())
        if reader.damage and not records[-1].rules:
            raise click.UsageError(f"{reader.damage[0]} is not an entry of a gradsleuth record")
    _check_one_job(runs, records)
    record = state.merge(records)
    with outputs.showing(*runs):
        table = text.coverage_table(record) if coverage else []
        terminal.show([*table, *outputs.report(record)], stderr=False)
        files.write(record, *runs)
    return outputs.FAILED if outputs.fails(record, fail_on) else 0


def _check_one_job(runs: list[Path], records: list[state.Record]) -> None:
    owners: dict[int, Path] = {}
    for run, record in zip(runs, records, strict=True):
        for rank in {process.rank or 0 for process in record.trainers}:
            if owners.setdefault(rank, run) != run:
                raise click.UsageError(
                    f"{owners[rank]} and {run} both hold rank {rank}, so they are not parts of one job; "
                    "`gradsleuth compare` shows where two runs differ"
                )
