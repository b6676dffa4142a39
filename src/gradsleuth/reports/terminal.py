"""Show lines of the report on a terminal, in colour if the terminal supports it."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterator

from gradsleuth.redaction import redact
from gradsleuth.reports.text import Line, harmless, headline

LOG_SECONDS = 15.0  # Without a terminal, progress gets a line this often.

_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "good": "bold green",
    "strong": "bold",
    "margin": "blue",
    "faint": "dim",
    "": "",
}


def show(lines: list[Line], *, stderr: bool) -> None:
    """Print the lines. They are never wrapped, so that editors and `grep` find each line whole.

    A role may also be a pair of colours, as in "#ff0000 on #000000".
    """
    stream = sys.stderr if stderr else sys.stdout
    if stream is None:
        return
    # Rich is imported late, because importing it takes longer than running a command that prints no report.
    from rich.console import Console
    from rich.text import Text

    spans = (((harmless(part), _STYLES.get(role, role)) for part, role in line) for line in lines)
    text = Text("\n").join(Text.assemble(*line) for line in spans)
    rendered, console = io.StringIO(), Console(file=stream)
    coloured = console.is_terminal and not console.no_color
    Console(file=rendered, force_terminal=coloured, soft_wrap=True, force_jupyter=False).print(text)
    try:
        stream.write(rendered.getvalue().encode(console.encoding, "replace").decode(console.encoding))
        stream.flush()
    except OSError:  # The stream is closed or full. Discard its buffer, or flushing at exit changes the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def has_colour() -> bool:
    """Return whether stdout is a terminal that has enough colours for a picture."""
    from rich.console import Console

    console = Console(file=sys.stdout)
    return console.is_terminal and not console.no_color and console.color_system in ("256", "truecolor")


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[int, int, str], None]]:
    """Show a progress bar if stderr is a terminal. Yield a function that takes the work done, the total and a label."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.fields[title]}", markup=False), BarColumn(), TaskProgressColumn()
    latest = TextColumn("{task.description}", markup=False)
    with Progress(*columns, latest, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None, title=title)
        yield lambda done, total, name: bar.update(task, completed=done, total=total, description=name)


@contextlib.contextmanager
def logged_progress(title: str) -> Iterator[Callable[[int, int, str], None]]:
    """Do as `progress` does, but write a line now and then if stderr is not a terminal, as in a CI log."""
    started = logged = time.monotonic()

    def update(done: int, total: int, label: str) -> None:
        nonlocal logged
        now = time.monotonic()
        move_bar(done, total, f"{now - started:.0f} s, {label}")
        if now - logged >= LOG_SECONDS and sys.stderr and not sys.stderr.isatty():
            logged = now
            show([headline(f"{title} for {now - started:.0f} s: {label}")], stderr=True)

    with progress(title) as move_bar:
        yield update


def warning(message: str) -> None:
    show([headline(redact(message), "warning")], stderr=True)


def error(message: str) -> None:
    show([[("gradsleuth: error: ", "error"), (" ".join(redact(message).split()), "")]], stderr=True)
