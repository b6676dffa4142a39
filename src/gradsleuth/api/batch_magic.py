"""`gradsleuth batch` in a notebook: for a script, on a disposable copy, and for a cell, in the kernel itself."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import IPython.display
from IPython.core.error import UsageError

from gradsleuth.facts.data.previews import Preview
from gradsleuth.facts.findings import InternalError
from gradsleuth.reports import html

_display: Any = IPython.display.display


class _Shown(BaseException):
    """This stops the cell. No `except Exception` of the cell's catches it."""


def show_script(words: list[str]) -> None:
    """Run the command line, and display its result. An interrupt ends the copy, and shows what it has."""
    command = [sys.executable, "-m", "gradsleuth", "batch", "--for-notebook", *words]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, errors="replace") as process:
        try:
            printed, errors = process.communicate()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT if sys.platform != "win32" else signal.SIGTERM)
            printed, errors = process.communicate()
    if process.returncode and not printed:
        raise UsageError(errors.strip())
    sys.stderr.write(errors)
    _display(json.loads(printed) if printed.startswith("{") else {"text/plain": printed}, raw=True)


@contextlib.contextmanager
def showing_cell(batches: int, samples: int | None) -> Iterator[None]:
    """Display the batches of the code in the block as they come, and leave the block once all have come."""
    import torch

    from gradsleuth.capture.core.boundary import ErrorBoundary
    from gradsleuth.capture.core.patches import Patches
    from gradsleuth.capture.preview.collector import PreviewCollector

    output, is_running = _display({"text/plain": "gradsleuth: waiting for a batch"}, raw=True, display_id=True), True

    def show(preview: Preview) -> None:
        if not preview.training:
            missing = "training batch has come yet" if is_running else "training batch was seen"
        else:
            missing = (
                "evaluation has come yet; interrupt the cell to stop it" if is_running else "evaluation was reached"
            )
        stopped = ["the cell was stopped once these batches had come"] * (preview.is_complete and is_running)
        preview.notes = stopped if preview.training and preview.evaluation else [f"no {missing}"]
        output.update(html.for_notebook(preview), raw=True)
        if stopped:
            raise _Shown

    def note_error(part: str, error: Exception) -> None:
        collector.preview.error = InternalError.of(part, error)
        raise _Shown

    collector, patches = PreviewCollector(batches, samples, show), Patches(ErrorBoundary("batch", note_error))
    try:
        with contextlib.suppress(_Shown), torch.compiler.set_stance("force_eager"):
            collector.install(patches)
            yield
    finally:
        patches.undo()
        if not collector.preview.is_complete:
            is_running = False
            with contextlib.suppress(_Shown):
                patches.boundary.run(collector.calls.finish)
            show(collector.preview)
