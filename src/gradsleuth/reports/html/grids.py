"""Turn the measured steps into a grid of parameters by steps, in which what is not a size has a code of its own."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradsleuth.facts.series import ABSENT, FROZEN, PlotSeries

LONGEST_ROUND = 4  # Passes or optimizers that take turns, as in an adversarial loop, and share a column.
IDLE_COLUMNS = 8  # Without a gradient or a step. Fewer is a network that waits for its turn.


class CellState(enum.IntEnum):
    """Each lies below the logarithm of any float32."""

    BROKEN = -100
    ZERO = -101
    IDLE = -102
    FROZEN = -103
    WAITING = -104


_RESTING = frozenset({CellState.IDLE, CellState.FROZEN})


@dataclass
class Column:
    first: int
    last: int
    values: dict[int, float]

    def absorb(self, other: Column) -> None:
        """The largest counts, and NaN above all, so no spike is lost."""
        self.last, own = other.last, self.values
        own |= {
            row: new for row, new in other.values.items() if not (new <= (old := own.get(row, -math.inf)) or old != old)
        }

    @property
    def label(self) -> str:
        return f"step {self.first:,}" if self.first == self.last else f"steps {self.first:,} to {self.last:,}"


def gradients(series: PlotSeries) -> list[Column]:
    """Passes from different lines that follow each other are one round of the loop."""
    columns: list[Column] = []
    lines: list[int | None] = []
    for each in series.layers:
        if each.gradients:
            column = Column(each.step, each.step, dict(each.gradients))
            if columns and each.step == columns[-1].last + 1 and each.line not in lines and len(lines) < LONGEST_ROUND:
                columns[-1].absorb(column)
                lines.append(each.line)
            else:
                columns, lines = [*columns, column], [each.line]
    return columns


def updates(series: PlotSeries) -> list[Column]:
    """Likewise for optimizers that hold different parameters."""
    columns: list[Column] = []
    for each in series.layers:
        if each.updates:
            column = Column(each.step, each.step, dict(each.updates))
            stepped = (row for row, ratio in each.updates.items() if not ratio < 0)
            recent = bool(columns) and each.step - columns[-1].first < LONGEST_ROUND
            if recent and all(columns[-1].values.get(row, ABSENT) < 0 for row in stepped):
                columns[-1].absorb(column)
            else:
                columns.append(column)
    return columns


def pooled(columns: Sequence[Column], rows: Sequence[int], most: int) -> list[Column]:
    width = -(-len(columns) // most)
    pools: list[Column] = []
    for at, each in enumerate(columns):
        column = Column(each.first, each.last, {row: each.values[row] for row in rows if row in each.values})
        if at % width:
            pools[-1].absorb(column)
        else:
            pools.append(column)
    return pools


def cells(columns: Sequence[Column], row: int) -> list[float | None]:
    """Decimal logarithms and states, with None for what was not read."""
    values = [_cell(column.values.get(row)) for column in columns]
    seen = set(values)
    if not seen & _RESTING or seen <= {*_RESTING, None}:
        return values
    runs = ([*run] for _, run in itertools.groupby(values))
    return [CellState.WAITING if each in _RESTING and len(run) < IDLE_COLUMNS else each for run in runs for each in run]


def _cell(value: float | None) -> float | None:
    if value is None:
        return None
    if not math.isfinite(value):
        return CellState.BROKEN
    if value > 0:
        return round(math.log10(value), 2)
    return CellState.FROZEN if value == FROZEN else CellState.IDLE if value else CellState.ZERO
