"""`gradsleuth memory`: run a few steps of the user's program, and show where their memory goes."""

from pathlib import Path
from typing import Any

import click

from gradsleuth.cli import consent, outputs, run, target
from gradsleuth.cli.live import Live
from gradsleuth.confinement.layer import Scratch
from gradsleuth.facts import units
from gradsleuth.facts.memory.profile import MemoryProfile
from gradsleuth.facts.settings import Settings
from gradsleuth.launch import child, watched
from gradsleuth.launch import estimate as estimates
from gradsleuth.record.reader import Reader
from gradsleuth.record.state import SIGKILL, Record
from gradsleuth.reports import terminal
from gradsleuth.rules import catalogue

MIN_BUDGET_BYTES = 1000  # A smaller budget is taken for a number whose unit was forgotten.
TIME_LIMIT_SECONDS = 600.0


@click.command(cls=target.TargetCommand)
@outputs.json_option
@outputs.html_option
@outputs.record_option
@click.option("--budget", metavar="SIZE", help="Find the batch size that fits in SIZE, such as 8GB or 512MiB.")
@click.option("--steps", type=int, metavar="N", help="Measure N backward passes.  [default: six optimizer steps]")
@click.option(
    "--estimate/--no-estimate",
    default=None,
    help="Only estimate, on fake tensors that take no memory, or never do.  "
    "[default: estimate if memory runs out or CUDA is missing]",
)
@click.option(
    "--time-limit",
    type=click.FloatRange(min=0, min_open=True),
    default=TIME_LIMIT_SECONDS,
    metavar="SECONDS",
    help=f"End an estimate after this long.  [default: {TIME_LIMIT_SECONDS:g}]",
)
@consent.unconfined_option
@consent.host_option
@click.pass_context
def memory(
    context: click.Context,
    /,
    out: Path,
    budget: str | None,
    steps: int | None,
    estimate: bool | None,
    time_limit: float,
    allow_unconfined: bool,
    allow_host: tuple[str, ...],
    **reports: Any,
) -> int:
    """Run a few steps of a training program, and show where their memory goes and how to cut it."""
    try:
        settings = Settings(catalogue.choose(["memory"], []), steps=steps, profile=True, budget=_parse_budget(budget))
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    files = outputs.Files(**reports)
    files.check()
    command = target.command(context)

    def confine() -> Scratch:
        return consent.scratch(context, command, allow_unconfined, allow_host, once=True)

    scratch = confine() if estimate else None
    folder, problem = watched.begin_record(out, command, settings, catalogue.manuals(), terminal.warning)
    if folder is None:
        raise click.ClickException(f"{problem}; choose another --out")
    reader = Reader(folder)
    reader.read()  # The program may delete the record before the first poll.
    live, status = Live(reader, stops_early=True), 0
    if not estimate:
        finished = watched.run(command, settings, folder, live.poll)
        status = finished.status
        watched.end_record(folder, command, finished, run.read(reader, status), terminal.error)
    if estimate is None and (reason := _why_estimate(run.read(reader, status))):
        terminal.warning(f"{reason}, so the step is now estimated on fake tensors")
        try:
            scratch = confine()
        except click.ClickException as error:
            estimates.add(folder, MemoryProfile(0, 0, (), caveats=(error.message,)))
    exit_status = status
    if scratch is not None:
        with terminal.logged_progress("estimating") as show:
            finished, succeeded = estimates.EstimateCopy(command, settings, time_limit, show, scratch).run(folder)
        click.echo(finished.output, err=True, nl=False)
        if estimate:
            watched.end_record(folder, command, finished._replace(status=0), run.read(reader, 0), terminal.error)
        is_interrupted = -finished.status in child.INTERRUPTS
        exit_status = finished.status if is_interrupted else status or (0 if succeeded else outputs.FAILED)
    run.report(run.read(reader, status), [folder], live.shown.values(), files, fail_on=None)
    context.close()  # This deletes the scratch space, before a signal can end us as it ended the program.
    return child.exit_like(exit_status)


def _why_estimate(record: Record) -> str:
    """Return why the real attempt has left the step unmeasured, if fake tensors can make up for that."""
    profiles = [process.profile for process in record.processes if process.profile is not None]
    if not record.status or any(each.steps and not each.unfinished for each in profiles):
        return ""
    if any(each.lacks_cuda for each in profiles):
        return "the program asks for CUDA and this machine has none"
    was_killed = record.oom_kills or (record.oom_kills is None and record.status == -SIGKILL)
    return "memory ran out" if was_killed or any(f.rule == "memory/out-of-memory" for f in record.findings) else ""


def _parse_budget(budget: str | None) -> int | None:
    count = None if budget is None else units.parse_size(budget)
    if budget is not None and (count is None or count < MIN_BUDGET_BYTES):
        raise ValueError(f"--budget takes a size with its unit, such as 8GB or 512MiB, not '{budget}'")
    return count
