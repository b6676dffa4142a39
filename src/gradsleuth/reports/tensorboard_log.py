"""Write a run's findings, losses and layers to an event file of TensorBoard, from its record, as that grows."""

import math
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from gradsleuth.facts.series import FROZEN, LayerReadings
from gradsleuth.record.series_reader import MAX_IN_FULL, SeriesTail, find_traces
from gradsleuth.record.state import Record
from gradsleuth.reports import dashboard, text
from gradsleuth.reports.dashboard import PREFIX

MAX_PARAMETERS = 128  # Each tensor has two charts. Of a model with more, evenly spaced ones get charts.

_Logged = tuple[int, dict[str, float] | dict[str, str]]
"""A step, with figures or texts by their tags."""


class TensorBoardLog:
    """Writes to a folder of the run's name under `directory`. Nothing is created until there is something to log."""

    def __init__(self, directory: Path, runs: Sequence[Path]) -> None:
        self.folder, self._runs = directory / runs[0].resolve().name, runs
        self._name = f"events.out.tfevents.{time.time():.0f}.gradsleuth.{os.getpid()}"
        self._begin()

    def _begin(self) -> None:
        self._findings, self._counts = dashboard.FindingLog(), dict[str, float]()
        self._tails: dict[Path, SeriesTail] = {}
        self._seen: set[Path] = set()
        self._step, self._has_written = 0, False

    def update(self, record: Record, report: Sequence[text.Line] = ()) -> None:
        """Log what is new in the record, and the final `report` if it is given."""
        if self._has_written and not (self.folder / self._name).exists():  # The program has cleared its logs.
            self._begin()
        if not (record.trainers or report):
            return
        new = find_traces(self._runs, known=self._seen)
        self._seen.update(path for _, path in new)
        for path in [path for rank, path in new if not rank][: MAX_IN_FULL - len(self._tails)]:
            self._tails[path] = SeriesTail(path)
        for number, tail in enumerate(self._tails.values(), 1):
            self._write(self.folder if number == 1 else self.folder / f"process-{number}", [*_series(tail)])
        self._write(self.folder, [*self._texts_and_counts(record, report)])

    def _texts_and_counts(self, record: Record, report: Sequence[text.Line]) -> Iterator[_Logged]:
        findings, earlier_step = record.findings, self._step
        self._step = max([earlier_step, *(each.steps for each in record.trainers), *(each.step for each in findings)])
        found_at = {PREFIX + each.rule: each.step for each in findings if each.step > earlier_step}
        for tag, words in self._findings.texts(findings, record.directory).items():
            yield found_at.get(tag, self._step), {tag: words}
        counts = dashboard.counts(findings)
        if counts != self._counts or self._step > earlier_step:
            self._counts = counts
            yield self._step, counts
        if report:
            yield self._step, {f"{PREFIX}report": dashboard.verbatim([*report])}

    def _write(self, folder: Path, logged: list[_Logged]) -> None:
        if not logged:
            return
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / self._name).open("ab") as file:
            events = [] if file.tell() else [event_pb2.Event(file_version="brain.Event:2")]
            for step, values in logged:
                summary = summary_pb2.Summary(value=[_value(tag, value) for tag, value in values.items()])
                events.append(event_pb2.Event(step=step, summary=summary))
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())
        self._has_written |= folder == self.folder


def _value(tag: str, value: float | str) -> object:
    entry = summary_pb2.Summary.Value(tag=text.harmless(tag))
    if isinstance(value, str):
        entry.tag += "/text_summary"  # PyTorch's `add_text`, which the callbacks use, ends a tag in the same way.
        entry.metadata.plugin_data.plugin_name = "text"
        entry.tensor.dtype = types_pb2.DT_STRING
        entry.tensor.tensor_shape.dim.add(size=1)
        entry.tensor.string_val.append(value.encode())
    else:
        entry.simple_value = value
    return entry


def _series(tail: SeriesTail) -> Iterator[_Logged]:
    series = tail.read()
    for number, (line, losses) in enumerate(series.losses.items()):
        tag = f"{PREFIX}loss" + (f"/line {line}" if number else "")
        yield from ((step, {tag: loss}) for step, loss in sorted(losses.items()))
    for optimizer, rates in series.rates.items():
        yield from ((rate.step, {f"{PREFIX}learning_rate/{optimizer}": rate.highest}) for rate in rates)
    yield from ((layers.step, _health(layers, series.names)) for layers in series.layers)


def _health(layers: LayerReadings, names: dict[int, str]) -> dict[str, float]:
    """Return the figures of the whole model and of each tensor. A trainable tensor that got nothing counts as zero."""
    gradients, updates = (
        {row: 0.0 if each < 0 else each for row, each in column.items() if each != FROZEN}
        for column in (layers.gradients, layers.updates)
    )
    figures = {}
    if gradients:
        figures[f"{PREFIX}gradient_norm"] = math.hypot(*gradients.values())
        figures[f"{PREFIX}share_with_gradient"] = statistics.fmean(each != 0 for each in gradients.values())
    if updates:
        figures[f"{PREFIX}share_moving"] = statistics.fmean(each != 0 for each in updates.values())
    stride = math.ceil(len(names) / MAX_PARAMETERS) | 1  # An even stride would skip every bias, or every weight.
    for group, column in (("gradient_norm", gradients), ("update_to_weight", updates)):
        shown = (row for row in column if row % stride == 0)
        figures |= {f"gradsleuth.{group}/{names.get(row) or row}": column[row] for row in shown}
    return figures
