"""Append to one process's trail. It has a file of its own, so that reports never have to parse it."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from pathlib import Path

from gradsleuth._version import __version__
from gradsleuth.facts.run_trace import Plain, TracedOperation, TracedTensor
from gradsleuth.facts.series import LayerReadings, MemoryLevel, MemoryTimeline, Rate
from gradsleuth.record import trace_entries
from gradsleuth.record.entries import Entry
from gradsleuth.record.trace_entries import TRAIL_FORMAT, UNREAD
from gradsleuth.record.writer import append

DENSE_STEPS = 1 << 18  # Each has its readings, in about 1 MB. Those after them add up to half as much again.
MAX_READINGS = 2048  # In one entry.
FLUSH_SECONDS = 1.0  # Between entries at first, so that a killed run loses little.
FLUSH_SHARE = 0.01  # Of the run's time so far, later.
SPIKE_READINGS = 64  # Of the steps that are left out among so many readings, the one with the highest loss is kept.
COLUMNS = ("loss", "rate", "batch", "line")


class TraceWriter:
    def __init__(self, folder: Path, rank: int | None) -> None:
        self.pid = os.getpid()
        self.working = True
        self._path = folder / f"trail-{self.pid}-{os.urandom(3).hex()}.jsonl"
        self._readings: list[float] = []
        self._spikes: dict[int, tuple[int, float, int | None]] = {}
        self._rates: list[tuple[Plain, ...]] = []
        self._first, self._stride = 0, 1
        self._parameters: list[tuple[object, ...]] = []
        self._started = self._due = time.monotonic()
        self._save({"kind": "trail", "format": TRAIL_FORMAT, "version": __version__, "time": time.time(), "rank": rank})

    def conditions(self, step: int, environment: dict[str, Plain], settings: dict[str, Plain], **more: Plain) -> None:
        settings = {name: trace_entries.plain(value) for name, value in settings.items()}
        self._save({"kind": "conditions", "step": step, "environment": environment, "settings": settings, **more})

    def reading(
        self, step: int, loss: float | None, rate: float | None, batch: float | None, line: int | None = None
    ) -> None:
        stride = 4 ** ((step - 1) // DENSE_STEPS).bit_length()
        if step % stride:
            kept = self._spikes.get(block := step // (stride * SPIKE_READINGS))
            if loss is not None and (kept is None or (math.isfinite(kept[1]) and not loss <= kept[1])):
                self._spikes[block] = (step, loss, line)
            return
        if stride != self._stride or step != self._first + len(self._readings) // len(COLUMNS) * stride:
            self._flush()
            self._first, self._stride = step, stride
        self._readings += (
            UNREAD if loss is None else loss + 0.0,
            UNREAD if rate is None else rate + 0.0,
            UNREAD if batch is None else batch,
            UNREAD if line is None else line,
        )
        if len(self._readings) >= len(COLUMNS) * MAX_READINGS or time.monotonic() >= self._due:
            self._flush()

    def weights(self, steps: int, operands: list[TracedTensor]) -> None:
        self._flush()
        parameters: list[tuple[object, ...]] = [(each.shape, each.dtype, each.name) for each in operands]
        named = {"parameters": parameters} if parameters != self._parameters else {}
        self._parameters = parameters
        sketches = [trace_entries.pack_sketch(each.sketch) for each in operands]
        self._save({"kind": "weights", "step": steps, **named, "sketches": sketches})

    def tape(self, step: int, operations: list[TracedOperation], *, cut: bool) -> None:
        self._save({"kind": "tape", "step": step, "cut": cut, **trace_entries.pack_operations(operations)})

    def update(self, step: int, operations: list[TracedOperation]) -> None:
        self._save({"kind": "update", "step": step, **trace_entries.pack_operations(operations)})

    def rate(self, optimizer: str, rate: Rate) -> None:
        """It waits for the next readings, so that an ordinary step opens no file."""
        self._rates.append((optimizer, *map(trace_entries.plain, rate)))
        if len(self._rates) >= MAX_READINGS or time.monotonic() >= self._due:
            self._flush()

    def layers(self, layers: LayerReadings, renamed: dict[int, str]) -> None:
        columns = {"gradient": _by_row(layers.gradients), "update": _by_row(layers.updates)}
        named = {"names": renamed} if renamed else {}
        self._save({"kind": "layers", "step": layers.step, "line": layers.line, **named, **columns})

    def level(self, level: MemoryLevel) -> None:
        self._save({"kind": "level", **dataclasses.asdict(level)})

    def memory_timeline(self, memory_timeline: MemoryTimeline) -> None:
        self._save(
            {
                "kind": "contour",
                **{each.name: getattr(memory_timeline, each.name) for each in dataclasses.fields(memory_timeline)},
            }
        )

    def end(self, step: int) -> None:
        self._flush()
        self._save({"kind": "end", "step": step})

    def _flush(self) -> None:
        readings, self._readings, now = self._readings, [], time.monotonic()
        self._due = now + max(FLUSH_SECONDS, FLUSH_SHARE * (now - self._started))
        if readings:
            entry: Entry = {"kind": "readings", "step": self._first, "stride": self._stride}
            entry |= {name: trace_entries.pack_column(readings[at :: len(COLUMNS)]) for at, name in enumerate(COLUMNS)}
            spikes, self._spikes = [[*map(trace_entries.plain, spike)] for spike in self._spikes.values()], {}
            self._save(entry | ({"spikes": spikes} if spikes else {}))
        if self._rates:
            rates, self._rates = self._rates, []
            self._save({"kind": "rates", "rates": rates})

    def _save(self, entry: Entry) -> None:
        try:
            if self.working:
                append(self._path, entry)
        except OSError:  # A full disk must not end the training. `compare` says that the trail has no end.
            self.working = False


def _by_row(numbers: dict[int, float]) -> str:
    rows = range(max(numbers, default=-1) + 1)
    return trace_entries.pack_column([numbers[row] + 0.0 if row in numbers else UNREAD for row in rows])
