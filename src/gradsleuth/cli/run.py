"""`gradsleuth run`: start the user's program with gradsleuth attached, follow its record, and report."""

import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from gradsleuth.cli import outputs, target
from gradsleuth.cli.live import Live
from gradsleuth.facts.findings import Finding
from gradsleuth.facts.settings import AUDITS, HANG_SECONDS, Settings, step_numbers
from gradsleuth.launch import child, watched
from gradsleuth.record import RecordError, history
from gradsleuth.record.reader import Reader
from gradsleuth.record.state import Record
from gradsleuth.reports import terminal
from gradsleuth.rules import catalogue


@click.command(cls=target.TargetCommand)
@outputs.json_option
@outputs.html_option
@outputs.path_option("--trace", "Also write one step's timeline, for Perfetto.")
@outputs.tensorboard_option
@outputs.sarif_option
@outputs.github_option
@outputs.record_option
@click.option("--steps", type=int, metavar="N", help="Stop the program after N backward passes.")
@outputs.fail_on_option
@outputs.level_option("--stop-on", "Stop the program, with status 1, once a finding this severe has lasted 12 steps.")
@click.option("--select", multiple=True, metavar="RULES", help="Run only these rules or families.")
@click.option("--ignore", multiple=True, metavar="RULES", help="Do not run these rules or families.")
@click.option("--deep-at", metavar="STEPS", help="Also record every operator in these steps, such as 100,200-203.")
@click.option("--deep/--no-deep", default=True, help="With --no-deep, no step is recorded operator by operator.")
@click.option(
    "--audit",
    multiple=True,
    type=click.Choice(AUDITS),
    help="Check more of PyTorch's kernels: 'all' checks every operator call, 'compiled' may run your code again, and "
    "'keep-data' lets a reproducer hold your data.",
)
@click.option(
    "--hang-after",
    type=float,
    default=HANG_SECONDS,
    metavar="SECONDS",
    help=f"Report where every rank is once a rank has waited this long.  [default: {HANG_SECONDS:g}]",
)
@click.pass_context
def run(
    context: click.Context,
    /,
    out: Path,
    steps: int | None,
    fail_on: str | None,
    stop_on: str | None,
    select: tuple[str, ...],
    ignore: tuple[str, ...],
    deep_at: str | None,
    deep: bool,
    audit: tuple[str, ...],
    hang_after: float,
    **reports: Any,
) -> int:
    """Run a training program, unchanged, and say what is wrong with its training."""
    files = outputs.Files(**reports)
    if not deep:
        audit = () if is_overridden(context, "audit", by="deep") else audit
        deep_at = None if is_overridden(context, "deep_at", by="deep") else deep_at
    try:
        rules = catalogue.choose(select, () if is_overridden(context, "ignore", by="select") else ignore)
        settings = Settings(
            rules,
            None,
            steps,
            deep,
            step_numbers(deep_at),
            audit,
            stop_on,
            files.trace is not None,
            hang_after=hang_after,
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    status, failed = watch(context, settings, out, files, fail_on)
    return child.exit_like(status) or (outputs.FAILED if failed else 0)


def is_overridden(context: click.Context, name: str, *, by: str) -> bool:
    """Return whether option `name` comes from pyproject.toml, and the conflicting option `by` from the command line."""
    sources = context.get_parameter_source(name), context.get_parameter_source(by)
    return sources == (ParameterSource.DEFAULT_MAP, ParameterSource.COMMANDLINE)


def watch(
    context: click.Context, settings: Settings, out: Path, files: outputs.Files, fail_on: str | None
) -> tuple[int, bool]:
    """Run the program and report on it. Return its exit status, and whether gradsleuth's own checks fail the run."""
    files.check()
    command = target.command(context)
    folder, problem = watched.begin_record(out, command, settings, catalogue.manuals(), terminal.warning)
    if folder is None:
        skipped = [rule for rule in catalogue.manuals() if rule not in settings.rules]
        record = Record([], command, os.getcwd(), [*settings.rules], skipped, status := child.run(command))
        record.file_fault = f"the record could not be written ({problem})"
        return status, report(record, [], (), files, fail_on)
    reader = Reader(folder)
    reader.read()  # The program may delete the record before the first poll.
    board = outputs.Board(files.tensorboard, [folder])
    live = Live(reader, board, stops_early=watched.stops_early(settings))
    finished = watched.run(command, settings, folder, live.poll)
    status = finished.status
    watched.end_record(folder, command, finished, read(reader, status), terminal.error)
    return status, report(read(reader, status), [folder], live.shown.values(), files, fail_on, board)


def read(reader: Reader, status: int) -> Record:
    """Return as much of a finished run's record as can be read. Its own status may not have reached the disk."""
    reader.record.status = status
    try:
        reader.read()
    except RecordError as error:
        reader.record.file_fault = f"the record is unreadable ({error})"
    return reader.record


def report(
    record: Record,
    folders: list[Path],
    shown: Collection[Finding],
    files: outputs.Files,
    fail_on: str | None,
    board: outputs.Board | None = None,
) -> bool:
    """Show and write the final report, and return whether `--fail-on` or `--stop-on` is met.

    An error is shown and not raised, so that it does not replace the program's own exit status.
    """
    history.compare(record, *folders)
    try:
        try:
            with outputs.showing(*folders):
                if board is not None:
                    board.end(record)
                files.write(record, *folders)
        finally:
            with outputs.showing(*folders):
                lines = outputs.report(record, shown)
            if files.trace is not None and not any(process.timeline for process in record.processes):
                lines.append([(f"  {files.trace} is empty, since no step was timed", "warning")])
            lines += [[(f"  show this again: gradsleuth report {shlex.quote(str(each))}", "")] for each in folders]
            terminal.show([[], *lines], stderr=True)
    except (RecordError, click.ClickException) as error:
        terminal.error(str(error))
        return fail_on is not None
    return outputs.fails(record, fail_on) or any(process.summary.stopped_by for process in record.trainers)
