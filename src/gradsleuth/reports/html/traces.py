"""Open the few trails that a page draws from, however many processes a run has."""

from __future__ import annotations

from pathlib import Path

from gradsleuth.facts.series import PlotSeries
from gradsleuth.record import series_reader

MAX_IN_FULL = 4  # Trails whose layers are read: the first, and those of the ranks that findings name.


class RunTraces:
    def __init__(self, *folders: Path) -> None:
        self.found = series_reader.find_trails(folders)
        self._full: dict[Path, PlotSeries] = {}

    def of(self, rank: int | None) -> PlotSeries:
        """The largest trail of that rank, since a script may start small helpers. Empty if there is none."""
        paths = [path for each, path in self.found if (each or 0) == (rank or 0)]
        path = max(paths, key=lambda path: path.stat().st_size, default=None)
        if path is None or (path not in self._full and len(self._full) >= MAX_IN_FULL):
            return PlotSeries(rank)
        if path not in self._full:
            self._full[path] = series_reader.read_series(path)
        return self._full[path]

    def spread(self, most: int) -> list[PlotSeries]:
        """Of evenly spaced processes, without their layers."""
        paths = [path for _, path in self.found[:: max(-(-len(self.found) // most), 1)]]
        return [self._full.get(path) or series_reader.read_series(path, layers=False) for path in paths]
