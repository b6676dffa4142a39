"""`gradsleuth batch`: show the first batches as they reach the model and the loss, from one disposable copy."""

import json
import shutil
from pathlib import Path

import click

from gradsleuth.cli import consent, outputs, target
from gradsleuth.facts.data import previews
from gradsleuth.facts.settings import Settings
from gradsleuth.launch import child
from gradsleuth.launch.preview import PreviewCopy
from gradsleuth.reports import html, preview_text, terminal

TIME_LIMIT_SECONDS = 600.0

_SECONDS = click.FloatRange(min=0, min_open=True)


@click.command(cls=target.TargetCommand)
@outputs.path_option("--html", "Also write the batches as one HTML page, which works offline.")
@click.option(
    "--batches",
    type=click.IntRange(1, previews.MAX_BATCHES),
    default=previews.BATCHES,
    metavar="N",
    help=f"Show N batches of training, and N of evaluation.  [default: {previews.BATCHES}]",
)
@click.option(
    "--samples",
    type=click.IntRange(1, previews.MAX_SAMPLES),
    metavar="N",
    help=f"Show N samples of each batch.  [default: {previews.TEXTS} texts or {previews.IMAGES} images]",
)
@click.option(
    "--wait",
    type=_SECONDS,
    default=previews.WAIT_SECONDS,
    metavar="SECONDS",
    help=f"Wait this long for an evaluation, after the training batches.  [default: {previews.WAIT_SECONDS:g}]",
)
@click.option(
    "--time-limit",
    type=_SECONDS,
    default=TIME_LIMIT_SECONDS,
    metavar="SECONDS",
    help=f"End the program after this long in all.  [default: {TIME_LIMIT_SECONDS:g}]",
)
@click.option("--for-notebook", is_flag=True, hidden=True)  # `%gradsleuth batch` displays what this prints.
@consent.unconfined_option
@consent.host_option
@click.pass_context
def batch(
    context: click.Context,
    /,
    batches: int,
    samples: int | None,
    wait: float,
    time_limit: float,
    for_notebook: bool,
    allow_unconfined: bool,
    allow_host: tuple[str, ...],
    **reports: Path | None,
) -> int:
    """Show what the model is given and is trained to predict, from a copy whose files are thrown away."""
    page = reports["html"]
    outputs.Files(json=None, html=page).check()
    command = target.command(context)
    settings = Settings((), entry="gradsleuth.interventions.preview", batches=batches, samples=samples)
    scratch = consent.scratch(context, command, allow_unconfined, allow_host, once=True)
    with terminal.logged_progress("running a copy") as show:
        preview, status, output = PreviewCopy(command, settings, time_limit, wait, show, scratch).run()
    context.close()  # This deletes the scratch space, before a signal can end us as it ended the program.
    click.echo(output, err=True, nl=False)
    if for_notebook:
        click.echo(json.dumps(html.for_notebook(preview)))
    else:
        width = shutil.get_terminal_size((preview_text.DEFAULT_WIDTH, 0)).columns
        terminal.show(preview_text.report(preview, width, pictures=terminal.has_colour()), stderr=False)
    outputs.write(page, lambda: html.of_preview(preview, command))
    return child.exit_like(status) or (outputs.FAILED if preview.error or not preview.training else 0)
