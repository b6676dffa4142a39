"""Show the processes of a distributed run side by side, in a table and in plots."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gradsleuth.facts import units
from gradsleuth.facts.timing import StepPart
from gradsleuth.record.series_reader import RunTraces
from gradsleuth.record.state import Process
from gradsleuth.reports.html import costs, curves, page, plots
from gradsleuth.reports.html.plots import Plot

MAX_ROWS = 16  # With more processes than this, the table shows those that stand out.
MAX_BARS = 64  # With more processes than this, a bar would be too thin to see, so dots are drawn.
MAX_CURVES = 6  # The loss is drawn for one process in each of the six colours.

HEADINGS = ("Process", "Steps", "Last loss", "Step time", "Time outside backward", "Memory", "Findings", "Ending")


class RankTable(NamedTuple):
    headings: Sequence[str]
    rows: list[tuple[str, ...]]
    note: str
    plots: list[Plot]


def side_by_side(processes: Sequence[Process], traces: RunTraces) -> RankTable | None:
    if len(processes) < 2:
        return None
    numbered, noun = _numbered(processes)
    rows = [(f"{noun} {number}", *_cells(numbered[number])) for number in _notable(numbered)]
    note = f"These are {len(rows)} of {len(processes):,}: those that stand out, and the first few."
    drawn = (_losses(traces), step_times(processes), _last_losses(numbered, noun))
    return RankTable(HEADINGS, rows, note * (len(rows) < len(processes)), [plot for plot in drawn if plot])


def _numbered(processes: Sequence[Process]) -> tuple[dict[int, Process], str]:
    """Number the processes by rank if each has its own, or else from 1. Also return the word for them."""
    by_rank = len({each.rank for each in processes} - {None}) == len(processes)
    numbered = {(each.rank or 0) if by_rank else at: each for at, each in enumerate(processes, 1)}
    return numbered, "rank" if by_rank else "process"


def _own_time(process: Process) -> float:
    """Return a step's seconds outside backward. Ranks wait for each other there, so whole steps take equally long."""
    return process.timing.seconds - process.timing.parts.get(StepPart.BACKWARD.value, 0.0) if process.timing else 0.0


def _memory(process: Process) -> int:
    return (process.memory and (process.memory.allocated or process.memory.resident)) or 0


def _cells(process: Process) -> tuple[str, ...]:
    summary, timing = process.summary, process.timing
    return (
        f"{summary.steps:,}",
        "-" if summary.last_loss is None else page.figure(summary.last_loss),
        "-" if timing is None else units.duration(timing.seconds),
        "-" if timing is None else units.duration(_own_time(process)),
        units.size(_memory(process)) if _memory(process) else "-",
        str(len(process.findings)),
        summary.ending,
    )


def _notable(numbered: dict[int, Process]) -> list[int]:
    """Choose the table's rows: the two processes furthest from the median in each figure, and then the first few."""
    usual = statistics.mode(each.summary.ending for each in numbered.values())
    figures = {
        number: (
            each.summary.ending != usual,
            len(each.findings),
            each.summary.steps,
            math.inf if not math.isfinite(loss := each.summary.last_loss or 0.0) else loss,
            _own_time(each),
            _memory(each),
        )
        for number, each in numbered.items()
    }
    chosen = []
    for column in zip(*figures.values(), strict=True):
        median = statistics.median_low(column)
        gaps = [(abs(value - median), number) for number, value in zip(figures, column, strict=True) if value != median]
        chosen += [number for _, number in sorted(gaps, reverse=True)[:2]]
    return sorted([*dict.fromkeys([*chosen, *numbered])][:MAX_ROWS])


def _losses(traces: RunTraces) -> Plot | None:
    every = traces.evenly_spaced(MAX_CURVES)
    by_rank = len({series.rank for series in every} - {None}) == len(every)
    losses = {
        f"rank {series.rank}" if by_rank else f"process {at}": max(series.losses.values(), key=len, default={})
        for at, series in enumerate(every, 1)
    }
    plot = curves.overlaid("Loss", losses, ())
    if plot is not None:
        plot.title = "Loss of each process" if len(every) == len(traces.found) else f"Loss of {len(every)} processes"
    return plot


def step_times(processes: Sequence[Process]) -> Plot | None:
    numbered, noun = _numbered(processes)
    timed = {number: each.timing for number, each in numbered.items() if each.timing is not None}
    columns = {part.value: [1000 * each.parts.get(part.value, 0.0) for each in timed.values()] for part in StepPart}
    style = {"type": "bar"} if len(timed) <= MAX_BARS else {"type": "scatter", "mode": "markers"}
    bars = [
        {**style, "name": name.replace("_", " "), "x": [*timed], "y": [*map(plots.number, times)]}
        | {"marker": {"color": costs.shade(name), "line": {"width": 0}}, "hovertemplate": "%{y:.3~r} ms"}
        for name, times in columns.items()
        if any(times)
    ]
    layout = {
        "xaxis": plots.step_axis(max(numbered), noun),
        "yaxis": plots.axis(ticksuffix=" ms"),
        "barmode": "stack",
        "bargap": 0.3,
        "hovermode": "x unified",
        "showlegend": True,
    }
    caption = "The other processes wait for a slow one, which makes their backward passes longer."
    return Plot(f"Step time by {noun}", caption, 300, bars, layout) if bars else None


def _last_losses(numbered: dict[int, Process], noun: str) -> Plot | None:
    """Plot the last loss of every process, but only if the table cannot hold them all."""
    losses = {number: each.summary.last_loss for number, each in numbered.items() if each.summary.last_loss is not None}
    if len(losses) <= MAX_ROWS:
        return None
    dots = plots.line("loss", [*losses], losses.values(), "--blue") | {"mode": "markers"}
    layout = {"xaxis": plots.step_axis(max(losses), noun), "yaxis": plots.value_axis("loss", losses.values())}
    return Plot(f"Last loss by {noun}", "Each dot is the mean of up to ten steps.", 240, [dots], layout)
