"""Read from a trail only what is plotted. Tapes and sketches, which are most of it, are never parsed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

from gradsleuth.facts.series import LayerReadings, MemoryLevel, MemoryTimeline, PlotSeries, Rate
from gradsleuth.record import RecordError, lines
from gradsleuth.record.entries import Entry
from gradsleuth.record.shapes import check_rank, whole
from gradsleuth.record.trace_entries import MAX_READINGS, TRAIL_FILES, TRAIL_FORMAT, unpack_column

_UNWANTED = (b'{"kind": "tape"', b'{"kind": "update"', b'{"kind": "weights"')


def find_trails(folders: Iterable[Path]) -> list[tuple[int | None, Path]]:
    """Each with its rank, by rank and then by age. One that cannot be opened, or has a newer format, is left out."""
    found = []
    for path in (path for folder in folders for path in folder.glob(TRAIL_FILES)):
        with contextlib.suppress(RecordError, *lines.DAMAGE):
            header = lines.parse(next(lines.read(path), b""), path, TRAIL_FORMAT)
            found.append((check_rank(header["rank"]), float(header["time"]), path))
    return [(rank, path) for rank, _, path in sorted(found, key=lambda each: (each[0] or 0, *each[1:]))]


def read_series(path: Path, *, layers: bool = True) -> PlotSeries:
    """A line that is damaged, or was cut by a kill, is passed over."""
    series = PlotSeries()
    unwanted = _UNWANTED if layers else (*_UNWANTED, b'{"kind": "layers"')
    with contextlib.suppress(RecordError):  # What came before it is still drawn.
        for line in (line for line in lines.read(path) if not line.startswith(unwanted)):
            with contextlib.suppress(*lines.DAMAGE):
                _apply(series, lines.parse(line, path, TRAIL_FORMAT))
            if sum(map(len, series.losses.values())) > MAX_READINGS:
                break
    series.losses = {line: dict(sorted(losses.items())) for line, losses in series.losses.items()}
    return series


def _apply(series: PlotSeries, entry: Entry) -> None:
    kind, step = entry["kind"], whole(entry.get("step", 0))
    if kind == "trail":
        series.rank = check_rank(entry["rank"])
    elif kind == "readings":
        losses, stride = unpack_column(entry["loss"]), whole(entry["stride"])
        callers = unpack_column(entry["line"]) if "line" in entry else [None] * len(losses)
        steps = range(step, step + len(losses) * stride, stride)
        for at, loss, line in (*zip(steps, losses, callers, strict=True), *entry.get("spikes", ())):
            if loss is not None:
                series.losses.setdefault(whole(line or 0), {})[whole(at)] = float(loss)
        step = steps[-1]
    elif kind == "layers":
        series.names |= {whole(row): str(name) for row, name in entry.get("names", {}).items()}
        columns = (enumerate(unpack_column(entry[name])) for name in ("gradient", "update"))
        gradients, updates = ({row: each for row, each in column if each is not None} for column in columns)
        series.layers.append(
            LayerReadings(step, None if entry["line"] is None else whole(entry["line"]), gradients, updates)
        )
    elif kind == "rates":
        for name, at, lowest, highest in entry["rates"]:
            series.rates.setdefault(str(name), []).append(Rate(whole(at), float(lowest), float(highest)))
    elif kind == "level":
        series.levels.append(MemoryLevel(step, entry["device"] and str(entry["device"]), whole(entry["bytes"])))
    elif kind == "contour":
        ticks, labels = [*map(whole, entry["ticks"])], [*map(str, entry["labels"])]
        kinds = {name: [*map(whole, sizes)] for name, sizes in entry["kinds"].items()}
        phases = [(str(name), whole(tick)) for name, tick in entry["phases"]]
        if kinds and ticks and {len(labels), *map(len, kinds.values())} == {len(ticks)}:
            series.memory_timeline = MemoryTimeline(step, str(entry["device"]), ticks, labels, kinds, phases)
    series.steps = max(series.steps, step)
