"""Show lines of the report on a terminal, in colour if the terminal supports it."""

import contextlib
import io
import math
import os
import sys
import time
from collections.abc import Callable, Iterator

from gradsleuth.redaction import redact
from gradsleuth.reports.text import Line, harmless, headline, plain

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


def show(lines: list[Line], *, stderr: bool) -> bool:
    """Print the lines, and return whether the stream took them.

    They are never wrapped, so that editors and `grep` find each line whole. A role may also be a pair of colours, as in
    "#ff0000 on #000000".
    """
    stream = sys.stderr if stderr else sys.stdout
    if stream is None:
        return False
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
        return False
    return True


class StatusLine:
    """A line on stdout that is redrawn below all other output. Without a terminal, it is printed now and then."""

    def __init__(self) -> None:
        from rich.console import Console

        self.is_read = True
        """This is false once the reader of a pipe has gone."""
        self._console = Console(file=sys.stdout)
        self._drawn, self._logged_at = 0, -math.inf
        self._line: Line = []
        self._topic: object = None

    def __enter__(self) -> "StatusLine":
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def show(self, lines: list[Line]) -> None:
        self._draw("")
        self.is_read &= show(lines, stderr=False)

    def update(self, line: Line, topic: object) -> None:
        """If `topic` has changed, the line is printed at once to a pipe, or to a terminal that is too narrow for it."""
        words, now, width = plain([line]).rstrip(), time.monotonic(), self._console.width - 1
        is_drawn = self._console.is_terminal and not self._console.is_dumb_terminal
        is_due = not is_drawn and line != self._line and now - self._logged_at >= LOG_SECONDS
        if is_due or (topic != self._topic and (not is_drawn or len(words) > width)):
            self._line, self._logged_at = line, now
            self.show([line])
        self._topic = topic
        if is_drawn:
            self._draw(words[:width])

    def end(self, line: Line) -> None:
        """Print the last state for good, unless it is the line that has just been printed."""
        self.show([[]] if line == self._line and not self._drawn else [line, []])

    def _draw(self, words: str) -> None:
        if words or self._drawn:
            with contextlib.suppress(OSError):
                sys.stdout.write(f"\r{words:{self._drawn}}" + ("" if words else "\r"))
                sys.stdout.flush()
        self._drawn = len(words)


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
