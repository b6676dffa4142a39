"""Drive the sweep's processes, and start another wherever a kernel ends or hangs one."""

from __future__ import annotations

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
HANG_SECONDS = 120.0  # For one case in one dtype, which takes a fraction of a second once a device has warmed up.
MAX_PROCESSES = 4  # With more, importing torch takes longer than a share of the cases.

Progress = Callable[[int, int, str], None]


def run(device: str, imports: Sequence[str], only: Sequence[str], folder: Path, progress: Progress) -> Sweep:
    started, sweep = time.monotonic(), Sweep(device)
    count = min(os.cpu_count() or 1, len(only) or MAX_PROCESSES, MAX_PROCESSES)
    orders = {"device": device, "imports": list(imports), "only": list(only), "folder": str(folder), "shares": count}
    shares = [_Share(sweep, {**orders, "share": number}) for number in range(count)]
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(contextlib.closing(share.run())) for share in shares]
        while running := [each for each in running if next(each, False)]:
            busy = next((share for share in shares if share.unit is not None and not share.ended), None)
            if busy is not None and busy.unit is not None:
                progress(sum(share.done for share in shares), busy.units, busy.unit["case"])
            time.sleep(POLL_SECONDS)
    for _, row in sorted((pair for share in shares for pair in share.rows), key=lambda pair: pair[0]):
        if row.reproducer is not None and any(known.key == row.key for known in sweep.rows):
            Path(row.reproducer).unlink()
        sweep.add(row)
    sweep.operators.sort()
    sweep.refused = dict(sorted(sweep.refused.items()))
    sweep.seconds = round(time.monotonic() - started, 1)
    return sweep


class _Share:
    """The cases that one process after another works through. Its generators yield while they wait."""

    def __init__(self, sweep: Sweep, orders: dict[str, Any]) -> None:
        self.rows: list[tuple[int, Row]] = []
        """Each with the number of its unit, which is one case in one dtype."""
        self.unit: dict[str, Any] | None = None
        self.units = self.done = 0
        self.ended = False
        self._sweep, self._orders = sweep, orders
        self._suspect: dict[str, Any] | None = None

    def run(self) -> Generator[bool, None, None]:
        first, crashed = 0, None
        while True:
            self.unit = self._suspect = None
            ending, output = yield from self._work(first, crashed)
            if self.ended:
                return
            unit = self.unit
            if unit is None or ending is None:
                raise click.ClickException(f"the sweep's process failed: {output.strip().splitlines()[-1:] or ending}")
            if ending != "hang" and unit["unit"] != crashed:
                first = crashed = unit["unit"]  # Once more, noting each call before it runs.
            else:
                self.rows.append((unit["unit"], self._casualty(unit, ending)))
                first = unit["next_case"]

    def _work(self, first: int, crashed: int | None) -> Generator[bool, None, tuple[str | None, str]]:
        """How the process ended, unless by an error of ours, and what it printed."""
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            log, printed = Path(scratch, "log"), Path(scratch, "output")
            log.touch()
            orders = json.dumps({**self._orders, "log": str(log), "first": first, "crashed": crashed})
            lines, output = stack.enter_context(log.open("rb")), stack.enter_context(printed.open("wb"))
            command = [sys.executable, "-m", "gradsleuth.probes.sweep", orders]
            worker = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            )
            stack.callback(worker.kill)
            pending, heard, status = b"", time.monotonic(), None
            while status is None:
                yield True
                status = worker.poll()
                *whole, pending = (pending + lines.read()).split(b"\n")
                for line in whole:
                    self._hear(json.loads(line))
                    heard = time.monotonic()
                if self.unit is not None and time.monotonic() - heard > HANG_SECONDS:
                    return "hang", ""
            text = printed.read_text(errors="replace")
        if status == -signal.SIGINT:
            raise click.Abort
        if status == 1 and "Traceback" in text:
            return None, text
        return (signal.strsignal(-status) or "a signal") if status < 0 else f"exit status {status}", text

    def _hear(self, entry: dict[str, Any]) -> None:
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

    def _casualty(self, unit: dict[str, Any], ending: str) -> Row:
        problem, detail = ("hang", f"no answer in {HANG_SECONDS:.0f} s") if ending == "hang" else ("crash", ending)
        operator = unit["case"] if self._suspect is None else self._suspect["operator"]
        row = Row(operator, problem, None, [unit["dtype"]], [], [unit["case"]], detail)
        if self._suspect is not None:
            row.reproducer = str(folders.keep_reproducer(Path(self._orders["folder"]), operator, self._suspect["text"]))
        return row
