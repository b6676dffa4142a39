"""`gradsleuth compare`: say where two runs, or two versions of a program, diverge, and why."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from gradsleuth.cli import consent, outputs, target
from gradsleuth.comparison import runs, search
from gradsleuth.facts.comparison import Comparisons
from gradsleuth.launch import streams
from gradsleuth.launch.revision import Revision
from gradsleuth.launch.versions import Versions
from gradsleuth.record import folders
from gradsleuth.reports import comparison, html, terminal

TIME_LIMIT_SECONDS = 600.0
WAIT_SECONDS = 40.0

_SECONDS = click.FloatRange(min=0, min_open=True)
_NEED_GIT = ("time_limit", "wait", "out", "allow_unconfined", "allow_host")


class _Command(target.TargetCommand):
    """With `--git`, the options end at the script. Without it, they may also follow the two runs."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(word.partition("=")[0] == "--git" for word in args):
            return super().parse_args(ctx, args)
        return click.Command.parse_args(self, ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(RUN RUN | --git REV (SCRIPT | -m MODULE | -- COMMAND) [ARGS]...)"]


@click.command(cls=_Command)
@click.argument("recorded", type=click.Path(path_type=Path), nargs=-1)
@click.option("--git", metavar="REV", help="Run this revision and the working tree, and find the changes that matter.")
@outputs.json_option
@outputs.html_option
@click.option(
    "--time-limit",
    type=_SECONDS,
    metavar="SECONDS",
    help=f"End each copy of the program after this long.  [default: {TIME_LIMIT_SECONDS:g}]",
)
@click.option(
    "--wait",
    type=_SECONDS,
    metavar="SECONDS",
    help=f"Wait this long for an evaluation, once epochs are cut short.  [default: {WAIT_SECONDS:g}]",
)
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Keep both versions' records under DIR.")
@consent.unconfined_option
@consent.host_option
@click.pass_context
def compare(context: click.Context, /, recorded: tuple[Path, ...], git: str | None, **options: Any) -> int:
    """Say where two runs of one script diverge, and which changed lines cause that.

    Each RUN is a run's folder, or a folder of runs, in which case the latest run is used. With --git, both versions
    run as short copies whose files are thrown away. The exit status is 0 if the runs differ by no more than rounding,
    and 1 if they diverge.
    """
    files = outputs.Files(options["json"], html=options["html"])
    files.check()
    if git is not None:
        result = _compare_versions(context, git, options)
        recorded = tuple(map(Path, result.runs))
    elif len(recorded) != 2:
        problem = "Missing argument 'RUN'" if len(recorded) < 2 else f"Got unexpected extra argument ({recorded[2]})"
        raise click.UsageError(f"{problem}; give two runs, or start with --git REV and then give the script")
    elif given := [name for name in _NEED_GIT if options[name]]:
        raise click.UsageError(f"--{given[0].replace('_', '-')} has an effect only with --git")
    with outputs.showing(*recorded):
        result = runs.compare(*recorded) if git is None else result
        terminal.show(comparison.text(result), stderr=False)
        outputs.write(files.html, lambda: html.of_comparison(result))
        if result.versions is not None and options["out"] is None:
            result.runs = result.versions  # Their records are about to be deleted.
        outputs.write(files.json, lambda: comparison.as_json(result))
    return outputs.FAILED if result.diverged else 0


def _compare_versions(context: click.Context, name: str, options: dict[str, Any]) -> Comparisons:
    command = target.command(context)
    instead = "run each version with `gradsleuth run`, and compare the two runs"
    if sys.platform != "linux":
        raise click.ClickException(f"--git needs Linux to show a program other files than yours; {instead}")
    scratch = consent.scratch(context, command, options["allow_unconfined"], options["allow_host"])
    if scratch.failure:
        raise click.ClickException(f"--git cannot show the program other files than yours here; {instead}")
    revision = Revision(name, scratch)
    short = revision.commit[:7]
    titles = f"revision {short}" if revision.commit.startswith(name) else f"{name} ({short})", "the working tree"
    limit, wait = options["time_limit"] or TIME_LIMIT_SECONDS, options["wait"] or WAIT_SECONDS
    try:
        with terminal.logged_progress("comparing") as show, streams.repeatable_input() as rewind:
            finder = search.Search(Versions(command, limit, wait, show, scratch, rewind), revision.files, titles)
            result = finder.run()
    except search.VersionError as error:
        click.echo(error.output, err=True, nl=False)
        raise
    known = revision.tracked.union(each.paths[1] for each in revision.files)
    if unknown := sorted(os.path.relpath(path) for path in finder.imported - known if os.path.isfile(path)):
        result.not_checked.append(f"changes to {search.listed(unknown)}, since {name} has no version of them")
    if options["out"] is not None:
        result.runs = _keep(result.runs[0], options["out"] / "a"), _keep(result.runs[1], options["out"] / "b")
    return result


def _keep(run: str, parent: Path) -> str:
    try:
        return str(shutil.copytree(run, folders.create(parent), dirs_exist_ok=True))
    except OSError as error:
        raise click.ClickException(f"cannot keep the record in {parent}: {error.strerror}") from error
