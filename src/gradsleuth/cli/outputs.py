"""What `run`, `memory` and `report` share: the report, its files and `--fail-on`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.facts.settings import LEVELS, NEVER
from gradsleuth.record import RecordError, folders
from gradsleuth.record.state import Record
from gradsleuth.reports import github, html, json_report, memory, sarif, terminal, text, trace
from gradsleuth.rules import catalogue

FAILED = 1

Command = Callable[..., Any]

json_option = click.option(
    "--json",
    "json_path",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Also write the report as JSON.",
)
html_option = click.option(
    "--html",
    "html_path",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Also write the report as one HTML page with plots, which works offline.",
)
out_option = click.option(
    "--out",
    type=click.Path(path_type=Path),
    default=folders.DEFAULT_PARENT,
    metavar="DIR",
    help="Keep the run's record in a new folder under DIR.  [default: .gradsleuth]",
)
sarif_option = click.option(
    "--sarif", type=click.Path(path_type=Path), metavar="PATH", help="Also write the findings as SARIF."
)
github_option = click.option(
    "--github/--no-github", default=False, help="Also print the findings as annotations for GitHub Actions."
)


def level_option(name: str, description: str) -> Callable[[Command], Command]:
    """Its value is None for "never", which is there to override the project's settings."""
    kind = click.Choice(LEVELS, case_sensitive=False)
    return click.option(name, type=kind, help=description, callback=lambda _, __, v: None if v == NEVER else v)


fail_on_option = level_option("--fail-on", "Exit with status 1 if there is a finding this severe or worse.")


class Files(NamedTuple):
    json: Path | None
    trace: Path | None = None
    html: Path | None = None
    sarif: Path | None = None
    github: bool = False

    def check(self) -> None:
        writers: dict[Path, str] = {}
        for name, path in self._asdict().items():
            if isinstance(path, Path):
                check_writable(path, f"--{name}")
                if (first := writers.setdefault(path.resolve(), name)) != name:
                    raise click.UsageError(f"--{first} and --{name} would both write {path}")

    def write(self, record: Record, *runs: Path) -> None:
        if self.json is not None:
            write_json(record, self.json)
        if self.trace is not None:
            write(trace.render(record), self.trace)
        if self.sarif is not None:
            write(sarif.render(record, _manual), self.sarif)
        if self.github:
            terminal.show(github.lines(record), stderr=True)
        if self.html is not None:
            write(html.of_run(record, catalogue.plots(), *runs), self.html)


def _manual(rule: str) -> str:
    """A record may come from a later release, with more rules."""
    return catalogue.manuals().get(rule, rule)


def report(record: Record, shown: Collection[Finding] = ()) -> list[text.Line]:
    return memory.report(record, shown) if record.profiled else text.report(record, shown)


@contextlib.contextmanager
def showing(*runs: Path) -> Iterator[None]:
    """Damage can leave figures of the right types that contradict each other, such as parts of a total of zero."""
    try:
        yield
    except (ArithmeticError, LookupError, ValueError) as error:
        names, cause = " and ".join(map(str, runs)), f"{type(error).__name__}: {error}"
        raise RecordError(f"cannot show {names}: the record is damaged, or gradsleuth is at fault ({cause})") from error


def check_writable(path: Path, option: str = "--json") -> None:
    """Try it for real, and leave no trace: permissions do not tell the whole story."""
    if path.suffix == ".py":
        raise click.UsageError(f"{option} would overwrite {path}; give the report's path first, then the script")
    if path.is_fifo():
        return  # Opening and closing it would tell its reader that we are done.
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise click.UsageError(f"cannot write {path}: {error.strerror}") from error
    if not existed:
        path.unlink()


def write_json(record: Record, path: Path) -> None:
    write(json_report.render(record), path)


def write(text: str, path: Path) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from error


def fails(record: Record, fail_on: str | None) -> bool:
    return fail_on is not None and any(f.severity.rank <= Severity(fail_on).rank for f in record.findings)
