"""`gradsleuth report`: show a recorded run again."""

from pathlib import Path
from typing import Any

import click

from gradsleuth.cli import following, outputs
from gradsleuth.record import folders, history, state
from gradsleuth.reports import terminal, text


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[RUN]...")
@click.option("--coverage", is_flag=True, help="Also list every rule, with its status and its evidence.")
@click.option("--follow", is_flag=True, help="Show a running job's steps and findings live, and then its report.")
@outputs.json_option
@outputs.html_option
@outputs.tensorboard_option
@outputs.sarif_option
@outputs.github_option
@outputs.fail_on_option
def report(paths: tuple[Path, ...], coverage: bool, follow: bool, fail_on: str | None, **reports: Any) -> int:
    """Show a finished, running or killed run. RUN is its folder, and defaults to the latest in .gradsleuth.

    Several runs are merged, as the parts of one job that ran on several machines.
    """
    if not paths and not follow and not folders.DEFAULT_PARENT.exists():
        raise click.UsageError("no run has been recorded here; name its folder, or start one with `gradsleuth run`")
    files = outputs.Files(**reports)
    files.check()
    found = map(following.wait_for_run if follow else folders.find, paths or [folders.DEFAULT_PARENT])
    runs = list({run.resolve(): run for run in found}.values())
    job, board = following.Job(runs), outputs.Board(files.tensorboard, runs)
    record = job.read()
    for reader in job.readers:
        if reader.damage and not reader.record.rules:
            raise click.UsageError(f"{reader.damage[0]} is not an entry of a gradsleuth record")
    _check_one_job(runs, [reader.record for reader in job.readers])
    with outputs.showing(*runs):
        if follow:
            if (last := following.follow(job, record, board)) is None:
                return 0
            record = last
        history.compare(record, *runs)
        table = text.coverage_table(record) if coverage else []
        terminal.show([*table, *outputs.report(record)], stderr=False)
        files.write(record, *runs)
        board.end(record)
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
