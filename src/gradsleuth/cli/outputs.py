"""The options and the output that the commands share: the report, its files and `--fail-on`."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from gradsleuth.facts.findings import Finding, Severity, Verdict
from gradsleuth.facts.settings import LEVELS, NEVER
from gradsleuth.record import RecordError, folders
from gradsleuth.record.state import Record
from gradsleuth.reports import github, html, json_report, memory, sarif, terminal, text, trace
from gradsleuth.rules import catalogue

FAILED = 1

Command = Callable[..., Any]


def path_option(name: str, description: str) -> Callable[[Command], Command]:
    return click.option(name, type=click.Path(path_type=Path), metavar="PATH", help=description)


def out_option(what: str) -> Callable[[Command], Command]:
    words = f"{what} a new folder under DIR.  [default: .gradsleuth]"
    kind = click.Path(path_type=Path)
    return click.option("--out", type=kind, default=folders.DEFAULT_PARENT, metavar="DIR", help=words)


def level_option(name: str, description: str) -> Callable[[Command], Command]:
    """Return an option that takes a severity. "never" gives None, and exists to override the project's settings."""
    kind = click.Choice(LEVELS, case_sensitive=False)
    return click.option(name, type=kind, help=description, callback=lambda _, __, v: None if v == NEVER else v)


json_option = path_option("--json", "Also write the report as JSON.")
html_option = path_option("--html", "Also write the report as one HTML page with plots, which works offline.")
sarif_option = path_option("--sarif", "Also write the findings as SARIF.")
tensorboard_option = click.option(
    "--tensorboard",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Also log the findings, the loss and each layer's health to TensorBoard, in a new folder under DIR.",
)
record_option = out_option("Keep the run's record in")
github_option = click.option(
    "--github/--no-github", default=False, help="Also print the findings as annotations for GitHub Actions."
)
fail_on_option = level_option(
    "--fail-on", "Exit with status 1 if a finding is this severe or worse, or if no training was seen or recorded."
)


class Files(NamedTuple):
    """The extra reports that the user asked for. A command gathers the options of these names in `**reports`."""

    json: Path | None
    trace: Path | None = None
    html: Path | None = None
    sarif: Path | None = None
    github: bool = False
    tensorboard: Path | None = None

    def check(self) -> None:
        """Raise a usage error if a path cannot be written, or if two options name the same path."""
        writers: dict[Path, str] = {}
        for name, path in self._asdict().items():
            if isinstance(path, Path):
                (_check_tensorboard if name == "tensorboard" else _check_writable)(path, f"--{name}")
                if (first := writers.setdefault(path.resolve(), name)) != name:
                    raise click.UsageError(f"--{first} and --{name} would both write {path}")

    def write(self, record: Record, *runs: Path) -> None:
        write(self.json, lambda: json_report.render(record))
        write(self.trace, lambda: trace.render(record))
        write(self.sarif, lambda: sarif.render(record, manuals()))
        if self.github:
            terminal.show(github.lines(record), stderr=True)
        write(self.html, lambda: html.of_run(record, catalogue.plots(), *runs))


class Board:
    """Keeps TensorBoard up to date, if a `directory` is given. A failure ends the logging, and nothing else."""

    def __init__(self, directory: Path | None, runs: Sequence[Path]) -> None:
        self._log = None
        if directory is not None and runs:
            from gradsleuth.reports.tensorboard_log import TensorBoardLog

            self._log = TensorBoardLog(directory, runs)

    def update(self, record: Record, report: Sequence[text.Line] = ()) -> None:
        if self._log is None:
            return
        try:
            self._log.update(record, report)
        except (OSError, ArithmeticError, LookupError, ValueError) as error:  # A damaged record raises the last three.
            terminal.warning(f"nothing more goes to TensorBoard in {self._log.folder}: {error}")
            self._log = None

    def end(self, record: Record) -> None:
        if self._log is not None:
            self.update(record, report(record))


def manuals() -> dict[str, str]:
    """Return the manual page of every rule and every experiment."""
    return catalogue.manuals() | {name: entry.manual for name, entry in catalogue.experiments().items()}


def report(record: Record, shown: Collection[Finding] = ()) -> list[text.Line]:
    return memory.report(record, shown) if record.profiled else text.report(record, shown)


@contextlib.contextmanager
def showing(*runs: Path) -> Iterator[None]:
    """Turn an error in making a report into a RecordError.

    Damage can leave figures that have the right types but contradict each other, such as parts of a total of zero.
    """
    try:
        yield
    except (ArithmeticError, LookupError, ValueError) as error:
        names, cause = " and ".join(map(str, runs)), f"{type(error).__name__}: {error}"
        raise RecordError(f"cannot show {names}: the record is damaged, or gradsleuth has a bug ({cause})") from error


def _check_writable(path: Path, option: str) -> None:
    """Open the file, since permissions alone do not show that it can be written. Remove it again if it is new."""
    if path.suffix == ".py":
        raise click.UsageError(f"{option} would overwrite {path}; give the report's path first, then the script")
    if path.is_fifo():
        return  # Opening and closing a pipe would give its reader an end of file.
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise click.UsageError(f"cannot write {path}: {error.strerror}") from error
    if not existed:
        path.unlink()


def _check_tensorboard(directory: Path, option: str) -> None:
    """Nothing is created yet, since the program may insist on creating the folder for its own logs."""
    if importlib.util.find_spec("tensorboard") is None:
        raise click.UsageError(f"{option} needs the tensorboard package; install it with: pip install tensorboard")
    existing = next(each for each in (directory, *directory.absolute().parents) if os.path.exists(each))
    if not existing.is_dir():
        raise click.UsageError(f"{option} takes a folder, and {existing} is a file; write: {option} runs train.py")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise click.UsageError(f"cannot write {directory}: permission denied")


def write(path: Path | None, render: Callable[[], str]) -> None:
    if path is None:
        return
    content = render()
    try:
        path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from error


def fails(record: Record, fail_on: str | None) -> bool:
    """Return whether `--fail-on` is met. It always is for a run that was not seen, or whose record is lost."""
    if fail_on is None:
        return False
    is_met = any(finding.severity.rank <= Severity(fail_on).rank for finding in record.findings)
    return is_met or record.verdict is Verdict.UNKNOWN or record.lost is not None
