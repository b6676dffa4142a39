"""Plot heat maps of gradient norms and update-to-weight ratios, by parameter and measured step."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from gradsleuth.facts.series import PlotSeries
from gradsleuth.facts.units import counted
from gradsleuth.reports.html import grids, plots
from gradsleuth.reports.html.grids import CellState, Column
from gradsleuth.reports.html.plots import Data, Plot, Remark

MAX_CELLS = 120_000  # A heat map with this many cells adds 0.7 MB to the page.
MAX_COLUMNS = 160
FINDING_ROWS, FINDING_COLUMNS = 20, 60  # A finding's own heat map is at most this large.
ROW_PIXELS, MAX_PIXELS = 18, 720
MIN_FAULT_PIXELS = 4  # A fault in a thinner row is drawn again, as a line of this thickness.
MAX_OVERDRAWN = 2000  # If one state would need more such lines than this, none is drawn for it.
MAX_RANGES = 3  # A remark names at most this many ranges of parameters.
OUTLIER_SHARE = 0.005  # This fraction of the cells at each extreme does not stretch the colour scale.
LABEL_LENGTH, NARROW_LABEL_LENGTH = 42, 22  # A row's label is shortened to this many characters.

_FLOOR, _CEILING = CellState.WAITING - 0.5, 40.0
_Grid = list[list[float | None]]


class Quantity(NamedTuple):
    """What a heat map shows, with the words for each state of a cell."""

    title: str
    caption: str
    columns: Callable[[PlotSeries], list[Column]]
    states: Mapping[CellState, str]


GRADIENTS = Quantity(
    "Gradient norm",
    "The norm of .grad after each measured backward pass, before any clipping.",
    grids.gradients,
    {
        CellState.IDLE: "no gradient",
        CellState.ZERO: "gradient of all zeros",
        CellState.BROKEN: "NaN or infinite",
        CellState.FROZEN: "frozen",
        CellState.WAITING: "not in this pass",
    },
)
UPDATES = Quantity(
    "Update-to-weight ratio",
    "How far each measured optimizer step moved the weights, as a fraction of their norm.",
    grids.updates,
    {
        CellState.IDLE: "stepped by no optimizer",
        CellState.ZERO: "stepped but unchanged",
        CellState.BROKEN: "NaN or infinite",
        CellState.FROZEN: "frozen",
        CellState.WAITING: "not in this step",
    },
)


def of_model(series: PlotSeries, quantity: Quantity) -> Plot | None:
    columns = quantity.columns(series)
    rows = sorted(set().union(*(column.values for column in columns)))
    return _plot(series, quantity, columns, rows, min(MAX_COLUMNS, MAX_CELLS // len(rows)), ()) if rows else None


def of_finding(series: PlotSeries, quantity: Quantity, subjects: Collection[str]) -> Plot | None:
    """Return the heat map of some of the parameters that a finding names, with their neighbours for comparison."""
    columns, wanted = quantity.columns(series), set(subjects)
    every = sorted(set().union(*(column.values for column in columns)))
    named = [at for at, row in enumerate(every) if series.names.get(row) in wanted]
    if not named:
        return None
    others = sorted(set(range(len(every))) - set(named), key=lambda at: abs(at - named[0]))
    some = named[:: -(-len(named) // max(FINDING_ROWS - len(others), FINDING_ROWS // 2))]
    rows = [every[at] for at in sorted([*some, *others][:FINDING_ROWS])]
    plot = _plot(series, quantity, columns, rows, FINDING_COLUMNS, wanted)
    plot.caption += " The finding's parameters are in bold."
    plot.caption += f" It shows {len(rows)} of {len(every):,} parameter tensors." * (len(rows) < len(every))
    plot.remarks = []
    return plot


def _plot(
    series: PlotSeries, quantity: Quantity, every: list[Column], rows: list[int], limit: int, bold: Collection[str]
) -> Plot:
    columns = grids.pooled(every, rows, limit)
    names = [series.names.get(row) or f"tensor {row + 1}" for row in rows]
    grid = [grids.cells(columns, row) for row in rows]
    seen = set(itertools.chain.from_iterable(grid))
    sizes = sorted(cell for row in grid for cell in row if cell is not None and cell > CellState.BROKEN)
    low, high = (sizes[round(at * (len(sizes) - 1))] if sizes else 0.0 for at in (OUTLIER_SHARE, 1 - OUTLIER_SHARE))
    # The colours span at least a factor of ten, so that mere noise shows little contrast.
    low, high = min(low, (low + high - 1) / 2), max(high, (low + high + 1) / 2)
    pixels = min(ROW_PIXELS * len(rows), MAX_PIXELS)
    gap = int(pixels >= 8 * len(rows))
    heat = {
        "type": "heatmap",
        "z": grid,
        "y": [f"r{at}" for at in range(len(rows))],
        "zmin": _FLOOR,
        "zmax": _CEILING,
        "colorscale": _colours(low, high),
        "showscale": False,
        "ygap": gap,
        "hoverongaps": False,
        "hovertemplate": "%{text}<extra></extra>",
    }
    ticks = range(0, len(columns), -(-len(columns) // 8))
    labels, narrow_labels = (_labels(names, bold, length) for length in (LABEL_LENGTH, NARROW_LABEL_LENGTH))
    x_range, y_range = [-0.5, len(columns) - 0.5], [len(rows) - 0.5, -0.5]
    plain = {"showgrid": False, "zeroline": False}
    layout = {
        "xaxis": plots.axis("measured steps, side by side", range=x_range, **plain) | _ticks(columns, ticks),
        "yaxis": {"type": "category", "range": y_range, "labelalias": labels, "tickfont": {"size": 11}, **plain},
        "showlegend": False,
        "margin": {"t": 6},
    }
    pooling = " Neighbouring steps share a column, which shows the largest." * (len(columns) < len(every))
    return Plot(
        quantity.title,
        quantity.caption + pooling,
        pixels + 56,
        [heat, *(_overdrawn(grid) if pixels < MIN_FAULT_PIXELS * len(rows) else ())],
        layout,
        [("ramp", f"{_rounded(low)} to {_rounded(high)}")] * bool(sizes)
        + [(state.name.lower(), words) for state, words in quantity.states.items() if state in seen],
        list(_remarks(quantity, names, grid, columns)),
        {"yaxis": {"labelalias": narrow_labels}, "xaxis": _ticks(columns, ticks[::3])},
        {
            "rows": [*map(plots.literal, names)],
            "columns": [column.label for column in columns],
            "states": {int(state): words for state, words in quantity.states.items()},
        },
    )


def _rounded(logarithm: float) -> str:
    return f"{float(f'{10**logarithm:.0e}'):g}"


def _ticks(columns: Sequence[Column], ticks: range) -> Data:
    return {"tickvals": [*ticks], "ticktext": [f"{columns[at].first:,}" for at in ticks], "tickangle": 0}


def _labels(names: Sequence[str], bold: Collection[str], length: int) -> dict[str, str]:
    common = Counter(part for name in names for part in set(name.split(".")))
    labels = ((name in bold, plots.literal(_shortened(name, length, common))) for name in names)
    return {f"r{at}": f"<b>{label}</b>" if is_bold else label for at, (is_bold, label) in enumerate(labels)}


def _shortened(name: str, length: int, common: Counter[str]) -> str:
    """Shorten a dotted name. The parts that most names share are dropped first. Numbers and the last part stay."""
    parts = name.split(".")
    for at in sorted(range(len(parts) - 1), key=lambda at: -common[parts[at]]):
        if len(name) > length and not parts[at].isdecimal():
            parts[at] = "…"
            name = re.sub(r"\.?…[.…]*", "…", ".".join(parts))
    return name if len(name) <= length else "…" + name[1 - length :].lstrip(".…")


def _colours(low: float, high: float) -> list[tuple[float, str]]:
    """Return Plotly's colour scale: a solid band for each `CellState`, and then the ramp from `low` to `high`."""
    stops = [(state + side, f"--{state.name.lower()}") for state in sorted(CellState) for side in (-0.5, 0.5)]
    stops += [(CellState.BROKEN + 0.5, "--low"), (low, "--low"), ((low + high) / 2, "--middle"), (high, "--high")]
    return [((at - _FLOOR) / (_CEILING - _FLOOR), shade) for at, shade in (*stops, (_CEILING, "--high"))]


