"""Open only the few run traces that a page draws from, however many processes a run has."""

from pathlib import Path

from gradsleuth.facts.series import PlotSeries
from gradsleuth.record import series_reader

MAX_IN_FULL = 4  # At most this many traces are read with their layers: the first rank's, and those of findings.


class RunTraces:
    """The run traces in some folders. Each is read only when a plot needs it."""

    def __init__(self, *folders: Path) -> None:
        self.found = series_reader.find_traces(folders)
        self._full: dict[Path, PlotSeries] = {}

    def of(self, rank: int | None) -> PlotSeries:
        """Return a rank's series, or empty ones. The largest trace is used, since a script may start small helpers."""
        paths = [path for each, path in self.found if (each or 0) == (rank or 0)]
        path = max(paths, key=lambda path: path.stat().st_size, default=None)
        if path is None or (path not in self._full and len(self._full) >= MAX_IN_FULL):
            return PlotSeries(rank)
        if path not in self._full:
            self._full[path] = series_reader.read_series(path)
        return self._full[path]

    def evenly_spaced(self, limit: int) -> list[PlotSeries]:
        """Return the series of at most `limit` evenly spaced processes. Their layers are not read."""
        paths = [path for _, path in self.found[:: max(-(-len(self.found) // limit), 1)]]
        return [self._full.get(path) or series_reader.read_series(path, layers=False) for path in paths]
