"""Read only the plotted entries of a run trace. Tapes and sketches, which are most of the file, are never parsed."""

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path

from gradsleuth.facts.series import LayerReadings, MemoryLevel, MemoryTimeline, PlotSeries, Rate
from gradsleuth.record import RecordError, lines
from gradsleuth.record.entries import Entry
from gradsleuth.record.trace_entries import MAX_READINGS, TRACE_FILES, TRACE_FORMAT, bounded_int, unpack_column

MAX_IN_FULL = 4  # A page reads at most this many traces with their layers: the first rank's, and those of findings.
_NOT_PLOTTED = tuple(b'{"kind": "%s"' % kind for kind in (b"tape", b"update", b"weights", b"calls", b"code"))


class RunTraces:
    """The run traces in some folders. A run may have thousands, so each is read only when a plot needs it."""

    def __init__(self, *folders: Path) -> None:
        self.found = find_traces(folders)
        self._full: dict[Path, PlotSeries] = {}

    def of(self, rank: int | None) -> PlotSeries:
        """Return a rank's series, or empty ones. The largest trace is used, since a script may start small helpers."""
        paths = [path for each, path in self.found if (each or 0) == (rank or 0)]
        path = max(paths, key=lambda path: path.stat().st_size, default=None)
        if path is None or (path not in self._full and len(self._full) >= MAX_IN_FULL):
            return PlotSeries(rank)
        if path not in self._full:
            self._full[path] = read_series(path)
        return self._full[path]

    def evenly_spaced(self, limit: int) -> list[PlotSeries]:
        """Return the series of at most `limit` evenly spaced processes. Their layers are not read."""
        paths = [path for _, path in self.found[:: max(-(-len(self.found) // limit), 1)]]
        return [self._full.get(path) or read_series(path, layers=False) for path in paths]


class SeriesTail:
    """Follows a run trace as it grows."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._series = path, 0, PlotSeries()

    def read(self) -> PlotSeries:
        """Return the figures that are new since the last call, with all names and loss lines so far."""
        earlier = self._series
        self._series = PlotSeries(earlier.rank, losses={line: {} for line in earlier.losses}, names=earlier.names)
        with contextlib.suppress(RecordError):
            for line in (line for line in lines.read(self._path, self._offset) if line.endswith(b"\n")):
                self._offset += len(line)
                if not line.startswith(_NOT_PLOTTED):
                    with contextlib.suppress(*lines.DAMAGE):
                        _apply(self._series, lines.parse(line, self._path, TRACE_FORMAT))
        return self._series


def traced_names(folders: Iterable[Path]) -> set[str]:
    """Return the text of the lines, and the names of the parameters, that the first few run traces show in use."""
    names: set[str] = set()
    for _, path in find_traces(folders)[:MAX_IN_FULL]:
        with contextlib.suppress(RecordError, *lines.DAMAGE):
            for line in lines.read(path):
                if line.startswith(b'{"kind": "tape"'):
                    names.update(place[2].strip() for place in lines.parse(line, path, TRACE_FORMAT)["places"])
                elif line.startswith(b'{"kind": "layers"') and b'"names"' in line:
                    names.update(lines.parse(line, path, TRACE_FORMAT)["names"].values())
    return names - {""}


def find_traces(folders: Iterable[Path], known: Collection[Path] = ()) -> list[tuple[int | None, Path]]:
    """Return the rank and the path of each readable run trace of a known format, by rank and then by start time."""
    found = []
    for path in (path for folder in folders for path in folder.glob(TRACE_FILES) if path not in known):
        with contextlib.suppress(RecordError, *lines.DAMAGE):
            header = lines.parse(next(lines.read(path), b""), path, TRACE_FORMAT)
            found.append((lines.check_rank(header["rank"]), float(header["time"]), path))
    return [(rank, path) for rank, _, path in sorted(found, key=lambda each: (each[0] or 0, *each[1:]))]


def read_series(path: Path, *, layers: bool = True) -> PlotSeries:
    """Return the series in one run trace. A line that is damaged, or was cut by a kill, is skipped."""
    series = PlotSeries()
    skipped = _NOT_PLOTTED if layers else (*_NOT_PLOTTED, b'{"kind": "layers"')
    with contextlib.suppress(RecordError):  # The entries before the error are still drawn.
        for line in (line for line in lines.read(path) if not line.startswith(skipped)):
            with contextlib.suppress(*lines.DAMAGE):
                _apply(series, lines.parse(line, path, TRACE_FORMAT))
            if sum(map(len, series.losses.values())) > MAX_READINGS:
                break
    series.losses = {line: dict(sorted(losses.items())) for line, losses in series.losses.items()}
    return series


def _apply(series: PlotSeries, entry: Entry) -> None:
    kind, step = entry["kind"], bounded_int(entry.get("step", 0))
    if kind == "trail":
        series.rank = lines.check_rank(entry["rank"])
    elif kind == "readings":
        losses, stride = unpack_column(entry["loss"]), bounded_int(entry["stride"])
        callers = unpack_column(entry["line"]) if "line" in entry else [None] * len(losses)
        steps = range(step, step + len(losses) * stride, stride)
        for at, loss, line in (*zip(steps, losses, callers, strict=True), *entry.get("spikes", ())):
            if loss is not None:
                series.losses.setdefault(bounded_int(line or 0), {})[bounded_int(at)] = float(loss)
        step = steps[-1]
    elif kind == "layers":
        series.names |= {bounded_int(row): str(name) for row, name in entry.get("names", {}).items()}
        columns = (enumerate(unpack_column(entry[name])) for name in ("gradient", "update"))
        gradients, updates = ({row: each for row, each in column if each is not None} for column in columns)
        line = None if entry["line"] is None else bounded_int(entry["line"])
        series.layers.append(LayerReadings(step, line, gradients, updates))
    elif kind == "rates":
        for name, at, lowest, highest in entry["rates"]:
            series.rates.setdefault(str(name), []).append(Rate(bounded_int(at), float(lowest), float(highest)))
    elif kind == "level":
        series.levels.append(lines.convert(entry, MemoryLevel))
    elif kind == "contour":
        timeline = lines.convert(entry, MemoryTimeline)
        lengths = {len(timeline.ticks), len(timeline.labels), *map(len, timeline.kinds.values())}
        if timeline.kinds and timeline.ticks and len(lengths) == 1:
            series.memory_timeline = timeline
    series.steps = max(series.steps, step)
