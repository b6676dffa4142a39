"""`gradsleuth run`: start the user's program with our hook in it, follow its record, and report."""

from __future__ import annotations

import dataclasses
import errno
import os
import shlex
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import click

from gradsleuth.cli import defaults, outputs, target
from gradsleuth.cli.live import Live
from gradsleuth.facts.settings import AUDITS, ENVIRONMENT_VARIABLE, HANG_SECONDS, Settings, step_numbers
from gradsleuth.launch import child, memory_usage
from gradsleuth.record import RecordError, folders, writer
from gradsleuth.record.reader import Reader
from gradsleuth.reports import terminal
from gradsleuth.rules import catalogue

_HOOK_FOLDER = Path(__file__).absolute().parent.parent / "inject"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)


@click.command(cls=target.TargetCommand)
@outputs.json_option
@outputs.html_option
@click.option(
    "--trace", type=click.Path(path_type=Path), metavar="PATH", help="Also write one step's timeline, for Perfetto."
)
@outputs.sarif_option
@outputs.github_option
@outputs.out_option
@click.option("--steps", type=int, metavar="N", help="Stop the program after N backward passes.")
@outputs.fail_on_option
@outputs.level_option("--stop-on", "End the program, with status 1, once a finding this severe has stood for 12 steps.")
@click.option("--select", multiple=True, metavar="RULES", help="Run only these rules or families.")
@click.option("--ignore", multiple=True, metavar="RULES", help="Do not run these rules or families.")
@click.option("--deep-at", metavar="STEPS", help="Also follow these steps operator by operator: 100,200-203.")
@click.option("--deep/--no-deep", default=True, help="--no-deep never intercepts operators.")
@click.option(
    "--audit",
    multiple=True,
    type=click.Choice(AUDITS),
    help="Widen the kernel audit: 'all' checks every call, and 'compiled' lets it run your own code again.",
)
@click.option(
    "--hang-after",
    type=float,
    default=HANG_SECONDS,
    metavar="SECONDS",
    help=f"Say where every rank is once one has waited this long.  [default: {HANG_SECONDS:g}]",
)
@click.pass_context
def run(
    context: click.Context,
    /,
    json_path: Path | None,
    html_path: Path | None,
    trace: Path | None,
    sarif: Path | None,
    github: bool,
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
) -> int:
    """Run a training program, unchanged, and say what is wrong with its training."""
    if not deep:
        audit = () if defaults.is_overruled(context, "audit", by="deep") else audit
        deep_at = None if defaults.is_overruled(context, "deep_at", by="deep") else deep_at
    try:
        rules = catalogue.choose(select, () if defaults.is_overruled(context, "ignore", by="select") else ignore)
        settings = Settings(
            rules,
            None,
            steps,
            deep,
            step_numbers(deep_at),
            audit,
            stop_on,
            trace=trace is not None,
            hang_after=hang_after,
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    status, failed = watch(context, settings, out, outputs.Files(json_path, trace, html_path, sarif, github), fail_on)
    return child.leave_as(status) or (outputs.FAILED if failed else 0)


def watch(
    context: click.Context, settings: Settings, out: Path, files: outputs.Files, fail_on: str | None
) -> tuple[int, bool]:
    """Run the program and report. Returns its status, and whether `--fail-on` is met."""
    files.check()
    command = target.command(context)
    folder = _begin_record(out, command, settings)
    if folder is None:
        return _start(command, os.environ, lambda: False), fail_on is not None
    reader = Reader(folder)
    live = Live(reader, limited=bool(settings.steps or settings.stop_on or settings.profile))
    kills = memory_usage.oom_kills()
    status = _start(command, _environment(settings, folder), live.poll)
    try:
        later = memory_usage.oom_kills()
        writer.end_run(
            folder, status, memory_usage.peak_resident(), None if kills is None or later is None else later - kills
        )
    except OSError as error:
        terminal.error(f"cannot finish the record in {folder}: {error.strerror}")
    return status, _close(folder, reader, live, status, files, fail_on)


def _start(command: list[str], environment: Mapping[str, str], poll: Callable[[], bool]) -> int:
    try:
        return child.run(command, environment, poll)
    except OSError as error:
        raise click.UsageError(f"cannot start {command[0]}: {error.strerror}") from error


def _begin_record(out: Path, command: list[str], settings: Settings) -> Path | None:
    """A path that cannot be a folder is a mistake. A full or read-only one is no reason not to train.

    Returns None if no record can be kept anywhere, and the program is to run unwatched.
    """

    def begin(parent: Path) -> Path:
        folder = folders.create(parent)
        skipped = (rule for rule in catalogue.manuals() if rule not in settings.rules)
        writer.begin_run(folder, command, settings.rules, skipped, settings.profile)
        return folder

    try:
        return begin(out)
    except OSError as error:
        trouble = f"cannot keep the record in {out}: {error.strerror}"
        if error.errno not in _NO_ROOM:
            raise click.UsageError(f"{trouble}; choose another --out") from error
    try:
        folder = begin(Path(tempfile.mkdtemp(prefix="gradsleuth-")))
    except OSError as error:
        if settings.steps or settings.stop_on or settings.profile:  # Unwatched, it would not stop where it was told to.
            raise click.UsageError(f"{trouble}; choose another --out") from error
        folder = None
    outcome = "the program runs unwatched" if folder is None else f"it goes to {folder}"
    terminal.show([[("gradsleuth: ", "strong"), (f"{trouble}; {outcome}", "warning")]], stderr=True)
    return folder


def _environment(settings: Settings, folder: Path) -> dict[str, str]:
    paths = [str(_HOOK_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
    encoded = dataclasses.replace(settings, folder=str(folder.absolute())).encode()
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), ENVIRONMENT_VARIABLE: encoded}


def _close(folder: Path, reader: Reader, live: Live, status: int, files: outputs.Files, fail_on: str | None) -> bool:
    """Report, and say whether `--fail-on` is met. Trouble here does not replace the program's own status."""
    try:
        record = reader.read()
        record.status = status
        try:
            with outputs.showing(folder):
                files.write(record, folder)
        finally:
            with outputs.showing(folder):
                lines = outputs.report(record, list(live.shown.values()))
            lines += [[(f"  passed over a damaged line: {place}", "warning")] for place in reader.damage]
            if files.trace is not None and not any(process.timeline for process in record.processes):
                lines.append([(f"  {files.trace} is empty, since no step was timed", "warning")])
            terminal.show(
                [[], *lines, [(f"  show this again: gradsleuth report {shlex.quote(str(folder))}", "")]], stderr=True
            )
    except (RecordError, click.ClickException) as error:
        terminal.error(str(error))
        return fail_on is not None
    return outputs.fails(record, fail_on) or any(process.summary.stopped_by for process in record.trainers)
