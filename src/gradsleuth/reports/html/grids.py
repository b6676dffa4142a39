"""Turn the measured steps into the grid of a heat map, with a row for each parameter and a column for each step."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradsleuth.facts.series import ABSENT, FROZEN, PlotSeries

MAX_TURNS = 4  # Up to this many backward passes or optimizers that take turns, as in a GAN, share one column.
MIN_IDLE_COLUMNS = 8  # A parameter without a gradient or an update for fewer columns is just waiting for its turn.


class CellState(enum.IntEnum):
    """The codes of cells that hold no magnitude. Each is below the logarithm of any float32, and names a CSS class."""

    BROKEN = -100
    ZERO = -101
    IDLE = -102
    FROZEN = -103
    WAITING = -104


_INACTIVE = frozenset({CellState.IDLE, CellState.FROZEN})


@dataclass
class Column:
    """The values, by row, of the steps from `first` to `last`."""

    first: int
    last: int
    values: dict[int, float]

    def absorb(self, other: Column) -> None:
        """Merge a later column into this one. NaN is kept, or else the larger value, so that no spike is lost."""
        self.last = other.last
        for row, new in other.values.items():
            old = self.values.get(row, -math.inf)
            if not (new <= old or math.isnan(old)):
                self.values[row] = new

    @property
    def label(self) -> str:
        return f"step {self.first:,}" if self.first == self.last else f"steps {self.first:,} to {self.last:,}"


def gradients(series: PlotSeries) -> list[Column]:
    """Return the columns of gradient norms. Consecutive backward passes from different lines share a column."""
    columns: list[Column] = []
    lines: list[int | None] = []
    for each in series.layers:
        if each.gradients:
            column = Column(each.step, each.step, dict(each.gradients))
            if columns and each.step == columns[-1].last + 1 and each.line not in lines and len(lines) < MAX_TURNS:
                columns[-1].absorb(column)
                lines.append(each.line)
            else:
                columns, lines = [*columns, column], [each.line]
    return columns


def updates(series: PlotSeries) -> list[Column]:
    """Return the columns of update ratios. Consecutive steps of optimizers with different parameters share a column."""
    columns: list[Column] = []
    for each in series.layers:
        if each.updates:
            column = Column(each.step, each.step, dict(each.updates))
            stepped = (row for row, ratio in each.updates.items() if not ratio < 0)
            recent = bool(columns) and each.step - columns[-1].first < MAX_TURNS
            if recent and all(columns[-1].values.get(row, ABSENT) < 0 for row in stepped):
                columns[-1].absorb(column)
            else:
                columns.append(column)
    return columns


def pooled(columns: Sequence[Column], rows: Sequence[int], limit: int) -> list[Column]:
    """Return at most `limit` columns with only these rows, by merging neighbouring columns."""
    width = -(-len(columns) // limit)
    pools: list[Column] = []
    for at, each in enumerate(columns):
        column = Column(each.first, each.last, {row: each.values[row] for row in rows if row in each.values})
        if at % width:
            pools[-1].absorb(column)
        else:
            pools.append(column)
    return pools


def cells(columns: Sequence[Column], row: int) -> list[float | None]:
    """Return the cells of one row. Each is a base-10 logarithm, a `CellState`, or None if nothing was read."""
    values = [_cell(column.values.get(row)) for column in columns]
    seen = set(values)
    if not seen & _INACTIVE or seen <= {*_INACTIVE, None}:
        return values
    runs = ([*run] for _, run in itertools.groupby(values))
    return [
        CellState.WAITING if each in _INACTIVE and len(run) < MIN_IDLE_COLUMNS else each for run in runs for each in run
    ]


def _cell(value: float | None) -> float | None:
    if value is None:
        return None
    if not math.isfinite(value):
        return CellState.BROKEN
    if value > 0:
        return round(math.log10(value), 2)
    return CellState.FROZEN if value == FROZEN else CellState.IDLE if value else CellState.ZERO
