"""Run the worker processes of `gradsleuth backend`, and start a new one whenever a kernel crashes or hangs one.

The work is divided into units. A unit is one test case in one dtype.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import click

from gradsleuth.facts.sweep import Row, Sweep
from gradsleuth.record import folders

POLL_SECONDS = 0.1
HANG_SECONDS = 120.0  # A unit that takes longer has hung. On a warm device, a unit takes a fraction of a second.
MAX_PROCESSES = 4  # With more workers, each would spend longer importing torch than running its cases.

Progress = Callable[[int, int, str], None]


def run(device: str, imports: Sequence[str], only: Sequence[str], folder: Path, progress: Progress) -> Sweep:
    """Run the cases on a device, and return the merged results. Reproducers are written to `folder`."""
    started, sweep = time.monotonic(), Sweep(device)
    count = min(os.cpu_count() or 1, len(only) or MAX_PROCESSES, MAX_PROCESSES)
    options = {"device": device, "imports": list(imports), "only": list(only), "folder": str(folder), "shares": count}
    workers = [_Worker(sweep, {**options, "share": number}) for number in range(count)]
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(contextlib.closing(worker.run())) for worker in workers]
        while running := [each for each in running if next(each, False)]:
            if busy := [(worker.units, worker.unit["case"]) for worker in workers if worker.unit and not worker.ended]:
                progress(sum(worker.done for worker in workers), *busy[0])
            time.sleep(POLL_SECONDS)
    for _, row in sorted((pair for worker in workers for pair in worker.rows), key=lambda pair: pair[0]):
        if row.reproducer is not None and any(known.key == row.key for known in sweep.rows):
            Path(row.reproducer).unlink()
        sweep.add(row)
    sweep.operators.sort()
    sweep.refused = dict(sorted(sweep.refused.items()))
    sweep.seconds = round(time.monotonic() - started, 1)
    return sweep


class _Worker:
    """Runs one part of the cases in a process, which it restarts after a crash. Its generators yield as they wait."""

    def __init__(self, sweep: Sweep, options: dict[str, Any]) -> None:
        self.rows: list[tuple[int, Row]] = []
        """The failures that were found, each with the number of its unit."""
        self.unit: dict[str, Any] | None = None
        self.units = self.done = 0
        self.ended = False
        self._sweep, self._options = sweep, options
        self._suspect: dict[str, Any] | None = None

    def run(self) -> Generator[bool, None, None]:
        first, crashed = 0, None
        while True:
            self.unit = self._suspect = None
            ending, output = yield from self._run_process(first, crashed)
            if self.ended:
                return
            unit = self.unit
            if unit is None or ending is None:
                raise click.ClickException(f"a worker process failed: {output.strip().splitlines()[-1:] or ending}")
            if ending != "hang" and unit["unit"] != crashed:
                first = crashed = unit["unit"]  # Run the unit again, and log each operator call before it runs.
            else:
                self.rows.append((unit["unit"], self._crash_row(unit, ending)))
                first = unit["next_case"]

    def _run_process(self, first: int, crashed: int | None) -> Generator[bool, None, tuple[str | None, str]]:
        """Run one process from unit `first`. Return how it ended (None after a Python error) and what it printed."""
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            log, printed = Path(scratch, "log"), Path(scratch, "output")
            log.touch()
            options = json.dumps({**self._options, "log": str(log), "first": first, "crashed": crashed})
            lines, output = stack.enter_context(log.open("rb")), stack.enter_context(printed.open("wb"))
            command = [sys.executable, "-m", "gradsleuth.probes.sweep", options]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            stack.callback(stack.enter_context(process).kill)
            pending, last_entry_at, status = b"", time.monotonic(), None
            while status is None:
                yield True
                status = process.poll()
                *complete, pending = (pending + lines.read()).split(b"\n")
                for line in complete:
                    self._on_entry(json.loads(line))
                    last_entry_at = time.monotonic()
                if self.unit is not None and time.monotonic() - last_entry_at > HANG_SECONDS:
                    return "hang", ""
            text = printed.read_text(errors="replace")
        if status == -signal.SIGINT:
            raise click.Abort
        if status == 1 and "Traceback" in text:
            return None, text
        return (signal.strsignal(-status) or "a signal") if status < 0 else f"exit status {status}", text

    def _on_entry(self, entry: dict[str, Any]) -> None:
        sweep, kind = self._sweep, entry["kind"]
        if kind == "trouble":
            raise click.UsageError(entry["message"])
        if kind == "start":
            sweep.torch, sweep.cases, sweep.optimizers = entry["torch"], entry["cases"], entry["optimizers"]
            self.units = entry["units"]
        elif kind == "begin":
            self.unit = entry
        elif kind == "suspect":
            self._suspect = entry
        elif kind == "row" and self.unit is not None:
            self.rows.append((self.unit["unit"], Row(**entry["row"])))
        elif kind == "done" and self.unit is not None:
            self._suspect, self.done = None, self.done + 1
            sweep.calls += entry["calls"]
            sweep.operators += [name for name in entry["operators"] if name not in sweep.operators]
            if not entry["taken"]:
                sweep.refused.setdefault(self.unit["case"], []).append(self.unit["dtype"])
        self.ended = kind == "end"

    def _crash_row(self, unit: dict[str, Any], ending: str) -> Row:
        problem, detail = ("hang", f"no result after {HANG_SECONDS:.0f} s") if ending == "hang" else ("crash", ending)
        operator = unit["case"] if self._suspect is None else self._suspect["operator"]
        row = Row(operator, problem, None, [unit["dtype"]], [], [unit["case"]], detail)
        if self._suspect is not None:
            folder = Path(self._options["folder"])
            row.reproducer = str(folders.keep_reproducer(folder, operator, self._suspect["text"]))
        return row
