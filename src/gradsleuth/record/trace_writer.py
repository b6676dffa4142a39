"""Append to one process's run trace. The trace has a file of its own, so that text reports never have to parse it."""

import dataclasses
import math
import os
import time
from pathlib import Path

from gradsleuth.facts.run_trace import Plain, TracedCalls, TracedOperation, TracedScore, TracedTensor
from gradsleuth.facts.series import LayerReadings, MemoryLevel, MemoryTimeline, Rate
from gradsleuth.record import trace_entries
from gradsleuth.record.entries import Entry, json_safe
from gradsleuth.record.trace_entries import TRACE_FORMAT, UNREAD
from gradsleuth.record.writer import append, header

DENSE_STEPS = 1 << 18  # Every step up to this one is written, in about 1 MB. All later steps add half as much again.
MAX_BUFFERED = 2048  # One entry holds at most this many steps, or this many learning rates.
FLUSH_SECONDS = 1.0  # Early in a run, buffered readings are written this often, so that a killed run loses little.
FLUSH_SHARE = 0.01  # Later, the interval between writes is this fraction of the run's time so far.
SPIKE_READINGS = 64  # Among the steps that are left out between this many readings, the highest loss is still kept.
COLUMNS = ("loss", "rate", "batch", "line")


class TraceWriter:
    """Writes one run trace. Each public method adds one kind of entry."""

    def __init__(self, folder: Path, rank: int | None) -> None:
        self.pid = os.getpid()
        self.working = True
        self._path = folder / f"trail-{self.pid}-{os.urandom(8).hex()}.jsonl"
        self._readings: list[float] = []
        self._spikes: dict[int, tuple[int, float, int | None]] = {}
        self._rates: list[tuple[Plain, ...]] = []
        self._first, self._stride = 0, 1
        self._parameters: list[tuple[object, ...]] = []
        self._started = self._next_flush = time.monotonic()
        self._save(header("trail", TRACE_FORMAT) | {"rank": rank})

    def conditions(self, step: int, environment: dict[str, Plain], settings: dict[str, Plain], **more: Plain) -> None:
        settings = {name: json_safe(value) for name, value in settings.items()}
        self._save({"kind": "conditions", "step": step, "environment": environment, "settings": settings, **more})

    def reading(
        self, step: int, loss: float | None, rate: float | None, batch: float | None, line: int | None = None
    ) -> None:
        """Buffer one step's figures. After `DENSE_STEPS`, only every 4th step is kept, then every 16th, and so on."""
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
            UNREAD if loss is None else loss + 0.0,  # Adding zero turns -0.0, which is `UNREAD`, into 0.0.
            UNREAD if rate is None else rate + 0.0,
            UNREAD if batch is None else batch,
            UNREAD if line is None else line,
        )
        if len(self._readings) >= len(COLUMNS) * MAX_BUFFERED or time.monotonic() >= self._next_flush:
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

    def calls(self, calls: TracedCalls) -> None:
        self._save({"kind": "calls", **trace_entries.pack_calls(calls)})

    def score(self, step: int, line: int, score: TracedScore) -> None:
        self._save({"kind": "score", "step": step, "line": line, "score": [*score]})

    def code(self, files: dict[str, str]) -> None:
        self._save({"kind": "code", "places": [[file, 1, text, ""] for file, text in files.items()]})

    def rate(self, optimizer: str, rate: Rate) -> None:
        """Buffer a learning rate until the next readings are written, so that an ordinary step opens no file."""
        self._rates.append((optimizer, *map(json_safe, rate)))
        if len(self._rates) >= MAX_BUFFERED or time.monotonic() >= self._next_flush:
            self._flush()

    def layers(self, layers: LayerReadings, renamed: dict[int, str]) -> None:
        columns = {"gradient": _by_row(layers.gradients), "update": _by_row(layers.updates)}
        named = {"names": renamed} if renamed else {}
        self._save({"kind": "layers", "step": layers.step, "line": layers.line, **named, **columns})

    def level(self, level: MemoryLevel) -> None:
        self._save({"kind": "level", **dataclasses.asdict(level)})

    def memory_timeline(self, timeline: MemoryTimeline) -> None:
        fields = {field.name: getattr(timeline, field.name) for field in dataclasses.fields(timeline)}
        self._save({"kind": "contour", **fields})

    def end(self, step: int) -> None:
        self._flush()
        self._save({"kind": "end", "step": step})

    def _flush(self) -> None:
        readings, self._readings, now = self._readings, [], time.monotonic()
        self._next_flush = now + max(FLUSH_SECONDS, FLUSH_SHARE * (now - self._started))
        if readings:
            entry: Entry = {"kind": "readings", "step": self._first, "stride": self._stride}
            entry |= {name: trace_entries.pack_column(readings[at :: len(COLUMNS)]) for at, name in enumerate(COLUMNS)}
            spikes, self._spikes = [[*map(json_safe, spike)] for spike in self._spikes.values()], {}
            self._save(entry | ({"spikes": spikes} if spikes else {}))
        if self._rates:
            rates, self._rates = self._rates, []
            self._save({"kind": "rates", "rates": rates})

    def _save(self, entry: Entry) -> None:
        # If the program has deleted the file, the rest of the trace is of no use without its beginning.
        self.working = self.working and (entry["kind"] == "trail" or os.path.exists(self._path))
        try:
            if self.working:
                append(self._path, entry)
        except OSError:  # A full disk must not end the training. `compare` reports that the trace is incomplete.
            self.working = False


def _by_row(numbers: dict[int, float]) -> str:
    rows = range(max(numbers, default=-1) + 1)
    return trace_entries.pack_column([numbers[row] + 0.0 if row in numbers else UNREAD for row in rows])
