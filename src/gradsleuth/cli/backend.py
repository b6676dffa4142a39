"""`gradsleuth backend`: check whether PyTorch's kernels compute correctly on a device."""

import contextlib
from pathlib import Path
from typing import Any

import click

from gradsleuth.cli import outputs, sweeping
from gradsleuth.record import folders
from gradsleuth.reports import html, sweep_report, terminal


@click.command()
@click.option("--device", default="cpu", show_default=True, help="The device to check: cpu, cuda, cuda:1, mps, ...")
@outputs.json_option
@outputs.html_option
@outputs.out_option("Write reproducers to")
@click.option("--only", multiple=True, metavar="NAMES", help="Check only these functions or optimizers: conv2d,Adam.")
@click.option("--import", "imports", multiple=True, metavar="MODULE", help="First import MODULE, which adds a device.")
def backend(device: str, out: Path, only: tuple[str, ...], imports: tuple[str, ...], **reports: Any) -> int:
    """Check a device's kernels and optimizers, in many layouts and dtypes. Exits with 1 if any is wrong."""
    files = outputs.Files(**reports)
    files.check()
    try:
        folder = folders.create(out, prefix="backend-")
    except OSError as error:
        raise click.UsageError(f"cannot write to {out}: {error.strerror}; choose another --out") from error
    names = [name.strip() for entry in only for name in entry.split(",") if name.strip()]
    try:
        with terminal.progress(f"checking {device}") as advance:
            sweep = sweeping.run(device, imports, names, folder, advance)
    finally:
        with contextlib.suppress(OSError):  # The folder stays if it holds reproducers.
            folder.rmdir()
    terminal.show(sweep_report.lines(sweep), stderr=False)
    outputs.write(files.json, lambda: sweep_report.as_json(sweep))
    outputs.write(files.html, lambda: html.of_sweep(sweep))
    return outputs.FAILED if sweep.rows else 0