def _overdrawn(grid: _Grid) -> Iterator[Data]:
    """Yield lines that redraw faulty cells. Among a thousand rows, one frozen layer would be thinner than a pixel."""
    for state in (CellState.FROZEN, CellState.ZERO, CellState.IDLE, CellState.BROKEN):
        spans = [(at, run) for at, row in enumerate(grid) if state in row for run in _runs([c == state for c in row])]
        if 0 < len(spans) <= MAX_OVERDRAWN:
            yield {
                "type": "scatter",
                "mode": "lines",
                "x": [x for _, (first, last) in spans for x in (first - 0.5, last + 0.5, None)],
                "y": [y for at, _ in spans for y in (f"r{at}", f"r{at}", None)],
                "line": {"color": f"--{state.name.lower()}", "width": MIN_FAULT_PIXELS},
                "hoverinfo": "skip",
            }


def _remarks(quantity: Quantity, names: Sequence[str], grid: _Grid, columns: Sequence[Column]) -> Iterator[Remark]:
    for state in (CellState.BROKEN, CellState.IDLE, CellState.ZERO, CellState.FROZEN):
        if state is CellState.BROKEN:
            chosen = [state in row for row in grid]
            first = min((row.index(state) for row in grid if state in row), default=0)
            when = f", first measured on {columns[first].label}"
        else:
            chosen = [state in row and {*row} <= {state, CellState.WAITING, None} for row in grid]
            when = " on every measured step"
        ranges = [names[a] if a == b else f"{names[a]} to {names[b]}" for a, b in _runs(chosen)]
        if ranges:
            listed = "; ".join(ranges[:MAX_RANGES]) + ("; and more" if ranges[MAX_RANGES:] else "")
            words = f"{quantity.states[state]}{when} ({counted(sum(chosen), 'parameter tensor')}):"
            yield Remark(state.name.lower(), words[0].upper() + words[1:], listed)


def _runs(flags: Sequence[bool]) -> Iterator[tuple[int, int]]:
    """Yield the first and the last index of each run of true flags."""
    runs = ([*run] for flag, run in itertools.groupby(range(len(flags)), key=flags.__getitem__) if flag)
    return ((run[0], run[-1]) for run in runs)
